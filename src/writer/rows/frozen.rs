//! Takes from a frozen Service's rows what it no longer asks for, since that may be another's by now.

use super::groups::Groups;
use super::{acls, range_acls};
use crate::nbdb::models::{LoadBalancer, LoadBalancerGroup};
use crate::nbdb::{Cache, Changes, ColumnRef, Members, Model, Operation, Text, Vip, diff};
use crate::ovnkube::names::CONNECT_GROUP_PREFIX;
use crate::services::StillAsked;
use crate::topology::stored::service_owner;
use crate::util::Name;
use crate::util::net::Protocol;

pub fn release(name: &Name, asked: &StillAsked, cache: &Cache) -> Changes {
    let owner = service_owner(name);
    let mut changes = Changes::default();
    for (uuid, row) in cache.load_balancers.owned_by(&owner) {
        let protocol = Protocol::from_keyword(row.protocol.as_deref());
        let is_asked = |key: &str| match Vip::parse(key) {
            // With backends, such a VIP is for port ranges. Without, it may only reject.
            Some(Vip { address, port: None }) => {
                let serves = row.vips.get(key).is_some_and(|backends| !backends.is_empty());
                asked.address(address) && (asked.has_port_ranges() || !serves)
            }
            Some(Vip { address, port: Some(port) }) => {
                asked.frontend(Some(address), protocol, port)
            }
            // A key that is no address is a template, which stands for a NodePort on the nodes' addresses.
            None => {
                let port = key.rsplit(':').next().and_then(|port| port.parse::<u16>().ok());
                port.is_some_and(|port| asked.frontend(None, protocol, port))
            }
        };
        let (kept, gone): (Vec<_>, Vec<_>) =
            row.vips.iter().map(|(key, _)| Text::from(key)).partition(|vip| is_asked(vip));
        if kept.is_empty() {
            changes.push(Operation::Delete(LoadBalancer::TABLE, uuid));
        } else if !gone.is_empty() {
            changes.push(Operation::Remove(
                ColumnRef::of::<LoadBalancer>(uuid, "vips"),
                Members::Texts(gone.into_iter().collect()),
            ));
        }
    }
    // An idled Service's ACLs each match several frontends, and would drop the packets of the next holder of one.
    let has_released_vip = !changes.is_empty();
    for (uuid, acl) in cache.acls.owned_by(&owner) {
        let is_given_up = match acls::address_of(acl) {
            Some(address) => {
                !asked.address(address)
                    || (range_acls::is_for_ranges(acl) && !asked.has_port_ranges())
            }
            None => has_released_vip,
        };
        if is_given_up {
            diff::detach_others(cache, uuid, "acls", &[], &mut changes);
        }
    }
    changes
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
