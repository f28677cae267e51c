//! The dirty set: what to look at next, and when to try again what the server refused.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::rows::ReconcileKey;
use crate::util::timing::Backoff;

const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

/// After this many urgent batches in a row, bulk work gets a batch.
const MAX_URGENT_STREAK: u32 = 16;

/// The capacity that the collections keep when they give memory back after a burst.
const MIN_CAPACITY: usize = 64;

/// The order in which dirty keys are reconciled, from first to last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Shared rows that other rows depend on.
    First,
    /// The Services for which a packet is being held.
    Demanded,
    Urgent,
    Bulk,
    /// Checks that the agent's own writes landed.
    Verify,
    Last,
}

/// Which keys may get a batch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Allowed {
    /// The groups that other rows need are not in NB yet.
    SharedRows,
    AllButBulk,
    All,
}

/// Where the next batch comes from.
#[derive(Debug, PartialEq)]
pub enum BatchSource {
    Priority(Priority),
    /// Exactly these keys, which are part of a batch that was refused.
    Suspects(Vec<ReconcileKey>),
}

#[derive(Default)]
pub struct Queue {
    /// An entry counts only while `dirty` names its priority.
    priorities: [VecDeque<ReconcileKey>; 6],
    dirty: HashMap<ReconcileKey, Priority>,
    /// The batches to try again, of which the last goes first.
    suspects: Vec<Vec<ReconcileKey>>,
    failing: HashMap<ReconcileKey, Retry>,
    /// Counts urgent batches in a row, and wraps to zero when other work is to get a batch.
    urgent_streak: u32,
}

/// When to try again a key that the server refused on its own.
struct Retry {
    backoff: Backoff,
    /// The time of the next try, or `None` once that try has been queued.
    at: Option<Instant>,
}

impl Queue {
    pub fn mark(&mut self, key: ReconcileKey, priority: Priority) {
        let priority = match key {
            ReconcileKey::Groups
            | ReconcileKey::Nodes
            | ReconcileKey::NoReroute
            | ReconcileKey::Traps
            | ReconcileKey::Network(_) => Priority::First,
            ReconcileKey::Egress(_) => Priority::Urgent,
            ReconcileKey::Sweep => Priority::Last,
            _ => priority,
        };
        if self.dirty.get(&key).is_none_or(|&present| priority < present) {
            self.priorities[priority as usize].push_back(key.clone());
            self.dirty.insert(key, priority);
        }
    }

    #[cfg(test)]
    pub fn is_marked(&self, key: &ReconcileKey) -> bool {
        self.dirty.contains_key(key)
    }

    /// How much work waits, beside that which waits for a retry.
    pub fn len(&self) -> usize {
        self.dirty.len() + self.suspects.iter().map(Vec::len).sum::<usize>()
    }

    /// Whether anything waits that is known to need a write or has not been looked at yet.
    pub fn has_unwritten(&self) -> bool {
        !self.suspects.is_empty() || self.dirty.values().any(|&priority| priority <= Priority::Bulk)
    }

    pub fn has_bulk_work(&mut self) -> bool {
        self.has(Priority::Bulk)
    }

    pub fn failing(&self) -> usize {
        self.failing.len()
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.failing.values().filter_map(|retry| retry.at).min()
    }

    /// Chooses where the next batch comes from.
    pub fn next_source(&mut self, now: Instant, allowed: Allowed) -> Option<BatchSource> {
        for (key, retry) in &mut self.failing {
            if retry.at.take_if(|at| *at <= now).is_some() {
                self.suspects.push(vec![key.clone()]);
            }
        }
        if self.has(Priority::First) {
            return Some(BatchSource::Priority(Priority::First));
        }
        let may_go = |batch: &Vec<ReconcileKey>| {
            allowed != Allowed::SharedRows || batch.iter().all(|key| key.service().is_none())
        };
        if let Some(at) = self.suspects.iter().rposition(may_go) {
            return Some(BatchSource::Suspects(self.suspects.remove(at)));
        }
        let priorities: &[Priority] = match allowed {
            Allowed::SharedRows => return None,
            Allowed::AllButBulk => &[Priority::Urgent, Priority::Verify],
            Allowed::All => &[Priority::Urgent, Priority::Bulk, Priority::Verify, Priority::Last],
        };
        if self.has(Priority::Demanded) {
            return Some(BatchSource::Priority(Priority::Demanded));
        }
        let mut waiting = priorities.iter().copied().filter(|&priority| self.has(priority));
        let first = waiting.next()?;
        let second = waiting.next();
        self.urgent_streak = if first == Priority::Urgent {
            (self.urgent_streak + 1) % MAX_URGENT_STREAK
        } else {
            1
        };
        if self.urgent_streak == 0
            && let Some(second) = second
            && second != Priority::Last
        {
            return Some(BatchSource::Priority(second));
        }
        Some(BatchSource::Priority(first))
    }

    /// Takes the next key of a priority. A key that has been failing is set aside to go alone.
    pub fn pop(&mut self, priority: Priority) -> Option<ReconcileKey> {
        while self.has(priority) {
            let key = self.priorities[priority as usize].pop_front()?;
            self.dirty.remove(&key);
            if !self.failing.contains_key(&key) {
                return Some(key);
            }
            self.suspects.push(vec![key]);
        }
        if self.dirty.is_empty() {
            self.dirty.shrink_to(MIN_CAPACITY);
        }
        None
    }

    /// Records that a key's rows are in place, and says whether the key had been failing.
    pub fn succeeded(&mut self, key: &ReconcileKey) -> bool {
        self.failing.remove(key).is_some()
    }

    /// Splits a refused batch. A key that stood alone is the culprit, and is returned.
    pub fn refused(&mut self, mut batch: Vec<ReconcileKey>, now: Instant) -> Option<ReconcileKey> {
        if batch.len() > 1 {
            let second_half = batch.split_off(batch.len() / 2);
            self.suspects.extend([second_half, batch]);
            return None;
        }
        let culprit = batch.pop()?;
        let retry =
            self.failing.entry(culprit.clone()).or_insert(Retry { backoff: RETRY, at: None });
        retry.at = Some(now + retry.backoff.next());
        Some(culprit)
    }

    /// Puts back a batch that was not tried to the end.
    pub fn again(&mut self, batch: Vec<ReconcileKey>) {
        self.suspects.push(batch);
    }

    /// Whether a key waits at this priority. Entries that no longer count are dropped on the way.
    fn has(&mut self, priority: Priority) -> bool {
        let entries = &mut self.priorities[priority as usize];
        while entries.pop_front_if(|key| self.dirty.get(key) != Some(&priority)).is_some() {}
        if entries.len() < entries.capacity() / 4 {
            entries.shrink_to(entries.len().max(MIN_CAPACITY));
        }
        !entries.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::Name;

    fn service(name: &str) -> ReconcileKey {
        ReconcileKey::Service(Name::new("ns", name))
    }

    fn next_batch(queue: &mut Queue, now: Instant) -> Option<Vec<ReconcileKey>> {
        Some(match queue.next_source(now, Allowed::All)? {
            BatchSource::Priority(priority) => std::iter::from_fn(|| queue.pop(priority)).collect(),
            BatchSource::Suspects(batch) => batch,
        })
    }

    #[test]
    fn an_endpoint_change_overtakes_bulk_work_but_not_the_shared_rows() {
        let mut queue = Queue::default();
        for key in [ReconcileKey::Sweep, service("a"), service("b"), ReconcileKey::Groups] {
            queue.mark(key, Priority::Bulk);
        }
        queue.mark(service("b"), Priority::Urgent);
        let batches: Vec<_> =
            std::iter::from_fn(|| next_batch(&mut queue, Instant::now())).collect();
        assert_eq!(
            batches,
            [[ReconcileKey::Groups], [service("b")], [service("a")], [ReconcileKey::Sweep]]
        );
    }

    #[test]
    fn while_bulk_work_is_held_an_endpoint_change_goes_and_the_sweep_waits() {
        let mut queue = Queue::default();
        queue.mark(ReconcileKey::Sweep, Priority::Bulk);
        queue.mark(service("a"), Priority::Bulk);
        assert_eq!(queue.next_source(Instant::now(), Allowed::AllButBulk), None);
        queue.mark(service("b"), Priority::Urgent);
        let source = queue.next_source(Instant::now(), Allowed::AllButBulk);
        assert_eq!(source, Some(BatchSource::Priority(Priority::Urgent)));
    }

    #[test]
    fn a_refused_batch_is_split_until_the_culprit_stands_alone_and_that_is_tried_for_ever() {
        let mut queue = Queue::default();
        let mut now = Instant::now();
        let mut landed = Vec::new();
        for name in ["a", "b", "bad", "c", "d"] {
            queue.mark(service(name), Priority::Bulk);
        }
        while let Some(batch) = next_batch(&mut queue, now) {
            if batch.contains(&service("bad")) {
                queue.refused(batch, now);
            } else {
                landed.extend(batch);
            }
        }
        assert_eq!(landed, ["a", "b", "c", "d"].map(service));
        for _ in 0..50 {
            let retry_at = queue.next_retry().unwrap();
            assert!(retry_at > now && retry_at - now <= Duration::from_secs(30));
            now = retry_at;
            let batch = next_batch(&mut queue, now).unwrap();
            assert_eq!(queue.refused(batch, now), Some(service("bad")));
        }
    }
}
