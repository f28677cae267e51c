//! Enforces `loadBalancerSourceRanges` with ACLs, on the way in from pods and from outside.

use std::collections::{BTreeMap, BTreeSet};

use compact_str::format_compact;
use itertools::Itertools;

use super::groups::Groups;
use super::work::service_owner;
use crate::nbdb::diff::{Attached, ROLE_KEY};
use crate::nbdb::models::Acl;
use crate::services::Model;

const DROP_PRIORITY: i64 = 1100;
const ALLOW_PRIORITY: i64 = 1101;

/// An `allow` above a `drop`: one ACL with `!=` would cost a thousand times the flows.
pub fn of(model: &Model, groups: &Groups) -> Vec<Attached<Acl>> {
    let Some(slot) = groups.acl_slot() else { return Vec::new() };
    let mut restricted = BTreeMap::<_, (_, BTreeSet<u16>)>::new();
    for served in &model.frontends {
        let frontend = served.frontend;
        if let (Some(address), Some(sources)) = (frontend.address, &served.allowed_sources) {
            let key = (address, frontend.family, frontend.protocol());
            restricted.entry(key).or_insert((sources, BTreeSet::new())).1.insert(frontend.port);
        }
    }
    let mut acls = Vec::new();
    for ((address, family, protocol), (sources, ports)) in restricted {
        let (ip, protocol) = (family.version(), protocol.keyword());
        let mut add = |action: &str, priority, condition| {
            let role = format!("{action}_{protocol}_{address}");
            let external_ids = service_owner(model.name).external_ids().with(ROLE_KEY, &role);
            let (direction, action) = ("from-lport".into(), action.into());
            let row =
                Acl { priority, direction, condition, action, external_ids, ..Default::default() };
            acls.push(Attached { row, to: vec![slot] });
        };
        let target = format_compact!(
            "ip{ip}.dst == {address} && {protocol}.dst == {{{}}}",
            ports.iter().join(", ")
        );
        if !sources.is_empty() {
            add(
                "allow",
                ALLOW_PRIORITY,
                format_compact!("{target} && ip{ip}.src == {{{}}}", sources.iter().join(", ")),
            );
        }
        add("drop", DROP_PRIORITY, target);
    }
    acls
}
