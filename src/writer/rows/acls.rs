//! Enforces `loadBalancerSourceRanges` with ACLs, on the way in from pods and from outside.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use compact_str::format_compact;
use ipnet::IpNet;
use itertools::Itertools;

use super::groups::Groups;
use crate::nbdb::diff::{Attached, ROLE_KEY};
use crate::nbdb::models::Acl;
use crate::services::Restricted;
use crate::topology::stored::{SOURCE_RANGE_PRIORITY, service_owner};
use crate::util::Name;
use crate::util::net::{Destination, Family, Protocol, complement};

const SOURCE_RANGES_PURPOSE: &str = "drop";

pub fn is_for_source_ranges(acl: &Acl) -> bool {
    acl.external_ids.get(ROLE_KEY).is_some_and(|role| role.starts_with(SOURCE_RANGES_PURPOSE))
}

/// The ACLs that drop the clients outside the allowed ranges, one for each address and protocol.
///
/// The ACLs only drop, since an `allow` would let through what a lower ACL of ovnkube's drops. They list
/// the barred subnets, since OVN makes a thousand times the flows of a match with `!=`.
pub fn for_source_ranges(
    service: &Name,
    restricted: impl IntoIterator<Item = Restricted>,
    groups: &Groups,
) -> Vec<Attached<Acl>> {
    let mut by_address = BTreeMap::<_, (_, BTreeSet<u16>)>::new();
    for (Destination { socket, protocol }, sources) in restricted {
        let (_, ports) =
            by_address.entry((socket.ip(), protocol)).or_insert((sources, BTreeSet::new()));
        ports.insert(socket.port());
    }
    let rows = by_address.iter().map(|(&key, (sources, ports))| {
        drop_acl(service, SOURCE_RANGES_PURPOSE, key, ports, sources)
    });
    attached(rows, groups)
}

/// The ACLs that drop every client of the restricted ports that a Service has given up.
pub fn for_freed_ports(
    service: &Name,
    freed: &BTreeSet<Destination>,
    groups: &Groups,
) -> Vec<Attached<Acl>> {
    let mut by_address = BTreeMap::<_, BTreeSet<u16>>::new();
    for Destination { socket, protocol } in freed {
        by_address.entry((socket.ip(), *protocol)).or_default().insert(socket.port());
    }
    let rows = by_address.iter().map(|(&key, ports)| drop_acl(service, "freed", key, ports, &[]));
    attached(rows, groups)
}

fn drop_acl(
    service: &Name,
    purpose: &str,
    (address, protocol): (IpAddr, Protocol),
    ports: &BTreeSet<u16>,
    allowed: &[IpNet],
) -> Acl {
    let family = Family::of(address);
    let ip = family.version();
    let protocol = protocol.keyword();
    let ports = ports.iter().join(", ");
    let mut condition = format_compact!("ip{ip}.dst == {address} && {protocol}.dst == {{{ports}}}");
    if !allowed.is_empty() {
        let barred = complement(family.everything(), allowed).iter().join(", ");
        condition += &format!(" && ip{ip}.src == {{{barred}}}");
    }
    let role = format!("{purpose}_{protocol}_{address}");
    Acl {
        priority: SOURCE_RANGE_PRIORITY,
        direction: "from-lport".into(),
        condition,
        action: "drop".into(),
        external_ids: service_owner(service).external_ids().with(ROLE_KEY, &role),
        ..Default::default()
    }
}

fn attached(rows: impl Iterator<Item = Acl>, groups: &Groups) -> Vec<Attached<Acl>> {
    if groups.source_ranges.is_none() {
        return Vec::new();
    }
    rows.map(|row| Attached { row, to: groups.service_acl_columns() }).collect()
}

/// The ports that an ACL of ours restricts. They are the first set in its match.
pub fn destinations_of(acl: &Acl) -> Option<Vec<Destination>> {
    let address = address_of(acl)?;
    // `drop_acl` spells the role as PURPOSE_PROTOCOL_ADDRESS.
    let role = acl.external_ids.get(ROLE_KEY)?;
    let (_, protocol, _) = role.split('_').collect_tuple()?;
    let protocol = Protocol::from_keyword(Some(protocol));
    let ports = acl.condition.split(['{', '}']).nth(1)?.split(", ");
    let at = |port| Destination { socket: SocketAddr::new(address, port), protocol };
    Some(ports.filter_map(|port| port.parse().ok()).map(at).collect())
}

/// The address that an ACL of ours restricts.
pub fn address_of(acl: &Acl) -> Option<IpAddr> {
    acl.external_ids.get(ROLE_KEY)?.rsplit('_').next()?.parse().ok()
}
