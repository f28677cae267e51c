//! Decides whether a Service has rows, traps or both on a node that programs on demand.
//!
//! NB is the record: a Service stays as it is found there until a miss or an eviction moves it. So a restart
//! keeps the warm Services, and `check` needs nothing but NB.

use std::collections::BTreeSet;

use super::demand::Move;
use super::trap_sets::{Stage, has_trap_sets};
use super::view::View;
use crate::nbdb::Changes;
use crate::services::on_demand::{self, AlwaysProgrammed, Trap};
use crate::services::{Frozen, Inputs, Model};
use crate::settings::ProgrammingMode;
use crate::util::Name;

/// What a Service should have in NB.
#[derive(Debug, Clone, PartialEq)]
pub enum Warmth {
    /// The Service has rows, because this NB has those of every Service.
    NotOnDemand,
    Always(AlwaysProgrammed),
    /// The Service has rows, and may lose them.
    Warm,
    Trapped(Stage, BTreeSet<Trap>),
}

impl Warmth {
    pub fn is_cold(&self) -> bool {
        matches!(self, Self::Trapped(Stage::Cold, _))
    }
}

impl<'a> View<'a> {
    /// Whether a Service of this view's network can be without rows. The traps need both of a node's switches.
    pub fn is_on_demand(self) -> bool {
        self.settings.programming == ProgrammingMode::OnDemand
            && !self.demand.is_unheard
            && self.cache.has_meters
            && self.topology.is_one_node_zone
            && self.topology.unenforced.is_empty()
    }

    /// This view must be that of the Service's own network.
    pub fn warmth(self, model: &Model) -> Warmth {
        let [node] = &self.topology.nodes[..] else { return Warmth::NotOnDemand };
        if !self.is_on_demand() {
            return Warmth::NotOnDemand;
        }
        if !self.groups.connect_groups.is_empty() {
            return Warmth::Always(AlwaysProgrammed::Connected);
        }
        let Self { state, settings, foreign, .. } = self;
        let traps =
            match on_demand::traps(model, Some(&node.name), Inputs { state, settings, foreign }) {
                Ok(traps) => traps,
                Err(reason) => return Warmth::Always(reason),
            };
        let sets = self.trap_sets();
        if !traps.iter().all(|&trap| sets.can_list(trap)) {
            return Warmth::NotOnDemand;
        }
        let is_idle = || traps.iter().any(|&trap| sets.lists(trap, Stage::Idle));
        match self.demand.moves.get(model.name) {
            Some(Move::ToWarm) => Warmth::Warm,
            Some(&Move::To(stage)) => Warmth::Trapped(stage, traps),
            None if !self.has_rows(model.name) => Warmth::Trapped(Stage::Cold, traps),
            None if is_idle() => Warmth::Trapped(Stage::Idle, traps),
            None => Warmth::Warm,
        }
    }

    /// No miss can move a frozen Service, so its traps would hold packets for ever. Only a cold one keeps those of
    /// its cluster IPs, as the record that the agent has it. A Service that only waits for a list keeps all.
    pub(super) fn warmth_while_frozen(self, name: &Name, why: &Frozen) -> Option<Warmth> {
        if why.only_awaits_list() {
            return None;
        }
        if !self.is_cold(name) {
            return Some(Warmth::Warm);
        }
        let cluster_ips = self.state.services.get(name)?.cluster_ips.iter();
        Some(Warmth::Trapped(Stage::Cold, cluster_ips.copied().map(Trap::Address).collect()))
    }

    pub fn has_traps(self) -> bool {
        self.on_each_network().any(|network| network.trap_sets().listed().next().is_some())
    }

    /// Leaves a Service with the traps of its `warmth`, and no others.
    pub fn trap_changes(self, name: &Name, warmth: &Warmth) -> Changes {
        let mut changes = Changes::default();
        if !has_trap_sets(self.cache) {
            return changes;
        }
        let Some(service) = self.state.services.get(name) else { return changes };
        let sets = self.on_network_of(name).trap_sets();
        for trap in Trap::possible_for(service) {
            let desired = match warmth {
                Warmth::Trapped(stage, traps) if traps.contains(&trap) => Some(*stage),
                _ => None,
            };
            sets.reconcile(trap, desired, &mut changes);
        }
        changes
    }

    /// The traps that this view's network lists, and that none of its Services has any more.
    pub fn orphaned_traps(self) -> impl Iterator<Item = Trap> {
        self.trap_sets().listed().filter(move |&trap| self.is_orphaned(trap))
    }

    pub(super) fn orphan_removal(self, trap: Trap) -> Changes {
        let mut changes = Changes::default();
        for network in self.on_each_network().filter(|network| network.is_orphaned(trap)) {
            network.trap_sets().reconcile(trap, None, &mut changes);
        }
        changes
    }

    fn is_orphaned(self, trap: Trap) -> bool {
        let prefix_of = |name| self.state.networks.known(name).map(|network| network.prefix());
        !trap
            .services(self.state)
            .any(|name| prefix_of(name).unwrap_or_default() == self.topology.prefix)
    }
}
