//! The rows that all traps share: the address sets, the ACLs that match them, and the ACLs' meters.
//!
//! An ACL that logs is the only way to have OVN send a whole packet to an OpenFlow controller and then drop it.
//! The ACLs are on the port group of the source ranges, and so on the node's switch and on its external switch.

use std::collections::BTreeMap;
use std::net::IpAddr;

use compact_str::{ToCompactString, format_compact};
use itertools::chain;

use super::trap_sets::{Contents, Stage};
use super::view::View;
use crate::nbdb::diff::{self, Attached, Desired, ROLE_KEY};
use crate::nbdb::models::{Acl, AddressSet, Meter, MeterBand};
use crate::nbdb::{Changes, ColumnRef, Map, Members, Model, Operation, Set};
use crate::topology::stored::{
    COLD_ADDRESS_ACL, IDLE_ADDRESS_ACL, NODE_PORT_ACL, trap_sets_owner, traps_owner,
};
use crate::util::Text;
use crate::util::net::Family;
use crate::util::text::digest;

/// The two highest priorities that an ACL can have. A NetworkPolicy judges a packet when it is sent again.
const THROTTLE_PRIORITY: i64 = 32_767;
const TRAP_PRIORITY: i64 = 32_766;

/// ovn-controller logs a line for each trapped packet, so meters bound the packets in a second. The throttled
/// clients have a meter of their own, and so cannot use up that of the others.
const METER: (&str, i64) = ("ovn-nb-agent-traps", 5_000);
const THROTTLED_METER: (&str, i64) = ("ovn-nb-agent-throttled", 200);

/// The address sets by their names. `None` stands for members that are not this reconcile key's to decide.
type DesiredSets = BTreeMap<Text, Option<Set<Text>>>;

/// Keeps the shared rows while Services are programmed on demand, and afterwards until no trap is left.
pub fn shared(view: View) -> Changes {
    let mut sets = DesiredSets::new();
    let mut desired = Desired::default();
    if view.is_on_demand() || view.has_traps() {
        desired.meters = [METER, THROTTLED_METER].map(meter).into();
        throttle_sets(view, &mut sets);
        for network in view.on_each_network() {
            network_rows(network, &mut sets, &mut desired.acls);
        }
    }
    let mut changes = set_changes(view, sets);
    changes.append(diff::owned(view.cache, &traps_owner(), desired));
    if view.state.knows_all_networks() {
        return changes;
    }
    // The rows that seem left over may be those of a network that has not been listed yet.
    let mut additions = Changes::default();
    for operation in changes.operations() {
        if !matches!(operation, Operation::Delete(..) | Operation::Remove(_, Members::Rows(_))) {
            additions.push(operation.clone());
        }
    }
    additions
}

fn network_rows(network: View, sets: &mut DesiredSets, acls: &mut Vec<Attached<Acl>>) {
    let Some(group) = network.groups.acl_column() else { return };
    if network.cache.port_groups.get(group.row).is_none() {
        return;
    }
    let mut add = |row| acls.push(Attached { row, to: vec![group] });
    let trap_sets = network.trap_sets();
    for set in trap_sets.all() {
        let name = trap_sets.name(set);
        let ip = set.family.version();
        match set.contents {
            Contents::Addresses { .. } => {
                let acl_name = match set.stage {
                    Stage::Idle => IDLE_ADDRESS_ACL,
                    Stage::Cold => COLD_ADDRESS_ACL,
                };
                add(trap(acl_name, &name, format_compact!("ip{ip}.dst == ${name}"), set.stage));
            }
            // One ACL for several addresses would need conjunctions, which ovn-controller updates slowly.
            Contents::NodePorts => {
                let nodes = network.topology.nodes.iter();
                for address in nodes.flat_map(|node| node.node_port_addresses_of(set.family)) {
                    let condition =
                        format_compact!("ip{ip}.dst == {address} && tcp.dst == ${name}");
                    add(trap(NODE_PORT_ACL, &format!("{name}_{address}"), condition, set.stage));
                }
            }
        }
        sets.insert(name, None);
    }
    for family in Family::BOTH {
        add(throttle(family, &network.topology.prefix));
    }
}

fn trap(name: &str, role: &str, condition: Text, stage: Stage) -> Acl {
    let options: Map = match stage {
        Stage::Idle => Map::default(),
        // Cold traps run after the load balancers, because the throttle must outrank them in the same ACL stage.
        // Only there does the throttle spare warm Services, whose packets have a backend's address by then.
        Stage::Cold => [("apply-after-lb", "true")].into_iter().collect(),
    };
    Acl {
        name: Some(name.into()),
        priority: TRAP_PRIORITY,
        direction: "from-lport".into(),
        condition,
        action: "drop".into(),
        log: true,
        meter: Some(METER.0.into()),
        options,
        external_ids: traps_owner().external_ids().with(ROLE_KEY, role),
    }
}

/// The ACL that sends the throttled clients' misses through their own meter. It matches the subnets around all
/// cluster IPs, since the sets of cold addresses would cost a flow for each address and client.
fn throttle(family: Family, prefix: &str) -> Acl {
    let ip = family.version();
    let clients = clients_set(family);
    let subnet = subnet_set(family);
    let condition = format_compact!("ip{ip}.src == ${clients} && ip{ip}.dst == ${subnet}");
    let role = format!("{clients}_{}", digest(prefix));
    Acl {
        priority: THROTTLE_PRIORITY,
        meter: Some(THROTTLED_METER.0.into()),
        ..trap(COLD_ADDRESS_ACL, &role, condition, Stage::Cold)
    }
}

fn clients_set(family: Family) -> Text {
    format_compact!("ovn_nb_agent_throttled_v{}", family.version())
}

fn subnet_set(family: Family) -> Text {
    format_compact!("ovn_nb_agent_cluster_ips_v{}", family.version())
}

fn throttle_sets(view: View, sets: &mut DesiredSets) {
    for family in Family::BOTH {
        let Some(throttle) = &view.demand.throttle else {
            sets.extend(
                chain([clients_set(family)], [subnet_set(family)]).map(|name| (name, None)),
            );
            continue;
        };
        let clients = throttle.clients.iter().filter(|&&client| family.has(client));
        let subnets = throttle.subnets.iter().filter(|subnet| family.has(subnet.addr()));
        sets.insert(clients_set(family), Some(clients.map(IpAddr::to_compact_string).collect()));
        sets.insert(
            subnet_set(family),
            Some(subnets.map(|subnet| subnet.to_compact_string()).collect()),
        );
    }
}

fn meter((name, rate): (&str, i64)) -> (Meter, MeterBand) {
    let meter = Meter {
        name: name.into(),
        unit: "pktps".into(),
        external_ids: traps_owner().external_ids(),
        ..Meter::default()
    };
    (meter, MeterBand { action: "drop".into(), rate, burst_size: rate })
}

fn set_changes(view: View, mut missing: DesiredSets) -> Changes {
    let owner = trap_sets_owner();
    let mut changes = Changes::default();
    for (uuid, row) in view.cache.address_sets.owned_by(&owner) {
        match missing.remove(&row.name) {
            None => changes.push(Operation::Delete(AddressSet::TABLE, uuid)),
            Some(None) => {}
            Some(Some(members)) => {
                let column = ColumnRef::of::<AddressSet>(uuid, "addresses");
                diff::members(column, &row.addresses, &members, Members::Texts, &mut changes);
            }
        }
    }
    for (name, members) in missing {
        let addresses = members.unwrap_or_default();
        changes.insert(AddressSet { name, addresses, external_ids: owner.external_ids() });
    }
    changes
}
