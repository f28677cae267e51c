//! ARP (RFC 826) and neighbour discovery (RFC 4861), as whole Ethernet frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::icmpv6::{self, Icmpv6PayloadSlice, NdpOptionSlice, NeighborAdvertisementHeader};
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, EtherType, Icmpv6Type, IpNumber, LinkSlice, NetSlice,
    PacketBuilder, SlicedPacket, TransportSlice,
};

use crate::util::net::Mac;

pub const ARP: u16 = EtherType::ARP.0;
pub const IPV6: u16 = EtherType::IPV6.0;
pub const ICMPV6: u8 = IpNumber::IPV6_ICMP.0;
pub const SOLICITATION: u8 = icmpv6::TYPE_NEIGHBOR_SOLICITATION;
pub const ADVERTISEMENT: u8 = icmpv6::TYPE_NEIGHBOR_ADVERTISEMENT;

/// A whole Ethernet frame. Neighbour discovery can have long options, and a frame that is cut does not parse.
pub const MAX_FRAME_BYTES: usize = 1514;

const BROADCAST: Mac = [0xff; 6];
const ALL_NODES: (Mac, Ipv6Addr) =
    ([0x33, 0x33, 0, 0, 0, 1], Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));
/// Neighbour discovery with any other hop limit has crossed a router, and is ignored.
const HOP_LIMIT: u8 = 255;
/// The type and the length of the options that have the asker's MAC, and the advertised one.
const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

/// A frame that asks for an address, or tells where one is.
enum Message {
    Arp(ArpEthIpv4Packet),
    Solicitation { source: Ipv6Addr, target: Ipv6Addr },
    Advertisement { target: Ipv6Addr, target_mac: Option<Mac> },
}

/// Parses a frame into its source MAC and its message.
fn parse(frame: &[u8]) -> Option<(Mac, Message)> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let LinkSlice::Ethernet2(ethernet) = packet.link? else { return None };
    // A frame with a VLAN tag is for another interface.
    if !packet.link_exts.is_empty() {
        return None;
    }
    let message = match (packet.net?, packet.transport) {
        (NetSlice::Arp(arp), _) => Message::Arp(arp.to_packet().try_eth_ipv4().ok()?),
        (NetSlice::Ipv6(ip), Some(TransportSlice::Icmpv6(icmp)))
            if ip.header().hop_limit() == HOP_LIMIT =>
        {
            parse_discovery(ip.header().source_addr(), icmp.payload_slice().ok()?)?
        }
        _ => return None,
    };
    Some((ethernet.source(), message))
}

fn parse_discovery(source: Ipv6Addr, payload: Icmpv6PayloadSlice) -> Option<Message> {
    match payload {
        Icmpv6PayloadSlice::NeighborSolicitation(solicitation) => {
            Some(Message::Solicitation { source, target: solicitation.target_address() })
        }
        Icmpv6PayloadSlice::NeighborAdvertisement(advertisement) => {
            let mut options = advertisement.options_iterator().map_while(Result::ok);
            let target_mac = options.find_map(|option| match option {
                NdpOptionSlice::TargetLinkLayerAddress(mac) => {
                    mac.link_layer_address().try_into().ok()
                }
                _ => None,
            });
            Some(Message::Advertisement { target: advertisement.target_address(), target_mac })
        }
        _ => None,
    }
}

/// The answer to a frame from the interface `own`, if it asks for an address that `mac_of` has a MAC for.
///
/// The answer's source is always `own`. With another node's MAC there, the switch would send that node's traffic here.
pub fn answer(
    frame: &[u8],
    own: Mac,
    mac_of: impl FnOnce(IpAddr) -> Option<Mac>,
) -> Option<Vec<u8>> {
    let (asker, message) = parse(frame)?;
    match message {
        Message::Arp(request) => {
            let is_gratuitous = request.sender_ipv4 == request.target_ipv4;
            if request.operation != ArpOperation::REQUEST || is_gratuitous {
                return None;
            }
            let reply = ArpEthIpv4Packet {
                operation: ArpOperation::REPLY,
                sender_mac: mac_of(request.target_ipv4.into())?,
                sender_ipv4: request.target_ipv4,
                target_mac: asker,
                target_ipv4: request.sender_ipv4,
            };
            Some(arp_frame(own, &reply))
        }
        Message::Solicitation { source, target } => {
            // Duplicate address detection has no address to answer to.
            let to = if source.is_unspecified() { ALL_NODES } else { (asker, source) };
            Some(advertisement_frame(own, target, mac_of(target.into())?, to))
        }
        Message::Advertisement { .. } => None,
    }
}

/// The address that a frame says is at some MAC, and that MAC.
pub fn announced_address(frame: &[u8]) -> Option<(IpAddr, Mac)> {
    let (sender, message) = parse(frame)?;
    match message {
        Message::Arp(arp) => Some((arp.sender_ipv4.into(), arp.sender_mac)),
        Message::Advertisement { target, target_mac } => {
            Some((target.into(), target_mac.unwrap_or(sender)))
        }
        Message::Solicitation { .. } => None,
    }
}

/// Asks where `target` is. The question goes to all, unless it is `known_at` some MAC. Returns `None` if the two
/// addresses are of different families.
pub fn question(
    own: Mac,
    source: IpAddr,
    target: IpAddr,
    known_at: Option<Mac>,
) -> Option<Vec<u8>> {
    match (source, target) {
        (IpAddr::V4(source), IpAddr::V4(target)) => {
            Some(arp_request(own, source, target, known_at.unwrap_or(BROADCAST)))
        }
        (IpAddr::V6(source), IpAddr::V6(target)) => {
            let group = solicited_node(target);
            let [.., a, b, c, d] = group.octets();
            let (to_mac, to_address) = match known_at {
                Some(mac) => (mac, target),
                None => ([0x33, 0x33, a, b, c, d], group),
            };
            let builder = PacketBuilder::ethernet2(own, to_mac)
                .ipv6(source.octets(), to_address.octets(), HOP_LIMIT)
                .icmpv6(Icmpv6Type::NeighborSolicitation);
            let payload = [&target.octets()[..], &SOURCE_MAC_OPTION, &own].concat();
            let mut frame = Vec::new();
            builder.write_to_vec(&mut frame, &payload).expect("a solicitation fits a packet");
            Some(frame)
        }
        _ => None,
    }
}

/// A request for an address, as a neighbour would send it.
#[cfg(test)]
pub fn request(asker: Mac, address: Ipv4Addr) -> Vec<u8> {
    arp_request(asker, Ipv4Addr::new(192, 0, 2, 254), address, BROADCAST)
}

/// A gratuitous ARP or an unsolicited advertisement.
pub fn announcement(own: Mac, address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => arp_request(own, address, address, BROADCAST),
        IpAddr::V6(address) => advertisement_frame(own, address, own, ALL_NODES),
    }
}

/// The multicast group to which solicitations for an address go.
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    let last_three_bytes = address.to_bits() & 0xff_ffff;
    Ipv6Addr::from_bits(prefix.to_bits() | last_three_bytes)
}

fn arp_request(own: Mac, sender: Ipv4Addr, target: Ipv4Addr, to: Mac) -> Vec<u8> {
    let request = ArpEthIpv4Packet {
        operation: ArpOperation::REQUEST,
        sender_mac: own,
        sender_ipv4: sender.octets(),
        target_mac: to,
        target_ipv4: target.octets(),
    };
    arp_frame(own, &request)
}

fn arp_frame(own: Mac, packet: &ArpEthIpv4Packet) -> Vec<u8> {
    let builder = PacketBuilder::ethernet2(own, packet.target_mac).arp(packet.to_arp_packet());
    let mut frame = Vec::new();
    builder.write_to_vec(&mut frame).expect("an ARP packet has no length to exceed");
    frame
}

/// A neighbour advertisement that says that `target` is at `target_mac`.
fn advertisement_frame(
    own: Mac,
    target: Ipv6Addr,
    target_mac: Mac,
    to: (Mac, Ipv6Addr),
) -> Vec<u8> {
    let (to_mac, to_address) = to;
    let flags =
        NeighborAdvertisementHeader { router: false, solicited: to != ALL_NODES, r#override: true };
    let builder = PacketBuilder::ethernet2(own, to_mac)
        .ipv6(target.octets(), to_address.octets(), HOP_LIMIT)
        .icmpv6(Icmpv6Type::NeighborAdvertisement(flags));
    let payload = [&target.octets()[..], &TARGET_MAC_OPTION, &target_mac].concat();
    let mut frame = Vec::new();
    builder.write_to_vec(&mut frame, &payload).expect("an advertisement fits a packet");
    frame
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_announcement_is_read_back() {
        for address in ["192.0.2.100", "2001:db8::100"].map(crate::testing::ip) {
            assert_eq!(announced_address(&announcement([4; 6], address)), Some((address, [4; 6])));
        }
    }

    #[test]
    fn only_a_whole_request_for_an_own_address_is_answered() {
        let (own, asker, address) = ([2; 6], [4; 6], Ipv4Addr::new(192, 0, 2, 100));
        let request = request(asker, address);
        let reply = [
            &asker[..],
            &own,
            &[8, 6, 0, 1, 8, 0, 6, 4, 0, 2],
            &own,
            &address.octets(),
            &asker,
            &[192, 0, 2, 254],
        ];
        let mac_of = |target| (target == address).then_some(own);
        assert_eq!(answer(&request, own, mac_of), Some(reply.concat()));
        assert_eq!(answer(&request, own, |_| None), None);
        assert_eq!(answer(&announcement(asker, address.into()), own, |_| Some(own)), None);
        assert!(
            (0..request.len()).all(|cut| answer(&request[..cut], own, |_| Some(own)).is_none())
        );
    }
}
