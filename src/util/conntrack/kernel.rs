//! Gets and deletes single TCP entries of the kernel's table, over netlink.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};

use nix::libc;
use rtnetlink::packet_core::{DefaultNla, NLM_F_ACK, NLMSG_ERROR, NetlinkBuffer};
use socket2::Socket;

use super::tables::Tuple;
use crate::util::net::Protocol;
use crate::util::netfilter::{self, FAMILY_HEADER_BYTES, nested};

// These are from `linux/netfilter/nfnetlink_conntrack.h`.
const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8) as u16 | 1;
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8) as u16 | 2;
const CTA_TUPLE_ORIG: u16 = 1;
pub const CTA_STATUS: u16 = 3;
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

const MAX_REPLY_BYTES: usize = 4096;

/// The attributes of an entry, if it exists.
pub fn get(socket: &mut Socket, original: Tuple, zone: u16) -> io::Result<Option<Vec<u8>>> {
    ask(socket, &request(original, zone, GET, 0))
}

/// An entry that does not exist is no error.
pub fn delete(socket: &mut Socket, original: Tuple, zone: u16) -> io::Result<()> {
    ask(socket, &request(original, zone, DELETE, NLM_F_ACK))?;
    Ok(())
}

fn request(original: Tuple, zone: u16, kind: u16, flags: u16) -> Vec<u8> {
    let Tuple { source, destination } = original;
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
    if zone != 0 {
        attributes.push(number(CTA_ZONE, zone));
    }
    netfilter::request(kind, flags, family, &attributes)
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
