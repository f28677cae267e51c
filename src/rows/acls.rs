//! Enforces `loadBalancerSourceRanges` with ACLs, on the way in from pods and from outside.

use std::collections::{BTreeMap, BTreeSet};

use std::net::IpAddr;

use compact_str::format_compact;
use itertools::Itertools;

use super::groups::Groups;
use super::work::service_owner;
use crate::base::Name;
use crate::base::net::complement;
use crate::nbdb::diff::{Attached, ROLE_KEY};
use crate::nbdb::models::Acl;
use crate::services::Restricted;
use crate::topology::stored::SOURCE_RANGE_PRIORITY;

/// The ACLs only drop, since an `allow` would let through what a lower ACL of ovnkube's drops. They list
/// the barred subnets, since OVN makes a thousand times the flows of a match with `!=`.
pub fn of<'a>(
    service: &Name,
    restricted: impl IntoIterator<Item = Restricted<'a>>,
    groups: &Groups,
) -> Vec<Attached<Acl>> {
    let Some(slot) = groups.acl_slot() else { return Vec::new() };
    let mut by_address = BTreeMap::<_, (_, BTreeSet<u16>)>::new();
    for (frontend, sources) in restricted {
        if let Some(address) = frontend.address {
            let key = (address, frontend.family, frontend.protocol());
            by_address.entry(key).or_insert((sources, BTreeSet::new())).1.insert(frontend.port);
        }
    }
    let mut acls = Vec::new();
    for ((address, family, protocol), (sources, ports)) in by_address {
        let ip = family.version();
        let protocol = protocol.keyword();
        let ports = ports.iter().join(", ");
        let mut condition =
            format_compact!("ip{ip}.dst == {address} && {protocol}.dst == {{{ports}}}");
        if !sources.is_empty() {
            let barred = complement(family.everything(), &sources).iter().join(", ");
            condition += &format!(" && ip{ip}.src == {{{barred}}}");
        }
        let role = format!("drop_{protocol}_{address}");
        let row = Acl {
            priority: SOURCE_RANGE_PRIORITY,
            direction: "from-lport".into(),
            condition,
            action: "drop".into(),
            external_ids: service_owner(service).external_ids().with(ROLE_KEY, &role),
            ..Default::default()
        };
        acls.push(Attached { row, to: vec![slot] });
    }
    acls
}

/// The address that an ACL of ours restricts.
pub fn address_of(acl: &Acl) -> Option<IpAddr> {
    acl.external_ids.get(ROLE_KEY)?.rsplit('_').next()?.parse().ok()
}
