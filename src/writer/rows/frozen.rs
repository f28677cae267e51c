//! Takes from a frozen Service's rows what it no longer asks for, since that may be another's by now.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::groups::Groups;
use super::{acls, range_acls};
use crate::nbdb::models::{Acl, LoadBalancer, LoadBalancerGroup};
use crate::nbdb::{Cache, Changes, ColumnRef, Map, Model, Operation, Vip, diff};
use crate::ovnkube::names::CONNECT_GROUP_PREFIX;
use crate::services::{Restrictions, StillAsked};
use crate::topology::Topology;
use crate::topology::stored::service_owner;
use crate::util::Name;
use crate::util::net::{Destination, Protocol};

pub fn release(
    name: &Name,
    asked: &StillAsked,
    topology: &Topology,
    groups: &Groups,
    cache: &Cache,
) -> Changes {
    let owner = service_owner(name);
    let mut changes = Changes::default();
    let mut has_released_vip = false;
    for (uuid, row) in cache.load_balancers.owned_by(&owner) {
        let vips = kept_vips(row, asked, &topology.masquerade_subnets);
        has_released_vip |= vips.iter().count() < row.vips.iter().count();
        if vips.is_empty() {
            changes.push(Operation::Delete(LoadBalancer::TABLE, uuid));
        } else if vips != row.vips {
            let mut kept = LoadBalancer { vips, ..row.clone() };
            // A router's TCP reset gets through only with this option.
            if kept.vips.iter().all(|(_, backends)| backends.is_empty()) {
                kept.options = kept.options.with("skip_snat", "true");
            }
            let columns = row.differences(&kept);
            changes.push(Operation::Update(uuid, kept.into(), columns));
        }
    }

    let mut other_acls = cache.acls.owned_by(&owner).collect_vec();
    if let Some(restrictions) = &asked.restrictions
        && groups.source_ranges.is_some()
    {
        let present = other_acls.extract_if(.., |(_, acl)| is_for_restrictions(acl));
        let desired = restricting_acls(name, restrictions, groups, cache);
        changes.append(diff::acls(cache, present, desired));
    }
    for (uuid, acl) in other_acls {
        let is_given_up = match acls::address_of(acl) {
            Some(address) if range_acls::is_for_ranges(acl) => !asked.port_ranges_at(address),
            Some(address) => !asked.address(address),
            // An idled Service's ACLs each match several frontends, and would drop the packets of the next holder of one.
            None => has_released_vip,
        };
        if is_given_up {
            diff::detach_others(cache, uuid, "acls", &[], &mut changes);
        }
    }
    changes
}

/// The VIPs of a row that the Service still asks for, each with the backends that are still its own.
fn kept_vips(row: &LoadBalancer, asked: &StillAsked, masquerade_subnets: &[IpNet]) -> Map {
    let protocol = Protocol::from_keyword(row.protocol.as_deref());
    let is_asked = |&(key, backends): &(&str, &str)| match Vip::parse(key) {
        // With backends, such a VIP is for port ranges. Without, it may only reject.
        Some(Vip { address, port: None }) if backends.is_empty() => asked.address(address),
        Some(Vip { address, port: None }) => asked.port_ranges_at(address),
        Some(Vip { address, port: Some(port) }) => asked.frontend(Some(address), protocol, port),
        // A key that is no address is a template, which stands for a NodePort on the nodes' addresses.
        None => {
            let port = key.rsplit(':').next().and_then(|port| port.parse::<u16>().ok());
            port.is_some_and(|port| asked.frontend(None, protocol, port))
        }
    };
    let is_own = |backend: &&str| {
        Vip::parse(backend)
            .is_some_and(|backend| asked.backend(backend.address, masquerade_subnets))
    };
    let kept = row.vips.iter().filter(is_asked);
    kept.map(|(key, backends)| (key, backends.split(',').filter(is_own).join(","))).collect()
}

fn is_for_restrictions(acl: &Acl) -> bool {
    acls::is_for_source_ranges(acl) || range_acls::is_for_ranges(acl)
}

/// The ACLs for the present source ranges and port ranges, on the frontends that the Service has in NB.
fn restricting_acls(
    name: &Name,
    restrictions: &Restrictions,
    groups: &Groups,
    cache: &Cache,
) -> Vec<diff::Attached<Acl>> {
    let owner = service_owner(name);
    let mut destinations = BTreeSet::new();
    for (_, row) in cache.load_balancers.owned_by(&owner) {
        let protocol = Protocol::from_keyword(row.protocol.as_deref());
        let sockets = row.vips.iter().filter_map(|(key, _)| key.parse::<SocketAddr>().ok());
        destinations.extend(sockets.map(|socket| Destination { socket, protocol }));
    }
    // In a hand-over, the ACLs also stand before ovnkube's rows.
    for (_, acl) in cache.acls.owned_by(&owner).filter(|(_, acl)| acls::is_for_source_ranges(acl)) {
        destinations.extend(acls::destinations_of(acl).unwrap_or_default());
    }
    let restricted = destinations.into_iter().filter_map(|destination| {
        Some((destination, restrictions.sources_for(destination)?.clone()))
    });
    let ranged = restrictions.ranges.iter().map(|(&address, ranges)| {
        (address, ranges, restrictions.sources_at(address).map(AsRef::as_ref))
    });
    let mut rows = acls::for_source_ranges(name, restricted, groups);
    rows.extend(range_acls::for_addresses(name, ranged, groups));
    rows
}

/// Takes a frozen Service's rows off the networks that are no longer connected to its own, which has these `groups`.
pub fn disconnect(name: &Name, groups: &Groups, cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    for (uuid, _) in cache.load_balancers.owned_by(&service_owner(name)) {
        for &parent in cache.parents(uuid) {
            let group = cache.groups.get(parent);
            let is_connect_group =
                group.is_some_and(|group| group.name.starts_with(CONNECT_GROUP_PREFIX));
            if is_connect_group && !groups.connect_groups.contains(&parent) {
                changes.detach(ColumnRef::of::<LoadBalancerGroup>(parent, "load_balancer"), uuid);
            }
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::nbdb::Uuid;
    use crate::testing::name;

    #[test]
    fn a_frozen_services_row_leaves_only_the_group_of_a_former_connection() {
        let [row, own, connected, former] = [(); 4].map(|()| Uuid::new_v4());
        let owner = service_owner(&name("web")).external_ids();
        let group = |name: &str| json!({"initial": {"name": name, "load_balancer": ["uuid", row]}});
        let cache = Cache::from_snapshot(&json!({
            "Load_Balancer": {row.to_string(): {"initial": {"external_ids": ["map", Vec::from_iter(owner.iter())]}}},
            "Load_Balancer_Group": {
                own.to_string(): group("red_clusterLBGroup"),
                connected.to_string(): group("cnc_svc_a"),
                former.to_string(): group("cnc_svc_b"),
            },
        }));
        let groups = Groups { connect_groups: vec![connected], ..Groups::default() };
        let mut expected = Changes::default();
        expected.detach(ColumnRef::of::<LoadBalancerGroup>(former, "load_balancer"), row);
        assert_eq!(disconnect(&name("web"), &groups, &cache).operations(), expected.operations());
    }
}
