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
    let without_neighbours = InterfaceFlags::IFF_LOOPBACK | InterfaceFlags::IFF_NOARP;
    let mut subnets = Vec::new();
    for link in nix::ifaddrs::getifaddrs()? {
        if link.flags.intersects(without_neighbours) {
            continue;
        }
        let Some(address) = link.address.and_then(ip_address) else { continue };
        let Some(netmask) = link.netmask.and_then(ip_address) else { continue };
        if let Ok(subnet) = IpNet::with_netmask(address, netmask) {
            subnets.push((subnet, link.interface_name));
        }
    }
    Ok(subnets)
}

fn ip_address(socket: SockaddrStorage) -> Option<IpAddr> {
    if let Some(v4) = socket.as_sockaddr_in() {
        return Some(IpAddr::from(v4.ip()));
    }
    socket.as_sockaddr_in6().map(|v6| IpAddr::from(v6.ip()))
}

pub fn mtu_of(interface: &str) -> Option<u32> {
    std::fs::read_to_string(format!("/sys/class/net/{interface}/mtu")).ok()?.trim().parse().ok()
}
