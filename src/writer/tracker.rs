//! Turns changes in the cluster and in the database into dirty reconcile keys.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use itertools::{chain, iproduct};
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::queue::{Priority, Queue};
use super::rows::{Derived, Groups, NetworkRows, ReconcileKey, View, has_trap_sets, parse_member};
use crate::cluster::{Changed, Completeness, State};
use crate::nbdb::{Cache, Touched};
use crate::ovnkube::Network;
use crate::services::on_demand::Trap;
use crate::settings::Settings;
use crate::topology::stored::trap_sets_owner;
use crate::topology::{ForeignVips, Topology};
use crate::util::Name;
use crate::util::net::Family;

/// More changed Services than this at once are bulk work.
const MAX_URGENT: usize = 500;

#[derive(Default)]
pub struct Tracker {
    pub derived: Derived,
    pub queue: Queue,
    /// Whether to delete the rows of Services that the state does not have.
    prune: bool,
    /// Whether to adopt ovnkube's egress policies. It is done once, so as never to fight.
    pub adopt: bool,
    pub dirty: Dirty,
    /// Whether [`Derived::foreign`] has changed since this was cleared.
    pub has_new_foreign_vips: bool,
    /// The keys of the last batch. The server's report of those changes is no drift.
    pub written: HashSet<ReconcileKey>,
    /// The keys whose rows something else has changed, until they are repaired.
    pub drifted: HashSet<ReconcileKey>,
    /// When the cause of each waiting endpoint change happened.
    pub triggers: HashMap<Name, Timestamp>,
    /// Since when each idle Service has had no packet.
    pub idle_since: HashMap<Name, Instant>,
    /// Whether NB has the address sets of traps.
    pub has_trap_sets: bool,
}

/// What must be worked out again before the next batch.
#[derive(Default)]
pub struct Dirty {
    pub everything: bool,
    pub foreign_vips: bool,
    pub all_egress: bool,
    topology: bool,
}

impl Tracker {
    pub fn new(prune: bool, adopt: bool) -> Self {
        let mut tracker = Self { prune, adopt, ..Self::default() };
        tracker.dirty.everything = true;
        tracker.derived.demand.is_unheard = true;
        tracker
    }

    pub fn cluster_changed(&mut self, changed: &Changed, state: &State, settings: &Settings) {
        self.dirty.topology |= changed.nodes || changed.networks;
        self.dirty.foreign_vips |= changed.unknown_claims;
        if self.dirty.everything {
            return;
        }
        let egress = self.derived.egress.update(changed, state, settings);
        self.dirty.all_egress |= changed.unknown_claims
            || (self.adopt && (!changed.pod_lists.is_empty() || changed.egress_names));
        for name in egress {
            self.queue.mark(ReconcileKey::Egress(name), Priority::Urgent);
        }
        let is_bulk = changed.services.len() > MAX_URGENT;
        let priority = if is_bulk { Priority::Bulk } else { Priority::Urgent };
        for name in &changed.services {
            self.queue.mark(ReconcileKey::Service(name.clone()), priority);
        }
        for (name, triggered) in &changed.endpoints {
            self.queue.mark(ReconcileKey::Service(name.clone()), Priority::Urgent);
            if let Some(at) = triggered {
                self.triggers.entry(name.clone()).or_insert(*at);
            }
        }
        if self.has_trap_sets {
            let addresses = chain(&changed.former_cluster_ips, &changed.exposed_addresses);
            let node_ports = iproduct!(Family::BOTH, &changed.former_node_ports);
            let node_ports = node_ports.map(|(family, &port)| Trap::NodePort(family, port));
            for trap in chain(addresses.copied().map(Trap::Address), node_ports) {
                self.queue.mark(ReconcileKey::Trap(trap), priority);
            }
        }
    }

    pub fn database_changed(
        &mut self,
        mut touched: Touched,
        cache: &Cache,
        state: &State,
        settings: &Settings,
    ) {
        self.dirty.topology |=
            touched.layout || (touched.foreign_policies && settings.egress.is_some());
        let is_new = self.derived.foreign.refresh(&touched.foreign_vips, cache);
        self.has_new_foreign_vips |= is_new;
        self.has_trap_sets = has_trap_sets(cache);
        if self.dirty.everything {
            return;
        }
        // The traps' sets change with most Services, whose own keys tell whether that was drift.
        if touched.owners.remove(&trap_sets_owner()) {
            self.queue.mark(ReconcileKey::Traps, Priority::First);
            if !touched.new_sets.is_empty() {
                self.mark_services_of_sets(&touched.new_sets, state, cache, settings);
            }
            let members = iproduct!(&touched.set_members, Family::BOTH);
            for trap in members.filter_map(|(member, family)| parse_member(member, family)) {
                self.queue.mark(ReconcileKey::Trap(trap), Priority::Verify);
                for name in trap.services(state) {
                    self.queue.mark(ReconcileKey::Service(name.clone()), Priority::Verify);
                }
            }
        }
        if is_new {
            for name in touched.foreign_vips.iter().flat_map(|&address| state.services_at(address))
            {
                self.queue.mark(ReconcileKey::Service(name.clone()), Priority::Urgent);
            }
        }
        for key in touched.owners.iter().map(ReconcileKey::from_owner) {
            if self.written.contains(&key) {
                self.queue.mark(key, Priority::Verify);
            } else if state.completeness == Completeness::Live {
                self.drifted.insert(key.clone());
                self.queue.mark(key, Priority::Urgent);
            }
        }
    }

    pub fn refresh_foreign_vips(&mut self, state: &State, cache: &Cache) {
        if take(&mut self.dirty.foreign_vips) {
            self.derived.foreign = ForeignVips::discover(cache, state);
            self.has_new_foreign_vips = true;
        }
    }

    /// Works out again what is dirty, and marks the keys that depend on it.
    pub fn refresh(&mut self, state: &State, cache: &Cache, settings: &Settings) {
        let Dirty { everything, topology, all_egress, .. } = take(&mut self.dirty);
        if everything {
            let demand = take(&mut self.derived.demand);
            self.derived = Derived { demand, ..Derived::new(state, cache, settings) };
            self.has_trap_sets = has_trap_sets(cache);
            let view = self.derived.view(state, cache, settings);
            let keys = if self.prune { view.all_keys() } else { view.given_keys().collect() };
            for key in keys {
                self.queue.mark(key, Priority::Bulk);
            }
        } else if topology {
            self.discover(state, cache, settings);
        }
        if everything || topology || all_egress {
            self.mark_egress(state, cache, settings);
        }
    }

    fn discover(&mut self, state: &State, cache: &Cache, settings: &Settings) {
        let topology = Topology::discover(state, cache, settings);
        let groups = Groups::choose(&topology, cache, settings.services);
        let is_same =
            topology.gives_same_rows(&self.derived.topology) && groups == self.derived.groups;
        self.derived.topology = topology;
        self.derived.groups = groups;
        self.discover_networks(state, cache, settings);
        if is_same {
            for key in ReconcileKey::SHARED {
                self.queue.mark(key, Priority::Bulk);
            }
        } else {
            for key in self.derived.view(state, cache, settings).given_keys() {
                self.queue.mark(key, Priority::Bulk);
            }
        }
    }

    /// Finds the user-defined networks' rows again. A network that has changed marks only its own Services.
    fn discover_networks(&mut self, state: &State, cache: &Cache, settings: &Settings) {
        let discovered = NetworkRows::discover_all(state, cache, &self.derived.topology);
        let before = std::mem::replace(&mut self.derived.networks, discovered);
        let now = &self.derived.networks;
        if self.prune {
            for key in cache.port_groups.owners().map(ReconcileKey::from_owner) {
                let is_gone =
                    matches!(&key, ReconcileKey::Network(name) if !now.contains_key(name));
                if is_gone {
                    self.queue.mark(key, Priority::Bulk);
                }
            }
        }
        if self.prune && self.has_trap_sets {
            // The full sync may have come before the networks were listed.
            let view = self.derived.view(state, cache, settings);
            for (_, rows) in now.iter().filter(|&(name, _)| !before.contains_key(name)) {
                for trap in view.on_network(rows).orphaned_traps() {
                    self.queue.mark(ReconcileKey::Trap(trap), Priority::Bulk);
                }
            }
        }
        for (namespace, Network { name, .. }) in state.networks.iter() {
            if before.get(name).is_some_and(|before| before.gives_same_rows(&now[name])) {
                continue;
            }
            self.queue.mark(ReconcileKey::Network(name.clone()), Priority::Bulk);
            for (service, _) in state.services.iter_in(namespace) {
                self.queue.mark(ReconcileKey::Service(service.clone()), Priority::Bulk);
            }
        }
    }

    fn mark_egress(&mut self, state: &State, cache: &Cache, settings: &Settings) {
        let view = View { adopt: self.adopt, ..self.derived.view(state, cache, settings) };
        self.adopt = !view.adoption().is_empty();
        if self.adopt {
            self.queue.mark(ReconcileKey::NoReroute, Priority::Urgent);
        }
        if self.prune {
            for owner in cache.address_sets.owners() {
                self.queue.mark(ReconcileKey::from_owner(owner), Priority::Urgent);
            }
        }
        for (name, _) in view.egress.requests() {
            self.queue.mark(ReconcileKey::Egress(name.clone()), Priority::Urgent);
        }
    }
}
