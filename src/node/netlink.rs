//! The kernel's notifications.

use std::io;
use std::os::fd::AsRawFd;

use nix::libc;
use nix::sys::socket::{NetlinkAddr, bind};
use socket2::{Socket, Type};

/// A socket that hears these multicast groups, and never blocks.
pub fn subscribe(protocol: libc::c_int, groups: &[u32]) -> io::Result<Socket> {
    let socket =
        Socket::new(libc::AF_NETLINK.into(), Type::RAW.nonblocking(), Some(protocol.into()))?;
    let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, mask))?;
    Ok(socket)
}
