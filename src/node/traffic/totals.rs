//! The sums for each port and each backend, of which there are only so many.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::rpc::traffic::{CountedPort, Counts, Traffic};
use crate::util::{Name, pairs};

pub const MAX_PORTS: usize = 5_000;
pub const MAX_BACKENDS: usize = 10_000;
/// A sum that has not grown for this long makes room for others.
pub const MAX_IDLE_TIME: SignedDuration = SignedDuration::from_hours(1);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    #[serde(with = "pairs")]
    ports: BTreeMap<CountedPort, Sum<Counts>>,
    #[serde(with = "pairs")]
    backends: BTreeMap<(Name, IpAddr), Sum<u64>>,
    overflow: Counts,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Sum<T> {
    value: T,
    grown_at: Timestamp,
}

impl Totals {
    pub fn add(&mut self, port: CountedPort, counts: Counts, now: Timestamp) {
        if counts == Counts::default() {
            return;
        }
        if self.ports.len() >= MAX_PORTS && !self.ports.contains_key(&port) {
            self.overflow += counts;
            return;
        }
        let sum = self.ports.entry(port).or_default();
        sum.value += counts;
        sum.grown_at = now;
    }

    pub fn add_to_backend(
        &mut self,
        service: &Name,
        backend: IpAddr,
        connections: u64,
        now: Timestamp,
    ) {
        if connections == 0 {
            return;
        }
        let key = (service.clone(), backend);
        if self.backends.len() >= MAX_BACKENDS && !self.backends.contains_key(&key) {
            return;
        }
        let sum = self.backends.entry(key).or_default();
        sum.value += connections;
        sum.grown_at = now;
    }

    /// Drops the sums that have long been idle, and those of the Services that are gone.
    pub fn prune(&mut self, exists: impl Fn(&Name) -> bool, now: Timestamp) {
        let is_recent = |grown_at| now.duration_since(grown_at) < MAX_IDLE_TIME;
        self.ports.retain(|port, sum| exists(&port.service) && is_recent(sum.grown_at));
        self.backends.retain(|(service, _), sum| exists(service) && is_recent(sum.grown_at));
    }

    pub fn report(&self, read_at: Timestamp) -> Traffic {
        Traffic {
            read_at,
            problem: None,
            ports: self.ports.iter().map(|(port, sum)| (port.clone(), sum.value)).collect(),
            backends: self.backends.iter().map(|(key, sum)| (key.clone(), sum.value)).collect(),
            overflow: self.overflow,
        }
    }
}
