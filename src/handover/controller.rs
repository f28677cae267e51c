//! The `cluster` role's part in hand-overs. It follows the annotation and `--hand-over-namespaces`,
//! and finishes what an interrupted command has begun.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::warn;

use super::api::{Direction, HAND_OVER_ANNOTATION};
use super::driver::{Attempt, Driver};
use super::gate::{Gate, OvnkubeFeatures, Verdict};
use crate::cluster::Namespace;
use crate::kube::{IfRecorded, ObjectEvent, Recorder, api_resource, name_of};
use crate::services::hand_over::Stage;
use crate::util::metrics::Metrics;
use crate::util::timing::{Backoff, sleep_until_some};
use crate::util::{Deduper, Name, Text};

/// The time between two rounds in which nothing has moved.
const PAUSE: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
/// How often the gate is asked again about the annotated Services that it has skipped.
const SKIPPED_PAUSE: Duration = Duration::from_secs(60);
/// A Service that a command has set going is left to it until it has stood still for this long.
const ADOPTION_DELAY: Duration = Duration::from_secs(15);
/// A Service that has stood still for this long gets an Event that names who holds it up.
const REPORT_DELAY: Duration = Duration::from_secs(10);

pub struct Controller<'a> {
    driver: Driver<'a>,
    metrics: &'a Metrics,
    recorder: Recorder,
    /// The label selector of `--hand-over-namespaces`.
    namespaces: Option<&'a str>,
    /// When this process started, in seconds since 1970.
    started: i64,
    /// The Services that were created since `started`. Each is looked at once, so one that is handed back stays so.
    new_uids: HashMap<Name, Text>,
    /// The new Services that have not been looked at yet.
    newcomers: BTreeSet<Name>,
    /// The Services whose annotation asks for a way that they are not going, or cannot be read.
    annotated: BTreeSet<Name>,
    moving: BTreeMap<Name, Moving>,
    /// The Services that no command is driving.
    adopted: BTreeSet<Name>,
    events: Deduper<Name, ObjectEvent>,
}

struct Moving {
    stage: Stage,
    since: Instant,
}

impl<'a> Controller<'a> {
    pub fn new(driver: Driver<'a>, namespaces: Option<&'a str>, metrics: &'a Metrics) -> Self {
        Self {
            recorder: Recorder::new(driver.agents.client.clone(), metrics.dropped_events.clone()),
            driver,
            metrics,
            namespaces,
            started: Timestamp::now().as_second(),
            new_uids: HashMap::new(),
            newcomers: BTreeSet::new(),
            annotated: BTreeSet::new(),
            moving: BTreeMap::new(),
            adopted: BTreeSet::new(),
            events: Deduper::default(),
        }
    }

    /// Every replica marks new Services, so that none is missed while the leader changes. Only the
    /// leader does the rest.
    pub async fn run(mut self, mut is_leading: watch::Receiver<bool>) -> Infallible {
        let informer = self.driver.informer;
        let subscription = informer.subscribe();
        informer.until(|_| true).await;
        for name in informer.state().services.names() {
            self.observe(name);
        }
        let mut pause = PAUSE;
        let mut next_round = Instant::now();
        let mut errors = Deduper::default();
        loop {
            for name in &subscription.take().services {
                if self.observe(name) {
                    pause.reset();
                    next_round = next_round.min(Instant::now() + pause.next());
                }
            }
            let leads = *is_leading.borrow();
            let has_leader_work = !self.annotated.is_empty() || !self.moving.is_empty();
            let has_work = !self.newcomers.is_empty() || (leads && has_leader_work);
            if has_work && next_round <= Instant::now() {
                let failures = match self.round(leads).await {
                    Ok(()) => Vec::new(),
                    Err(error) => vec![format!("{error:#}")],
                };
                self.driver.forget_patches();
                let is_all_skipped =
                    failures.is_empty() && self.moving.is_empty() && self.newcomers.is_empty();
                for error in errors.fresh(&(), failures) {
                    warn!("hand-overs wait: {error}");
                }
                let delay = if is_all_skipped { SKIPPED_PAUSE } else { pause.next() };
                next_round = Instant::now() + delay;
            }
            let stalled = if leads { self.stalled().count() } else { 0 };
            self.metrics.waiting_hand_overs.set(stalled as i64);
            let wake_at = if has_work { Some(next_round) } else { None };
            tokio::select! {
                () = subscription.wait() => {}
                Ok(()) = is_leading.changed() => {}
                () = sleep_until_some(wake_at) => {}
            }
        }
    }

    /// Takes note of a Service that has changed, and returns whether it gives work.
    fn observe(&mut self, name: &Name) -> bool {
        let state = self.driver.informer.state();
        let Some(service) = state.services.get(name) else {
            self.new_uids.remove(name);
            self.newcomers.remove(name);
            self.annotated.remove(name);
            self.forget_move(name);
            return false;
        };
        let stage = Stage::from_service(service);
        let request = service.hand_over.request;
        if self.namespaces.is_some() && service.created >= self.started {
            let uid = state.services.uid(name);
            let known_uid = self.new_uids.insert(name.clone(), uid.clone());
            if known_uid != Some(uid) {
                self.newcomers.insert(name.clone());
            }
        }
        if stage != Stage::Ovnkube || request.is_some() {
            self.newcomers.remove(name);
        }
        let needs_start = request.is_some_and(|direction| stage.start_towards(direction).is_some());
        if needs_start || service.hand_over.is_request_invalid {
            self.annotated.insert(name.clone());
        } else {
            self.annotated.remove(name);
        }
        if stage.next().is_none() {
            self.forget_move(name);
        } else if self.moving.get(name).is_none_or(|moving| moving.stage != stage) {
            self.moving.insert(name.clone(), Moving { stage, since: Instant::now() });
        }
        self.newcomers.contains(name) || self.annotated.contains(name) || stage.next().is_some()
    }

    fn forget_move(&mut self, name: &Name) {
        self.moving.remove(name);
        self.adopted.remove(name);
        if !self.annotated.contains(name) {
            self.events.fresh(name, Vec::new());
        }
    }

    fn stalled(&self) -> impl Iterator<Item = &Name> {
        let is_stalled = |moving: &Moving| moving.since.elapsed() >= REPORT_DELAY;
        self.moving.iter().filter(move |(_, moving)| is_stalled(moving)).map(|(name, _)| name)
    }

    async fn round(&mut self, leads: bool) -> anyhow::Result<()> {
        // An uninstall hands every Service back, whatever its annotation says.
        if self.driver.informer.state().uninstall_step().is_some() {
            self.newcomers.clear();
        } else {
            self.start_requested(leads).await?;
        }
        if !leads {
            return Ok(());
        }
        let abandoned =
            self.moving.iter().filter(|(_, moving)| moving.since.elapsed() >= ADOPTION_DELAY);
        self.adopted.extend(abandoned.map(|(name, _)| name.clone()));
        let round = self.driver.advance(&self.adopted).await?;
        for (name, cause) in round.failures {
            self.warn(&name, "HandOverSkipped", &cause);
        }
        let stalled: Vec<_> = self.stalled().cloned().collect();
        for name in stalled {
            let laggards = self.driver.laggards([&name]);
            if !laggards.is_empty() {
                self.warn(&name, "HandOverWaiting", &format!("it is held up by {laggards}"));
            }
        }
        Ok(())
    }

    async fn start_requested(&mut self, leads: bool) -> anyhow::Result<()> {
        if let Some(selector) = self.namespaces
            && !self.newcomers.is_empty()
        {
            let namespaces = self.driver.agents.client.all(&api_resource::<Namespace>());
            let selected = namespaces.list_labelled(selector).await?;
            let selected: BTreeSet<_> =
                selected.iter().map(|namespace| name_of(namespace).name).collect();
            self.newcomers.retain(|name| selected.contains(&name.namespace));
        }
        let mut names = self.newcomers.clone();
        if leads {
            names.extend(self.annotated.iter().cloned());
        }
        if names.is_empty() {
            return Ok(());
        }
        self.driver.agents.refresh().await?;
        let features = OvnkubeFeatures::read(&self.driver.agents).await?;
        for name in names {
            let is_dealt_with = match self.decide(&name, &features) {
                Some(direction) => self.start(&name, direction).await,
                None => true,
            };
            if is_dealt_with {
                self.newcomers.remove(&name);
            }
        }
        Ok(())
    }

    /// The way that a new or annotated Service is to go, if the gate lets it.
    fn decide(&mut self, name: &Name, features: &OvnkubeFeatures) -> Option<Direction> {
        let state = &self.driver.informer.state();
        let metadata = state.services.get(name)?.hand_over;
        if metadata.is_request_invalid {
            let message = format!("annotation {HAND_OVER_ANNOTATION} is neither true nor false");
            self.warn(name, "InvalidAnnotation", &message);
            return None;
        }
        let direction = match metadata.request {
            Some(direction) => direction,
            None if self.newcomers.contains(name) => Direction::Over,
            None => return None,
        };
        let gate = Gate { state, settings: self.driver.settings, features };
        match gate.verdict(name, direction) {
            Verdict::Go(_) => return Some(direction),
            Verdict::Skip(reason) => self.warn(name, "HandOverSkipped", &reason),
            Verdict::Done => {
                self.annotated.remove(name);
            }
        }
        None
    }

    /// Sets a Service going. Returns false if that must be tried again.
    async fn start(&mut self, name: &Name, direction: Direction) -> bool {
        match self.driver.start(name, direction).await {
            Ok(Attempt::Done) => {
                self.adopted.insert(name.clone());
                true
            }
            Ok(Attempt::Conflict) => false,
            Err(error) => {
                self.warn(name, "HandOverSkipped", &error.to_string());
                !error.is_transient()
            }
        }
    }

    fn warn(&mut self, name: &Name, reason: &'static str, message: &str) {
        let event = ObjectEvent::warning(name, &self.driver.informer.state(), reason, message);
        for event in self.events.fresh(name, vec![event]) {
            event.log();
            self.recorder.record(event, IfRecorded::CountRepeat);
        }
    }
}
