//! The ACLs that narrow a VIP without a port to its port ranges, and to its source ranges.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::groups::Groups;
use crate::nbdb::diff::{Attached, ROLE_KEY};
use crate::nbdb::models::Acl;
use crate::services::{GrantedRanges, Model};
use crate::topology::stored::{SOURCE_RANGE_PRIORITY, service_owner};
use crate::util::Name;
use crate::util::net::{Family, complement};

/// An `allow` ends the search, so the pair is beneath every other ACL. It takes a third of the flows that one ACL
/// for the closed ports would.
const OPEN_PRIORITY: i64 = 2;
const CLOSED_PRIORITY: i64 = OPEN_PRIORITY - 1;

const ROLE_PREFIX: &str = "ranges-";

pub fn is_for_ranges(acl: &Acl) -> bool {
    acl.external_ids.get(ROLE_KEY).is_some_and(|role| role.starts_with(ROLE_PREFIX))
}

pub fn render(model: &Model, groups: &Groups) -> Vec<Attached<Acl>> {
    let ranged = model.frontends.iter().filter_map(|served| {
        Some((
            served.frontend.address?,
            served.ranges.as_deref()?,
            served.allowed_sources.as_deref(),
        ))
    });
    for_addresses(model.name, ranged, groups)
}

/// Each address comes with its ranges, and with the only clients that may use them if there are such.
pub fn for_addresses<'a>(
    service: &Name,
    ranged: impl Iterator<Item = (IpAddr, &'a GrantedRanges, Option<&'a [IpNet]>)>,
    groups: &Groups,
) -> Vec<Attached<Acl>> {
    if groups.source_ranges.is_none() {
        return Vec::new();
    }
    let mut rows = Vec::new();
    // A frozen Service's ACLs are known by the address at the end of their role (see `acls::address_of`).
    let mut add =
        |purpose: &str, address: IpAddr, priority: i64, action: &str, condition: String| {
            let role = format!("{ROLE_PREFIX}{purpose}_{address}");
            let row = Acl {
                priority,
                direction: "from-lport".into(),
                condition: condition.into(),
                action: action.into(),
                external_ids: service_owner(service).external_ids().with(ROLE_KEY, &role),
                ..Acl::default()
            };
            rows.push(Attached { row, to: groups.service_acl_columns() });
        };
    for (address, ranges, allowed_sources) in ranged {
        let family = Family::of(address);
        let ip = family.version();
        let to_address = format!("ip{ip}.dst == {address}");
        if ranges.leaves_ports_closed() {
            // ICMP errors have no port, and an ACL sees none in a fragment. The host steers only the fragments for open
            // ports, and conntrack has reassembled all others.
            let open = format!(
                "{to_address} && ({} || icmp{ip} || ip.is_frag)",
                ranges.open.ovn_match("dst")
            );
            add("open", address, OPEN_PRIORITY, "allow", open);
            add("closed", address, CLOSED_PRIORITY, "drop", to_address.clone());
        }
        if let Some(allowed) = allowed_sources {
            let barred = complement(family.everything(), allowed).iter().join(", ");
            let ports = ranges.served.ovn_match("dst");
            let condition = format!("{to_address} && ({ports}) && ip{ip}.src == {{{barred}}}");
            add("barred", address, SOURCE_RANGE_PRIORITY, "drop", condition);
        }
    }
    rows
}
