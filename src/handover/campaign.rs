//! Carries out a command's plan, batch by batch, and waits for its end.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{error, info, warn};

use super::driver::{Attempt, Driver};
use super::plan::Plan;
use crate::services::hand_over::Stage;
use crate::util::text::count;
use crate::util::timing::Backoff;
use crate::util::{Deduper, Name};

/// The time between two rounds in which nothing has moved.
const PAUSE: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(4));

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// The campaign waits for the nodes, and gives up after this long with no progress.
    Confirmed(Duration),
    /// The campaign only changes the proxy label.
    Forced,
}

#[derive(Default)]
pub struct Outcome {
    pub moved: usize,
    pub failed: usize,
    /// What was still being waited for when the time ran out.
    pub timed_out: Option<String>,
}

pub struct Campaign<'a, 'd> {
    driver: &'a mut Driver<'d>,
    plan: &'a Plan,
    mode: Mode,
    unstarted: VecDeque<Name>,
    moving: BTreeSet<Name>,
    outcome: Outcome,
}

impl<'a, 'd> Campaign<'a, 'd> {
    pub fn new(driver: &'a mut Driver<'d>, plan: &'a Plan, mode: Mode) -> Self {
        let unstarted = plan.moves.iter().map(|step| step.service.clone()).collect();
        Self { driver, plan, mode, unstarted, moving: BTreeSet::new(), outcome: Outcome::default() }
    }

    /// Runs until every Service is settled or the time is up. After each round it tells `progress` how many
    /// Services are settled.
    pub async fn run(mut self, progress: impl Fn(usize)) -> Outcome {
        let mut pause = PAUSE;
        let mut last_progress = Instant::now();
        let mut reported = Deduper::default();
        loop {
            let mut has_progressed = self.start_batch().await;
            let mut obstacle = None;
            match self.driver.advance(&self.moving).await {
                Ok(round) => {
                    has_progressed |= round.has_progressed;
                    for (name, cause) in &round.failures {
                        self.fail(name, cause);
                    }
                    has_progressed |= self.settle();
                }
                Err(error) => obstacle = Some(format!("{error:#}")),
            }
            progress(self.outcome.moved + self.outcome.failed);
            let left = self.unstarted.len() + self.moving.len();
            if left == 0 {
                return self.outcome;
            }
            if has_progressed {
                last_progress = Instant::now();
                pause.reset();
                continue;
            }
            let obstacle = obstacle.unwrap_or_else(|| self.driver.laggards(&self.moving));
            let waiting = format!("{} to go, held up by {obstacle}", count(left, "Service"));
            if let Mode::Confirmed(limit) = self.mode
                && last_progress.elapsed() >= limit
            {
                return Outcome { timed_out: Some(waiting), ..self.outcome };
            }
            let is_new_obstacle =
                !obstacle.is_empty() && !reported.fresh(&(), vec![obstacle]).is_empty();
            if is_new_obstacle {
                info!("{waiting}");
            }
            sleep(pause.next()).await;
        }
    }

    /// Starts no more than a batch ahead, so that an interrupted command leaves little to finish.
    /// Returns whether it started any.
    async fn start_batch(&mut self) -> bool {
        let is_first_stage = |name: &&Name| {
            matches!(self.driver.stage(name), Some(Stage::Requested | Stage::Leaving))
        };
        let ahead = self.moving.iter().filter(is_first_stage).count();
        let room = self.driver.batch_size.saturating_sub(ahead).min(self.unstarted.len());
        let before = self.unstarted.len();
        let batch: Vec<_> = self.unstarted.drain(..room).collect();
        for name in batch {
            let started = match self.mode {
                Mode::Confirmed(_) => self.driver.start(&name, self.plan.direction).await,
                Mode::Forced => self.driver.force(&name, self.plan.direction).await,
            };
            match started {
                Ok(Attempt::Done) => {
                    self.moving.insert(name);
                }
                Ok(Attempt::Conflict) => self.unstarted.push_back(name),
                Err(error) if error.is_transient() && self.mode != Mode::Forced => {
                    warn!("{error}");
                    self.unstarted.push_back(name);
                }
                Err(error) => self.fail(&name, &error.to_string()),
            }
        }
        self.unstarted.len() < before
    }

    /// Counts the Services that have stopped moving, and returns whether there were any.
    fn settle(&mut self) -> bool {
        let before = self.moving.len();
        for name in self.moving.clone() {
            match self.driver.stage(&name) {
                Some(stage) if stage.direction() != Some(self.plan.direction) => {
                    self.fail(&name, "something else has changed its labels");
                }
                Some(stage) if stage.next().is_some() => {}
                // A Service that was deleted on its way needs nothing more.
                Some(_) | None => {
                    self.moving.remove(&name);
                    self.outcome.moved += 1;
                }
            }
        }
        self.moving.len() < before
    }

    fn fail(&mut self, name: &Name, cause: &str) {
        error!(service = %name, "Service {name} is not handed {}: {cause}", self.plan.way());
        self.moving.remove(name);
        self.outcome.failed += 1;
    }
}
