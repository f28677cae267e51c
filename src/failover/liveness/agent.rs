//! What one process knows of another node's agent, from that agent's own word.
//!
//! A node outlives its agent: its kernel and its Open vSwitch go on forwarding, but nothing there
//! answers ARP or follows the cluster.

use serde::{Deserialize, Serialize};

use super::ticks::{SECOND, Ticks};
use crate::failover::api::Trouble;
use crate::util::Text;
use crate::util::net::Mac;

/// An answer takes two ticks, so a question is repeated only from the third.
const FIRST_REPEAT: Ticks = 3;
/// When a watcher has everyone ask an agent that does not answer.
const REPORTED_AT: [Ticks; 2] = [5, 8];
/// An agent that leaves a question unanswered for this long counts as silent.
const SILENT: Ticks = SECOND;
/// How often a watcher reminds the others of an agent that stays in trouble.
const REMINDER: Ticks = 5 * SECOND;
/// A restart of an agent or of NB takes less than this, and must move no address.
const GRACE: Ticks = 15 * SECOND;

/// What an agent says of itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AgentStatus {
    /// Whether the agent answers ARP and NDP for its addresses.
    pub announces: bool,
    /// Whether the agent follows the cluster, can apply its rules and, if it writes an NB, reach that.
    pub serves: bool,
    /// How often the agent has restored its nftables rules after something else changed them.
    pub restorations: u32,
    /// The interfaces on which the agent announces.
    pub macs: Vec<(Text, Mac)>,
}

pub struct PeerAgent {
    /// The agent's last answer.
    pub status: Option<AgentStatus>,
    /// The time since the first question that is still unanswered.
    unanswered: Option<Ticks>,
    /// For how long the agent has been silent or not serving.
    unserving: Ticks,
}

impl Default for PeerAgent {
    fn default() -> Self {
        Self { status: None, unanswered: Some(0), unserving: 0 }
    }
}

impl PeerAgent {
    pub fn ask(&mut self) {
        self.unanswered.get_or_insert(0);
    }

    pub fn answered(&mut self, status: Option<AgentStatus>) {
        self.status = status;
        self.unanswered = None;
    }

    /// Takes the MAC addresses from before this process restarted, unless the agent has answered since.
    pub fn recall(&mut self, macs: Vec<(Text, Mac)>) {
        if self.status.is_none() {
            self.status =
                Some(AgentStatus { announces: true, serves: true, restorations: 0, macs });
            self.ask();
        }
    }

    pub fn is_silent(&self) -> bool {
        self.status.is_some() && self.unanswered.is_some_and(|waited| waited >= SILENT)
    }

    fn serves(&self) -> bool {
        self.status.as_ref().is_none_or(|status| status.serves) && !self.is_silent()
    }

    fn announces(&self) -> bool {
        self.status.as_ref().is_none_or(|status| status.announces) && !self.is_silent()
    }

    /// Ends a tick in which the agent's node lived, and says whether to send a question. An agent
    /// that is in trouble is asked only in the ticks for which `is_slow_tick` holds.
    pub fn tick(&mut self, is_slow_tick: bool) -> bool {
        self.unserving = if self.serves() { 0 } else { self.unserving.saturating_add(1) };
        if is_slow_tick && !(self.serves() && self.announces()) {
            self.ask();
        }
        let Some(waited) = self.unanswered else { return false };
        if waited < SILENT {
            self.unanswered = Some(waited + 1);
            return waited == 0 || waited >= FIRST_REPEAT;
        }
        if self.status.is_none() {
            // The node may have no agent at all.
            self.unanswered = None;
            return false;
        }
        is_slow_tick
    }

    /// Whether a watcher has the others ask this agent in this tick.
    pub fn is_report_due(&self) -> bool {
        let is_late = self.unanswered.is_some_and(|waited| REPORTED_AT.contains(&waited));
        let needs_reminder = self.unserving % REMINDER == REMINDER - 1;
        self.status.is_some() && (is_late || needs_reminder)
    }

    pub fn trouble(&self) -> Option<Trouble> {
        let status = self.status.as_ref()?;
        if self.serves() && self.announces() {
            return None;
        }
        Some(Trouble {
            is_silent: self.is_silent(),
            is_lasting: self.unserving >= GRACE,
            unanswered: if self.announces() { Vec::new() } else { status.macs.clone() },
        })
    }
}
