//! Decides when a node begins to announce an address that moves to it in a drain.
//!
//! Without its rules for passing, the node would reset the old announcer's connections.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// How long a new announcer waits for its rules. Meanwhile new clients get no answer to their ARP, and the others still
/// go through the old announcer. Afterwards the node announces anyway, which resets the older connections.
const MAX_WAIT: Duration = Duration::from_secs(8);

#[derive(Default, Serialize, Deserialize)]
pub struct Takeovers {
    /// The addresses that the node has begun to announce. Nobody else answers for them, so they never wait again.
    begun: BTreeSet<IpAddr>,
    /// The addresses that have come to the node in a drain that still lasts, whether or not they wait.
    pub taken_over: BTreeSet<IpAddr>,
    #[serde(skip)]
    waiting_since: BTreeMap<IpAddr, Instant>,
}

impl Takeovers {
    /// Takes in the addresses that the node is to announce. Says whether what is saved has changed.
    pub fn update(
        &mut self,
        due: &[IpAddr],
        is_draining: impl Fn(IpAddr) -> bool,
        with_rules: &BTreeSet<IpAddr>,
    ) -> bool {
        let former = std::mem::take(self);
        for &address in due {
            let has_begun = former.begun.contains(&address);
            let is_taken_over =
                (!has_begun || former.taken_over.contains(&address)) && is_draining(address);
            if is_taken_over {
                self.taken_over.insert(address);
            }
            let since = former.waiting_since.get(&address).copied().unwrap_or_else(Instant::now);
            let lacks_rules = is_taken_over && !with_rules.contains(&address);
            if lacks_rules && !has_begun && since.elapsed() < MAX_WAIT {
                self.waiting_since.insert(address, since);
            } else {
                self.begun.insert(address);
            }
        }
        self.begun != former.begun || self.taken_over != former.taken_over
    }

    pub fn waits(&self, address: IpAddr) -> bool {
        self.waiting_since.contains_key(&address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_an_address_that_is_not_yet_announced_waits_and_not_for_ever() {
        let address = IpAddr::from([192, 0, 2, 1]);
        let mut takeovers = Takeovers::default();
        // The seconds since the last row, what holds now, and whether the address is taken over and waits.
        for (case, seconds, facts, expected) in [
            ("it moves here", 0, "due draining", (true, true)),
            ("the rules are slow", 7, "due draining", (true, true)),
            ("they are written", 0, "due draining rules", (true, false)),
            ("the agent restarts", 0, "restart due draining", (true, false)),
            ("the drain ends", 0, "due", (false, false)),
            ("it is about to move away", 0, "due draining", (false, false)),
            ("it has moved", 0, "draining", (false, false)),
            ("it comes back", 0, "due draining", (true, true)),
            ("the agent restarts meanwhile", 0, "restart due draining", (true, true)),
            ("the rules never come", 8, "due draining", (true, false)),
        ] {
            if facts.contains("restart") {
                let saved = serde_json::to_string(&takeovers).unwrap();
                takeovers = serde_json::from_str(&saved).unwrap();
            }
            tokio::time::advance(Duration::from_secs(seconds)).await;
            let with = |fact| if facts.contains(fact) { vec![address] } else { Vec::new() };
            let with_rules = BTreeSet::from_iter(with("rules"));
            takeovers.update(&with("due"), |_| facts.contains("draining"), &with_rules);
            let found = (takeovers.taken_over.contains(&address), takeovers.waits(address));
            assert_eq!(found, expected, "{case}");
        }
    }
}
