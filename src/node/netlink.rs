//! The kernel's notifications.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;

use nix::libc;
use nix::sys::socket::{NetlinkAddr, bind};
use socket2::{Socket, Type};

/// Tells whether something has changed, which spares listing it to look.
pub struct Notifications(Socket);

impl Notifications {
    pub fn subscribe(protocol: libc::c_int, groups: &[u32]) -> io::Result<Self> {
        subscribe(protocol, groups).map(Self)
    }

    pub fn is_quiet(&self) -> bool {
        (&self.0).read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

/// A socket that hears these multicast groups, and never blocks.
pub fn subscribe(protocol: libc::c_int, groups: &[u32]) -> io::Result<Socket> {
    let socket =
        Socket::new(libc::AF_NETLINK.into(), Type::RAW.nonblocking(), Some(protocol.into()))?;
    let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, mask))?;
    Ok(socket)
}
