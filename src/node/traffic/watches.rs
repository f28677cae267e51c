//! Decides which flows to read while a Service's backends change.
//!
//! ovn-controller deletes a VIP's flow when its backends change, and Open vSwitch tells nobody its last count. So the
//! flow is read as soon as the change is known, and then again and again until it has been replaced. These reads race
//! with OVN, since the writer never waits for them. The first is sent no later than the writer's transaction.

use std::collections::{BTreeMap, BTreeSet};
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
/// A flow that has not been replaced by then is left to the scrapes, which come about as often as the reads would.
const MAX_WATCH_TIME: Duration = Duration::from_secs(240);
/// A flow whose backends are unknown, and that is not replaced by then, is taken to have had the new ones all along.
const MAX_DOUBT_TIME: Duration = Duration::from_secs(5);
const REST: Duration = Duration::from_secs(5);
/// A Service with more addresses and NodePorts than this is left to the next scrape too.
const MAX_FILTERS: usize = 32;

/// After a burst, searches and polls may each take one in so many parts of the time, by the estimates below.
const TIME_PARTS: u32 = 200;
const BURST: Duration = Duration::from_millis(300);
const READ_COST: Duration = Duration::from_micros(300);
const COST_PER_COOKIE: Duration = Duration::from_micros(20);
/// Open vSwitch goes through the flows of all Services for any filter but a cookie.
const SEARCH_COST_PER_SERVICE: Duration = Duration::from_nanos(200);

pub struct Watches {
    by_service: BTreeMap<Name, Watch>,
    /// Each watched Service, by when it is to be polled next.
    schedule: BTreeSet<(Instant, Name)>,
    resting_until: Instant,
    searches: TimeBudget,
    polls: TimeBudget,
}

struct Watch {
    started: Instant,
    next_poll: Instant,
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
            schedule: BTreeSet::new(),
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
        self.schedule.clear();
        self.resting_until = Instant::now() + REST;
    }

    pub fn is_resting(&self) -> bool {
        Instant::now() < self.resting_until
    }

    pub fn start(&mut self, service: &Name, flows: BTreeMap<FlowKey, Outdated>) {
        if let Some(former) = self.by_service.remove(service) {
            self.schedule.remove(&(former.next_poll, service.clone()));
        }
        if flows.is_empty() {
            return;
        }
        let started = Instant::now();
        let next_poll = started + MIN_INTERVAL;
        self.by_service.insert(service.clone(), Watch { started, next_poll, flows });
        self.schedule.insert((next_poll, service.clone()));
    }

    /// The backends of a flow that is watched, or of its successor.
    pub fn expected(&self, service: &Name, key: &FlowKey, flow: &Flow) -> Option<Backends> {
        let watch = self.by_service.get(service)?;
        let Outdated { cookie, next_backends } = watch.flows.get(key)?;
        if flow.cookie == *cookie && watch.started.elapsed() < MAX_DOUBT_TIME {
            return Some(Backends::Unknown);
        }
        Some(next_backends.clone())
    }

    pub fn next_poll(&self) -> Option<Instant> {
        let &(first, _) = self.schedule.first()?;
        Some(first.max(Instant::now() + self.polls.delay()))
    }

    /// The Services to poll now, and the filters for that. Each must then go to [`Self::finish_poll`].
    pub fn begin_poll(&mut self) -> (Vec<Name>, Vec<Filter>) {
        let now = Instant::now();
        let mut due = Vec::new();
        while self.schedule.first().is_some_and(|&(at, _)| at <= now) {
            due.extend(self.schedule.pop_first().map(|(_, service)| service));
        }
        let flows = due.iter().flat_map(|service| self.by_service[service].flows.values());
        let filters = flows.map(|flow| flow.cookie).unique().map(Filter::Cookie).collect_vec();
        self.polls.spend(READ_COST + COST_PER_COOKIE * filters.len() as u32);
        (due, filters)
    }

    /// Whether a poll has missed one of a Service's flows.
    pub fn has_replaced_flow(&self, service: &Name, found: &BTreeMap<FlowKey, Flow>) -> bool {
        let watch = self.by_service.get(service);
        watch.is_some_and(|watch| watch.flows.keys().any(|key| !found.contains_key(key)))
    }

    /// Goes on watching those of a Service's flows that a poll has found.
    pub fn finish_poll(&mut self, service: Name, found: &BTreeMap<FlowKey, Flow>) {
        let Some(watch) = self.by_service.get_mut(&service) else { return };
        let age = watch.started.elapsed();
        watch.flows.retain(|key, flow| {
            // Without a model, as for a frozen Service, nothing says that the flow will be replaced at all.
            let is_awaited = flow.next_backends != Backends::Unknown || age < MAX_DOUBT_TIME;
            is_awaited && found.contains_key(key)
        });
        if watch.flows.is_empty() || age > MAX_WATCH_TIME {
            self.by_service.remove(&service);
            return;
        }
        watch.next_poll = Instant::now() + MIN_INTERVAL.max(age / INTERVAL_DIVISOR);
        self.schedule.insert((watch.next_poll, service));
    }
}
