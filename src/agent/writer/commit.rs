//! Drains the dirty set into bounded transactions.

use std::time::Duration;

use anyhow::bail;
use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;
use tracing::{debug, error, field, info, warn};

use super::hand_back::{self, HandBack, Vips};
use super::queue::{Priority, Turn};
use super::tracker::Tracker;
use crate::agent::inspection::Database;
use crate::base::metrics::Metrics;
use crate::base::settings::Settings;
use crate::base::{Deduper, Name};
use crate::k8s::{Changed, State};
use crate::nbdb::{Changes, Error, Notice, OperationError, Outcome, Remote, Replica};
use crate::rows::{View, Work};
use crate::topology::{ForeignVips, ovnkube};

/// A batch closes at this many changed rows, at this many references, or after this much work has
/// been looked at. Much larger or smaller transactions cost the server more for each row.
const BATCH_ROWS: usize = 150;
const BATCH_REFERENCES: usize = 10_000;
const BATCH_WORK: usize = 500;

#[derive(Debug, Clone, Copy)]
pub struct WriterOptions {
    /// Whether to delete the rows of Services that the state does not have.
    pub prune: bool,
    /// How long ovnkube may take to serve a Service again before that is reported.
    pub hand_back_timeout: Duration,
    /// Whether to adopt ovnkube's egress policies.
    pub adopt: bool,
}

/// The work of one turn that needs a write, with its changes.
#[derive(Default)]
pub struct Batch {
    work: Vec<Work>,
    changes: Changes,
}

/// Logs about some work, with its owner and its Service as fields.
macro_rules! log {
    ($level:ident, $work:expr, $($message:tt)*) => {
        $level!(
            owner = %$work,
            service = $work.service().map(field::display),
            "{}: {}", $work, format_args!($($message)*)
        )
    };
}

pub struct Writer {
    pub replica: Replica,
    metrics: Metrics,
    tracker: Tracker,
    pub(super) hand_back: HandBack,
    /// The Services whose ACLs for their freed ports wait for ovnkube to let go of those.
    freed_ports: HandBack,
    notes: Deduper<Work, String>,
    refusals: Deduper<Work, String>,
    connection_errors: Deduper<(), String>,
    has_failed_to_connect: bool,
    /// What was last wrong with the connection or, while there is one, with the schema.
    troubles: Vec<String>,
    /// How many operations have been committed.
    pub operations: usize,
    /// How often another writer has taken the token.
    pub fencings: usize,
}

impl Writer {
    pub fn new(replica: Replica, options: WriterOptions, metrics: Metrics) -> Self {
        Self {
            replica,
            metrics,
            tracker: Tracker::new(options.prune, options.adopt),
            hand_back: HandBack::new(options.hand_back_timeout),
            freed_ports: HandBack::new(Duration::MAX),
            notes: Deduper::default(),
            refusals: Deduper::default(),
            connection_errors: Deduper::default(),
            has_failed_to_connect: false,
            troubles: Vec::new(),
            operations: 0,
            fencings: 0,
        }
    }

    /// How much work waits.
    pub fn backlog(&self) -> usize {
        self.tracker.queue.len()
    }

    /// How much work the server keeps refusing.
    pub fn failing(&self) -> usize {
        self.tracker.queue.failing()
    }

    /// Whether everything has been looked at, and written where needed.
    pub fn is_caught_up(&self) -> bool {
        let Tracker { due, queue, .. } = &self.tracker;
        self.replica.may_write() && !due.everything && !due.all_egress && !queue.has_unwritten()
    }

    /// When there will be work even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        chain!(
            self.tracker.queue.next_retry(),
            self.hand_back.deadline(),
            self.freed_ports.deadline()
        )
        .min()
        .filter(|_| self.replica.may_write())
    }

    pub fn database(&self) -> Database<'_> {
        match self.replica.is_live() {
            true => Ok((self.replica.cache(), &self.troubles)),
            false => {
                Err(chain(["it is not connected to NB".into()], self.troubles.clone()).join("; "))
            }
        }
    }

    /// The other owners' VIPs, if they have changed since the last call.
    pub fn new_foreign_vips(&mut self) -> Option<&ForeignVips> {
        std::mem::take(&mut self.tracker.has_new_foreign_vips)
            .then_some(&self.tracker.derived.foreign)
    }

    pub fn cluster_changed(&mut self, changed: &Changed, state: &State, settings: &Settings) {
        self.tracker.due.everything |= !self.replica.may_write();
        self.tracker.cluster_changed(changed, state, settings);
    }

    /// Takes in a notice and all that wait behind it. Fails if the agent must not go on.
    pub fn listen(
        &mut self,
        mut first: Option<Notice>,
        state: &State,
        settings: &Settings,
    ) -> anyhow::Result<()> {
        while let Some(notice) = first.take().or_else(|| self.replica.waiting_notice()) {
            let cache = self.replica.cache();
            match notice {
                Notice::Changed(touched) => {
                    let rows = touched
                        .foreign_vips
                        .iter()
                        .flat_map(|&it| cache.foreign_load_balancers(it));
                    ovnkube::refuse_among(rows, settings)?;
                    self.tracker.database_changed(touched, cache, state, settings);
                }
                Notice::Connected { remote, resumed, notes } => {
                    self.metrics.connections.inc();
                    ovnkube::refuse_its_services(cache, settings)?;
                    info!(resumed, "connected to {remote}");
                    self.warn_once(schema_notes(&remote, &notes));
                    (self.tracker.due.everything, self.tracker.due.foreign_vips) = (true, true);
                }
                Notice::Writer(true) => info!("this agent is now the writer"),
                Notice::Writer(false) => info!("another agent is the writer; standing by"),
                Notice::Lost(remote, error) => warn!("lost the connection to {remote}: {error}"),
                Notice::Unreachable(failures) => {
                    // A certificate can be unreadable during its rotation, so only the first try exits on that.
                    let is_retry = std::mem::replace(&mut self.has_failed_to_connect, true);
                    let is_hopeless = failures.iter().all(|(_, error)| match error {
                        Error::Credentials { .. } => !is_retry,
                        _ => error.is_misconfiguration(),
                    });
                    if is_hopeless && self.metrics.connections.get() == 0 {
                        bail!(complaints(&failures).join("; "));
                    }
                    self.warn_once(complaints(&failures));
                }
            }
            self.tracker.due.everything |= !self.replica.may_write();
        }
        self.tracker.written.clear();
        Ok(())
    }

    fn warn_once(&mut self, troubles: impl Iterator<Item = String>) {
        self.troubles = troubles.collect();
        for trouble in self.connection_errors.fresh(&(), self.troubles.clone()) {
            warn!("{trouble}");
        }
    }

    /// Decides the next batch, if any work waits. Call [`Self::listen`] first.
    pub fn next_batch(&mut self, state: &State, settings: &Settings) -> Option<Batch> {
        let (cache, tracker) = (self.replica.cache(), &mut self.tracker);
        tracker.refresh_foreign_vips(state, cache);
        if !self.replica.may_write() {
            return None;
        }
        tracker.refresh(state, cache, settings);
        let turn = tracker.queue.turn(Instant::now(), tracker.derived.groups.all_exist(cache))?;
        Some(self.gather(turn, state, settings))
    }

    /// Commits the batch, and says whether there may be more work.
    pub async fn finish(&mut self, batch: Option<Batch>) -> bool {
        let had_turn = batch.is_some();
        match batch.filter(|batch| !batch.work.is_empty()) {
            Some(batch) if self.replica.has_token() => self.commit(batch).await,
            Some(Batch { work, .. }) => match self.replica.take_token().await {
                Outcome::Refused(why) => {
                    work.into_iter().for_each(|it| self.refused(vec![it], &why))
                }
                _ => self.tracker.queue.again(work),
            },
            None => {}
        }
        had_turn
    }

    /// Reads ovnkube's rows for the Services that wait for them, as far as that is due.
    pub async fn look_at_ovnkube(&mut self) -> Vec<(Name, Vips)> {
        if !self.replica.may_write() {
            return Vec::new();
        }
        let due = [self.hand_back.take_due(), self.freed_ports.take_due()].concat();
        if due.is_empty() {
            return Vec::new();
        }
        let vips = hand_back::ovnkubes_vips(&self.replica, &due).await.unwrap_or_default();
        due.into_iter().zip(vips).collect()
    }

    /// Lets go of the Services that ovnkube serves, and says whether there were any.
    pub fn release(&mut self, seen: Vec<(Name, Vips)>, state: &State, settings: &Settings) -> bool {
        let mut has_released = false;
        for (name, vips) in seen {
            let view = self.tracker.derived.view(state, self.replica.cache(), settings);
            let is_taken_back =
                view.is_returning(&name) && hand_back::are_current(&name, &vips, view);
            let is_unpublished = self.freed_ports.is_waiting(&name)
                && hand_back::are_unpublished(&name, &vips, view);
            // Another Service may have claimed one of the freed ports, which marks only that Service.
            let work = Work::Service(name.clone());
            let is_outdated =
                self.freed_ports.is_waiting(&name) && !view.step(&work).changes.is_empty();
            if is_taken_back {
                self.tracker.derived.taken_back.insert(name.clone());
            }
            if is_unpublished {
                self.tracker.derived.unpublished.insert(name.clone());
            }
            if is_taken_back || is_unpublished || is_outdated {
                self.tracker.queue.mark(work, Priority::Urgent);
                has_released = true;
            }
        }
        has_released
    }

    fn gather(&mut self, mut turn: Turn, state: &State, settings: &Settings) -> Batch {
        let Tracker { derived, queue, adopt, drifted, triggers, .. } = &mut self.tracker;
        let view = View { adopt: *adopt, ..derived.view(state, self.replica.cache(), settings) };
        let (mut batch, mut rows) = (Batch::default(), 0);
        let mut settled = Vec::new();
        let mut without_freed_ports = Vec::new();
        for looked_at in 0.. {
            let references = batch.changes.operations().len() - rows;
            let is_full =
                looked_at == BATCH_WORK || rows >= BATCH_ROWS || references >= BATCH_REFERENCES;
            let next = match &mut turn {
                Turn::Priority(_) if is_full => None,
                Turn::Priority(priority) => queue.pop(*priority),
                Turn::Suspects(suspects) => suspects.pop(),
            };
            let Some(work) = next else { break };
            let step = view.step(&work);
            self.metrics.decisions.inc();
            self.notes.fresh(&work, step.notes).iter().for_each(|note| log!(warn, work, "{note}"));
            if let Work::Service(name) = &work {
                let is_returning = view.is_returning(name);
                let is_taken_back = view.taken_back.contains(name);
                self.hand_back.set_waiting(name, is_returning && !is_taken_back);
                if is_taken_back && !is_returning {
                    settled.push(name.clone());
                }
                let has_freed_ports = !view.freed_ports(name).is_empty();
                let is_unpublished = view.unpublished.contains(name);
                self.freed_ports.set_waiting(name, has_freed_ports && !is_unpublished);
                if is_unpublished && !has_freed_ports {
                    without_freed_ports.push(name.clone());
                }
            }
            let held = matches!(work, Work::Egress(_)) && !view.may_reroute();
            if step.changes.is_empty() || held {
                queue.succeeded(&work);
                self.refusals.fresh(&work, Vec::new());
                drifted.remove(&work);
                if let Work::Service(name) = &work {
                    triggers.remove(name);
                }
            } else {
                rows += step.changes.operations().iter().filter(|it| !it.is_reference()).count();
                batch.changes.append(step.changes);
                batch.work.push(work);
            }
        }
        for name in &settled {
            derived.taken_back.remove(name);
        }
        for name in &without_freed_ports {
            derived.unpublished.remove(name);
        }
        batch
    }

    async fn commit(&mut self, Batch { work: batch, changes }: Batch) {
        let (operations, started, sent) =
            (changes.operations().len(), Instant::now(), self.replica.bytes_sent());
        let outcome = self.replica.commit(changes).await;
        self.fencings += usize::from(matches!(outcome, Outcome::Fenced));
        debug!(owners = batch.len(), operations, ?outcome, "transaction");
        let label = match outcome {
            Outcome::Committed => "committed",
            Outcome::Refused(_) => "refused",
            Outcome::Fenced => "fenced",
            Outcome::Unknown(_) => "unknown",
        };
        self.metrics.transactions.get_or_create(&[("outcome", label.into())]).inc();
        self.metrics.transaction_time.observe(started.elapsed().as_secs_f64());
        self.metrics.operations.inc_by(operations as u64);
        self.metrics.sent.inc_by(self.replica.bytes_sent() - sent);
        match outcome {
            Outcome::Committed => {
                self.operations += operations;
                if self.tracker.derived.groups.has_unused(self.replica.cache()) {
                    self.tracker.queue.mark(Work::Sweep, Priority::Last);
                }
                batch.into_iter().for_each(|work| self.committed(work));
            }
            Outcome::Refused(why) => self.refused(batch, &why),
            Outcome::Fenced | Outcome::Unknown(_) => self.tracker.queue.again(batch),
        }
    }

    fn committed(&mut self, work: Work) {
        if self.tracker.queue.succeeded(&work) {
            log!(info, work, "written at last");
        }
        if self.tracker.drifted.remove(&work) {
            log!(info, work, "repaired rows that something else had changed");
            self.metrics.drift_repairs.inc();
        }
        if let Work::Service(name) = &work
            && let Some(at) = self.tracker.triggers.remove(name)
        {
            self.metrics
                .programming
                .observe(Timestamp::now().duration_since(at).as_secs_f64().max(0.0));
        }
        // The shared egress policies come before the first reroute, and go after the last.
        self.tracker.due.all_egress |= work == Work::NoReroute;
        if matches!(work, Work::Egress(_))
            && self.tracker.derived.egress.requests().next().is_none()
        {
            self.tracker.queue.mark(Work::NoReroute, Priority::First);
        }
        self.tracker.written.insert(work);
    }

    fn refused(&mut self, batch: Vec<Work>, why: &OperationError) {
        if let Some(culprit) = self.tracker.queue.refused(batch, Instant::now())
            && !self.refusals.fresh(&culprit, vec![why.error.clone()]).is_empty()
        {
            log!(error, culprit, "the database refused its rows: {why}");
        }
    }
}

pub fn schema_notes(remote: &Remote, notes: &[String]) -> impl Iterator<Item = String> {
    notes.iter().map(move |note| format!("the schema at {remote} is older or trimmed; {note}"))
}

pub fn complaints(failures: &[(Remote, Error)]) -> impl Iterator<Item = String> {
    failures.iter().map(|(remote, error)| format!("cannot use {remote}: {error}"))
}
