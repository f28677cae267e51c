//! The addresses that ovn-kubernetes reserves in its subnets.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpAdd, IpNet};

use crate::util::net::{Family, host_in};

/// The first addresses of the masquerade subnets that ovn-kubernetes uses unless `--gateway-v4-masquerade-subnet`
/// and its IPv6 twin are set. They count where a Node has no annotation that names others.
const DEFAULT_IPV4_MASQUERADE_SUBNET: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 0);
const DEFAULT_IPV6_MASQUERADE_SUBNET: Ipv6Addr = Ipv6Addr::new(0xfd69, 0, 0, 0, 0, 0, 0, 0);

// These are the addresses' offsets from the start of their subnet.
const MANAGEMENT_OFFSET: u32 = 2;
const HOST_MASQUERADE_OFFSET: u8 = 2;
const LOCAL_MASQUERADE_OFFSET: u8 = 3;
const NEXT_HOP_OFFSET: u8 = 4;
const HAIRPIN_OFFSET: u8 = 5;

/// A node's own address on its switch (`GetNodeManagementIfAddr`).
pub fn management_address(pod_subnets: &[IpNet], family: Family) -> Option<IpAddr> {
    host_in(pod_subnets, family, MANAGEMENT_OFFSET)
}

/// The address under which a gateway router reaches its own node (`V4HostMasqueradeIP`).
pub fn host_masquerade_address(masquerade_subnets: &[IpNet], family: Family) -> IpAddr {
    masquerade_address(masquerade_subnets, family, HOST_MASQUERADE_OFFSET)
}

/// The address that a host routes to a user-defined network's switch, where no pod has it
/// (`V4HostETPLocalMasqueradeIP`).
pub fn local_masquerade_address(masquerade_subnets: &[IpNet], family: Family) -> IpAddr {
    masquerade_address(masquerade_subnets, family, LOCAL_MASQUERADE_OFFSET)
}

/// The next hop of a host's route for the cluster IPs (`V4DummyNextHopMasqueradeIP`).
pub fn service_next_hop(masquerade_subnets: &[IpNet], family: Family) -> IpAddr {
    masquerade_address(masquerade_subnets, family, NEXT_HOP_OFFSET)
}

/// The source of traffic that a pod sends to itself through a Service, which NetworkPolicy allows
/// (`V4OVNServiceHairpinMasqueradeIP`).
pub fn hairpin_address(masquerade_subnets: &[IpNet], family: Family) -> IpAddr {
    masquerade_address(masquerade_subnets, family, HAIRPIN_OFFSET)
}

/// Whether the gateway bridge gives this source to a host's packets, on the default network or on another.
pub fn is_masquerade_address(masquerade_subnets: &[IpNet], address: IpAddr) -> bool {
    masquerade_subnets.iter().any(|subnet| subnet.contains(&address))
        || address == host_masquerade_address(masquerade_subnets, Family::of(address))
}

fn masquerade_address(masquerade_subnets: &[IpNet], family: Family, offset: u8) -> IpAddr {
    host_in(masquerade_subnets, family, offset.into()).unwrap_or_else(|| match family {
        Family::IPv4 => DEFAULT_IPV4_MASQUERADE_SUBNET.saturating_add(u32::from(offset)).into(),
        Family::IPv6 => DEFAULT_IPV6_MASQUERADE_SUBNET.saturating_add(u128::from(offset)).into(),
    })
}
