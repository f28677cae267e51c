//! Reads a trapped frame, and gives it back the form in which it entered the bridge.

use std::net::IpAddr;

use etherparse::{
    Ethernet2Header, IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header,
    LaxNetSlice, LaxSlicedPacket, TransportSlice, ether_type,
};

/// The payload of each fragment. With its headers it fits the least MTU that IPv6 allows.
const FRAGMENT_BYTES: usize = 1_232;

#[derive(Debug, PartialEq)]
pub struct Headers {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub tcp_port: Option<u16>,
}

pub fn headers(frame: &[u8]) -> Option<Headers> {
    let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
    let (source, destination) = match packet.net? {
        LaxNetSlice::Ipv4(ip) => (ip.header().source().into(), ip.header().destination().into()),
        LaxNetSlice::Ipv6(ip) => (ip.header().source().into(), ip.header().destination().into()),
        LaxNetSlice::Arp(_) => return None,
    };
    let tcp_port = match packet.transport {
        Some(TransportSlice::Tcp(tcp)) => Some(tcp.destination_port()),
        _ => None,
    };
    Some(Headers { source, destination, tcp_port })
}

/// Cuts a UDP datagram that is larger than `mtu` into fragments, and gives any other frame as it is.
///
/// The kernel's conntrack joins fragments before a trap sees them. It would cut them up again on their way out,
/// but a packet-out does not tell it so.
pub fn fit_to_mtu(frame: &[u8], mtu: usize) -> Vec<Vec<u8>> {
    if frame.len() > Ethernet2Header::LEN + mtu
        && let Some(fragments) = fragments(frame)
    {
        return fragments;
    }
    vec![frame.to_vec()]
}

fn fragments(frame: &[u8]) -> Option<Vec<Vec<u8>>> {
    let (ethernet, packet) = Ethernet2Header::from_slice(frame).ok()?;
    let packets = match ethernet.ether_type {
        ether_type::IPV4 => ipv4_fragments(packet)?,
        ether_type::IPV6 => ipv6_fragments(packet)?,
        _ => return None,
    };
    Some(packets.iter().map(|packet| [&ethernet.to_bytes()[..], packet].concat()).collect())
}

fn ipv4_fragments(packet: &[u8]) -> Option<Vec<Vec<u8>>> {
    let (mut header, payload) = Ipv4Header::from_slice(packet).ok()?;
    if header.protocol != IpNumber::UDP || header.dont_fragment || header.is_fragmenting_payload() {
        return None;
    }
    let mut fragments = Vec::new();
    for Piece { offset, has_more, bytes } in pieces(payload)? {
        header.fragment_offset = offset;
        header.more_fragments = has_more;
        header.set_payload_len(bytes.len()).ok()?;
        header.header_checksum = header.calc_header_checksum();
        fragments.push([&header.to_bytes()[..], bytes].concat());
    }
    Some(fragments)
}

fn ipv6_fragments(packet: &[u8]) -> Option<Vec<Vec<u8>>> {
    let (mut header, payload) = Ipv6Header::from_slice(packet).ok()?;
    if header.next_header != IpNumber::UDP {
        return None;
    }
    header.next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
    let id = fastrand::u32(..);
    let mut fragments = Vec::new();
    for Piece { offset, has_more, bytes } in pieces(payload)? {
        let extension = Ipv6FragmentHeader::new(IpNumber::UDP, offset, has_more, id);
        header.set_payload_length(Ipv6FragmentHeader::LEN + bytes.len()).ok()?;
        fragments.push([&header.to_bytes()[..], &extension.to_bytes(), bytes].concat());
    }
    Some(fragments)
}

/// One fragment's part of a payload.
struct Piece<'a> {
    offset: IpFragOffset,
    has_more: bool,
    bytes: &'a [u8],
}

fn pieces(payload: &[u8]) -> Option<Vec<Piece<'_>>> {
    let mut pieces = Vec::new();
    for (index, bytes) in payload.chunks(FRAGMENT_BYTES).enumerate() {
        let start = index * FRAGMENT_BYTES;
        let offset = IpFragOffset::try_new(u16::try_from(start / 8).ok()?).ok()?;
        pieces.push(Piece { offset, has_more: start + bytes.len() < payload.len(), bytes });
    }
    Some(pieces)
}

/// Puts back the 802.1Q tag that OVN takes off a frame from the gateway bridge.
pub fn with_vlan(frame: &[u8], vlan: u16) -> Vec<u8> {
    const MAC_ADDRESS_BYTES: usize = 12;
    let (addresses, rest) = frame.split_at(MAC_ADDRESS_BYTES.min(frame.len()));
    [addresses, &ether_type::VLAN_TAGGED_FRAME.0.to_be_bytes(), &vlan.to_be_bytes(), rest].concat()
}

#[cfg(test)]
mod tests {
    use etherparse::defrag::IpDefragPool;
    use etherparse::{IpHeaders, PacketBuilder, SlicedPacket};
    use proptest::prelude::*;

    use super::*;

    fn datagram(ip: IpHeaders, bytes: usize) -> Vec<u8> {
        let payload: Vec<u8> = (0..bytes).map(|at| at as u8).collect();
        let mut frame = Vec::new();
        PacketBuilder::ethernet2([2; 6], [4; 6])
            .ip(ip)
            .udp(5000, 80)
            .write(&mut frame, &payload)
            .unwrap();
        frame
    }

    fn ipv4(dont_fragment: bool) -> IpHeaders {
        IpHeaders::Ipv4(Ipv4Header { dont_fragment, ..Ipv4Header::default() }, Default::default())
    }

    fn ipv6() -> IpHeaders {
        IpHeaders::Ipv6(Ipv6Header::default(), Default::default())
    }

    #[test]
    fn a_datagram_over_the_mtu_becomes_fragments_that_join_again() {
        for ip in [ipv4(false), ipv6()] {
            let whole = datagram(ip, 4_000);
            let fragments = fit_to_mtu(&whole, 1_280);
            assert!(
                fragments.iter().all(|fragment| fragment.len() <= Ethernet2Header::LEN + 1_280)
            );
            let mut pool = IpDefragPool::<(), ()>::new();
            let joined = fragments.iter().find_map(|fragment| {
                pool.process_sliced_packet(&SlicedPacket::from_ethernet(fragment).unwrap(), (), ())
                    .unwrap()
            });
            assert_eq!(joined.unwrap().payload, whole[whole.len() - 4_008..]);
        }
    }

    #[test]
    fn a_datagram_that_fits_or_may_not_be_cut_stays_whole() {
        for whole in
            [datagram(ipv4(false), 1_372), datagram(ipv6(), 1_352), datagram(ipv4(true), 1_450)]
        {
            assert_eq!(fit_to_mtu(&whole, 1_400), [whole]);
        }
    }

    proptest! {
        #[test]
        fn a_damaged_frame_is_never_lost_and_causes_no_panic(at in 0..70_usize, byte: u8, is_ipv6: bool, length in 0..3_000_usize) {
            let mut frame = datagram(if is_ipv6 { ipv6() } else { ipv4(false) }, 3_000);
            frame[at] = byte;
            frame.truncate(length);
            headers(&frame);
            prop_assert_eq!(with_vlan(&frame, 100).len(), length + 4);
            prop_assert!(!fit_to_mtu(&frame, 1_280).is_empty());
        }
    }
}
