//! Where one node passes the packets for each address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::cluster::State;
use crate::failover::drains::{NextHop, next_hop};
use crate::failover::election::is_announcer;
use crate::node::plan::{Passing, Slot};
use crate::services::direct::{Load, keep_common_nodes, rings};
use crate::services::{HashOf, Inputs, Model, Resolved, StillAsked, resolve};
use crate::util::Name;
use crate::util::net::Family;
use crate::util::ports::PortRange;

/// How long a node that joins a ring is given to write its rules. Without them it would reset what it is passed.
const JOINING_TIME: Duration = Duration::from_secs(2);
/// The same for a new announcer. Clients reach it directly, so its own connections lose nothing while it is skipped.
const ANNOUNCERS_JOINING_TIME: Duration = Duration::from_secs(10);

/// Only what a restart could not work out again is saved: the slots that a frozen Service keeps.
#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    #[serde(skip)]
    pub addresses: BTreeMap<IpAddr, Passing>,
    /// The addresses with direct server return.
    direct_by_service: BTreeMap<Name, Vec<(IpAddr, Passing)>>,
    /// The addresses whose packets still skip a node that has just joined their ring.
    #[serde(skip)]
    skipping: BTreeMap<IpAddr, Skip>,
    /// The draining addresses whose ring this node has seen without itself. It had none of their connections then.
    #[serde(skip)]
    drained_by_others: BTreeSet<IpAddr>,
}

struct Skip {
    /// Where the packets will go afterwards.
    hop: NextHop,
    start: Instant,
    end: Instant,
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

    /// Whether this node has joined the ring of an address that was already draining. The others soon pass packets to it.
    pub fn has_joined(&self, address: IpAddr) -> bool {
        self.drained_by_others.contains(&address)
    }

    /// When an update is due although the cluster has not changed.
    pub fn deadline(&self) -> Option<Instant> {
        self.skipping.values().map(|skip| skip.end).min()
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
        let mut former_addresses = std::mem::take(&mut self.addresses);
        let mut former_skips = std::mem::take(&mut self.skipping);
        let mut draining = BTreeSet::new();
        let mut with_this_node = BTreeSet::new();
        for (_, service) in state.pool_users() {
            let Some(record) = service.draining() else { continue };
            draining.extend(service.ingress_ips());
            if record.is_for_every_node || record.ring.contains_key(node) {
                with_this_node.extend(service.ingress_ips());
            }
        }
        self.drained_by_others.retain(|address| draining.contains(address));
        self.drained_by_others.extend(draining.difference(&with_this_node));

        for address in draining {
            let Some(hop) = next_hop(node, address, state) else { continue };
            let next_node = state.node_at(hop.address);
            let next_announces = next_node.is_some_and(|next| is_announcer(next, address, state));
            let time = if next_announces { ANNOUNCERS_JOINING_TIME } else { JOINING_TIME };
            let used = match former_addresses.remove(&address) {
                Some(Passing::Drain(used)) => Some(used),
                Some(Passing::Direct { .. }) | None => None,
            };
            let (hop, skip) = skip_joining_node(hop, used, former_skips.remove(&address), time);
            self.addresses.insert(address, Passing::Drain(hop));
            self.skipping.extend(skip.map(|skip| (address, skip)));
        }
    }
}

/// Chooses the hop to use now. If `desired` leads to a node that has just joined the ring, the `used` hop stays for `time`.
fn skip_joining_node(
    desired: NextHop,
    used: Option<NextHop>,
    skip: Option<Skip>,
    time: Duration,
) -> (NextHop, Option<Skip>) {
    let now = Instant::now();
    let (former, start) = match skip {
        Some(skip) if skip.hop.address == desired.address => (used, skip.start),
        // The node that was skipped may have connections that only the ring reaches now.
        Some(skip) => (Some(skip.hop), now),
        None => (used, now),
    };
    let Some(former) = former else { return (desired, None) };
    let is_new_member =
        !former.ring.contains(&desired.address) && desired.ring.contains(&former.address);
    let end = start + time;
    if !is_new_member || now >= end {
        return (desired, None);
    }
    (former, Some(Skip { hop: desired, start, end }))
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

    #[tokio::test(start_paused = true)]
    async fn a_node_that_joins_a_ring_gets_no_packet_at_first() {
        let mut cluster = Cluster::new(nodes(3));
        let mut plan = Plan::default();
        let mut next_after_n2 = |ring: &[&str]| {
            let record = ring.iter().map(|node| format!("{node}=2030-01-01T00:00:00Z")).join(",");
            cluster.put(all![
                web().assigned("198.51.100.1").annotate("ovn-nb-agent/draining", &record)
            ]);
            plan.update("n2", cluster.inputs(), |_| true);
            let Passing::Drain(hop) = &plan.addresses[&ip("198.51.100.1")] else {
                panic!("no drain")
            };
            (cluster.state.node_at(hop.address).unwrap().to_owned(), plan.deadline().is_some())
        };
        assert_eq!(next_after_n2(&["n1", "n2"]), ("n1".into(), false));
        assert_eq!(next_after_n2(&["n1", "n2", "n3"]), ("n1".into(), true));
        tokio::time::advance(JOINING_TIME).await;
        assert_eq!(next_after_n2(&["n1", "n2", "n3"]), ("n3".into(), false));
        assert_eq!(next_after_n2(&["n1", "n2"]), ("n1".into(), false));
    }

    #[test]
    fn only_a_node_that_saw_a_ring_without_itself_has_joined_it() {
        let mut cluster = Cluster::new(nodes(3));
        let mut plan = Plan::default();
        for (ring, has_joined) in [
            ("n1 n3", false),
            ("", false),
            ("n1 n2", true),
            ("n1 n2 n3", true),
            ("", false),
            ("n2 n3", false),
        ] {
            let mut ends =
                ring.split_whitespace().map(|node| format!("{node}=2030-01-01T00:00:00Z"));
            let service = web().assigned("198.51.100.1");
            cluster.put(all![service.annotate("ovn-nb-agent/draining", &ends.join(","))]);
            plan.update("n3", cluster.inputs(), |_| true);
            assert_eq!(plan.has_joined(ip("198.51.100.1")), has_joined, "{ring}");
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

    #[tokio::test(start_paused = true)]
    async fn a_new_announcer_is_skipped_for_longer_but_only_while_it_announces() {
        let mut cluster = Cluster::new(all![nodes(5), pool("p", &["198.51.100.0/24"])]);
        let mut plan = Plan::default();
        // The seconds since the last row, the ring, the announcer, and the node to which n1 passes.
        for (seconds, ring, announcer, expected) in [
            (0, "n1 n5", "n5", "n5"),
            (1, "n1 n4 n5", "n4", "n5"),
            (9, "n1 n4 n5", "n4", "n5"),
            (1, "n1 n4 n5", "n4", "n4"),
            (1, "n1 n3 n4 n5", "n3", "n4"),
            (3, "n1 n2 n3 n4 n5", "n2", "n3"),
            (3, "n1 n2 n3 n4 n5", "n5", "n2"),
        ] {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            let record =
                ring.split(' ').map(|node| format!("{node}=2030-01-01T00:00:00Z")).join(",");
            let service = web().assigned("198.51.100.1").annotate(ANNOUNCER, announcer);
            cluster.put(all![service.annotate("ovn-nb-agent/draining", &record)]);
            plan.update("n1", cluster.inputs(), |_| true);
            let Passing::Drain(hop) = &plan.addresses[&ip("198.51.100.1")] else { panic!() };
            assert_eq!(cluster.state.node_at(hop.address), Some(expected), "{ring} {announcer}");
        }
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
