//! Decides when the table starts to pass a new address's packets on.
//!
//! The table first only notes the connections that use a new address, and conntrack is read after that. Otherwise a
//! connection could be missing from both, and this node would pass its own packets away.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

use crate::node::plan::Passing;

/// How long a drain's announcer waits for conntrack. A new announcer has few connections to find there, and needs its
/// rules before it announces. The wait is there for the old announcer, which loses that role within this time.
const MAX_ANNOUNCERS_WAIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Waiting {
    /// The addresses that wait for a read of conntrack, each with when it was first watched.
    since: BTreeMap<IpAddr, Instant>,
    /// When [`Self::ready`] may give more although nothing else has changed.
    pub deadline: Option<Instant>,
}

impl Waiting {
    pub fn begin(&mut self, newly_watched: Vec<IpAddr>) {
        let now = Instant::now();
        self.since.extend(newly_watched.into_iter().map(|address| (address, now)));
    }

    pub fn end_for_read(&mut self, started: Instant) {
        self.since.retain(|_, &mut since| since > started);
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.since.contains_key(&address)
    }

    /// The addresses whose rules are to be written now, or `None` if the table must stay as it is.
    ///
    /// A table whose contents are not known may be an earlier run's. It goes on working until all of it can be replaced.
    pub fn ready(
        &mut self,
        planned: &BTreeMap<IpAddr, Passing>,
        are_contents_known: bool,
        is_announcer: impl Fn(IpAddr) -> bool,
    ) -> Option<BTreeMap<IpAddr, Passing>> {
        self.since.retain(|address, _| planned.contains_key(address));
        let now = Instant::now();
        let end_of = |address: &IpAddr| Some(*self.since.get(address)? + MAX_ANNOUNCERS_WAIT);
        self.deadline = planned.keys().filter_map(end_of).filter(|&end| end > now).min();
        // When direct server return is turned on, the announcer has all the connections, and would pass them away.
        let is_drain = |address: &IpAddr| matches!(planned[address], Passing::Drain(_));
        let is_urgent = |address: &&IpAddr| {
            is_drain(address)
                && end_of(address).is_none_or(|end| end <= now)
                && is_announcer(**address)
        };
        let urgent: BTreeSet<_> = planned.keys().filter(is_urgent).collect();
        if are_contents_known {
            self.since.retain(|address, _| !urgent.contains(address));
        } else if !self.since.is_empty() {
            if urgent.is_empty() || !self.since.keys().all(is_drain) {
                return None;
            }
            self.since.clear();
        }
        let mut ready = planned.clone();
        ready.retain(|&address, _| !self.has(address));
        Some(ready)
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::failover::drains::NextHop;
    use crate::services::HashOf;

    /// Address 1 has been read for, 2 and 3 are newly draining, and 4 has newly got direct server return.
    #[tokio::test(start_paused = true)]
    async fn only_a_drains_announcer_does_not_wait_for_its_read() {
        let address = |number: u8| IpAddr::from([10, 0, 0, number]);
        let passing = |number| match number {
            4 => Passing::Direct {
                ports: Default::default(),
                hash: HashOf::Client,
                ring_length: 1,
                slots: Default::default(),
            },
            _ => Passing::Drain(NextHop { address: address(9), ring: Vec::new() }),
        };
        // The last address, the announced one, whether the contents are known, the milliseconds waited, and what is ready.
        for (last, announced, is_known, waited, expected) in [
            (4, 2, true, 499, Some("1")),
            (4, 2, true, 500, Some("1 2")),
            (4, 4, true, 500, Some("1")),
            (3, 2, false, 499, None),
            (3, 2, false, 500, Some("1 2 3")),
            (3, 1, false, 0, Some("1 2 3")),
            (3, 0, false, 500, None),
            (4, 2, false, 500, None),
            (1, 0, false, 0, Some("1")),
        ] {
            let planned = (1..=last).map(|number| (address(number), passing(number))).collect();
            let mut waiting = Waiting::default();
            waiting.begin(vec![address(1)]);
            let read_started = Instant::now();
            tokio::time::advance(Duration::from_millis(1)).await;
            waiting.begin((2..=last).map(address).collect());
            waiting.end_for_read(read_started);
            tokio::time::advance(Duration::from_millis(waited)).await;

            let ready = waiting.ready(&planned, is_known, |asked| asked == address(announced));
            let ready = ready.map(|ready| ready.keys().join(" ").replace("10.0.0.", ""));
            assert_eq!(ready.as_deref(), expected, "{last} {announced} {is_known} {waited}");
        }
    }
}
