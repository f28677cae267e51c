//! The `cluster` role: what the one leading agent writes back to Kubernetes.

use std::collections::BTreeSet;

use super::metrics::Metrics;
use super::said::Said;
use crate::cluster::{
    Changed, Client, Leadership, LeaseOptions, Name, Recorder, Remark, State, Watches,
};
use crate::services::Subject;
use crate::settings::Settings;

pub struct Options {
    pub lease: LeaseOptions,
}

pub struct Controller {
    metrics: Metrics,
    leadership: Leadership,
    recorder: Recorder,
    term: Option<Term>,
}

/// What is remembered for as long as this agent leads.
struct Term {
    number: i32,
    /// Services to look at once the lists are in.
    dirty: BTreeSet<Name>,
    warnings: Said<Name, Remark>,
    fresh: bool,
}

impl Controller {
    pub fn new(client: Client, options: Options, metrics: Metrics) -> Self {
        Self {
            metrics,
            leadership: Leadership::contend(client.clone(), options.lease),
            recorder: Recorder::new(client),
            term: None,
        }
    }

    /// Waits until [`Self::advance`] has something to do although the cluster has not changed.
    pub async fn wake(&mut self) {
        self.leadership.changed().await;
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
            let begin = |number| Term {
                number,
                dirty: state.services.names().cloned().collect(),
                warnings: Said::default(),
                fresh: true,
            };
            self.term = number.map(begin);
        }
        let Some(term) = &mut self.term else { return };
        term.dirty.extend(changed.services.iter().chain(changed.endpoints.keys()).cloned());
        if changed.node_addresses {
            term.dirty.extend(
                state
                    .services
                    .iter()
                    .filter(|(_, service)| service.is_exposed())
                    .map(|(name, _)| name.clone()),
            );
        }
        if !watches.are_loaded() {
            return;
        }
        for name in std::mem::take(&mut term.dirty) {
            let warnings =
                Subject::served(&name, state, settings).map(Subject::warnings).unwrap_or_default();
            let remarks =
                warnings.iter().map(|warning| Remark::new(&name, state, warning.reason(), warning));
            let malformed = state.doubt(&name).map(|why| {
                Remark::new(
                    &name,
                    state,
                    "Malformed",
                    format_args!("its rows are left as they are, because {why}"),
                )
            });
            for remark in term.warnings.news(&name, remarks.chain(malformed).collect()) {
                self.recorder.record(remark, term.fresh);
            }
        }
        term.fresh = false;
    }
}
