//! The host's own interfaces.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{LinkAddr, SockaddrStorage};
use socket2::{Domain, SockFilter, Socket, Type};

use super::frames::{ADVERTISEMENT, ICMPV6, IPV6, MAX_FRAME_BYTES, SOLICITATION};
use super::net::Mac;

pub fn link_address(interface: &str) -> nix::Result<Option<LinkAddr>> {
    let mut links = nix::ifaddrs::getifaddrs()?.filter(|link| link.interface_name == interface);
    Ok(links.find_map(|link| link.address?.as_link_addr().copied()))
}

pub fn host_macs() -> nix::Result<HashSet<Mac>> {
    let links = nix::ifaddrs::getifaddrs()?;
    Ok(links.filter_map(|link| link.address?.as_link_addr()?.addr()).collect())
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

/// A socket for the ARP or the neighbour discovery of one interface, as whole frames.
pub fn packet_socket(link: LinkAddr, ether_type: u16) -> io::Result<Socket> {
    let protocol = i32::from(ether_type.to_be());
    let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol.into()))?;
    nix::sys::socket::bind(socket.as_raw_fd(), &link)?;
    if ether_type == IPV6 {
        socket.attach_filter(&neighbour_discovery_only())?;
    }
    Ok(socket)
}

/// A classic BPF program, which spares the node agent all other IPv6 traffic.
fn neighbour_discovery_only() -> [SockFilter; 7] {
    // These are the opcodes `BPF_LD | BPF_B | BPF_ABS`, `BPF_JMP | BPF_JEQ | BPF_K` and `BPF_RET | BPF_K`.
    const LOAD_BYTE: u16 = 0x30;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    // The offsets count from the start of the Ethernet frame.
    const NEXT_HEADER_OFFSET: u32 = 20;
    const ICMP_TYPE_OFFSET: u32 = 54;

    let load_byte = |offset| SockFilter::new(LOAD_BYTE, 0, 0, offset);
    let skip_unless = |value: u8, skip| SockFilter::new(JUMP_IF_EQUAL, 0, skip, value.into());
    let skip_if = |value: u8, skip| SockFilter::new(JUMP_IF_EQUAL, skip, 0, value.into());
    let keep_bytes = |count| SockFilter::new(RETURN, 0, 0, count);
    [
        load_byte(NEXT_HEADER_OFFSET),
        skip_unless(ICMPV6, 4),
        load_byte(ICMP_TYPE_OFFSET),
        skip_if(ADVERTISEMENT, 1),
        skip_unless(SOLICITATION, 1),
        keep_bytes(MAX_FRAME_BYTES as u32),
        keep_bytes(0),
    ]
}

/// The address from which this host would send to a destination.
pub fn source_towards(destination: SocketAddr) -> io::Result<IpAddr> {
    let route = UdpSocket::from(Socket::new(Domain::for_address(destination), Type::DGRAM, None)?);
    route.connect(destination)?;
    Ok(route.local_addr()?.ip())
}
