//! Drains the dirty set into bounded transactions.

use std::time::Duration;

use anyhow::bail;
use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;
use tracing::{debug, error, field, info, warn};

use super::hand_back::{self, HandBack, Vips};
use super::inspection::Database;
use super::moves::Reports;
use super::pace::Pace;
use super::queue::{Allowed, BatchSource, Priority};
use super::rows::{ReconcileKey, View, refuse_double_serving, refuse_double_serving_among};
use super::tracker::Tracker;
use crate::cluster::{Changed, State};
use crate::nbdb::models::Row;
use crate::nbdb::{Changes, Error, Notice, Operation, OperationError, Outcome, Remote, Replica};
use crate::settings::Settings;
use crate::topology::ForeignVips;
use crate::util::metrics::Metrics;
use crate::util::{Deduper, Name};

/// A batch closes at this many changed rows, at this many references, or after this many keys have
/// been looked at. Much larger or smaller transactions cost the server more for each row.
const MAX_BATCH_ROWS: usize = 150;
const MAX_BATCH_REFERENCES: usize = 10_000;
const MAX_BATCH_KEYS: usize = 500;

#[derive(Debug, Clone, Copy)]
pub struct WriterOptions {
    /// Whether to delete the rows of Services that the state does not have.
    pub prune: bool,
    /// How long ovnkube may take to serve a Service again before that is reported.
    pub hand_back_timeout: Duration,
    /// Whether to adopt ovnkube's egress policies.
    pub adopt: bool,
}

/// The keys that one transaction writes, with their changes.
#[derive(Default)]
pub struct Batch {
    keys: Vec<ReconcileKey>,
    changes: Changes,
}

/// Logs about a reconcile key, with its owner and its Service as fields.
macro_rules! log {
    ($level:ident, $key:expr, $($message:tt)*) => {
        $level!(
            owner = %$key,
            service = $key.service().map(field::display),
            "{}: {}", $key, format_args!($($message)*)
        )
    };
}

pub struct Writer {
    pub replica: Replica,
    metrics: Metrics,
    tracker: Tracker,
    pace: Pace,
    pub(super) hand_back: HandBack,
    /// The Services whose ACLs for their freed ports wait for ovnkube to let go of those.
    freed_ports: HandBack,
    notes: Deduper<ReconcileKey, String>,
    refusals: Deduper<ReconcileKey, String>,
    connection_errors: Deduper<(), String>,
    has_failed_to_connect: bool,
    /// What was last wrong with the connection or, while there is one, with the schema.
    problems: Vec<String>,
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
            pace: Pace::default(),
            hand_back: HandBack::new(options.hand_back_timeout),
            freed_ports: HandBack::new(Duration::MAX),
            notes: Deduper::default(),
            refusals: Deduper::default(),
            connection_errors: Deduper::default(),
            has_failed_to_connect: false,
            problems: Vec::new(),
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
        let Tracker { dirty, queue, .. } = &self.tracker;
        self.replica.may_write() && !dirty.everything && !dirty.all_egress && !queue.has_unwritten()
    }

    /// When there will be work even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        if !self.replica.may_write() {
            return None;
        }
        let next_retry = self.tracker.queue.next_retry();
        chain!(
            next_retry,
            self.pace.deadline(),
            self.hand_back.deadline(),
            self.freed_ports.deadline()
        )
        .min()
    }

    pub fn database(&self) -> Database<'_> {
        if !self.replica.is_live() {
            let causes = ["it is not connected to NB".into()];
            return Err(chain(causes, self.problems.clone()).join("; "));
        }
        Ok((self.replica.cache(), &self.problems))
    }

    /// The other owners' VIPs, if they have changed since the last call.
    pub fn new_foreign_vips(&mut self) -> Option<&ForeignVips> {
        let is_new = std::mem::take(&mut self.tracker.has_new_foreign_vips);
        if is_new { Some(&self.tracker.derived.foreign) } else { None }
    }

    pub fn cluster_changed(&mut self, changed: &Changed, state: &State, settings: &Settings) {
        self.tracker.dirty.everything |= !self.replica.may_write();
        self.tracker.cluster_changed(changed, state, settings);
    }

    pub fn take_in_reports(&mut self, reports: Reports, state: &State, settings: &Settings) {
        self.tracker.take_in_reports(reports, state, self.replica.cache(), settings);
    }

    pub fn has_trap_sets(&self) -> bool {
        self.tracker.has_trap_sets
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
                    let addresses = touched.foreign_vips.iter();
                    let rows = addresses.flat_map(|&address| cache.foreign_load_balancers(address));
                    refuse_double_serving_among(rows, settings)?;
                    self.tracker.database_changed(touched, cache, state, settings);
                }
                Notice::Connected { remote, resumed, notes } => {
                    self.metrics.connections.inc();
                    refuse_double_serving(cache, settings)?;
                    info!(resumed, "connected to {remote}");
                    self.warn_once(schema_notes(&remote, &notes));
                    self.tracker.dirty.everything = true;
                    self.tracker.dirty.foreign_vips = true;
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
                        bail!(errors(&failures).join("; "));
                    }
                    self.warn_once(errors(&failures));
                }
            }
            self.tracker.dirty.everything |= !self.replica.may_write();
        }
        self.tracker.written.clear();
        Ok(())
    }

    fn warn_once(&mut self, problems: impl Iterator<Item = String>) {
        self.problems = problems.collect();
        for problem in self.connection_errors.fresh(&(), self.problems.clone()) {
            warn!("{problem}");
        }
    }

    /// Decides the next batch, if any work waits. Call [`Self::listen`] first.
    pub fn next_batch(&mut self, state: &State, settings: &Settings) -> Option<Batch> {
        let cache = self.replica.cache();
        let tracker = &mut self.tracker;
        tracker.refresh_foreign_vips(state, cache);
        if !self.replica.may_write() {
            return None;
        }
        tracker.refresh(state, cache, settings);
        let allowed = if !tracker.derived.groups.all_exist(cache) {
            Allowed::SharedRows
        } else if self.pace.holds_bulk_work() {
            Allowed::AllButBulk
        } else {
            Allowed::All
        };
        let source = tracker.queue.next_source(Instant::now(), allowed)?;
        Some(self.gather(source, state, settings))
    }

    /// Commits the batch, and says whether there may be more work.
    pub async fn finish(&mut self, batch: Option<Batch>) -> bool {
        let Some(batch) = batch else { return false };
        if batch.keys.is_empty() {
            return true;
        }
        if self.replica.has_token() {
            self.commit(batch).await;
            return true;
        }
        // A session takes the token before its first write. The batch's keys are decided again after that.
        match self.replica.take_token().await {
            Outcome::Refused(why) => {
                for key in batch.keys {
                    self.refused(vec![key], &why);
                }
            }
            _ => self.tracker.queue.again(batch.keys),
        }
        true
    }

    /// Paces bulk work by OVN's progress, and says whether held work may go on.
    pub async fn keep_pace(&mut self) -> bool {
        let was_held = self.pace.holds_bulk_work();
        // With a central NB, one dead node would make every step wait.
        if self.tracker.derived.topology.is_one_node_zone && self.tracker.queue.has_bulk_work() {
            self.pace.advance(&self.replica).await;
        } else {
            self.pace = Pace::default();
        }
        was_held && !self.pace.holds_bulk_work()
    }

    /// Reads ovnkube's rows for the waiting Services whose time for a poll has come.
    pub async fn poll_ovnkube(&mut self) -> Vec<(Name, Vips)> {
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
            let key = ReconcileKey::Service(name.clone());
            let is_outdated =
                self.freed_ports.is_waiting(&name) && !view.step(&key).changes.is_empty();
            if is_taken_back {
                self.tracker.derived.taken_back.insert(name.clone());
            }
            if is_unpublished {
                self.tracker.derived.unpublished.insert(name.clone());
            }
            if is_taken_back || is_unpublished || is_outdated {
                self.tracker.queue.mark(key, Priority::Urgent);
                has_released = true;
            }
        }
        has_released
    }

    /// Decides keys from `source` until the batch is full. Keys that need no write are settled on the spot.
    fn gather(&mut self, mut source: BatchSource, state: &State, settings: &Settings) -> Batch {
        let Tracker { derived, queue, adopt, drifted, triggers, .. } = &mut self.tracker;
        let view = View { adopt: *adopt, ..derived.view(state, self.replica.cache(), settings) };
        let mut batch = Batch::default();
        let mut rows = 0;
        let mut settled = Vec::new();
        let mut without_freed_ports = Vec::new();
        let mut moved = Vec::new();
        for looked_at in 0.. {
            let references = batch.changes.operations().len() - rows;
            let is_full = looked_at == MAX_BATCH_KEYS
                || rows >= MAX_BATCH_ROWS
                || references >= MAX_BATCH_REFERENCES;
            let next = match &mut source {
                BatchSource::Priority(_) if is_full => None,
                BatchSource::Priority(priority) => queue.pop(*priority),
                BatchSource::Suspects(suspects) => suspects.pop(),
            };
            let Some(key) = next else { break };
            let step = view.step(&key);
            self.metrics.decisions.inc();
            for note in self.notes.fresh(&key, step.notes) {
                log!(warn, key, "{note}");
            }
            if let ReconcileKey::Service(name) = &key {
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
            // An egress service waits for the shared policies. It is marked again when those are committed.
            let is_held = matches!(key, ReconcileKey::Egress(_)) && !view.may_reroute();
            if step.changes.is_empty() || is_held {
                queue.succeeded(&key);
                self.refusals.fresh(&key, Vec::new());
                drifted.remove(&key);
                if let ReconcileKey::Service(name) = &key {
                    triggers.remove(name);
                    if view.demand.moves.contains_key(name) {
                        moved.push(name.clone());
                    }
                }
            } else {
                let operations = step.changes.operations();
                rows += operations.iter().filter(|operation| !operation.is_reference()).count();
                batch.changes.append(step.changes);
                batch.keys.push(key);
            }
        }
        for name in &settled {
            derived.taken_back.remove(name);
        }
        for name in &moved {
            derived.demand.moves.remove(name);
        }
        for name in &without_freed_ports {
            derived.unpublished.remove(name);
        }
        batch
    }

    async fn commit(&mut self, Batch { keys, changes }: Batch) {
        let operations = changes.operations().len();
        let is_new_row = |operation: &&Operation| {
            matches!(operation, Operation::Insert(_, Row::LoadBalancer(_)))
        };
        let new_rows = changes.operations().iter().filter(is_new_row).count();
        let started = Instant::now();
        let sent_before = self.replica.bytes_sent();
        let outcome = self.replica.commit(changes).await;
        if matches!(outcome, Outcome::Fenced) {
            self.fencings += 1;
        }
        debug!(owners = keys.len(), operations, ?outcome, "transaction");
        let label = match outcome {
            Outcome::Committed => "committed",
            Outcome::Refused(_) => "refused",
            Outcome::Fenced => "fenced",
            Outcome::Unknown(_) => "unknown",
        };
        self.metrics.transactions.get_or_create(&[("outcome", label.into())]).inc();
        self.metrics.transaction_time.observe(started.elapsed().as_secs_f64());
        self.metrics.operations.inc_by(operations as u64);
        self.metrics.sent.inc_by(self.replica.bytes_sent() - sent_before);
        match outcome {
            Outcome::Committed => {
                self.operations += operations;
                self.pace.add_rows(new_rows);
                if self.tracker.derived.groups.has_unused(self.replica.cache()) {
                    self.tracker.queue.mark(ReconcileKey::Sweep, Priority::Last);
                }
                for key in keys {
                    self.committed(key);
                }
            }
            Outcome::Refused(why) => self.refused(keys, &why),
            Outcome::Fenced | Outcome::Unknown(_) => self.tracker.queue.again(keys),
        }
    }

    fn committed(&mut self, key: ReconcileKey) {
        if self.tracker.queue.succeeded(&key) {
            log!(info, key, "written at last");
        }
        if self.tracker.drifted.remove(&key) {
            log!(info, key, "repaired rows that something else had changed");
            self.metrics.drift_repairs.inc();
        }
        if let ReconcileKey::Service(name) = &key
            && let Some(at) = self.tracker.triggers.remove(name)
        {
            let seconds = Timestamp::now().duration_since(at).as_secs_f64();
            self.metrics.programming.observe(seconds.max(0.0));
        }
        // The shared egress policies come before the first reroute, and go after the last.
        self.tracker.dirty.all_egress |= key == ReconcileKey::NoReroute;
        if matches!(key, ReconcileKey::Egress(_))
            && self.tracker.derived.egress.requests().next().is_none()
        {
            self.tracker.queue.mark(ReconcileKey::NoReroute, Priority::First);
        }
        self.tracker.written.insert(key);
    }

    fn refused(&mut self, batch: Vec<ReconcileKey>, why: &OperationError) {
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

pub fn errors(failures: &[(Remote, Error)]) -> impl Iterator<Item = String> {
    failures.iter().map(|(remote, error)| format!("cannot use {remote}: {error}"))
}
