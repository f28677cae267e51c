//! The `nb` role: drains the dirty set into bounded transactions.

mod marking;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use itertools::chain;
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;
use tracing::{debug, error, info, warn};

pub(super) use self::marking::{complaints, schema_notes};
use super::hand_back::HandBack;
use super::queue::{Lane, Queue, Turn};
use super::{View, Work};
use crate::cluster::{Name, State};
use crate::egress::policies;
use crate::metrics::Metrics;
use crate::nbdb::{Changes, OperationError, Outcome, Replica};
use crate::said::Said;
use crate::settings::Settings;
use crate::topology::{Census, Topology};

/// A batch closes at this many changed rows, at this many references, or after this much work has
/// been looked at. Much larger or smaller transactions cost the server more for each row.
const BATCH_ROWS: usize = 150;
const BATCH_REFERENCES: usize = 10_000;
const BATCH_WORK: usize = 500;

/// How far a writer may go.
#[derive(Debug, Clone, Copy)]
pub struct Remit {
    pub census: Census,
    /// Whether to delete the rows of Services that the state does not have.
    pub prune: bool,
    pub hand_back_timeout: Duration,
    /// Whether to adopt ovnkube's egress policies. It is done once, so as never to fight.
    pub adopt: bool,
}

pub struct Writer {
    pub replica: Replica,
    remit: Remit,
    metrics: Metrics,
    topology: Topology,
    survey_due: bool,
    full_sync_due: bool,
    egress_due: bool,
    queue: Queue,
    hand_back: HandBack,
    notes: Said<Work, String>,
    refusals: Said<Work, String>,
    connection_errors: Said<(), String>,
    /// The last batch, whose echo from the server is no drift.
    written: HashSet<Work>,
    drifted: HashSet<Work>,
    triggers: HashMap<Name, Timestamp>,
    /// How many operations have been committed.
    pub operations: usize,
    /// How often another writer has taken the token.
    pub fencings: usize,
}

impl Writer {
    pub fn new(replica: Replica, remit: Remit, metrics: Metrics) -> Self {
        Self {
            replica,
            remit,
            metrics,
            topology: Topology::default(),
            survey_due: true,
            full_sync_due: true,
            egress_due: false,
            queue: Queue::default(),
            hand_back: HandBack::new(remit.hand_back_timeout),
            notes: Said::default(),
            refusals: Said::default(),
            connection_errors: Said::default(),
            written: HashSet::new(),
            drifted: HashSet::new(),
            triggers: HashMap::new(),
            operations: 0,
            fencings: 0,
        }
    }

    /// How much work waits.
    pub fn backlog(&self) -> usize {
        self.queue.len()
    }

    /// How much work the server keeps refusing.
    pub fn failing(&self) -> usize {
        self.queue.failing()
    }

    /// Whether everything has been looked at, and written where needed.
    pub fn is_caught_up(&self) -> bool {
        self.replica.may_write()
            && !self.full_sync_due
            && !self.egress_due
            && !self.queue.has_unwritten()
    }

    pub fn is_handing_back(&self) -> bool {
        self.hand_back.alarm().is_some()
    }

    /// When there will be work even if nothing happens.
    pub fn alarm(&self) -> Option<Instant> {
        chain(self.queue.next_retry(), self.hand_back.alarm())
            .min()
            .filter(|_| self.replica.may_write())
    }

    /// Commits at most one batch, and says whether there may be more. Call [`Self::listen`] first.
    pub async fn advance(&mut self, state: &State, settings: &Settings) -> bool {
        if !self.replica.may_write() {
            return false;
        }
        self.survey(state, settings);
        self.mark_egress(state, settings);
        let released = self.hand_back.poll(&self.replica).await;
        released.into_iter().for_each(|name| self.queue.mark(Work::Service(name), Lane::Urgent));
        let Some(turn) =
            self.queue.turn(Instant::now(), self.topology.is_built(self.replica.cache()))
        else {
            return false;
        };
        let (batch, changes) = self.gather(turn, state, settings);
        if batch.is_empty() {
            return true;
        }
        if self.replica.has_token() {
            self.commit(batch, changes).await;
        } else if let Outcome::Refused(why) = self.replica.take_token().await {
            batch.into_iter().for_each(|work| self.refused(vec![work], &why));
        } else {
            self.queue.again(batch);
        }
        true
    }

    /// The work of this turn that needs a write, with its changes.
    fn gather(
        &mut self,
        mut turn: Turn,
        state: &State,
        settings: &Settings,
    ) -> (Vec<Work>, Changes) {
        let view = View {
            state,
            cache: self.replica.cache(),
            topology: &self.topology,
            settings,
            adopt: self.remit.adopt,
        };
        let (mut batch, mut changes) = (Vec::new(), Changes::default());
        let mut rows = 0;
        for looked_at in 0.. {
            let references = changes.operations().len() - rows;
            let is_full =
                looked_at == BATCH_WORK || rows >= BATCH_ROWS || references >= BATCH_REFERENCES;
            let next = match &mut turn {
                Turn::Lane(_) if is_full => None,
                Turn::Lane(lane) => self.queue.pop(*lane),
                Turn::Suspects(suspects) => suspects.pop(),
            };
            let Some(work) = next else { break };
            let step = view.step(&work);
            self.metrics.decisions.inc();
            self.notes.news(&work, step.notes).iter().for_each(|note| warn!("{work}: {note}"));
            let held = match &work {
                Work::Service(name) => {
                    self.hand_back.holds(name, !step.changes.is_empty(), state, settings)
                }
                Work::Egress(_) => {
                    settings.egress.is_some()
                        && view.topology.cluster_router.is_some()
                        && !policies::are_shared_in_place(view.cache)
                }
                _ => false,
            };
            if step.changes.is_empty() || held {
                self.queue.succeeded(&work);
                self.refusals.news(&work, Vec::new());
                self.drifted.remove(&work);
                if let Work::Service(name) = &work {
                    self.triggers.remove(name);
                }
            } else {
                rows += step.changes.operations().iter().filter(|it| !it.is_reference()).count();
                changes.append(step.changes);
                batch.push(work);
            }
        }
        (batch, changes)
    }

    async fn commit(&mut self, batch: Vec<Work>, changes: Changes) {
        let (operations, started, sent) =
            (changes.operations().len(), Instant::now(), self.replica.bytes_sent());
        let outcome = self.replica.commit(changes).await;
        self.fencings += usize::from(matches!(outcome, Outcome::Fenced));
        debug!(owners = batch.len(), operations, ?outcome, "transaction");
        self.metrics.transaction(
            &outcome,
            operations,
            self.replica.bytes_sent() - sent,
            started.elapsed(),
        );
        match outcome {
            Outcome::Committed => {
                self.operations += operations;
                batch.into_iter().for_each(|work| self.committed(work));
            }
            Outcome::Refused(why) => self.refused(batch, &why),
            Outcome::Fenced | Outcome::Unknown(_) => self.queue.again(batch),
        }
    }

    fn committed(&mut self, work: Work) {
        if self.queue.succeeded(&work) {
            info!("{work}: written at last");
        }
        if self.drifted.remove(&work) {
            info!("{work}: repaired rows that something else had changed");
            self.metrics.drift_repairs.inc();
        }
        if let Work::Service(name) = &work
            && let Some(at) = self.triggers.remove(name)
        {
            self.metrics
                .programming
                .observe(Timestamp::now().duration_since(at).as_secs_f64().max(0.0));
        }
        if self.topology.has_unused_groups {
            self.queue.mark(Work::Sweep, Lane::Last);
        }
        self.egress_due |= work == Work::NoReroute || matches!(work, Work::Egress(_));
        self.written.insert(work);
    }

    fn refused(&mut self, batch: Vec<Work>, why: &OperationError) {
        if let Some(culprit) = self.queue.refused(batch, Instant::now())
            && !self.refusals.news(&culprit, vec![why.error.clone()]).is_empty()
        {
            error!("{culprit}: the database refused its rows: {why}");
        }
    }
}
