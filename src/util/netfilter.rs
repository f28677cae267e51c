//! Requests to netfilter over netlink, for the work that would take `nft` or `conntrack` a process or a dump each.

use std::io;
use std::time::Duration;

use nix::libc;
use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_REQUEST, NetlinkBuffer, NlasIterator,
};
use socket2::{Socket, Type};

const NETLINK_HEADER_BYTES: usize = 16;
/// The size of `struct nfgenmsg`, which has the protocol family and comes before the attributes.
pub const FAMILY_HEADER_BYTES: usize = 4;
/// The kernel answers at once, so this only keeps a mistake from hanging the agent.
const TIMEOUT: Duration = Duration::from_secs(1);

pub fn socket() -> io::Result<Socket> {
    let socket =
        Socket::new(libc::AF_NETLINK.into(), Type::RAW, Some(libc::NETLINK_NETFILTER.into()))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    Ok(socket)
}

pub fn request(kind: u16, flags: u16, family: libc::c_int, attributes: &[DefaultNla]) -> Vec<u8> {
    let length = NETLINK_HEADER_BYTES + FAMILY_HEADER_BYTES + attributes.buffer_len();
    let mut request = vec![0; length];
    let mut message = NetlinkBuffer::new(&mut request);
    message.set_length(length as u32);
    message.set_message_type(kind);
    message.set_flags(NLM_F_REQUEST | flags);
    message.payload_mut()[0] = family as u8;
    attributes.emit(&mut message.payload_mut()[FAMILY_HEADER_BYTES..]);
    request
}

pub fn nested(kind: u16, attributes: &[DefaultNla]) -> DefaultNla {
    let mut value = vec![0; attributes.buffer_len()];
    attributes.emit(&mut value);
    DefaultNla::new(kind | NLA_F_NESTED, value)
}

pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes_in(attributes).find(|&(found, _)| found == kind).map(|(_, value)| value)
}

/// The type and the value of each attribute.
pub fn attributes_in(attributes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(attributes).map_while(Result::ok).map(|attribute| {
        let kind = attribute.kind();
        let length = usize::from(attribute.length());
        (kind, &attribute.into_inner()[4..length])
    })
}

/// The outcome in the payload of an `NLMSG_ERROR` or an `NLMSG_DONE`. It is `Ok(false)` if the object does not exist.
pub fn has_found(payload: &[u8]) -> io::Result<bool> {
    match -payload.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
        0 => Ok(true),
        libc::ENOENT => Ok(false),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}
