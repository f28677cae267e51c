//! ARP and neighbour discovery, as whole Ethernet frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub type Mac = [u8; 6];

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

/// The answer to a frame, if it asks for an address that `is_ours`.
pub fn answer(frame: &[u8], own: Mac, is_ours: impl Fn(IpAddr) -> bool) -> Option<Vec<u8>> {
    let asker: Mac = at(frame, 6)?;
    match u16::from_be_bytes(at(frame, 12)?) {
        ARP if at(frame, 14)? == ARP_KIND && at(frame, 20)? == [0, 1] => {
            let (from, target) =
                (Ipv4Addr::from(at::<4>(frame, 28)?), Ipv4Addr::from(at::<4>(frame, 38)?));
            (from != target && is_ours(target.into())).then(|| arp(2, own, target, asker, from))
        }
        IPV6 if at(frame, 20)? == [ICMPV6, 255] && at(frame, 54)? == [SOLICITATION, 0] => {
            let (from, target) =
                (Ipv6Addr::from(at::<16>(frame, 22)?), Ipv6Addr::from(at::<16>(frame, 62)?));
            let (to, flags) = if from.is_unspecified() {
                (ALL_NODES, OVERRIDE)
            } else {
                ((asker, from), SOLICITED | OVERRIDE)
            };
            is_ours(target.into()).then(|| advertisement(own, target, to, flags))
        }
        _ => None,
    }
}

/// The address that a frame says is at another MAC than `own`.
pub fn claim(frame: &[u8], own: Mac) -> Option<IpAddr> {
    match u16::from_be_bytes(at(frame, 12)?) {
        _ if at(frame, 6)? == own => None,
        ARP if at(frame, 14)? == ARP_KIND => Some(at::<4>(frame, 28)?.into()),
        IPV6 if at(frame, 20)? == [ICMPV6, 255] && at(frame, 54)? == [ADVERTISEMENT, 0] => {
            Some(at::<16>(frame, 62)?.into())
        }
        _ => None,
    }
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
    let mut message =
        [&[ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0][..], &address.octets(), &[2, 1], &own].concat();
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
    fn another_nodes_announcement_is_a_claim() {
        for address in ["192.0.2.100", "2001:db8::100"].map(crate::testing::ip) {
            let frame = announcement([4; 6], address);
            assert_eq!([[2; 6], [4; 6]].map(|own| claim(&frame, own)), [Some(address), None]);
        }
    }

    #[test]
    fn only_a_whole_request_for_an_own_address_is_answered() {
        let (own, asker, address, from) =
            ([2; 6], [4; 6], Ipv4Addr::new(192, 0, 2, 100), Ipv4Addr::new(192, 0, 2, 1));
        let request = arp(1, asker, from, [0xff; 6], address);
        assert_eq!(
            answer(&request, own, |target| target == address),
            Some(arp(2, own, address, asker, from))
        );
        assert_eq!(answer(&request, own, |_| false), None);
        assert_eq!(answer(&announcement(asker, address.into()), own, |_| true), None);
        assert!((0..request.len()).all(|cut| answer(&request[..cut], own, |_| true).is_none()));
    }
}
