//! The rows that all Services share: groups, node addresses and steering ports.
//!
//! Groups gain datapaths before any Service is written, and lose them only after all have been, so
//! that a node which changes zone is never without rows.

use std::collections::BTreeMap;

use itertools::chain;

use super::groups::{self, Groups, slots};
use super::work::{NETWORK_KIND, topology_owner as owner};
use crate::base::net::Family;
use crate::nbdb::models::{
    ChassisTemplateVar, LoadBalancerGroup, LogicalSwitch, LogicalSwitchPort, PortGroup,
};
use crate::nbdb::{
    Cache, Changes, Map, Members, Model, Operation, Owner, Set, Slot, Text, Uuid, diff,
};
use crate::topology::stored::{
    NODE_VARIABLE, SOURCE_RANGE_GROUP, address_variable, is_our_variable, steering_port,
};
use crate::topology::{NodeTopology, Topology};

const COLUMN: &str = "load_balancer_group";

/// The key that names a steering port's switch, whose own list of ports is too busy to monitor.
const SWITCH_KEY: &str = "ovn-nb-agent/switch";

/// Makes the groups, and attaches them where they are missing.
pub fn groups(topology: &Topology, groups: &Groups, cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    for group in groups.of_load_balancers.iter().filter(|group| group.is_ours()) {
        if cache.groups.get(group.uuid).is_none() {
            let row = LoadBalancerGroup { name: group.name.clone(), ..Default::default() };
            changes.push(Operation::Insert(group.uuid, row.into()));
        }
        let attached = cache.parents(group.uuid);
        let missing = slots(topology, &group.datapaths, COLUMN)
            .filter(|slot| attached.binary_search(&slot.row).is_err());
        missing.for_each(|slot| changes.attach(slot, group.uuid));
    }

    let group = (SOURCE_RANGE_GROUP.into(), groups.source_ranges);
    port_group(group, topology, &owner(), cache, &mut changes);
    changes
}

/// Keeps the port group through which a network's source ranges are enforced.
pub fn port_group(
    (name, uuid): (Text, Option<Uuid>),
    topology: &Topology,
    owner: &Owner,
    cache: &Cache,
    changes: &mut Changes,
) {
    let ports = topology
        .nodes
        .iter()
        .flat_map(|node| chain(node.management_port, node.external_port))
        .collect();
    let uuid = uuid.unwrap_or_else(Uuid::new_v4);
    match cache.port_groups.get(uuid) {
        Some(old) => diff::members(
            Slot::of::<PortGroup>(uuid, "ports"),
            &old.ports,
            &ports,
            Members::Rows,
            changes,
        ),
        None => {
            let row =
                PortGroup { name, ports, external_ids: owner.external_ids(), ..Default::default() };
            changes.push(Operation::Insert(uuid, row.into()));
        }
    }
}

pub fn delete_port_groups(owner: &Owner, cache: &Cache, changes: &mut Changes) {
    for (uuid, _) in cache.port_groups.owned_by(owner) {
        changes.push(Operation::Delete(PortGroup::TABLE, uuid));
    }
}

/// Detaches the groups from where they no longer belong, and deletes unused ones once empty.
pub fn sweep(topology: &Topology, groups: &Groups, cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    for (uuid, row) in groups::ours(cache) {
        match groups.get(uuid) {
            Some(group) => {
                let wanted: Vec<_> = slots(topology, &group.datapaths, COLUMN).collect();
                diff::detach_others(cache, uuid, COLUMN, &wanted, &mut changes);
            }
            None if row.load_balancer.is_empty() => delete_group(uuid, cache, &mut changes),
            None => {}
        }
    }
    changes
}

/// Keeps each node's steering port and address variables, and leaves the other variables in its row alone.
pub fn nodes(topology: &Topology, cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    steering_ports(topology, &owner(), cache, &mut changes);
    let mut wanted: BTreeMap<_, _> = topology
        .nodes
        .iter()
        .filter_map(|node| Some((node.chassis.as_ref()?, variables(node))))
        .collect();
    for (uuid, row) in cache.template_vars.iter() {
        let new = wanted.remove(&row.chassis).unwrap_or_default();
        let only_ours = Owner::of(&row.external_ids).is_some()
            && row.variables.iter().all(|(name, _)| is_our_variable(name));
        if new.is_empty() && only_ours {
            changes.push(Operation::Delete(ChassisTemplateVar::TABLE, uuid));
            continue;
        }
        let slot = Slot::of::<ChassisTemplateVar>(uuid, "variables");
        let stale = row
            .variables
            .iter()
            .filter(|&(name, value)| is_our_variable(name) && new.get(name) != Some(value));
        let stale: Set<Text> = stale.map(|(name, _)| name.into()).collect();
        if !stale.is_empty() {
            changes.push(Operation::Remove(slot, Members::Texts(stale)));
        }
        let fresh: Map =
            new.iter().filter(|&(name, value)| row.variables.get(name) != Some(value)).collect();
        if !fresh.is_empty() {
            changes.push(Operation::Add(slot, Members::Pairs(fresh)));
        }
    }
    for (chassis, variables) in wanted {
        let external_ids = owner().external_ids();
        changes.insert(ChassisTemplateVar { chassis: chassis.clone(), variables, external_ids });
    }
    changes
}

/// Removes all shared rows, the writer's token among them.
pub fn removal(cache: &Cache) -> Changes {
    let mut changes = nodes(&Topology::default(), cache);
    for (uuid, _) in cache.groups.iter().filter(|(_, row)| row.is_ours()) {
        delete_group(uuid, cache, &mut changes);
    }
    delete_port_groups(&owner(), cache, &mut changes);
    for network in cache.owners().into_iter().filter(|owner| owner.kind == NETWORK_KIND) {
        steering_ports(&Topology::default(), network, cache, &mut changes);
        delete_port_groups(network, cache, &mut changes);
    }
    changes
}

/// Keeps a port on each external switch, through which the node helper hands in outside traffic.
pub fn steering_ports(topology: &Topology, owner: &Owner, cache: &Cache, changes: &mut Changes) {
    let mut wanted: BTreeMap<_, _> = topology
        .nodes
        .iter()
        .filter_map(|node| {
            Some((steering_port(&topology.prefix, &node.name), node.steering_switch?))
        })
        .collect();
    for (uuid, port) in cache.ports.owned_by(owner) {
        let switch = port.external_ids.get(SWITCH_KEY).and_then(|name| cache.switches.named(name));
        if let (None, Some((switch, _))) = (wanted.remove(&port.name), switch) {
            changes.detach(Slot::of::<LogicalSwitch>(switch, "ports"), uuid);
        }
    }
    for (name, uuid) in wanted {
        let Some(switch) = cache.switches.get(uuid).filter(|_| cache.ports.named(&name).is_none())
        else {
            continue;
        };
        let port = changes.insert(LogicalSwitchPort {
            name,
            external_ids: owner.external_ids().with(SWITCH_KEY, &switch.name),
        });
        changes.attach(Slot::of::<LogicalSwitch>(uuid, "ports"), port);
    }
}

fn variables(node: &NodeTopology) -> Map {
    let of_family = |family| {
        let addresses = node.node_port_addresses_of(family).enumerate();
        addresses
            .map(move |(index, address)| (address_variable(family, index), address.to_string()))
    };
    chain(
        Family::BOTH.into_iter().flat_map(of_family),
        [(NODE_VARIABLE.into(), node.name.to_string())],
    )
    .collect()
}

fn delete_group(uuid: Uuid, cache: &Cache, changes: &mut Changes) {
    diff::detach_others(cache, uuid, COLUMN, &[], changes);
    changes.push(Operation::Delete(LoadBalancerGroup::TABLE, uuid));
}
