//! What the node agent's loops share: their inputs, and whether they work.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Interval, MissedTickBehavior, interval};
use tracing::warn;

use super::probe::Probe;
use crate::cluster::Informer;
use crate::settings::Settings;
use crate::util::Deduper;
use crate::util::metrics::Metrics;

/// How often to look whether someone has flushed or changed what the agent keeps.
const REPAIR_INTERVAL: Duration = Duration::from_secs(1);

pub struct NodeAgent<'a> {
    pub node: &'a str,
    pub informer: &'a Informer,
    pub settings: &'a Settings,
    pub metrics: &'a Metrics,
    pub rules_work: Cell<bool>,
    pub announcing_works: Cell<bool>,
    /// This is false while the process has an NB to write, and cannot reach it.
    pub nb_works: Cell<bool>,
    /// The addresses that are not announced until the rules enforce their source ranges.
    pub withheld: watch::Sender<BTreeSet<IpAddr>>,
    pub probe: Probe,
    errors: RefCell<Deduper<&'static str, String>>,
}

impl<'a> NodeAgent<'a> {
    pub async fn new(
        node: &'a str,
        informer: &'a Informer,
        settings: &'a Settings,
        metrics: &'a Metrics,
        probe_port: u16,
    ) -> anyhow::Result<Self> {
        metrics.set_ready("node", false);
        Ok(Self {
            node,
            informer,
            settings,
            metrics,
            rules_work: Cell::new(false),
            announcing_works: Cell::new(true),
            nb_works: Cell::new(true),
            withheld: watch::Sender::default(),
            probe: Probe::serve(probe_port).await?,
            errors: RefCell::default(),
        })
    }

    /// Whether the node's rows and rules follow the cluster.
    pub fn serves(&self) -> bool {
        self.rules_work.get() && self.nb_works.get()
    }

    /// What the node says on its probe port, on its health ports and at `/readyz`.
    pub fn works(&self) -> bool {
        self.serves() && self.announcing_works.get()
    }

    /// Sets [`Self::rules_work`], [`Self::announcing_works`] or [`Self::nb_works`].
    pub async fn report(&self, part: &Cell<bool>, works: bool) {
        if part.replace(works) != works {
            self.metrics.set_ready("node", self.works());
            self.probe.report(self.works()).await;
        }
    }

    /// Logs those of a part's errors that it did not have the last time.
    pub fn log(&self, part: &'static str, errors: impl IntoIterator<Item = anyhow::Error>) {
        let errors = errors.into_iter().map(|error| format!("{error:#}")).collect();
        for error in self.errors.borrow_mut().fresh(&part, errors) {
            warn!(node = %self.node, "{error}");
        }
    }
}

/// How much one pass over the host looks at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// The pass applies only what has changed in the plan.
    Update,
    /// The pass also restores what someone else has undone, and retries what has failed.
    Repair,
}

/// Ticks whenever a loop should look for changes that others have made.
pub fn repairs() -> Interval {
    let mut repairs = interval(REPAIR_INTERVAL);
    repairs.set_missed_tick_behavior(MissedTickBehavior::Delay);
    repairs
}
