//! The dirty set: what to look at next, and when to try again what the server refused.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::base::timing::Backoff;
use crate::rows::Work;

const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

/// After this many urgent batches in a row, bulk work gets a turn.
const URGENT_STREAK: u32 = 16;

/// From first to last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Shared rows that others hang on.
    First,
    Urgent,
    Bulk,
    /// Checks that the agent's own writes landed.
    Verify,
    Last,
}

/// Where the next batch comes from.
#[derive(Debug, PartialEq)]
pub enum Turn {
    Priority(Priority),
    /// Exactly these, which are part of a batch that was refused.
    Suspects(Vec<Work>),
}

#[derive(Default)]
pub struct Queue {
    /// An entry counts only while `dirty` names its priority.
    priorities: [VecDeque<Work>; 5],
    dirty: HashMap<Work, Priority>,
    suspects: Vec<Vec<Work>>,
    failing: HashMap<Work, (Backoff, Option<Instant>)>,
    streak: u32,
}

impl Queue {
    pub fn mark(&mut self, work: Work, priority: Priority) {
        let priority = match work {
            Work::Groups | Work::Nodes | Work::NoReroute | Work::Network(_) => Priority::First,
            Work::Egress(_) => Priority::Urgent,
            Work::Sweep => Priority::Last,
            _ => priority,
        };
        if self.dirty.get(&work).is_none_or(|&present| priority < present) {
            self.priorities[priority as usize].push_back(work.clone());
            self.dirty.insert(work, priority);
        }
    }

    /// How much work waits, beside that which waits for a retry.
    pub fn len(&self) -> usize {
        self.dirty.len() + self.suspects.iter().map(Vec::len).sum::<usize>()
    }

    /// Whether anything waits that is known to need a write or has not been looked at yet.
    pub fn has_unwritten(&self) -> bool {
        !self.suspects.is_empty() || self.dirty.values().any(|&priority| priority <= Priority::Bulk)
    }

    pub fn failing(&self) -> usize {
        self.failing.len()
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.failing.values().filter_map(|(_, due)| *due).min()
    }

    /// The next turn. Unless `groups_exist`, only shared rows get one.
    pub fn turn(&mut self, now: Instant, groups_exist: bool) -> Option<Turn> {
        for (work, (_, due)) in &mut self.failing {
            if due.take_if(|due| *due <= now).is_some() {
                self.suspects.push(vec![work.clone()]);
            }
        }
        if self.has(Priority::First) {
            return Some(Turn::Priority(Priority::First));
        }
        let allowed =
            |batch: &Vec<Work>| groups_exist || batch.iter().all(|work| work.service().is_none());
        if let Some(at) = self.suspects.iter().rposition(allowed) {
            return Some(Turn::Suspects(self.suspects.remove(at)));
        }
        let mut waiting = [Priority::Urgent, Priority::Bulk, Priority::Verify, Priority::Last]
            .into_iter()
            .filter(|&priority| groups_exist && self.has(priority));
        let (first, second) = (waiting.next()?, waiting.next());
        self.streak = if first == Priority::Urgent { (self.streak + 1) % URGENT_STREAK } else { 1 };
        Some(Turn::Priority(
            second
                .filter(|&priority| self.streak == 0 && priority != Priority::Last)
                .unwrap_or(first),
        ))
    }

    /// The next work of a priority. Work that has been failing is set aside to go alone.
    pub fn pop(&mut self, priority: Priority) -> Option<Work> {
        while self.has(priority) {
            let work = self.priorities[priority as usize].pop_front()?;
            self.dirty.remove(&work);
            if !self.failing.contains_key(&work) {
                return Some(work);
            }
            self.suspects.push(vec![work]);
        }
        if self.dirty.is_empty() {
            self.dirty.shrink_to(64);
        }
        None
    }

    /// Whether the work had been failing.
    pub fn succeeded(&mut self, work: &Work) -> bool {
        self.failing.remove(work).is_some()
    }

    /// Splits a refused batch. Work that stood alone is the culprit, and is returned.
    pub fn refused(&mut self, mut batch: Vec<Work>, now: Instant) -> Option<Work> {
        if batch.len() > 1 {
            let second_half = batch.split_off(batch.len() / 2);
            self.suspects.extend([second_half, batch]);
            return None;
        }
        let culprit = batch.pop()?;
        let (backoff, due) = self.failing.entry(culprit.clone()).or_insert((RETRY, None));
        *due = Some(now + backoff.next());
        Some(culprit)
    }

    /// Puts back a batch that was not tried to the end.
    pub fn again(&mut self, batch: Vec<Work>) {
        self.suspects.push(batch);
    }

    fn has(&mut self, priority: Priority) -> bool {
        let entries = &mut self.priorities[priority as usize];
        while entries.pop_front_if(|work| self.dirty.get(work) != Some(&priority)).is_some() {}
        if entries.len() < entries.capacity() / 4 {
            entries.shrink_to(entries.len().max(64));
        }
        !entries.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Name;

    fn service(name: &str) -> Work {
        Work::Service(Name::new("ns", name))
    }

    fn next_batch(queue: &mut Queue, now: Instant) -> Option<Vec<Work>> {
        Some(match queue.turn(now, true)? {
            Turn::Priority(priority) => std::iter::from_fn(|| queue.pop(priority)).collect(),
            Turn::Suspects(batch) => batch,
        })
    }

    #[test]
    fn an_endpoint_change_overtakes_bulk_work_but_not_the_shared_rows() {
        let mut queue = Queue::default();
        for work in [Work::Sweep, service("a"), service("b"), Work::Groups] {
            queue.mark(work, Priority::Bulk);
        }
        queue.mark(service("b"), Priority::Urgent);
        let batches: Vec<_> =
            std::iter::from_fn(|| next_batch(&mut queue, Instant::now())).collect();
        assert_eq!(batches, [[Work::Groups], [service("b")], [service("a")], [Work::Sweep]]);
    }

    #[test]
    fn a_refused_batch_is_split_until_the_culprit_stands_alone_and_that_is_tried_for_ever() {
        let (mut queue, mut now, mut landed) = (Queue::default(), Instant::now(), Vec::new());
        ["a", "b", "bad", "c", "d"]
            .into_iter()
            .for_each(|name| queue.mark(service(name), Priority::Bulk));
        while let Some(batch) = next_batch(&mut queue, now) {
            match batch.contains(&service("bad")) {
                true => drop(queue.refused(batch, now)),
                false => landed.extend(batch),
            }
        }
        assert_eq!(landed, ["a", "b", "c", "d"].map(service));
        for _ in 0..50 {
            let due = queue.next_retry().unwrap();
            assert!(due > now && due - now <= Duration::from_secs(30));
            now = due;
            let batch = next_batch(&mut queue, now).unwrap();
            assert_eq!(queue.refused(batch, now), Some(service("bad")));
        }
    }
}
