//! The rows that all Services share: groups, the guard's port group, node addresses and doors.
//!
//! Groups gain datapaths before any Service is written, and lose them only after all have been, so
//! that a node which changes zone is never without rows.

use std::collections::BTreeMap;

use itertools::chain;

use super::site::is_address_variable;
use super::{GUARD_GROUP, Site, Topology, address_variable, door_port};
use crate::cluster::{Gateway, GatewayMode};
use crate::nbdb::models::{
    ChassisTemplateVar, LoadBalancerGroup, LogicalSwitch, LogicalSwitchPort, PortGroup,
};
use crate::nbdb::{
    Cache, Changes, Map, Members, Model, Operation, Owner, Set, Slot, Text, Uuid, diff,
};
use crate::net::Family;

const COLUMN: &str = "load_balancer_group";

/// The key that names a door's switch, whose own list of ports is too busy to monitor.
const SWITCH_KEY: &str = "ovn-nb-agent/switch";

/// A template variable that no row uses. It ties a chassis to its node while the Node is unknown.
const NODE_VARIABLE: &str = "NODEIP_IPv4_agent_node";

/// The owner of the shared rows.
pub fn owner() -> Owner {
    Owner { kind: "Cluster".into(), name: "topology".into() }
}

/// Makes the groups, and attaches them where they are missing.
pub fn groups(topology: &Topology, cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    for group in topology.groups.iter().filter(|group| group.is_ours()) {
        if cache.groups.get(group.uuid).is_none() {
            let row = LoadBalancerGroup { name: group.name.clone(), ..Default::default() };
            changes.push(Operation::Insert(group.uuid, row.into()));
        }
        let attached = cache.parents(group.uuid);
        let missing = topology
            .slots(&group.datapaths, COLUMN)
            .filter(|slot| attached.binary_search(&slot.row).is_err());
        missing.for_each(|slot| changes.attach(slot, group.uuid));
    }

    let ports = topology
        .sites
        .iter()
        .flat_map(|site| chain(site.management_port, site.external_port))
        .collect();
    match cache.port_groups.get(topology.guard_group) {
        Some(old) => {
            let slot = Slot::of::<PortGroup>(topology.guard_group, "ports");
            diff::members(slot, &old.ports, &ports, Members::Rows, &mut changes);
        }
        None => {
            let (name, external_ids) = (GUARD_GROUP.into(), owner().external_ids());
            let row = PortGroup { name, ports, external_ids, ..Default::default() };
            changes.push(Operation::Insert(topology.guard_group, row.into()));
        }
    }
    changes
}

/// Detaches the groups from where they no longer belong, and deletes unused ones once empty.
pub fn sweep(topology: &Topology, cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    for (uuid, row) in super::groups::ours(cache) {
        match topology.groups.iter().find(|group| group.uuid == uuid) {
            Some(group) => {
                let wanted: Vec<_> = topology.slots(&group.datapaths, COLUMN).collect();
                diff::detach_others(cache, uuid, COLUMN, &wanted, &mut changes);
            }
            None if row.load_balancer.is_empty() => delete_group(uuid, cache, &mut changes),
            None => {}
        }
    }
    changes
}

/// Keeps each node's door and address variables, and leaves the other variables in its row alone.
pub fn nodes(topology: &Topology, cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    doors(topology, cache, &mut changes);
    let mut wanted: BTreeMap<_, _> = topology
        .sites
        .iter()
        .filter_map(|site| Some((site.chassis.as_ref()?, variables(site))))
        .collect();
    for (uuid, row) in cache.template_vars.iter() {
        let new = wanted.remove(&row.chassis).unwrap_or_default();
        let only_ours = Owner::of(&row.external_ids).is_some()
            && row.variables.iter().all(|(name, _)| is_address_variable(name));
        if new.is_empty() && only_ours {
            changes.push(Operation::Delete(ChassisTemplateVar::TABLE, uuid));
            continue;
        }
        let slot = Slot::of::<ChassisTemplateVar>(uuid, "variables");
        let stale = row
            .variables
            .iter()
            .filter(|&(name, value)| is_address_variable(name) && new.get(name) != Some(value));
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
    for (uuid, _) in cache.port_groups.owned_by(&owner()) {
        changes.push(Operation::Delete(PortGroup::TABLE, uuid));
    }
    changes
}

/// The chassis whose variables were written for this node.
pub(super) fn chassis_of<'a>(node: &str, cache: &'a Cache) -> Option<&'a str> {
    let rows = cache
        .template_vars
        .iter()
        .filter(|(_, row)| row.variables.get(NODE_VARIABLE) == Some(node));
    rows.map(|(_, row)| row.chassis.as_str()).min()
}

/// A node's gateway, as far as the shared rows show it.
pub(super) fn recalled_gateway(node: &str, cache: &Cache) -> Option<Gateway> {
    let guarded = cache
        .port_groups
        .named(GUARD_GROUP)?
        .1
        .ports
        .iter()
        .filter_map(|&uuid| cache.ports.get(uuid));
    let is_localnet =
        |name: &&Text| name.rsplit_once('_').is_some_and(|(_, suffix)| suffix == node);
    let localnet_port = guarded.map(|port| &port.name).find(is_localnet).cloned();
    let mode = if cache.ports.named(&door_port(node)).is_some() {
        GatewayMode::Shared
    } else {
        GatewayMode::Local
    };
    Some(Gateway { mode, bridge: None, localnet_port, node_ports: true })
}

/// Keeps a port on each external switch, through which the node helper hands in outside traffic.
fn doors(topology: &Topology, cache: &Cache, changes: &mut Changes) {
    let mut wanted: BTreeMap<_, _> = topology
        .sites
        .iter()
        .filter_map(|site| Some((door_port(&site.name), site.door_switch?)))
        .collect();
    for (uuid, port) in cache.ports.owned_by(&owner()) {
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
            external_ids: owner().external_ids().with(SWITCH_KEY, &switch.name),
        });
        changes.attach(Slot::of::<LogicalSwitch>(uuid, "ports"), port);
    }
}

fn variables(site: &Site) -> Map {
    let of_family = |family| {
        let addresses = site.node_port_addresses(family).enumerate();
        addresses
            .map(move |(index, address)| (address_variable(family, index), address.to_string()))
    };
    chain(
        Family::BOTH.into_iter().flat_map(of_family),
        [(NODE_VARIABLE.into(), site.name.to_string())],
    )
    .collect()
}

fn delete_group(uuid: Uuid, cache: &Cache, changes: &mut Changes) {
    diff::detach_others(cache, uuid, COLUMN, &[], changes);
    changes.push(Operation::Delete(LoadBalancerGroup::TABLE, uuid));
}
