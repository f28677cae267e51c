//! Turns news from the cluster and from the database into dirty work.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use itertools::chain;
use k8s_openapi::jiff::Timestamp;

use super::queue::{Priority, Queue};
use crate::base::Name;
use crate::base::settings::Settings;
use crate::k8s::{Changed, Completeness, Network, State};
use crate::nbdb::{Cache, Touched};
use crate::rows::{Derived, Groups, NetworkRows, View, Work};
use crate::topology::{ForeignVips, Topology};

/// More changed Services than this at once are bulk work.
const MOST_URGENT: usize = 500;

#[derive(Default)]
pub struct Tracker {
    pub derived: Derived,
    pub queue: Queue,
    /// Whether to delete the rows of Services that the state does not have.
    prune: bool,
    /// Whether to adopt ovnkube's egress policies. It is done once, so as never to fight.
    pub adopt: bool,
    pub due: Due,
    /// Whether [`Derived::foreign`] has changed since this was cleared.
    pub has_new_foreign_vips: bool,
    /// The last batch, whose echo from the server is no drift.
    pub written: HashSet<Work>,
    pub drifted: HashSet<Work>,
    /// When the cause of each waiting endpoint change happened.
    pub triggers: HashMap<Name, Timestamp>,
}

/// What must be worked out again before the next batch.
#[derive(Default)]
pub struct Due {
    pub everything: bool,
    pub foreign_vips: bool,
    pub all_egress: bool,
    topology: bool,
}

impl Tracker {
    pub fn new(prune: bool, adopt: bool) -> Self {
        Self { prune, adopt, due: Due { everything: true, ..Due::default() }, ..Self::default() }
    }

    pub fn cluster_changed(&mut self, changed: &Changed, state: &State, settings: &Settings) {
        self.due.topology |= changed.nodes || changed.networks;
        self.due.foreign_vips |= changed.unknown_claims;
        if self.due.everything {
            return;
        }
        let egress = self.derived.egress.update(changed, state, settings);
        self.due.all_egress |= changed.unknown_claims
            || (self.adopt && (!changed.pod_lists.is_empty() || changed.egress_names));
        egress.into_iter().for_each(|name| self.queue.mark(Work::Egress(name), Priority::Urgent));
        let is_bulk = changed.services.len() > MOST_URGENT;
        for name in &changed.services {
            let priority = if is_bulk { Priority::Bulk } else { Priority::Urgent };
            self.queue.mark(Work::Service(name.clone()), priority);
        }
        for (name, triggered) in &changed.endpoints {
            self.queue.mark(Work::Service(name.clone()), Priority::Urgent);
            if let Some(at) = triggered {
                self.triggers.entry(name.clone()).or_insert(*at);
            }
        }
    }

    pub fn database_changed(
        &mut self,
        touched: Touched,
        cache: &Cache,
        state: &State,
        settings: &Settings,
    ) {
        self.due.topology |=
            touched.layout || (touched.foreign_policies && settings.egress.is_some());
        let is_new = self.derived.foreign.refresh(&touched.foreign_vips, cache);
        self.has_new_foreign_vips |= is_new;
        if self.due.everything {
            return;
        }
        for name in
            touched.foreign_vips.iter().filter(|_| is_new).flat_map(|&it| state.services_at(it))
        {
            self.queue.mark(Work::Service(name.clone()), Priority::Urgent);
        }
        for work in touched.owners.iter().map(Work::of) {
            if self.written.contains(&work) {
                self.queue.mark(work, Priority::Verify);
            } else if state.completeness == Completeness::Live {
                self.drifted.insert(work.clone());
                self.queue.mark(work, Priority::Urgent);
            }
        }
    }

    pub fn refresh_foreign_vips(&mut self, state: &State, cache: &Cache) {
        if take(&mut self.due.foreign_vips) {
            self.derived.foreign = ForeignVips::of(cache, state);
            self.has_new_foreign_vips = true;
        }
    }

    /// Works out what is due, and marks the work that depends on it.
    pub fn refresh(&mut self, state: &State, cache: &Cache, settings: &Settings) {
        let Due { everything, topology, all_egress, .. } = take(&mut self.due);
        if everything {
            self.derived = Derived::of(state, cache, settings);
            let view = self.derived.view(state, cache, settings);
            let work = if self.prune { view.all_work() } else { view.given_work().collect() };
            work.into_iter().for_each(|work| self.queue.mark(work, Priority::Bulk));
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
        (self.derived.topology, self.derived.groups) = (topology, groups);
        self.discover_networks(state, cache);
        let mark = |work| self.queue.mark(work, Priority::Bulk);
        match is_same {
            true => Work::SHARED.into_iter().for_each(mark),
            false => self.derived.view(state, cache, settings).given_work().for_each(mark),
        }
    }

    /// A network that changes costs only its own Services.
    fn discover_networks(&mut self, state: &State, cache: &Cache) {
        let now = NetworkRows::of_all(state, cache, &self.derived.topology);
        let (before, now) =
            (std::mem::replace(&mut self.derived.networks, now), &self.derived.networks);
        let with_rows = cache.port_groups.owners().filter(|_| self.prune).map(Work::of);
        let gone =
            with_rows.filter(|it| matches!(it, Work::Network(name) if !now.contains_key(name)));
        gone.for_each(|work| self.queue.mark(work, Priority::Bulk));
        for (namespace, Network { name, .. }) in state.networks.iter() {
            if !before.get(name).is_some_and(|before| before.gives_same_rows(&now[name])) {
                let services =
                    state.services.iter_in(namespace).map(|(it, _)| Work::Service(it.clone()));
                chain([Work::Network(name.clone())], services)
                    .for_each(|it| self.queue.mark(it, Priority::Bulk));
            }
        }
    }

    fn mark_egress(&mut self, state: &State, cache: &Cache, settings: &Settings) {
        let view = View { adopt: self.adopt, ..self.derived.view(state, cache, settings) };
        self.adopt = !view.adoption().is_empty();
        let with_rows = cache.address_sets.owners().filter(|_| self.prune).map(Work::of);
        let asking = view.egress.requests().map(|(name, _)| Work::Egress(name.clone()));
        for work in chain!(self.adopt.then_some(Work::NoReroute), with_rows, asking) {
            self.queue.mark(work, Priority::Urgent);
        }
    }
}
