//! Decides when a node begins to announce an address that moves to it in a drain.
//!
//! Without its rules for passing, the node would reset the old announcer's connections.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// How long a new announcer waits for its rules, before it would rather reset the older connections than leave new
/// clients unanswered. Meanwhile the clients that have resolved the address still go through the old announcer.
const MAX_WAIT: Duration = Duration::from_secs(8);

#[derive(Default, Serialize, Deserialize)]
pub struct Takeovers {
    /// The addresses that the node has begun to announce. Nobody else answers for them, so they never wait again.
    begun: BTreeSet<IpAddr>,
    #[serde(skip)]
    waiting_since: BTreeMap<IpAddr, Instant>,
}

impl Takeovers {
    /// Takes in the addresses that the node is to announce. Says whether what is saved has changed.
    pub fn update(&mut self, due: &[IpAddr], lacks_rules: impl Fn(IpAddr) -> bool) -> bool {
        let former = std::mem::take(self);
        for &address in due {
            let since = former.waiting_since.get(&address).copied().unwrap_or_else(Instant::now);
            let may_wait = !former.begun.contains(&address) && since.elapsed() < MAX_WAIT;
            if may_wait && lacks_rules(address) {
                self.waiting_since.insert(address, since);
            } else {
                self.begun.insert(address);
            }
        }
        self.begun != former.begun
    }

    pub fn waiting(&self) -> BTreeSet<IpAddr> {
        self.waiting_since.keys().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_an_address_that_is_not_yet_announced_waits_and_not_for_ever() {
        let address = IpAddr::from([192, 0, 2, 1]);
        let mut takeovers = Takeovers::default();
        // The seconds since the last row, whether the address is due, whether it lacks rules, and whether it waits.
        for (case, seconds, is_due, lacks_rules, waits) in [
            ("it moves here", 0, true, true, true),
            ("the rules are slow", 7, true, true, true),
            ("they are written", 0, true, false, false),
            ("restart", 0, true, true, false),
            ("it moves away", 0, false, true, false),
            ("it comes back", 0, true, true, true),
            ("restart", 0, true, true, true),
            ("the rules never come", 8, true, true, false),
        ] {
            if case == "restart" {
                let saved = serde_json::to_string(&takeovers).unwrap();
                takeovers = serde_json::from_str(&saved).unwrap();
            }
            tokio::time::advance(Duration::from_secs(seconds)).await;
            takeovers
                .update(if is_due { std::slice::from_ref(&address) } else { &[] }, |_| lacks_rules);
            assert_eq!(takeovers.waiting().contains(&address), waits, "{case}");
        }
    }
}
