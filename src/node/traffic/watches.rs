//! Decides which flows to read while a Service's backends change.
//!
//! ovn-controller deletes a VIP's flow when its backends change, and Open vSwitch tells nobody its last count. So the
//! flow is read as soon as the change is known, and then again and again until it has been replaced. These reads race
//! with OVN, since the writer never waits for them. The first is sent no later than the writer's transaction.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use tokio::time::Instant;

use super::flows::{Filter, Flow, FlowKey};
use super::ledger::Backends;
use crate::cluster::Service;
use crate::util::Name;
use crate::util::timing::TimeBudget;

/// The connections that begin between a flow's last read and its deletion are not counted, so that time is short.
const MIN_INTERVAL: Duration = Duration::from_millis(1);
/// The interval is this part of the time since the change, so that a slow OVN costs few more reads than a quick one.
const INTERVAL_DIVISOR: u32 = 16;
/// A flow that has not been replaced by then is left to the next scrape.
const MAX_WATCH_TIME: Duration = Duration::from_secs(5);
const REST: Duration = Duration::from_secs(5);
pub const MAX_WATCHED_FLOWS: usize = 256;
/// A Service with more addresses and NodePorts than this is left to the next scrape too.
const MAX_FILTERS: usize = 32;

/// After a burst, searches and polls may each take one in so many parts of the time, by the estimates below.
const TIME_PARTS: u32 = 200;
const BURST: Duration = Duration::from_millis(300);
const READ_COST: Duration = Duration::from_micros(300);
/// Open vSwitch goes through the flows of all Services for any filter but a cookie.
const SEARCH_COST_PER_SERVICE: Duration = Duration::from_nanos(200);

pub struct Watches {
    by_service: BTreeMap<Name, Watch>,
    last_poll: Instant,
    resting_until: Instant,
    searches: TimeBudget,
    polls: TimeBudget,
}

struct Watch {
    started: Instant,
    flows: BTreeMap<FlowKey, Outdated>,
}

/// A flow that is to be replaced.
pub struct Outdated {
    pub cookie: u64,
    /// The backends of its successor.
    pub next_backends: Backends,
}

/// The filters that find a Service's flows for new connections.
pub fn filters_for(service: &Service) -> Vec<Filter> {
    let addresses = service.cluster_ips.iter().copied().chain(service.exposed_addresses());
    let node_ports = service
        .ports
        .iter()
        .filter_map(|port| Some(Filter::OnPort(port.protocol, port.node_port?)));
    addresses.map(Filter::At).chain(node_ports).take(MAX_FILTERS + 1).collect()
}

impl Watches {
    pub fn new() -> Self {
        let budget = TimeBudget::new(TIME_PARTS, BURST);
        Self {
            by_service: BTreeMap::new(),
            last_poll: Instant::now(),
            resting_until: Instant::now(),
            searches: budget.clone(),
            polls: budget,
        }
    }

    /// Says whether these filters may be read now. If so, they are charged for.
    pub fn may_search(&mut self, filters: &[Filter], services: usize) -> bool {
        if filters.is_empty() || filters.len() > MAX_FILTERS || !self.searches.delay().is_zero() {
            return false;
        }
        self.searches
            .spend(READ_COST + SEARCH_COST_PER_SERVICE * (filters.len() * services) as u32);
        true
    }

    /// Ends all watches for a while, so that an Open vSwitch that is down or hung is seldom asked.
    pub fn rest(&mut self) {
        self.by_service.clear();
        self.resting_until = Instant::now() + REST;
    }

    pub fn is_resting(&self) -> bool {
        Instant::now() < self.resting_until
    }

    pub fn start(&mut self, service: &Name, flows: BTreeMap<FlowKey, Outdated>) {
        self.by_service.remove(service);
        let watched: usize = self.by_service.values().map(|watch| watch.flows.len()).sum();
        if !flows.is_empty() && watched + flows.len() <= MAX_WATCHED_FLOWS {
            self.by_service.insert(service.clone(), Watch { started: Instant::now(), flows });
        }
    }

    /// The backends of a flow that is watched, or of its successor.
    pub fn expected(&self, service: &Name, key: &FlowKey, flow: &Flow) -> Option<Backends> {
        let Outdated { cookie, next_backends } = self.by_service.get(service)?.flows.get(key)?;
        Some(if flow.cookie == *cookie { Backends::Unknown } else { next_backends.clone() })
    }

    pub fn next_poll(&self) -> Option<Instant> {
        let latest = self.by_service.values().map(|watch| watch.started).max()?;
        let interval =
            MIN_INTERVAL.max(self.last_poll.saturating_duration_since(latest) / INTERVAL_DIVISOR);
        Some((self.last_poll + interval).max(Instant::now() + self.polls.delay()))
    }

    /// The filters to read now.
    pub fn poll(&mut self) -> Vec<Filter> {
        let now = Instant::now();
        self.by_service.retain(|_, watch| now < watch.started + MAX_WATCH_TIME);
        self.last_poll = now;
        self.polls.spend(READ_COST);
        let flows = self.by_service.values().flat_map(|watch| watch.flows.values());
        flows.map(|flow| flow.cookie).unique().map(Filter::Cookie).collect()
    }

    /// The Services of which a poll has missed a flow.
    pub fn with_replaced_flows(&self, found: &BTreeMap<FlowKey, Flow>) -> Vec<Name> {
        let is_whole = |watch: &Watch| watch.flows.keys().all(|key| found.contains_key(key));
        self.by_service
            .iter()
            .filter(|(_, watch)| !is_whole(watch))
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Stops watching the flows that a poll has missed.
    pub fn keep_only(&mut self, found: &BTreeMap<FlowKey, Flow>) {
        for watch in self.by_service.values_mut() {
            watch.flows.retain(|key, _| found.contains_key(key));
        }
        self.by_service.retain(|_, watch| !watch.flows.is_empty());
    }
}
