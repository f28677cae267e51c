//! Addresses, families and protocols, as every layer above the database means them.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// An Ethernet address.
pub type Mac = [u8; 6];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Family {
    IPv4,
    IPv6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::IPv4, Self::IPv6];

    /// The subnet of all addresses: `0.0.0.0/0` or `::/0`.
    pub fn everything(self) -> IpNet {
        match self {
            Self::IPv4 => IpNet::V4(Default::default()),
            Self::IPv6 => IpNet::V6(Default::default()),
        }
    }

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::IPv4 } else { Self::IPv6 }
    }

    pub fn has(self, address: IpAddr) -> bool {
        Self::of(address) == self
    }

    /// The IP version, 4 or 6, as in OVN's `ip4` and `ip6`.
    pub fn version(self) -> u8 {
        match self {
            Self::IPv4 => 4,
            Self::IPv6 => 6,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "IPv{}", self.version())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// Reads the `protocol` of a load balancer's row, where an empty column means TCP.
    pub fn from_keyword(keyword: Option<&str>) -> Self {
        let named = Self::ALL.into_iter().find(|protocol| Some(protocol.keyword()) == keyword);
        named.unwrap_or(Self::Tcp)
    }

    /// The number in an IP header.
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.number() == number)
    }

    /// The name in OVN and nftables.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.keyword().to_uppercase())
    }
}

/// An address with a port, as a load balancer or a rule matches it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Destination {
    pub socket: SocketAddr,
    pub protocol: Protocol,
}

/// Reads an address as Kubernetes long did: leading zeros are decimal, and an IPv4-mapped address
/// is the IPv4 one.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Some(address.to_canonical());
    }
    // The standard parser refuses leading zeros, so the dotted IPv4 part at the end is rewritten without them.
    let (head, tail) = text.split_at(text.rfind(':').map_or(0, |colon| colon + 1));
    let octets: Option<Vec<u8>> = tail.split('.').map(decimal).collect();
    let tail = Ipv4Addr::from(<[u8; 4]>::try_from(octets?).ok()?);
    Some(format!("{head}{tail}").parse::<IpAddr>().ok()?.to_canonical())
}

/// Reads `address/length`, keeping the host bits.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.trim().split_once('/')?;
    IpNet::new(parse_address(address)?, decimal(length)?).ok()
}

fn decimal(text: &str) -> Option<u8> {
    // `parse` alone would accept a leading `+`.
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    text.parse().ok()
}

/// The address `steps` after `address`, if its family has one.
pub fn offset(address: IpAddr, steps: u32) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(v4) => Ipv4Addr::from(v4.to_bits().checked_add(steps)?).into(),
        IpAddr::V6(v6) => Ipv6Addr::from(v6.to_bits().checked_add(steps.into())?).into(),
    })
}

/// The address numbered `host` in the first of `subnets` that is of this family.
pub fn host_in(subnets: &[IpNet], family: Family, host: u32) -> Option<IpAddr> {
    let subnet = subnets.iter().find(|subnet| family.has(subnet.addr()))?;
    offset(subnet.network(), host)
}

/// The fewest subnets that cover what `whole` has and the `holes` do not.
pub fn complement(whole: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    if holes.iter().any(|hole| hole.contains(&whole)) {
        return Vec::new();
    }
    let inside: Vec<_> = holes.iter().copied().filter(|hole| whole.contains(hole)).collect();
    if inside.is_empty() {
        return vec![whole];
    }
    let halves = whole.subnets(whole.prefix_len() + 1).into_iter().flatten();
    halves.flat_map(|half| complement(half, &inside)).collect()
}

/// The smallest subnet with all addresses of a family.
pub fn covering_subnet(addresses: &BTreeSet<IpAddr>, family: Family) -> Option<IpNet> {
    let mut of_family = addresses.iter().copied().filter(|&address| family.has(address));
    let first = of_family.next()?;
    let last = of_family.next_back().unwrap_or(first);
    std::iter::successors(Some(IpNet::from(first)), IpNet::supernet)
        .find(|subnet| subnet.contains(&last))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_get_their_canonical_text() {
        for (text, canonical) in [
            ("fd00::10.0.0.34", Some("fd00::a00:22")),
            ("FD00:0::5", Some("fd00::5")),
            ("010.000.000.005", Some("10.0.0.5")),
            ("::ffff:010.0.0.1", Some("10.0.0.1")),
            ("10.0.0.256", None),
            ("10.0.0.+1", None),
            ("10.0.0", None),
            ("fe80::1%eth0", None),
            ("", None),
        ] {
            let shown = parse_address(text).map(|address| address.to_string());
            assert_eq!(shown.as_deref(), canonical, "{text}");
        }
    }
}
