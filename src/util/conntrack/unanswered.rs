//! Lists and deletes the TCP connections for which this node has chosen a target, and whose SYN has had no answer.

use std::io;
use std::net::SocketAddr;

use super::kernel;
use super::tables::{TcpConnection, Tuple, USERSPACE_DATAPATH, for_each_in_userspace, zone_in};
use crate::util::command::for_each_line;
use crate::util::netfilter::{self, attribute};
use crate::util::ovs::OpenVswitch;

/// The most that are read at once. A flood of SYNs can leave far more.
const MAX_CONNECTIONS: usize = 65_536;

/// This is from `linux/netfilter/nf_conntrack_common.h`.
const IPS_SEEN_REPLY: u32 = 2;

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
        Some(Self {
            original: connection.original,
            target: connection.reply.source,
            zone: zone_in(line),
        })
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
    for &Unanswered { original, zone, .. } in connections {
        let Some(entry) = kernel::get(&mut socket, original, zone)? else { continue };
        let status = attribute(&entry, kernel::CTA_STATUS).and_then(<[u8]>::first_chunk);
        if status.is_some_and(|&status| u32::from_be_bytes(status) & IPS_SEEN_REPLY == 0) {
            kernel::delete(&mut socket, original, zone)?;
        }
    }
    Ok(())
}
