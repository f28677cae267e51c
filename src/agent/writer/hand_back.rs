//! Keeps the rows of a Service that is given back to ovnkube until ovnkube's own appear.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use crate::base::Name;
use crate::base::settings::Settings;
use crate::base::timing::Backoff;
use crate::k8s::State;
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Model, Replica};
use crate::services::hand_over::is_ovnkubes;
use crate::topology::ovnkube;

/// ovnkube's rows are too many to monitor, and each look scans them, so few are asked for at once.
pub const LOOKS_AT_ONCE: usize = 50;
const POLL: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(2));

pub struct HandBack {
    timeout: Duration,
    waiting: BTreeMap<Name, Wait>,
    released: HashSet<Name>,
}

struct Wait {
    give_up: Instant,
    look: Instant,
    backoff: Backoff,
}

impl HandBack {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, waiting: BTreeMap::new(), released: HashSet::new() }
    }

    /// Whether the Service's rows must stay for now, though they are to be deleted.
    pub fn holds(
        &mut self,
        name: &Name,
        has_changes: bool,
        state: &State,
        settings: &Settings,
    ) -> bool {
        if !(has_changes && is_ovnkubes(name, state, settings)) {
            self.waiting.remove(name);
            self.released.remove(name);
            return false;
        }
        if self.released.contains(name) {
            return false;
        }
        let now = Instant::now();
        self.waiting.entry(name.clone()).or_insert(Wait {
            give_up: now + self.timeout,
            look: now,
            backoff: POLL,
        });
        true
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.values().map(|wait| wait.look).min()
    }

    /// Looks for ovnkube's rows where that is due, and returns the Services that need ours no more.
    pub async fn poll(&mut self, replica: &Replica) -> Vec<Name> {
        let now = Instant::now();
        let due: Vec<_> = self
            .waiting
            .iter_mut()
            .filter(|(_, wait)| wait.look <= now)
            .take(LOOKS_AT_ONCE)
            .collect();
        if due.is_empty() {
            return Vec::new();
        }
        let tests: Vec<_> = due.iter().map(|(name, _)| ovnkube::rows_of_service(name)).collect();
        let found = replica.exist(LoadBalancer::TABLE, &tests).await.unwrap_or_default();
        let mut released = Vec::new();
        for (at, (name, wait)) in due.into_iter().enumerate() {
            wait.look = Instant::now() + wait.backoff.next();
            match found.get(at) {
                Some(true) => released.push(name.clone()),
                Some(false) if now >= wait.give_up => {
                    warn!(
                        service = %name, "Service {name}: ovnkube made no rows for it in {:?}; removing ours",
                        self.timeout
                    );
                    released.push(name.clone());
                }
                _ => {}
            }
        }
        self.waiting.retain(|name, _| !released.contains(name));
        self.released.extend(released.iter().cloned());
        released
    }
}
