//! Moves Services between warm, idle and cold, by what the node's traffic shows.
//!
//! A Service loses its rows in two steps. If no connection to it is open, it becomes idle: its packets are trapped,
//! and its rows stay. If no packet comes for a whole round, and for as long as its affinity lasts, it becomes
//! cold. So no connection can begin between the look at conntrack and the removal of the rows.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::take;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use itertools::Itertools;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::queue::Priority;
use super::rows::{Move, ReconcileKey, Stage, Throttle, View, Warmth};
use super::tracker::Tracker;
use crate::cluster::State;
use crate::nbdb::Cache;
use crate::services::Resolved;
use crate::services::on_demand::Trap;
use crate::settings::Settings;
use crate::util::net::{Family, covering_subnet};
use crate::util::{Name, Text};

/// What passes between the loop that hears a node's misses and the writer.
#[derive(Default)]
pub struct Mailbox {
    reports: RefCell<Reports>,
    has_reports: Notify,
    /// Whether NB has the traps' shared rows, so that there may be misses to hear.
    pub has_traps: watch::Sender<bool>,
}

/// What has been reported since the writer last looked.
#[derive(Default)]
pub struct Reports {
    /// Whether misses can be heard at all.
    pub is_heard: Option<bool>,
    pub missed: HashSet<Trap>,
    /// The destinations of all open connections. This report begins a round of evictions.
    pub in_use: Option<HashSet<Trap>>,
    pub throttled: Option<BTreeSet<IpAddr>>,
}

impl Mailbox {
    pub fn report(&self, add: impl FnOnce(&mut Reports)) {
        add(&mut self.reports.borrow_mut());
        self.has_reports.notify_one();
    }

    pub(super) fn take(&self) -> Reports {
        self.reports.take()
    }

    pub(super) async fn wait(&self) {
        self.has_reports.notified().await;
    }
}

impl Tracker {
    pub fn take_in_reports(
        &mut self,
        reports: Reports,
        state: &State,
        cache: &Cache,
        settings: &Settings,
    ) {
        let Reports { is_heard, missed, in_use, throttled } = reports;
        if let Some(is_heard) = is_heard {
            self.derived.demand.is_unheard = !is_heard;
            self.dirty.everything = true;
        }
        if let Some(clients) = throttled {
            let subnets =
                if clients.is_empty() { Vec::new() } else { cluster_ip_subnets(state, settings) };
            self.derived.demand.throttle = Some(Throttle { clients, subnets });
            self.queue.mark(ReconcileKey::Traps, Priority::First);
        }
        if let Some(in_use) = in_use
            && !self.dirty.everything
        {
            let view = self.derived.view(state, cache, settings);
            for (name, to) in evictions(view, &in_use, &mut self.idle_since, Instant::now()) {
                self.move_service(name, to, Priority::Bulk);
            }
        }
        for trap in missed {
            self.queue.mark(ReconcileKey::Trap(trap), Priority::Demanded);
            for name in trap.services(state) {
                self.move_service(name.clone(), Move::ToWarm, Priority::Demanded);
            }
        }
    }

    /// Marks the Services of the networks that have these new address sets, since a new set lists no trap.
    pub fn mark_services_of_sets(
        &mut self,
        names: &HashSet<Text>,
        state: &State,
        cache: &Cache,
        settings: &Settings,
    ) {
        let view = self.derived.view(state, cache, settings);
        let has_new_set = |network: View| {
            let sets = network.trap_sets();
            sets.all().any(|set| names.contains(&sets.name(set)))
        };
        let networks = view.on_each_network().filter(|&network| has_new_set(network));
        let prefixes: HashSet<_> =
            networks.map(|network| network.topology.prefix.clone()).collect();
        self.dirty.everything |= prefixes.contains("");
        for (namespace, network) in state.networks.iter() {
            if prefixes.contains(network.prefix().as_str()) {
                for (name, _) in state.services.iter_in(namespace) {
                    self.queue.mark(ReconcileKey::Service(name.clone()), Priority::Bulk);
                }
            }
        }
    }

    fn move_service(&mut self, name: Name, to: Move, priority: Priority) {
        if to == Move::ToWarm {
            self.idle_since.remove(&name);
        }
        self.derived.demand.moves.insert(name.clone(), to);
        self.queue.mark(ReconcileKey::Service(name), priority);
    }
}

/// The Services that one round moves.
fn evictions(
    view: View,
    in_use: &HashSet<Trap>,
    idle_since: &mut HashMap<Name, Instant>,
    now: Instant,
) -> Vec<(Name, Move)> {
    let used: HashSet<&Name> = in_use.iter().flat_map(|trap| trap.services(view.state)).collect();
    let owners = view.cache.load_balancers.owners().map(ReconcileKey::from_owner);
    let with_rows = owners.filter_map(|key| key.service().cloned());
    // A cold Service has connections if they began under another proxy, or before NB lost its rows.
    let names = with_rows.chain(used.iter().copied().cloned()).unique();
    let idle_before = take(idle_since);
    let mut moves = Vec::new();
    for name in names {
        let Resolved::Served(model) = view.resolve(&name) else { continue };
        let is_used = used.contains(&name);
        match view.on_network_of(&name).warmth(&model) {
            Warmth::Trapped(..) if is_used => moves.push((name.clone(), Move::ToWarm)),
            // A miss that is being served counts as a use.
            Warmth::Warm if !is_used && !view.demand.moves.contains_key(&name) => {
                idle_since.insert(name.clone(), now);
                moves.push((name.clone(), Move::To(Stage::Idle)));
            }
            Warmth::Trapped(Stage::Idle, _) => {
                let affinity = Duration::from_secs(model.affinity.unwrap_or(0).into());
                let since = idle_before.get(&name).copied().unwrap_or(now);
                if now - since > affinity {
                    moves.push((name.clone(), Move::To(Stage::Cold)));
                } else {
                    idle_since.insert(name.clone(), since);
                }
            }
            Warmth::NotOnDemand
            | Warmth::Always(_)
            | Warmth::Warm
            | Warmth::Trapped(Stage::Cold, _) => {}
        }
    }
    moves
}

/// The smallest subnets with all cluster IPs. A cluster may have several Service CIDRs with other networks between
/// them, so no subnet is wider than a usual Service CIDR, and none covers a node or a pod subnet.
fn cluster_ip_subnets(state: &State, settings: &Settings) -> Vec<IpNet> {
    let mut by_block = BTreeMap::<IpNet, BTreeSet<IpAddr>>::new();
    for &address in state.services.iter().flat_map(|(_, service)| &service.cluster_ips) {
        let length = if address.is_ipv4() { 16 } else { 64 };
        by_block.entry(IpNet::new_assert(address, length).trunc()).or_default().insert(address);
    }
    let nodes = state.nodes.iter().flat_map(|(_, node)| node.addresses.iter().copied());
    let others = nodes.chain(state.pod_subnets(settings).map(|subnet| subnet.addr())).collect_vec();
    let subnets = by_block
        .iter()
        .filter_map(|(block, addresses)| covering_subnet(addresses, Family::of(block.addr())));
    subnets.filter(|subnet| !others.iter().any(|address| subnet.contains(address))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn the_throttle_covers_the_cluster_ips_and_no_network_between_them() {
        let cluster_ips = [
            "10.96.0.1 fd96::1",
            "10.96.3.7 fd96::ff",
            "10.250.0.1",
            "10.250.0.9",
            "172.18.0.0",
            "172.18.0.200",
        ];
        let services = cluster_ips
            .iter()
            .enumerate()
            .map(|(at, addresses)| service(&format!("s{at}"), addresses).0);
        let cluster = Cluster::new(all![nodes(2), services.collect_vec()]);
        let subnets = cluster_ip_subnets(&cluster.state, &cluster.settings);
        assert_eq!(subnets.iter().join(" "), "10.96.0.0/22 10.250.0.0/28 fd96::/120");
    }
}
