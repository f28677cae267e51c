//! Where one node passes the packets for each address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::rc::Rc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::ring::Ring;
use crate::cluster::State;
use crate::node::plan::{Passing, Slot};
use crate::pools::api::Haste;
use crate::services::direct::{Load, keep_common_nodes, rings};
use crate::services::{HashOf, Inputs, Model, Resolved, StillAsked, resolve};
use crate::util::Name;
use crate::util::net::Family;
use crate::util::ports::PortRange;

/// Only what a restart could not work out again is saved: the slots that a frozen Service keeps.
#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    #[serde(skip)]
    pub addresses: BTreeMap<IpAddr, Passing>,
    /// Those of the addresses that are about to move.
    #[serde(skip)]
    pub moving: BTreeMap<IpAddr, Haste>,
    /// The addresses with direct server return.
    direct_by_service: BTreeMap<Name, Vec<(IpAddr, Passing)>>,
}

impl Plan {
    /// Works out the drains afresh, and direct server return for the Services that `is_dirty` picks. Says whether what
    /// is saved has changed.
    pub fn update(&mut self, node: &str, inputs: Inputs, is_dirty: impl Fn(&Name) -> bool) -> bool {
        let former = self.direct_by_service.clone();
        self.update_direct(node, inputs, is_dirty);
        self.update_drains(node, inputs.state);
        // Direct server return finds every connection by itself.
        self.addresses.extend(self.direct_by_service.values().flatten().cloned());
        self.direct_by_service != former
    }

    /// The addresses with direct server return. Before the first update, they are those of the earlier run.
    pub fn direct_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.direct_by_service.values().flatten().map(|&(address, _)| address)
    }

    fn update_direct(&mut self, node: &str, inputs: Inputs, is_dirty: impl Fn(&Name) -> bool) {
        let state = inputs.state;
        let asks = |name: &&Name| {
            state.services.get(name).is_some_and(|service| service.asks_for_direct_return())
        };
        let mut former = std::mem::take(&mut self.direct_by_service);
        let mut names = state.controlled();
        names.retain(asks);
        let malformed =
            former.keys().filter(|name| state.services.is_malformed(name)).cloned().collect_vec();
        for name in names.into_iter().chain(&malformed) {
            let addresses = match former.remove(name) {
                Some(kept) if !is_dirty(name) => kept,
                kept => match resolve(name, inputs) {
                    Resolved::Served(model) => direct_addresses(node, &model, inputs),
                    Resolved::Frozen(_) => {
                        while_frozen(node, name, kept.unwrap_or_default(), inputs)
                    }
                    Resolved::Absent(_) => Vec::new(),
                },
            };
            self.direct_by_service.insert(name.clone(), addresses);
        }
    }

    fn update_drains(&mut self, node: &str, state: &State) {
        let former = std::mem::take(&mut self.addresses);
        self.moving.clear();
        let services = state.pool_users().map(|(_, service)| service);
        let draining = services.filter(|service| service.draining().is_some());
        for address in draining.flat_map(|service| service.ingress_ips()).collect::<BTreeSet<_>>() {
            let ring = Ring::for_address(address, state);
            // A node that has left the ring goes on passing, because the others may not have seen it leave.
            let was_passing = matches!(former.get(&address), Some(Passing::Drain(_)));
            if (was_passing || ring.includes(node))
                && let Some(hop) = ring.next_hop(node)
            {
                self.addresses.insert(address, Passing::Drain(hop));
                self.moving.extend(ring.pending_move.map(|haste| (address, haste)));
            }
        }
    }
}

/// What a frozen Service keeps. The slots of a node that has no endpoint left become copies of the other slots.
fn while_frozen(
    node: &str,
    name: &Name,
    mut kept: Vec<(IpAddr, Passing)>,
    inputs: Inputs,
) -> Vec<(IpAddr, Passing)> {
    let Some(asked) = StillAsked::new(name, inputs) else { return kept };
    kept.retain(|&(address, _)| asked.address(address));
    let Some(endpoint_nodes) = asked.endpoint_nodes() else { return kept };
    let is_served = |slot: &Slot| {
        let first = slot.first.map_or(Some(node), |address| inputs.state.node_at(address));
        first.is_some_and(|first| endpoint_nodes.contains(first))
    };
    for (_, passing) in &mut kept {
        let Passing::Direct { slots, .. } = passing else { continue };
        let mut stand_ins = slots.iter().copied().filter(is_served).cycle();
        let mend =
            |&slot: &Slot| if is_served(&slot) { slot } else { stand_ins.next().unwrap_or(slot) };
        *slots = slots.iter().map(mend).collect();
    }
    kept
}

fn direct_addresses(node: &str, model: &Model, inputs: Inputs) -> Vec<(IpAddr, Passing)> {
    let mut by_address = BTreeMap::<IpAddr, (Vec<Load>, Vec<PortRange>)>::new();
    for served in &model.frontends {
        let (Some(loads), Some(address)) = (&served.direct, served.frontend.address) else {
            continue;
        };
        // All ports of an address have the slots of the first that has endpoints, so a client's ports stay together.
        if loads.is_empty() {
            continue;
        }
        let (shared, ports) =
            by_address.entry(address).or_insert_with(|| (loads.to_vec(), Vec::new()));
        keep_common_nodes(shared, loads);
        match &served.ranges {
            Some(ranges) => ports.extend(ranges.served.iter()),
            None => ports.push(PortRange::single(served.frontend.protocol(), served.frontend.port)),
        }
    }
    let hash = if model.affinity.is_some() { HashOf::Client } else { HashOf::Flow };
    let mut addresses = Vec::new();
    for (address, (loads, ports)) in by_address {
        if let Some((ring_length, slots)) = slots(node, &loads, Family::of(address), inputs) {
            addresses.push((
                address,
                Passing::Direct { ports: ports.into_iter().collect(), hash, ring_length, slots },
            ));
        }
    }
    addresses
}

/// The length of the rings, and the slots. Returns `None` if no node on this one's link has an endpoint.
fn slots(
    node: &str,
    loads: &[Load],
    family: Family,
    inputs: Inputs,
) -> Option<(usize, Rc<[Slot]>)> {
    let own = inputs.state.node(node)?;
    let with_address = |load: &Load| {
        let address = own.neighbour_address(inputs.state.node(&load.node)?, family)?;
        Some((load.clone(), address))
    };
    let (mut loads, addresses): (Vec<Load>, Vec<IpAddr>) =
        loads.iter().filter_map(with_address).unzip();
    // The last endpoints may still have connections although they are not ready. Their nodes reject the new ones.
    if loads.iter().all(|load| load.part == 0.0) {
        loads.iter_mut().for_each(|load| load.part = load.endpoints as f64);
    }
    let other_node = |at: usize| if loads[at].node == node { None } else { Some(addresses[at]) };
    let slot = |ring: &Vec<usize>| {
        // A node that is not in a ring gets its packets only from a peer that has already seen a change.
        let own_place = ring.iter().position(|&at| loads[at].node == node);
        let next = own_place.map_or(0, |place| (place + 1) % ring.len());
        Slot { first: other_node(ring[0]), next: other_node(ring[next]) }
    };
    let rings = rings(&loads);
    Some((rings.first()?.len(), rings.iter().map(slot).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn a_node_that_leaves_a_ring_passes_packets_on_for_as_long_as_the_ring_lasts() {
        let mut cluster = Cluster::new(nodes(4));
        let mut plan = Plan::default();
        for (ring, next_after_n2) in [
            ("n1 n3", None),
            ("n1 n2 n3 n4", Some("n3")),
            ("n1 n4", Some("n4")),
            ("", None),
            ("n1 n4", None),
        ] {
            let mut ends =
                ring.split_whitespace().map(|node| format!("{node}=2030-01-01T00:00:00Z"));
            let service = web().assigned("198.51.100.1");
            cluster.put(all![service.annotate("ovn-nb-agent/draining", &ends.join(","))]);
            plan.update("n2", cluster.inputs(), |_| true);
            let next = match plan.addresses.get(&ip("198.51.100.1")) {
                Some(Passing::Drain(hop)) => cluster.state.node_at(hop.address),
                Some(Passing::Direct { .. }) | None => None,
            };
            assert_eq!(next, next_after_n2, "{ring}");
        }
    }

    #[test]
    fn new_connections_go_only_to_nodes_with_every_port_and_a_frozen_service_keeps_only_what_it_asks_for()
     {
        let ports = serde_json::json!([{"name": "a", "port": 80}, {"name": "b", "port": 443}]);
        let service = || {
            web()
                .local()
                .annotate("service.cilium.io/forwarding-mode", "dsr")
                .set("spec.ports", ports.clone())
        };
        let new_pods = slice("web", &["10.244.1.3 n1"]).set("ports", ports.clone());
        let old_pods = slice("web", &["10.244.2.3 n2"]).named("old").set("ports.0.name", "a");
        let mut cluster =
            Cluster::new(all![nodes(3), service().ingress("198.51.100.1"), new_pods, old_pods]);
        let mut plan = Plan::default();
        plan.update("n3", cluster.inputs(), |_| true);
        let Passing::Direct { slots, .. } = &plan.addresses[&ip("198.51.100.1")] else {
            panic!("n3 drains")
        };
        assert!(slots.iter().all(|slot| slot.first == Some(ip("172.18.0.1"))));

        cluster.put(all![service().ingress("198.51.100.2"), malformed_slice("web")]);
        plan.update("n3", cluster.inputs(), |_| true);
        assert!(plan.addresses.is_empty());
    }

    #[test]
    fn a_frozen_service_passes_nothing_to_a_node_whose_endpoints_have_left() {
        let service =
            web().ingress("198.51.100.1").annotate("service.cilium.io/forwarding-mode", "dsr");
        let pods = ["10.244.1.3 n1", "10.244.2.3 n2", "10.244.3.3 n3"];
        let mut cluster = Cluster::new(all![nodes(4), service, slice("web", &pods)]);
        let mut plan = Plan::default();
        let mut firsts = |cluster: &Cluster| {
            plan.update("n4", cluster.inputs(), |_| true);
            let Passing::Direct { slots, .. } = &plan.addresses[&ip("198.51.100.1")] else {
                panic!("n4 drains")
            };
            slots.iter().filter_map(|slot| slot.first).sorted().dedup().join(" ")
        };
        assert_eq!(firsts(&cluster), "172.18.0.1 172.18.0.2 172.18.0.3");
        let too_large = service.set("spec.externalIPs", vec!["192.0.2.2"; 100_000]);
        cluster.put(all![too_large, slice("web", &pods[1..])]);
        assert_eq!(firsts(&cluster), "172.18.0.2 172.18.0.3");
    }

    #[test]
    fn all_nodes_agree_on_the_first_and_a_search_visits_every_node_with_an_endpoint() {
        let service =
            web().ingress("198.51.100.1").annotate("service.cilium.io/forwarding-mode", "dsr");
        let pods = slice("web", &["10.244.1.3 n1", "10.244.2.3 n2", "10.244.3.3 n3"]);
        let mut cluster = Cluster::new(all![nodes(4), service, pods]);
        let mut plans: BTreeMap<_, Plan> =
            ["n1", "n2", "n3", "n4"].map(|node| (node, Plan::default())).into();
        // A frozen Service keeps its slots, even through a restart.
        for objects in [Vec::new(), all![malformed_slice("web")]] {
            cluster.put(objects);
            for plan in plans.values_mut() {
                *plan = serde_json::from_str(&serde_json::to_string(plan).unwrap()).unwrap();
            }
            for (node, plan) in &mut plans {
                plan.update(node, cluster.inputs(), |_| true);
            }
            let slot_on =
                |node: &str, slot: usize| match &plans[node].addresses[&ip("198.51.100.1")] {
                    Passing::Direct { slots, .. } => slots[slot],
                    Passing::Drain(_) => panic!("{node} drains"),
                };
            let at = |address| cluster.state.node_at(address).unwrap();
            for slot in 0..crate::services::direct::SLOTS {
                let firsts = plans.keys().map(|&node| slot_on(node, slot).first.map_or(node, at));
                let first = firsts.dedup().exactly_one().ok().unwrap();
                let path =
                    std::iter::successors(Some(first), |&node| slot_on(node, slot).next.map(at));
                let path = path.take(4).collect_vec();
                assert_eq!(path[..3].iter().sorted().join(" "), "n1 n2 n3");
                assert_eq!(path[3], first);
            }
        }
    }
}
