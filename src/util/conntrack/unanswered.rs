//! Lists and deletes the TCP connections for which this node has chosen a target, and whose SYN has had no answer.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};

use nix::libc;
use rtnetlink::packet_core::{DefaultNla, NLM_F_ACK, NLMSG_ERROR, NetlinkBuffer};
use socket2::Socket;

use super::tables::{TcpConnection, Tuple, USERSPACE_DATAPATH, for_each_in_userspace, words};
use crate::util::command::for_each_line;
use crate::util::net::Protocol;
use crate::util::netfilter::{self, FAMILY_HEADER_BYTES, attribute, nested};
use crate::util::ovs::OpenVswitch;

/// The most that are read at once. A flood of SYNs can leave far more.
const MAX_CONNECTIONS: usize = 65_536;

// These are from `linux/netfilter/nfnetlink_conntrack.h`.
const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8) as u16 | 1;
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8) as u16 | 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_STATUS: u16 = 3;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_IP_V6_DST: u16 = 4;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
/// This is from `linux/netfilter/nf_conntrack_common.h`.
const IPS_SEEN_REPLY: u32 = 2;

const MAX_REPLY_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Unanswered {
    pub original: Tuple,
    pub target: SocketAddr,
    pub zone: u16,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Table {
    Kernel,
    Userspace,
}

impl Unanswered {
    fn parse(line: &str) -> Option<Self> {
        if !line.contains("SYN_SENT") {
            return None;
        }
        let connection = TcpConnection::parse(line).filter(TcpConnection::has_dnat)?;
        // Both programs leave zone 0 out.
        let zone =
            words(line).find_map(|word| word.strip_prefix("zone=")?.parse().ok()).unwrap_or(0);
        Some(Self { original: connection.original, target: connection.reply.source, zone })
    }

    fn kernel_request(&self, kind: u16, flags: u16) -> Vec<u8> {
        let Tuple { source, destination } = self.original;
        let (family, source_kind, destination_kind) = match source {
            SocketAddr::V4(_) => (libc::AF_INET, CTA_IP_V4_SRC, CTA_IP_V4_DST),
            SocketAddr::V6(_) => (libc::AF_INET6, CTA_IP_V6_SRC, CTA_IP_V6_DST),
        };
        let address = |kind, address| match address {
            IpAddr::V4(address) => DefaultNla::new(kind, address.octets().into()),
            IpAddr::V6(address) => DefaultNla::new(kind, address.octets().into()),
        };
        let number = |kind, number: u16| DefaultNla::new(kind, number.to_be_bytes().into());
        let addresses =
            [address(source_kind, source.ip()), address(destination_kind, destination.ip())];
        let ports = [
            DefaultNla::new(CTA_PROTO_NUM, vec![Protocol::Tcp.number()]),
            number(CTA_PROTO_SRC_PORT, source.port()),
            number(CTA_PROTO_DST_PORT, destination.port()),
        ];
        let tuple = [nested(CTA_TUPLE_IP, &addresses), nested(CTA_TUPLE_PROTO, &ports)];
        let mut attributes = vec![nested(CTA_TUPLE_ORIG, &tuple)];
        // A kernel without zones refuses even zone 0.
        if self.zone != 0 {
            attributes.push(number(CTA_ZONE, self.zone));
        }
        netfilter::request(kind, flags, family, &attributes)
    }

    fn flush_arguments(&self) -> Vec<String> {
        let Tuple { source, destination } = self.original;
        let field = if source.is_ipv4() { "ct_nw" } else { "ct_ipv6" };
        let tuple = format!(
            "{field}_src={},{field}_dst={},ct_nw_proto=6,ct_tp_src={},ct_tp_dst={}",
            source.ip(),
            destination.ip(),
            source.port(),
            destination.port()
        );
        vec![USERSPACE_DATAPATH.into(), format!("zone={}", self.zone), tuple]
    }
}

impl Table {
    pub async fn list(self, ovs: &OpenVswitch) -> anyhow::Result<Vec<Unanswered>> {
        let mut all = Vec::new();
        let take = |line: &str| {
            if all.len() < MAX_CONNECTIONS {
                all.extend(Unanswered::parse(line));
            }
        };
        match self {
            Self::Kernel => {
                // The kernel applies the filter `-u` itself, which makes the read of a large table nine times cheaper.
                let arguments = ["-L", "-p", "tcp", "--state", "SYN_SENT", "-u", "UNREPLIED"];
                for_each_line("conntrack", &arguments, take).await?
            }
            Self::Userspace if ovs.has_userspace_datapath().await? => {
                for_each_in_userspace(ovs, take).await?
            }
            Self::Userspace => {}
        }
        Ok(all)
    }

    /// An entry that has expired meanwhile is no error.
    pub async fn delete(self, ovs: &OpenVswitch, connections: &[Unanswered]) -> anyhow::Result<()> {
        if connections.is_empty() {
            return Ok(());
        }
        match self {
            Self::Kernel => {
                let connections = connections.to_vec();
                Ok(tokio::task::spawn_blocking(move || delete_in_kernel(&connections)).await??)
            }
            Self::Userspace => {
                let arguments = connections.iter().map(Unanswered::flush_arguments).collect();
                ovs.send_commands("dpctl/flush-conntrack", arguments).await
            }
        }
    }
}

/// A large table takes seconds to list, and a backend may have answered meanwhile. So each entry is looked at again.
fn delete_in_kernel(connections: &[Unanswered]) -> io::Result<()> {
    let mut socket = netfilter::socket()?;
    for connection in connections {
        let Some(entry) = ask(&mut socket, &connection.kernel_request(GET, 0))? else { continue };
        let status = attribute(&entry, CTA_STATUS).and_then(<[u8]>::first_chunk);
        if status.is_some_and(|&status| u32::from_be_bytes(status) & IPS_SEEN_REPLY == 0) {
            ask(&mut socket, &connection.kernel_request(DELETE, NLM_F_ACK))?;
        }
    }
    Ok(())
}

/// Returns the attributes of the entry in the reply, if that has one.
fn ask(socket: &mut Socket, request: &[u8]) -> io::Result<Option<Vec<u8>>> {
    socket.write_all(request)?;
    let mut reply = [0; MAX_REPLY_BYTES];
    let size = socket.read(&mut reply)?;
    let reply = &reply[..size];
    let message = NetlinkBuffer::new_checked(&reply).map_err(io::Error::other)?;
    if message.message_type() == NLMSG_ERROR {
        netfilter::has_found(message.payload())?;
        return Ok(None);
    }
    Ok(message.payload().get(FAMILY_HEADER_BYTES..).map(<[u8]>::to_vec))
}
