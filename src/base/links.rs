//! The host's own interfaces.

use std::net::IpAddr;

use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{LinkAddr, SockaddrStorage};

pub fn link_address(interface: &str) -> nix::Result<Option<LinkAddr>> {
    let mut links = nix::ifaddrs::getifaddrs()?.filter(|link| link.interface_name == interface);
    Ok(links.find_map(|link| link.address?.as_link_addr().copied()))
}

/// The subnets of the interfaces on which neighbours are resolved, each with its interface.
pub fn host_subnets() -> nix::Result<Vec<(IpNet, String)>> {
    let ip = |socket: SockaddrStorage| {
        let v4 = socket.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        v4.or(socket.as_sockaddr_in6().map(|it| it.ip().into()))
    };
    let without_neighbours = InterfaceFlags::IFF_LOOPBACK | InterfaceFlags::IFF_NOARP;
    let links = nix::ifaddrs::getifaddrs()?.filter(|it| !it.flags.intersects(without_neighbours));
    let subnets = links.filter_map(|link| {
        Some((
            IpNet::with_netmask(ip(link.address?)?, ip(link.netmask?)?).ok()?,
            link.interface_name,
        ))
    });
    Ok(subnets.collect())
}
