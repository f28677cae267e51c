//! ARP and neighbour discovery, as whole Ethernet frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::base::net::Mac;

pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;
pub const ICMPV6: u8 = 58;
pub const SOLICITATION: u8 = 135;
pub const ADVERTISEMENT: u8 = 136;

/// Ethernet and IPv4, with their address lengths.
const ARP_KIND: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ALL_NODES: (Mac, Ipv6Addr) =
    ([0x33, 0x33, 0, 0, 0, 1], Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// The type and the length of the option that has an advertised MAC.
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

/// The answer to a frame from the interface `own`, if it asks for an address that `mac_of` has a MAC for.
pub fn answer(frame: &[u8], own: Mac, mac_of: impl Fn(IpAddr) -> Option<Mac>) -> Option<Vec<u8>> {
    let asker: Mac = at(frame, 6)?;
    let mut answer = match u16::from_be_bytes(at(frame, 12)?) {
        ARP if at(frame, 14)? == ARP_KIND && at(frame, 20)? == [0, 1] => {
            let from = Ipv4Addr::from(at::<4>(frame, 28)?);
            let target = Ipv4Addr::from(at::<4>(frame, 38)?);
            if from == target {
                return None;
            }
            arp(2, mac_of(target.into())?, target, asker, from)
        }
        IPV6 if at(frame, 20)? == [ICMPV6, 255] && at(frame, 54)? == [SOLICITATION, 0] => {
            let from = Ipv6Addr::from(at::<16>(frame, 22)?);
            let target = Ipv6Addr::from(at::<16>(frame, 62)?);
            let (to, flags) = if from.is_unspecified() {
                (ALL_NODES, OVERRIDE)
            } else {
                ((asker, from), SOLICITED | OVERRIDE)
            };
            advertisement(mac_of(target.into())?, target, to, flags)
        }
        _ => return None,
    };
    // With another node's MAC as the frame's source, the switch would send that node's traffic here.
    answer[6..12].copy_from_slice(&own);
    Some(answer)
}

/// The address that a frame says is at some MAC, and that MAC.
pub fn claim(frame: &[u8]) -> Option<(IpAddr, Mac)> {
    match u16::from_be_bytes(at(frame, 12)?) {
        ARP if at(frame, 14)? == ARP_KIND => Some((at::<4>(frame, 28)?.into(), at(frame, 22)?)),
        IPV6 if at(frame, 20)? == [ICMPV6, 255] && at(frame, 54)? == [ADVERTISEMENT, 0] => {
            let has_mac = at(frame, 78) == Some(TARGET_MAC_OPTION);
            Some((at::<16>(frame, 62)?.into(), at(frame, if has_mac { 80 } else { 6 })?))
        }
        _ => None,
    }
}

/// A request for an address, as a neighbour would send it.
#[cfg(test)]
pub fn request(asker: Mac, address: Ipv4Addr) -> Vec<u8> {
    arp(1, asker, Ipv4Addr::new(192, 0, 2, 254), [0xff; 6], address)
}

/// A gratuitous ARP or an unsolicited advertisement.
pub fn announcement(own: Mac, address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => arp(1, own, address, [0xff; 6], address),
        IpAddr::V6(address) => advertisement(own, address, ALL_NODES, OVERRIDE),
    }
}

/// The multicast group to which solicitations for an address go.
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(
        Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).to_bits() | address.to_bits() & 0xff_ffff,
    )
}

fn at<const N: usize>(frame: &[u8], offset: usize) -> Option<[u8; N]> {
    frame.get(offset..offset + N)?.try_into().ok()
}

fn arp(operation: u8, own: Mac, address: Ipv4Addr, to: Mac, to_address: Ipv4Addr) -> Vec<u8> {
    [
        &to[..],
        &own,
        &ARP.to_be_bytes(),
        &ARP_KIND,
        &[0, operation],
        &own,
        &address.octets(),
        &to,
        &to_address.octets(),
    ]
    .concat()
}

fn advertisement(
    own: Mac,
    address: Ipv6Addr,
    (to, to_address): (Mac, Ipv6Addr),
    flags: u8,
) -> Vec<u8> {
    let mut message = [
        &[ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0][..],
        &address.octets(),
        &TARGET_MAC_OPTION,
        &own,
    ]
    .concat();
    let (length, addresses) =
        (message.len() as u8, [address.octets(), to_address.octets()].concat());
    let covered = [&addresses[..], &[0, length, 0, ICMPV6], &message].concat();
    let sum: u32 =
        covered.as_chunks().0.iter().map(|&pair| u32::from(u16::from_be_bytes(pair))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    message[2..4].copy_from_slice(&(!((folded & 0xffff) + (folded >> 16)) as u16).to_be_bytes());
    [
        &to[..],
        &own,
        &IPV6.to_be_bytes(),
        &[0x60, 0, 0, 0, 0, length, ICMPV6, 255],
        &addresses,
        &message,
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_announcement_is_a_claim() {
        for address in ["192.0.2.100", "2001:db8::100"].map(crate::testing::ip) {
            assert_eq!(claim(&announcement([4; 6], address)), Some((address, [4; 6])));
        }
    }

    #[test]
    fn only_a_whole_request_for_an_own_address_is_answered() {
        let (own, asker, address) = ([2; 6], [4; 6], Ipv4Addr::new(192, 0, 2, 100));
        let request = request(asker, address);
        let wanted = arp(2, own, address, asker, Ipv4Addr::new(192, 0, 2, 254));
        assert_eq!(
            answer(&request, own, |target| (target == address).then_some(own)),
            Some(wanted)
        );
        assert_eq!(answer(&request, own, |_| None), None);
        assert_eq!(answer(&announcement(asker, address.into()), own, |_| Some(own)), None);
        assert!(
            (0..request.len()).all(|cut| answer(&request[..cut], own, |_| Some(own)).is_none())
        );
    }
}
