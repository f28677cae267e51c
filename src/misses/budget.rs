//! Bounds how many cold Services one client can bring onto a node.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

/// A client may warm this many Services at once, and then one more in each [`REFILL`].
pub const BURST: u32 = 500;
const REFILL: Duration = Duration::from_secs(1);

/// How long a client stays throttled after the last cause.
const THROTTLE_TIME: Duration = Duration::from_secs(10);

/// A pod without port security can forge its address. Past this many clients, a new one is refused.
const MAX_CLIENTS: usize = 10_000;

/// Pods on different networks can have the same address, so the port tells them apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Client {
    pub address: IpAddr,
    pub in_port: Option<u32>,
}

#[derive(Default)]
pub struct Budgets {
    /// For each client, the time at which it has its whole burst again.
    full_at: HashMap<Client, Instant>,
    throttled_until: HashMap<IpAddr, Instant>,
}

impl Budgets {
    /// Takes one Service from a client's budget, and says whether it had one left.
    pub fn spend(&mut self, client: Client, now: Instant) -> bool {
        if self.full_at.len() >= MAX_CLIENTS && !self.full_at.contains_key(&client) {
            return false;
        }
        let full_at = self.full_at.entry(client).or_insert(now);
        let after = now.max(*full_at) + REFILL;
        if after - now > REFILL * BURST {
            self.throttle(client, now);
            return false;
        }
        *full_at = after;
        true
    }

    pub fn throttle(&mut self, client: Client, now: Instant) {
        self.throttled_until.insert(client.address, now + THROTTLE_TIME);
    }

    /// Forgets the clients that are as good as new.
    pub fn expire(&mut self, now: Instant) {
        self.full_at.retain(|_, full_at| *full_at > now);
        self.throttled_until.retain(|_, until| *until > now);
    }

    pub fn throttled(&self) -> BTreeSet<IpAddr> {
        self.throttled_until.keys().copied().collect()
    }

    /// When a client's throttle ends next.
    pub fn deadline(&self) -> Option<Instant> {
        self.throttled_until.values().copied().min()
    }
}
