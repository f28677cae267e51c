//! Takes Services through the state machine: it asks the nodes, and writes the labels.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Context;
use itertools::Itertools;
use serde_json::json;
use tokio::time::{Interval, MissedTickBehavior, interval, timeout};

use super::api::Direction;
use super::confirmations::{Confirmations, Laggards, describe};
use super::gate::{Gate, OvnkubeFeatures, Verdict};
use crate::cluster::{Informer, Service};
use crate::kube::{CONFLICT, RequestError, api_resource};
use crate::rpc::Agents;
use crate::services::hand_over::{Awaited, MAX_SERVICES_ASKED, Question, Stage};
use crate::settings::Settings;
use crate::util::{Name, Text};

/// How many Services change proxies in a second, unless the operator says otherwise.
pub const DEFAULT_RATE: u32 = 10;
/// A batch is as many Services as change proxies in this time, so that no confirmation gets older.
const BATCH_SECONDS: usize = 5;
/// How long to wait for the watch to show the driver's own patches.
const WATCH_DELAY: Duration = Duration::from_secs(10);

pub struct Driver<'a> {
    pub agents: Agents,
    pub informer: &'a Informer,
    pub settings: &'a Settings,
    pub batch_size: usize,
    pace: Interval,
    /// The Services that nodes held up when they were last asked.
    waiting: BTreeMap<Name, Wait>,
    /// The `resourceVersion` of the last patch.
    last_written: u64,
}

/// What the nodes were asked to confirm for a Service, and which of them have not.
struct Wait {
    awaited: Awaited,
    laggards: Laggards,
}

/// What came of an attempt to put a Service into a stage.
#[derive(Clone, Copy, PartialEq)]
pub enum Attempt {
    /// The labels are written, or there was nothing to write.
    Done,
    /// The Service has just changed, so the caller should decide again.
    Conflict,
}

/// A Service as it was when a decision was made. A patch is refused if it has changed since.
#[derive(Clone)]
struct Seen {
    name: Name,
    stage: Stage,
    revision: u64,
}

/// What came of one call of [`Driver::advance`].
#[derive(Default)]
pub struct Round {
    pub has_progressed: bool,
    /// The Services that the gate has turned back, or whose patch was refused, each with the cause.
    pub failures: Vec<(Name, String)>,
}

impl<'a> Driver<'a> {
    pub fn new(agents: Agents, informer: &'a Informer, settings: &'a Settings, rate: u32) -> Self {
        let mut pace = interval(Duration::from_secs(1) / rate);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let batch_size = MAX_SERVICES_ASKED.min(rate as usize * BATCH_SECONDS);
        Self {
            agents,
            informer,
            settings,
            batch_size,
            pace,
            waiting: BTreeMap::new(),
            last_written: 0,
        }
    }

    /// Returns `None` if the Service is gone or malformed.
    pub(super) fn stage(&self, name: &Name) -> Option<Stage> {
        self.see(name).map(|seen| seen.stage)
    }

    fn see(&self, name: &Name) -> Option<Seen> {
        let state = self.informer.state();
        let stage = Stage::from_service(state.services.get(name)?);
        Some(Seen { name: name.clone(), stage, revision: state.services.object(name)?.revision() })
    }

    /// Says which nodes hold up these Services, and why. The text is empty if none does.
    pub fn laggards<'n>(&self, names: impl IntoIterator<Item = &'n Name>) -> String {
        let waits = names.into_iter().filter_map(|name| self.waiting.get(name));
        describe(waits.flat_map(|wait| &wait.laggards))
    }

    /// Sets a Service going in a direction.
    pub async fn start(
        &mut self,
        name: &Name,
        direction: Direction,
    ) -> Result<Attempt, RequestError> {
        let Some(seen) = self.see(name) else { return Ok(Attempt::Done) };
        match seen.stage.start_towards(direction) {
            Some(stage) => self.write(&seen, stage).await,
            None => Ok(Attempt::Done),
        }
    }

    /// Like [`Self::start`], but changes the proxy at once, with no node's confirmation.
    pub async fn force(
        &mut self,
        name: &Name,
        direction: Direction,
    ) -> Result<Attempt, RequestError> {
        match self.see(name) {
            Some(seen) if seen.stage.direction().is_some() => {
                self.write(&seen, Stage::goal(direction)).await
            }
            _ => Ok(Attempt::Done),
        }
    }

    /// Moves each of these Services on by one stage, if the gate and all nodes allow that.
    pub async fn advance(&mut self, names: &BTreeSet<Name>) -> anyhow::Result<Round> {
        self.catch_up().await?;
        self.waiting.retain(|name, _| names.contains(name));
        let mut moving = names.iter().filter_map(|name| self.see(name)).collect_vec();
        moving.retain(|seen| seen.stage.next().is_some());
        let mut round = Round::default();
        if moving.is_empty() {
            return Ok(round);
        }
        self.agents.refresh().await?;
        self.turn_back_refused(&mut moving, &mut round).await?;

        let mut by_awaited = BTreeMap::<_, Vec<_>>::new();
        for seen in moving {
            let awaited = seen.stage.next().and_then(|transition| transition.awaited);
            by_awaited.entry(awaited).or_default().push(seen);
        }
        if let Some(requested) = by_awaited.get_mut(&Some(Awaited::Ready)) {
            requested.truncate(self.batch_size);
        }
        let mut silent = Laggards::new();
        for (awaited, group) in by_awaited {
            for batch in group.chunks(self.batch_size) {
                let confirmed = match awaited {
                    Some(awaited) => self.confirm(awaited, batch, &mut silent).await?,
                    None => batch.to_vec(),
                };
                for seen in confirmed {
                    let Some(transition) = seen.stage.next() else { continue };
                    self.write_in_round(&seen, transition.to, &mut round).await;
                }
            }
        }
        self.catch_up().await?;
        Ok(round)
    }

    /// Asks the gate before each step of a hand-over, since a Service can change on its way.
    async fn turn_back_refused(
        &mut self,
        moving: &mut Vec<Seen>,
        round: &mut Round,
    ) -> Result<(), RequestError> {
        let is_gated = |seen: &Seen| matches!(seen.stage, Stage::Requested | Stage::Preparing);
        if !moving.iter().any(is_gated) {
            return Ok(());
        }
        let features = &OvnkubeFeatures::read(&self.agents).await?;
        let mut refused = Vec::new();
        {
            let gate = Gate { state: &self.informer.state(), settings: self.settings, features };
            moving.retain(|seen| {
                if is_gated(seen)
                    && let Verdict::Skip(reason) = gate.verdict(&seen.name, Direction::Over)
                {
                    refused.push((seen.clone(), reason));
                    return false;
                }
                true
            });
        }
        for (seen, reason) in refused {
            self.write_in_round(&seen, Stage::Returning, round).await;
            round.failures.push((seen.name, reason));
        }
        Ok(())
    }

    /// Returns the Services that all nodes confirm in one and the same pass, since a node that
    /// confirmed earlier may have died since. While some node lags, only that one is asked.
    async fn confirm(
        &mut self,
        awaited: Awaited,
        batch: &[Seen],
        silent: &mut Laggards,
    ) -> anyhow::Result<Vec<Seen>> {
        let all_nodes: BTreeSet<Text> =
            self.informer.state().linux_nodes().map(Text::from).collect();
        let mut held_up = Vec::new();
        let mut ready = Vec::new();
        let mut laggards = BTreeSet::new();
        for seen in batch {
            match self.waiting.get(&seen.name) {
                Some(wait) if wait.awaited == awaited => {
                    let existing = wait.laggards.keys().filter(|&node| all_nodes.contains(node));
                    laggards.extend(existing.cloned());
                    held_up.push(seen.clone());
                }
                _ => ready.push(seen.clone()),
            }
        }
        ready.extend(self.ask(awaited, held_up, laggards, silent).await?);
        self.ask(awaited, ready, all_nodes, silent).await
    }

    /// Returns the Services that these nodes confirm, and notes who holds up the others. A node in
    /// `silent` has already cost this round a timeout, and is not asked again.
    async fn ask(
        &mut self,
        awaited: Awaited,
        services: Vec<Seen>,
        mut nodes: BTreeSet<Text>,
        silent: &mut Laggards,
    ) -> anyhow::Result<Vec<Seen>> {
        let Some(revision) = services.iter().map(|seen| seen.revision).max() else {
            return Ok(services);
        };
        let names = services.iter().map(|seen| seen.name.clone()).collect();
        let question = Question { awaited, services: names, revision };
        nodes.retain(|node| !silent.contains_key(node));
        let mut answers = Confirmations::ask(&self.agents, &question, &nodes).await?;
        silent.append(&mut answers.silent);
        let mut confirmed = Vec::new();
        for seen in services {
            let mut laggards = answers.unconfirmed.remove(&seen.name).unwrap_or_default();
            // A broken agent must not keep ovnkube from getting a Service back. Its node is still
            // waited for in the next stage. But a node's "not yet" stands until it says otherwise.
            let earlier = self.waiting.get(&seen.name).filter(|wait| wait.awaited == awaited);
            for (node, cause) in silent.iter() {
                let has_objected = earlier.is_some_and(|wait| wait.laggards.contains_key(node));
                if awaited != Awaited::OvnkubeGone || has_objected {
                    laggards.insert(node.clone(), cause.clone());
                }
            }
            if laggards.is_empty() {
                self.waiting.remove(&seen.name);
                confirmed.push(seen);
            } else {
                self.waiting.insert(seen.name, Wait { awaited, laggards });
            }
        }
        Ok(confirmed)
    }

    async fn write_in_round(&mut self, seen: &Seen, stage: Stage, round: &mut Round) {
        match self.write(seen, stage).await {
            Ok(Attempt::Done) => round.has_progressed = true,
            Ok(Attempt::Conflict) => {}
            // The API server may have been restarting. The next round tries again.
            Err(error) if error.is_transient() => tracing::warn!("{error}"),
            Err(error) => round.failures.push((seen.name.clone(), error.to_string())),
        }
    }

    /// Writes the labels of a stage, unless the Service is no longer as it was `seen`.
    async fn write(&mut self, seen: &Seen, stage: Stage) -> Result<Attempt, RequestError> {
        if stage.is_labelled() != seen.stage.is_labelled() {
            self.pace.tick().await;
        }
        let Name { namespace, name } = &seen.name;
        let services = self.agents.client.namespaced(namespace, &api_resource::<Service>());
        let metadata =
            json!({"resourceVersion": seen.revision.to_string(), "labels": stage.labels()});
        let patched = match services.strategic_patch(name, &json!({"metadata": metadata})).await {
            Err(error) if error.code == Some(CONFLICT) => return Ok(Attempt::Conflict),
            outcome => outcome?,
        };
        let version = patched.and_then(|service| service.metadata.resource_version);
        if let Some(revision) = version.and_then(|version| version.parse::<u64>().ok()) {
            self.last_written = revision;
        }
        Ok(Attempt::Done)
    }

    /// Waits until the state shows the driver's own patches.
    async fn catch_up(&mut self) -> anyhow::Result<()> {
        let shows_patches =
            self.informer.until(|state| state.services.revision() >= self.last_written);
        timeout(WATCH_DELAY, shows_patches).await.context("the watch of the Services is behind")?;
        self.forget_patches();
        Ok(())
    }

    /// Stops waiting for the last patches, which a restored etcd would never show.
    pub fn forget_patches(&mut self) {
        self.last_written = 0;
    }
}
