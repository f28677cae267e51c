//! Remembers the endpoints that have left without warning, and decides when to look for connections that wait for them.
//!
//! Some endpoint of a large cluster is always leaving, so one pass serves many, and passes get little time.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

use crate::util::timing::TimeBudget;

/// Until OVN has followed, an endpoint that is only unready may still be answering new connections.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The least time between passes. An endpoint is remembered until a pass comes this long after it has left.
const INTERVAL: Duration = Duration::from_secs(5);
/// After a burst, the passes take one in so many parts of the time.
const TIME_PARTS: u32 = 200;
const BURST: Duration = Duration::from_secs(1);
/// However slow a pass was, the next comes within this time. A client gives up its SYN after about two minutes.
const MAX_REST: Duration = Duration::from_secs(60);

pub struct Departures {
    left_at: HashMap<IpAddr, Instant>,
    next_pass: Option<Instant>,
    resting_until: Instant,
    budget: TimeBudget,
}

impl Departures {
    pub fn new() -> Self {
        Self {
            left_at: HashMap::new(),
            next_pass: None,
            resting_until: Instant::now(),
            budget: TimeBudget::new(TIME_PARTS, BURST),
        }
    }

    pub fn note(&mut self, address: IpAddr) {
        let now = Instant::now();
        self.left_at.insert(address, now);
        self.next_pass.get_or_insert(self.resting_until.max(now + FIRST_PAUSE));
    }

    pub fn next_pass(&self) -> Option<Instant> {
        self.next_pass
    }

    /// The endpoints that a pass looks for now.
    pub fn due(&self) -> HashSet<IpAddr> {
        let due = self.left_at.iter().filter(|(_, left_at)| left_at.elapsed() >= FIRST_PAUSE);
        due.map(|(&address, _)| address).collect()
    }

    pub fn finish_pass(&mut self, start: Instant) {
        self.left_at.retain(|_, left_at| start.duration_since(*left_at) < INTERVAL);
        self.budget.spend(start.elapsed().min(MAX_REST / TIME_PARTS));
        self.resting_until = Instant::now() + INTERVAL.max(self.budget.delay());
        self.next_pass = if self.left_at.is_empty() { None } else { Some(self.resting_until) };
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_departure_gets_a_pass_once_ovn_has_had_time_and_many_share_one() {
        // The seconds at which endpoints leave, how long a pass takes, and each pass's second with its endpoints.
        for (leaving, cost, expected) in [
            (&[0][..], 0, "1: 0; 6: 0"),
            (&[0, 1, 2, 3], 0, "1: 0; 6: 0 1 2 3; 11: 2 3"),
            (&[0, 7], 0, "1: 0; 6: 0; 11: 7; 16: 7"),
            (&[0], 60, "1: 0; 66: 0"),
            (&[0, 10, 40], 1, "1: 0; 7: 0; 13: 10; 19: 10; 42: 40; 102: 40"),
        ] {
            let mut departures = Departures::new();
            let mut passes = Vec::new();
            let begin = Instant::now();
            while begin.elapsed().as_secs() < 250 {
                let start = Instant::now();
                let second = begin.elapsed().as_secs() as u8;
                if leaving.contains(&second) {
                    departures.note([10, 0, 0, second].into());
                }
                if departures.next_pass().is_some_and(|at| at <= start) {
                    let due = departures.due().into_iter().sorted().join(" ");
                    passes.push(format!("{second}: {}", due.replace("10.0.0.", "")));
                    tokio::time::advance(Duration::from_secs(cost)).await;
                    departures.finish_pass(start);
                }
                tokio::time::advance(Duration::from_secs(1)).await;
            }
            assert_eq!(passes.join("; "), expected);
        }
    }
}
