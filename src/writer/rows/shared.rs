//! The rows that all Services share: groups, node addresses and steering ports.
//!
//! Groups gain datapaths before any Service is written, and lose them only after all have been, so
//! that a node which changes zone is never without rows.

use std::collections::BTreeMap;

use itertools::chain;

use super::groups::{self, Groups, column_refs};
use crate::nbdb::models::{
    ChassisTemplateVar, LoadBalancerGroup, LogicalSwitch, LogicalSwitchPort, PortGroup,
};
use crate::nbdb::{
    Cache, Changes, ColumnRef, Map, Members, Model, Operation, Owner, Set, Text, Uuid, diff,
};
use crate::topology::stored::{
    NETWORK_KIND, NODE_VARIABLE, SOURCE_RANGE_GROUP, address_variable, is_our_variable,
    steering_port, topology_owner,
};
use crate::topology::{NodeTopology, Topology};
use crate::util::net::Family;

const COLUMN: &str = "load_balancer_group";

/// The key that names a steering port's switch, whose own list of ports is too busy to monitor.
const SWITCH_KEY: &str = "ovn-nb-agent/switch";

/// Makes the groups, and attaches them where they are missing.
pub fn groups(topology: &Topology, groups: &Groups, cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    for group in groups.load_balancer_groups.iter().filter(|group| group.is_ours()) {
        if cache.groups.get(group.uuid).is_none() {
            let row = LoadBalancerGroup { name: group.name.clone(), ..Default::default() };
            changes.push(Operation::Insert(group.uuid, row.into()));
        }
        let attached = cache.parents(group.uuid);
        for column in column_refs(topology, &group.datapaths, COLUMN) {
            if attached.binary_search(&column.row).is_err() {
                changes.attach(column, group.uuid);
            }
        }
    }

    let name = SOURCE_RANGE_GROUP.into();
    port_group(name, groups.source_ranges, topology, &topology_owner(), cache, &mut changes);
    changes
}

/// Keeps the port group through which a network's source ranges are enforced.
pub fn port_group(
    name: Text,
    uuid: Option<Uuid>,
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
            ColumnRef::of::<PortGroup>(uuid, "ports"),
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
                let desired: Vec<_> = column_refs(topology, &group.datapaths, COLUMN).collect();
                diff::detach_others(cache, uuid, COLUMN, &desired, &mut changes);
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
    steering_ports(topology, &topology_owner(), cache, &mut changes);
    let mut desired: BTreeMap<_, _> = topology
        .nodes
        .iter()
        .filter_map(|node| Some((node.chassis.as_ref()?, variables(node))))
        .collect();
    for (uuid, row) in cache.template_vars.iter() {
        let new = desired.remove(&row.chassis).unwrap_or_default();
        let only_ours = Owner::of(&row.external_ids).is_some()
            && row.variables.iter().all(|(name, _)| is_our_variable(name));
        if new.is_empty() && only_ours {
            changes.push(Operation::Delete(ChassisTemplateVar::TABLE, uuid));
            continue;
        }
        let column = ColumnRef::of::<ChassisTemplateVar>(uuid, "variables");
        let stale = row
            .variables
            .iter()
            .filter(|&(name, value)| is_our_variable(name) && new.get(name) != Some(value));
        let stale: Set<Text> = stale.map(|(name, _)| name.into()).collect();
        if !stale.is_empty() {
            changes.push(Operation::Remove(column, Members::Texts(stale)));
        }
        let fresh: Map =
            new.iter().filter(|&(name, value)| row.variables.get(name) != Some(value)).collect();
        if !fresh.is_empty() {
            changes.push(Operation::Add(column, Members::Pairs(fresh)));
        }
    }
    for (chassis, variables) in desired {
        let external_ids = topology_owner().external_ids();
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
    delete_port_groups(&topology_owner(), cache, &mut changes);
    for network in cache.owners().into_iter().filter(|owner| owner.kind == NETWORK_KIND) {
        steering_ports(&Topology::default(), network, cache, &mut changes);
        delete_port_groups(network, cache, &mut changes);
    }
    changes
}

/// Keeps a port on each external switch, through which the node agent hands in outside traffic.
pub fn steering_ports(topology: &Topology, owner: &Owner, cache: &Cache, changes: &mut Changes) {
    let mut desired: BTreeMap<_, _> = topology
        .nodes
        .iter()
        .filter_map(|node| {
            Some((steering_port(&topology.prefix, &node.name), node.steering_switch?))
        })
        .collect();
    for (uuid, port) in cache.ports.owned_by(owner) {
        let switch = port.external_ids.get(SWITCH_KEY).and_then(|name| cache.switches.named(name));
        let is_desired = desired.remove(&port.name).is_some();
        if !is_desired && let Some((switch, _)) = switch {
            changes.detach(ColumnRef::of::<LogicalSwitch>(switch, "ports"), uuid);
        }
    }
    for (name, uuid) in desired {
        if cache.ports.named(&name).is_some() {
            continue;
        }
        let Some(switch) = cache.switches.get(uuid) else { continue };
        let port = changes.insert(LogicalSwitchPort {
            name,
            external_ids: owner.external_ids().with(SWITCH_KEY, &switch.name),
        });
        changes.attach(ColumnRef::of::<LogicalSwitch>(uuid, "ports"), port);
    }
}

fn variables(node: &NodeTopology) -> Map {
    let mut variables: Vec<(Text, String)> = Vec::new();
    for family in Family::BOTH {
        for (index, address) in node.node_port_addresses_of(family).enumerate() {
            variables.push((address_variable(family, index), address.to_string()));
        }
    }
    variables.push((NODE_VARIABLE.into(), node.name.to_string()));
    variables.into_iter().collect()
}

fn delete_group(uuid: Uuid, cache: &Cache, changes: &mut Changes) {
    diff::detach_others(cache, uuid, COLUMN, &[], changes);
    changes.push(Operation::Delete(LoadBalancerGroup::TABLE, uuid));
}
