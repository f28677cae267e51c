//! Follows slice writes to a bare watcher, and to NB's commit.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use futures::{AsyncBufReadExt, StreamExt};
use serde_json::Value;

use crate::measure::SLICES;
use crate::support::*;
use crate::workload::{self, CHANGING};

/// 200 changes a second.
const PACE: Duration = Duration::from_millis(5);
/// The rows in a batch of the agent's. The server may tell of several batches in one update.
const BATCH_ROWS: usize = 150;

/// When each change was sent, watched and committed.
pub struct Churn {
    sent: Vec<Instant>,
    watched: Vec<Instant>,
    committed: Vec<Instant>,
    bulk_commits: Vec<Instant>,
}

impl Churn {
    /// Makes the changes with these numbers. `monitor` must follow every load balancer.
    pub fn run(kube: &Kube, monitor: &Monitor, numbers: Range<usize>) -> Self {
        let (slices, markers): (Vec<_>, Vec<_>) = numbers.map(workload::change).unzip();
        let (sent, events) = kube.runtime.block_on(write_and_watch(kube, &slices));
        let mut bulk_commits = Vec::new();
        let updates = monitor.updates().inspect(|(when, update)| {
            let batches = (update.matches("insert").count() + BATCH_ROWS / 2) / BATCH_ROWS;
            bulk_commits.extend(std::iter::repeat_n(*when, batches));
        });
        let committed = arrivals(&markers, updates);
        Self { sent, watched: arrivals(&markers, events), committed, bulk_commits }
    }

    pub fn p99_to_watcher(&self) -> f64 {
        p99(&self.sent, &self.watched)
    }

    pub fn p99_to_commit(&self) -> f64 {
        p99(&self.sent, &self.committed)
    }

    /// For each change that was watched during a bulk sync, how many batches went ahead of it.
    pub fn batches_ahead(&self) -> impl Iterator<Item = usize> {
        let spans = self.watched.iter().zip(&self.committed);
        spans.filter(|(watched, _)| self.bulk_commits.last() > Some(watched)).map(|(from, to)| {
            self.bulk_commits.iter().filter(|&batch| from < batch && batch < to).count()
        })
    }
}

/// When each slice was sent, and the events that a watch got.
async fn write_and_watch(kube: &Kube, slices: &[Object]) -> (Vec<Instant>, Vec<(Instant, String)>) {
    let list = kube.send("GET", &format!("{SLICES}?limit=1"), &Value::Null).await.unwrap();
    let version = list["metadata"]["resourceVersion"].as_str().unwrap();
    let request = get(&format!("{SLICES}?watch=1&resourceVersion={version}"));
    let events = Box::pin(kube.client.request_stream(request).await.unwrap()).lines();
    let watch = events.take(slices.len()).map(|line| (Instant::now(), line.unwrap())).collect();
    let start = tokio::time::Instant::now();
    let write = async |(at, slice): (usize, &Object)| {
        tokio::time::sleep_until(start + PACE * at as u32).await;
        let sent = Instant::now();
        kube.send("PUT", &paths(&slice.0).1, &slice.0).await.unwrap();
        sent
    };
    let writes = futures::stream::iter(slices.iter().enumerate()).map(write).buffered(64);
    tokio::join!(writes.collect(), watch)
}

/// When each marker was first seen. A change that a later one of its Service overtook arrives
/// with that.
fn arrivals(
    markers: &[String],
    texts: impl IntoIterator<Item = (Instant, String)>,
) -> Vec<Instant> {
    let numbers: HashMap<&str, usize> = markers.iter().map(String::as_str).zip(0..).collect();
    let (mut arrivals, mut texts) = (vec![None; markers.len()], texts.into_iter());
    while arrivals.contains(&None) {
        let (when, text) = texts.next().expect("a change never arrived");
        for &at in text.split(['"', ',', ':']).filter_map(|word| numbers.get(word)) {
            for earlier in (at % CHANGING..=at).step_by(CHANGING) {
                arrivals[earlier].get_or_insert(when);
            }
        }
    }
    arrivals.into_iter().flatten().collect()
}

/// In milliseconds.
fn p99(from: &[Instant], to: &[Instant]) -> f64 {
    let mut delays: Vec<_> = from.iter().zip(to).map(|(from, to)| *to - *from).collect();
    delays.sort();
    delays[delays.len() * 99 / 100].as_secs_f64() * 1000.0
}
