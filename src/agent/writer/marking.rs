//! Turns news from the cluster and from the database into dirty work.

use anyhow::bail;
use itertools::{Itertools, chain};
use tracing::{info, warn};

use super::{BATCH_WORK, Writer};
use crate::agent::queue::Lane;
use crate::agent::{View, Work};
use crate::cluster::{Changed, State};
use crate::egress::legacy;
use crate::nbdb::{Error, Notice, Remote, Touched};
use crate::ovnkube;
use crate::settings::Settings;
use crate::topology::{Census, Topology};

impl Writer {
    pub fn cluster_changed(&mut self, changed: &Changed, state: &State) {
        self.survey_due |= changed.nodes;
        self.egress_due |= changed.nodes || !changed.egress.is_empty();
        self.full_sync_due |= !self.replica.may_write();
        if self.full_sync_due {
            return;
        }
        if changed.node_addresses {
            state
                .exposed()
                .for_each(|(name, _)| self.queue.mark(Work::Service(name.clone()), Lane::Bulk));
        }
        let lane = if changed.services.len() > BATCH_WORK { Lane::Bulk } else { Lane::Urgent };
        for name in &changed.services {
            self.queue.mark(Work::Service(name.clone()), lane);
        }
        for (name, triggered) in &changed.endpoints {
            self.queue.mark(Work::Service(name.clone()), Lane::Urgent);
            if let Some(at) = triggered {
                self.triggers.entry(name.clone()).or_insert(*at);
            }
        }
    }

    /// Takes in a notice and all that wait behind it. Fails if the agent must not go on.
    pub fn listen(
        &mut self,
        mut first: Option<Notice>,
        state: &State,
        settings: &Settings,
    ) -> anyhow::Result<()> {
        while let Some(notice) = first.take().or_else(|| self.replica.waiting_notice()) {
            match notice {
                Notice::Changed(touched) => {
                    if !touched.foreign_vips.is_empty() {
                        ovnkube::refuse_its_services(self.replica.cache(), settings)?;
                    }
                    self.database_changed(touched, state);
                }
                Notice::Connected { remote, resumed, notes } => {
                    self.metrics.connections.inc();
                    ovnkube::refuse_its_services(self.replica.cache(), settings)?;
                    info!(resumed, "connected to {remote}");
                    self.warn_once(schema_notes(&remote, &notes));
                    self.full_sync_due = true;
                }
                Notice::Writer(true) => info!("this agent is now the writer"),
                Notice::Writer(false) => info!("another agent is the writer; standing by"),
                Notice::Lost(remote, error) => warn!("lost the connection to {remote}: {error}"),
                Notice::Unreachable(failures) => {
                    if self.metrics.connections.get() == 0
                        && failures.iter().all(|(_, error)| error.is_misconfiguration())
                    {
                        bail!(complaints(&failures).join("\n"));
                    }
                    self.warn_once(complaints(&failures));
                }
            }
            self.full_sync_due |= !self.replica.may_write();
        }
        self.written.clear();
        Ok(())
    }

    fn warn_once(&mut self, troubles: impl Iterator<Item = String>) {
        for trouble in self.connection_errors.news(&(), troubles.collect()) {
            warn!("{trouble}");
        }
    }

    fn database_changed(&mut self, touched: Touched, state: &State) {
        self.survey_due |= touched.layout;
        self.egress_due |= touched.layout || touched.foreign_policies;
        if self.full_sync_due {
            return;
        }
        let rivals = touched.foreign_vips.iter().flat_map(|&address| state.services_at(address));
        rivals.for_each(|(name, _)| self.queue.mark(Work::Service(name.clone()), Lane::Urgent));
        for work in touched.owners.iter().map(Work::of) {
            if self.written.contains(&work) {
                self.queue.mark(work, Lane::Verify);
            } else if self.remit.census == Census::Complete {
                self.drifted.insert(work.clone());
                self.queue.mark(work, Lane::Urgent);
            }
        }
    }

    /// Brings the topology up to date, and marks what depends on it.
    pub(super) fn survey(&mut self, state: &State, settings: &Settings) {
        let full = std::mem::take(&mut self.full_sync_due);
        if !std::mem::take(&mut self.survey_due) && !full {
            return;
        }
        let cache = self.replica.cache();
        let topology = Topology::survey(state, self.remit.census, cache, settings);
        let view = View { state, cache, topology: &topology, settings, adopt: self.remit.adopt };
        let mut mark = |work| self.queue.mark(work, Lane::Bulk);
        match (full, self.remit.prune) {
            (true, true) => view.all_work().into_iter().for_each(mark),
            _ if full || !topology.gives_same_rows(&self.topology) => {
                view.given_work().for_each(mark)
            }
            _ => Work::SHARED.into_iter().for_each(&mut mark),
        }
        self.topology = topology;
    }

    /// Egress services are few and depend on one another, so any change marks them all.
    pub(super) fn mark_egress(&mut self, state: &State, settings: &Settings) {
        if !std::mem::take(&mut self.egress_due) {
            return;
        }
        let cache = self.replica.cache();
        self.remit.adopt =
            self.remit.adopt && !legacy::removal(state, cache, &self.topology, settings).is_empty();
        let is_off_with_rows =
            settings.egress.is_none() && cache.address_sets.owners().next().is_some();
        let with_rows = cache.address_sets.owners().filter(|_| self.remit.prune).map(Work::of);
        let asking =
            state.egress_names().filter(|_| settings.egress.is_some()).cloned().map(Work::Egress);
        for work in chain!(
            (self.remit.adopt || is_off_with_rows).then_some(Work::NoReroute),
            with_rows,
            asking
        ) {
            self.queue.mark(work, Lane::Urgent);
        }
    }
}

pub fn schema_notes(remote: &Remote, notes: &[String]) -> impl Iterator<Item = String> {
    notes.iter().map(move |note| format!("the schema at {remote} is older or trimmed; {note}"))
}

pub fn complaints(failures: &[(Remote, Error)]) -> impl Iterator<Item = String> {
    failures.iter().map(|(remote, error)| format!("cannot use {remote}: {error}"))
}
