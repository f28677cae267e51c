//! The `cluster` role: what the one leading agent writes back to Kubernetes.

mod addresses;
mod hosts;
mod marks;
mod patches;
pub mod probe;
mod prober;

use std::collections::{BTreeSet, HashSet};

use self::addresses::Addresses;
use self::hosts::Hosts;
use self::probe::Probing;
use self::prober::Prober;
use crate::cluster::{
    Changed, Client, Leadership, LeaseOptions, Name, Outbox, Recorder, Remark, State, Watches,
};
use crate::metrics::Metrics;
use crate::said::Said;
use crate::services::Subject;
use crate::settings::Settings;

pub struct Options {
    pub lease: LeaseOptions,
    pub probing: Option<Probing>,
}

pub struct Controller {
    client: Client,
    metrics: Metrics,
    probing: Option<Probing>,
    leadership: Leadership,
    recorder: Recorder,
    term: Option<Term>,
}

/// What is remembered for as long as this agent leads.
struct Term {
    number: i32,
    outbox: Outbox,
    hosts: Hosts,
    addresses: Addresses,
    prober: Prober,
    /// Services whose warnings are to be looked at.
    dirty: BTreeSet<Name>,
    warnings: Said<Name, Remark>,
    /// The remarks of the last election and allocation.
    remarks: HashSet<Remark>,
    decision_due: bool,
    has_warned: bool,
    has_decided: bool,
}

impl Controller {
    pub fn new(client: Client, Options { lease, probing }: Options, metrics: Metrics) -> Self {
        let (leadership, recorder) =
            (Leadership::contend(client.clone(), lease), Recorder::new(client.clone()));
        Self { client, metrics, probing, leadership, recorder, term: None }
    }

    /// Waits until [`Self::advance`] has something to do although the cluster has not changed.
    pub async fn wake(&mut self) {
        let Some(term) = &mut self.term else { return self.leadership.changed().await };
        tokio::select! {
            () = self.leadership.changed() => {}
            () = term.outbox.wake() => {}
            changed = term.prober.wake() => term.decision_due |= changed,
        }
    }

    pub fn advance(
        &mut self,
        changed: &Changed,
        state: &State,
        settings: &Settings,
        watches: &mut Watches,
    ) {
        let number = self.leadership.term();
        self.metrics.leader.set(number.is_some().into());
        if self.term.as_ref().map(|term| term.number) != number {
            self.metrics.forget_cluster();
            self.term = number.map(|number| self.begin(number, state));
        }
        let Some(term) = &mut self.term else { return };
        term.dirty.extend(changed.services.iter().chain(changed.endpoints.keys()).cloned());
        if changed.node_addresses {
            term.dirty.extend(state.exposed().map(|(name, _)| name.clone()));
        }
        term.decision_due |= term.outbox.settle(state)
            || changed.bears_on_hosts(state)
            || term.addresses.is_waiting()
            || term.hosts.is_pausing();
        if watches.are_loaded() {
            if std::mem::take(&mut term.decision_due) {
                term.decide(state, settings, watches, &self.recorder, &self.metrics);
            }
            term.prober.keep_going(state, &term.hosts);
        }
    }

    /// Records Events for the Services that have changed.
    pub fn warn(&mut self, state: &State, settings: &Settings) {
        if let Some(term) = &mut self.term {
            term.warn(state, settings, &self.recorder);
        }
    }

    fn begin(&self, number: i32, state: &State) -> Term {
        Term {
            number,
            outbox: Outbox::new(self.client.clone()),
            hosts: Hosts::default(),
            addresses: Addresses::new(number),
            prober: Prober::new(self.probing),
            dirty: state.services.names().cloned().collect(),
            warnings: Said::default(),
            remarks: HashSet::new(),
            decision_due: true,
            has_warned: false,
            has_decided: false,
        }
    }
}

impl Term {
    fn warn(&mut self, state: &State, settings: &Settings, recorder: &Recorder) {
        for name in std::mem::take(&mut self.dirty) {
            let warnings = Subject::warnings_of(&name, state, settings);
            let remarks =
                warnings.iter().map(|warning| Remark::new(&name, state, warning.reason(), warning));
            let left_alone = |why| {
                Remark::new(
                    &name,
                    state,
                    "Malformed",
                    format_args!("its rows are left as they are, because {why}"),
                )
            };
            for remark in self
                .warnings
                .news(&name, remarks.chain(state.doubt(&name).map(left_alone)).collect())
            {
                recorder.record(remark, !self.has_warned);
            }
        }
        self.has_warned = true;
    }

    /// Failover goes first, since the outbox sends only so much at once.
    fn decide(
        &mut self,
        state: &State,
        settings: &Settings,
        watches: &mut Watches,
        recorder: &Recorder,
        metrics: &Metrics,
    ) {
        let mut remarks = self.hosts.settle(
            state,
            settings,
            &self.prober.reachability,
            &mut self.outbox,
            metrics,
        );
        remarks.extend(self.addresses.settle(state, settings, watches, &mut self.outbox, metrics));
        for remark in remarks.iter().filter(|remark| !self.remarks.contains(remark)) {
            tracing::warn!("{remark}");
            recorder.record(remark.clone(), !self.has_decided);
        }
        self.remarks = remarks.into_iter().collect();
        self.has_decided =
            watches.are_all_loaded() && !self.addresses.is_waiting() || self.has_decided;
    }
}
