//! The dirty set: what to look at next, and when to try again what the server refused.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::Work;
use crate::timing::Backoff;

const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

/// After this many urgent batches in a row, bulk work gets a turn.
const URGENT_STREAK: u32 = 16;

/// From first to last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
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
    Lane(Lane),
    /// Exactly these, which are part of a batch that was refused.
    Suspects(Vec<Work>),
}

#[derive(Default)]
pub struct Queue {
    /// An entry counts only while `dirty` names its lane.
    lanes: [VecDeque<Work>; 5],
    dirty: HashMap<Work, Lane>,
    suspects: Vec<Vec<Work>>,
    failing: HashMap<Work, (Backoff, Option<Instant>)>,
    streak: u32,
}

impl Queue {
    pub fn mark(&mut self, work: Work, lane: Lane) {
        let lane = match work {
            Work::Groups | Work::Nodes | Work::NoReroute => Lane::First,
            Work::Egress(_) => Lane::Urgent,
            Work::Sweep => Lane::Last,
            _ => lane,
        };
        if self.dirty.get(&work).is_none_or(|&present| lane < present) {
            self.lanes[lane as usize].push_back(work.clone());
            self.dirty.insert(work, lane);
        }
    }

    /// How much work waits, beside that which waits for a retry.
    pub fn len(&self) -> usize {
        self.dirty.len() + self.suspects.iter().map(Vec::len).sum::<usize>()
    }

    /// Whether anything waits that is known to need a write or has not been looked at yet.
    pub fn has_unwritten(&self) -> bool {
        !self.suspects.is_empty() || self.dirty.values().any(|&lane| lane <= Lane::Bulk)
    }

    pub fn failing(&self) -> usize {
        self.failing.len()
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.failing.values().filter_map(|(_, due)| *due).min()
    }

    /// The next turn. Unless `foundation_laid`, only shared rows get one.
    pub fn turn(&mut self, now: Instant, foundation_laid: bool) -> Option<Turn> {
        for (work, (_, due)) in &mut self.failing {
            if due.take_if(|due| *due <= now).is_some() {
                self.suspects.push(vec![work.clone()]);
            }
        }
        if self.has(Lane::First) {
            return Some(Turn::Lane(Lane::First));
        }
        let allowed = |batch: &Vec<Work>| {
            foundation_laid || batch.iter().all(|work| work.service().is_none())
        };
        if let Some(at) = self.suspects.iter().rposition(allowed) {
            return Some(Turn::Suspects(self.suspects.remove(at)));
        }
        let mut waiting = [Lane::Urgent, Lane::Bulk, Lane::Verify, Lane::Last]
            .into_iter()
            .filter(|&lane| foundation_laid && self.has(lane));
        let (first, second) = (waiting.next()?, waiting.next());
        self.streak = if first == Lane::Urgent { (self.streak + 1) % URGENT_STREAK } else { 1 };
        Some(Turn::Lane(
            second.filter(|&lane| self.streak == 0 && lane != Lane::Last).unwrap_or(first),
        ))
    }

    /// The next work of a lane. Work that has been failing is set aside to go alone.
    pub fn pop(&mut self, lane: Lane) -> Option<Work> {
        while self.has(lane) {
            let work = self.lanes[lane as usize].pop_front()?;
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

    fn has(&mut self, lane: Lane) -> bool {
        let entries = &mut self.lanes[lane as usize];
        while entries.pop_front_if(|work| self.dirty.get(work) != Some(&lane)).is_some() {}
        if entries.len() < entries.capacity() / 4 {
            entries.shrink_to(entries.len().max(64));
        }
        !entries.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Name;

    fn service(name: &str) -> Work {
        Work::Service(Name::new("ns", name))
    }

    fn next_batch(queue: &mut Queue, now: Instant) -> Option<Vec<Work>> {
        Some(match queue.turn(now, true)? {
            Turn::Lane(lane) => std::iter::from_fn(|| queue.pop(lane)).collect(),
            Turn::Suspects(batch) => batch,
        })
    }

    #[test]
    fn an_endpoint_change_overtakes_bulk_work_but_not_the_shared_rows() {
        let mut queue = Queue::default();
        for work in [Work::Sweep, service("a"), service("b"), Work::Groups] {
            queue.mark(work, Lane::Bulk);
        }
        queue.mark(service("b"), Lane::Urgent);
        let batches: Vec<_> =
            std::iter::from_fn(|| next_batch(&mut queue, Instant::now())).collect();
        assert_eq!(batches, [[Work::Groups], [service("b")], [service("a")], [Work::Sweep]]);
    }

    #[test]
    fn a_refused_batch_is_split_until_the_culprit_stands_alone_and_that_is_tried_for_ever() {
        let (mut queue, mut now, mut landed) = (Queue::default(), Instant::now(), Vec::new());
        ["a", "b", "bad", "c", "d"]
            .into_iter()
            .for_each(|name| queue.mark(service(name), Lane::Bulk));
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
