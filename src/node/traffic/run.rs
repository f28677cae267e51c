//! The loop that reads the counters: all of them when someone asks, and a Service's own when it changes.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use futures::future::OptionFuture;
use k8s_openapi::jiff::Timestamp;
use tokio::sync::mpsc::Receiver;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};

use super::bridge::{Bridge, Flows};
use super::flows::{Filter, Flow, FlowKey, Stage};
use super::ledger::{Backends, Found, Ledger, Scene};
use super::metrics;
use super::totals::Totals;
use super::watches::{Outdated, Watches, filters_for};
use crate::node::nft::counters::{self, TrafficTable};
use crate::node::state_file::StateFile;
use crate::node::status::NodeAgent;
use crate::rpc::traffic::Traffic;
use crate::services::{Inputs, lookup};
use crate::topology::ForeignVips;
use crate::util::Name;
use crate::util::ovs::OpenVswitch;
use crate::util::timing::{TimeBudget, sleep_until_some};

/// A scrape gets the last sums if Open vSwitch takes longer than this.
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// After a burst, reading all counters takes one in so many parts of the time, and the last sums are given out in
/// between. Anyone can scrape, and must not keep ovs-vswitchd busy.
const TIME_PARTS: u32 = 20;
const BURST: Duration = Duration::from_secs(1);
/// Scrapes go on for ever, so their reads get less, and stay under a hundredth of a core however many Services are in use.
const SCRAPE_TIME_PARTS: u32 = 140;
const SCRAPE_BURST: Duration = Duration::from_millis(250);
/// Scrapes are not limited below this many flows, where a slow read means a busy node and not a costly read.
const MIN_FLOWS_TO_LIMIT: usize = 2_000;

/// A flow costs a dump about 2 µs, so with this pause the dumps take a fifth of a percent of a core.
const DUMP_PAUSE_PER_FLOW: Duration = Duration::from_millis(1);
/// Asking for one flow costs as much as this many flows of a dump.
const COOKIE_COST_IN_FLOWS: usize = 4;

pub struct TrafficRequest {
    pub asker: Asker,
    pub reply: Reply,
}

type Reply = oneshot::Sender<Result<TrafficReport, String>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Asker {
    Scrape,
    Top,
}

/// The sums as of the last full read. A clone costs nothing, however many ask.
#[derive(Clone)]
pub struct TrafficReport {
    pub traffic: Arc<Traffic>,
    pub metrics: Bytes,
}

struct Counting<'a> {
    agent: &'a NodeAgent<'a>,
    socket: PathBuf,
    foreign: watch::Receiver<ForeignVips>,
    /// The connection stays open, so that a read which a change calls for reaches Open vSwitch before the change does.
    bridge: Option<Bridge>,
    table: TrafficTable,
    watches: Watches,
    ledger: Ledger,
    /// Whether the ledger has what the counters said when the sums were zero.
    has_baseline: bool,
    file: StateFile<Ledger>,
    /// There is none until the counters have been read, because saved sums may be behind those last given out.
    report: Result<TrafficReport, String>,
    full_reads: TimeBudget,
    scrapes: TimeBudget,
    /// How many VIPs' flows the last dump had.
    flow_count: usize,
    next_dump: Instant,
}

pub async fn run(
    agent: &NodeAgent<'_>,
    ovs: &OpenVswitch,
    foreign: watch::Receiver<ForeignVips>,
    file: StateFile<Ledger>,
    requests: &mut Receiver<TrafficRequest>,
) -> Infallible {
    let saved = file.load();
    let mut counting = Counting {
        agent,
        socket: ovs.openflow_socket(),
        foreign,
        bridge: None,
        table: TrafficTable::default(),
        watches: Watches::new(),
        has_baseline: saved.is_some(),
        ledger: saved.unwrap_or_default(),
        file,
        report: Err("it has not listed the cluster".into()),
        full_reads: TimeBudget::new(TIME_PARTS, BURST),
        scrapes: TimeBudget::new(SCRAPE_TIME_PARTS, SCRAPE_BURST),
        flow_count: 0,
        next_dump: Instant::now(),
    };
    let informer = agent.informer;
    let subscription = informer.subscribe();
    loop {
        tokio::select! {
            () = informer.until(|state| state.node(agent.node).is_some()) => break,
            Some(request) = requests.recv() => counting.answer(request.reply),
        }
    }
    counting.start().await;
    loop {
        tokio::select! {
            () = subscription.wait() => {
                counting.follow_changes(subscription.take().dirty_services().collect()).await;
            }
            Some(_) = OptionFuture::from(counting.bridge.as_mut().map(Bridge::keep_open)) => counting.bridge = None,
            () = sleep_until_some(counting.watches.next_poll()) => counting.poll().await,
            () = sleep_until_some(counting.file.next_save()) => {}
            Some(TrafficRequest { asker, reply }) = requests.recv() => {
                counting.refresh_for(asker).await;
                counting.answer(reply);
            }
        }
        counting.file.save(&counting.ledger);
    }
}

/// Removes the table that an earlier run may have left, and answers that nothing is counted.
pub async fn stay_off(
    agent: &NodeAgent<'_>,
    requests: &mut Receiver<TrafficRequest>,
) -> Infallible {
    agent.log("traffic", TrafficTable::remove().await.err());
    while let Some(TrafficRequest { reply, .. }) = requests.recv().await {
        reply.send(Err("its traffic metrics are off".into())).ok();
    }
    std::future::pending().await
}

impl Counting<'_> {
    fn answer(&self, reply: Reply) {
        reply.send(self.report.clone()).ok();
    }

    /// Reads all counters, unless that has taken its share of the time.
    async fn refresh_for(&mut self, asker: Asker) {
        let is_limited = asker == Asker::Scrape && self.flow_count >= MIN_FLOWS_TO_LIMIT;
        if !self.full_reads.delay().is_zero() || (is_limited && !self.scrapes.delay().is_zero()) {
            return;
        }
        let start = Instant::now();
        let outcome = self.read_all().await;
        self.file.save(&self.ledger);
        if is_limited && outcome.is_ok() {
            self.scrapes.spend(start.elapsed());
        }
        self.agent.log("traffic", outcome.err());
    }

    /// Reads all counters, and watches the flows that the changes during the agent's absence will replace.
    async fn start(&mut self) {
        // Open vSwitch may be starting too, and a lasting failure shows at the first scrape.
        self.read_all().await.ok();
        self.watch_outdated_flows(self.ledger.readings.flows.keys().copied().collect());
    }

    async fn read_all(&mut self) -> anyhow::Result<()> {
        let start = Instant::now();
        let of_host = timeout(READ_TIMEOUT, self.read_host()).await;
        let of_host = of_host.unwrap_or_else(|_| Err(anyhow!("nft does not end")));
        let of_bridge = self.read_bridge().await;
        let has_caught_up = self.report.is_ok() || of_bridge.is_ok();
        if !self.has_baseline {
            // What was counted before is of an unknown time, and would look like a burst.
            self.ledger.totals = Totals::default();
            self.has_baseline = of_bridge.is_ok();
        }
        if self.has_baseline {
            self.file.mark_dirty();
        }
        let outcome = of_bridge
            .context("cannot read the traffic counters of Open vSwitch")
            .and(of_host.context("cannot read the host's traffic counters"));
        let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
        self.agent.metrics.traffic_read_failures.inc_by(problem.is_some().into());
        self.report = match problem {
            Some(problem) if !has_caught_up => Err(problem),
            problem => self.new_report(problem),
        };
        // Waiting in vain costs nothing, and the next read must soon tell whether that is over.
        let cost = if outcome.is_ok() { start.elapsed() } else { start.elapsed().min(BURST / 2) };
        self.full_reads.spend(cost);
        outcome
    }

    fn new_report(&mut self, problem: Option<String>) -> Result<TrafficReport, String> {
        let now = Timestamp::now();
        let state = self.agent.informer.state();
        self.ledger.totals.prune(|name| state.services.object(name).is_some(), now);
        let traffic = Arc::new(Traffic { problem, ..self.ledger.totals.report(now) });
        let metrics = metrics::encode(traffic.clone()).map_err(|error| error.to_string())?;
        Ok(TrafficReport { traffic, metrics })
    }

    /// Reads every flow now and then, and otherwise only those that are known to be in use. A flow keeps its count, so
    /// one that has come into use since is only found a little later.
    async fn read_bridge(&mut self) -> anyhow::Result<()> {
        let known = self.ledger.readings.flows.values().map(|flow| Filter::Cookie(flow.cookie));
        let known = Vec::from_iter(known.collect::<BTreeSet<_>>());
        if Instant::now() < self.next_dump && known.len() * COOKIE_COST_IN_FLOWS < self.flow_count {
            return self.read_flows(&known, &BTreeSet::new()).await.map(drop);
        }
        self.flow_count = self
            .read_flows(&[Filter::Packets, Filter::NewConnections], &BTreeSet::new())
            .await?
            .seen;
        self.next_dump = Instant::now() + DUMP_PAUSE_PER_FLOW * self.flow_count as u32;
        Ok(())
    }

    async fn read_host(&mut self) -> anyhow::Result<()> {
        let Some(node) = self.agent.informer.state().node(self.agent.node).cloned() else {
            return Ok(());
        };
        self.table.require(&node).await?;
        let found = counters::read_all()?;
        self.with_scene(|ledger, _, scene| ledger.take_host_counters(found, scene));
        Ok(())
    }

    /// Reads some flows and their groups into the ledger. OVN has yet to follow the Services that have `changed`.
    async fn read_flows(
        &mut self,
        filters: &[Filter],
        changed: &BTreeSet<&Name>,
    ) -> anyhow::Result<Flows> {
        let reading = async {
            let mut bridge = match self.bridge.take() {
                Some(bridge) => bridge,
                None => Bridge::connect(&self.socket).await?,
            };
            let Flows { kept: found, seen } =
                bridge.flows(filters, |key, flow| self.ledger.readings.needs(key, flow)).await?;
            let in_doubt =
                self.with_scene(|ledger, _, scene| ledger.groups_in_doubt(&found, scene));
            let buckets = &bridge.buckets(&in_doubt.unwrap_or_default()).await?;
            let groups = self.with_scene(|ledger, watches, scene| {
                let expected = |name: &Name, key: &FlowKey, flow: &Flow| match watches
                    .expected(name, key, flow)
                {
                    None if changed.contains(name) => Some(Backends::Unknown),
                    expected => expected,
                };
                ledger.take_flows(Found { filters, flows: &found, buckets }, expected, scene)
            });
            let buckets = bridge.buckets(&groups.unwrap_or_default()).await?;
            self.ledger.take_buckets(buckets, Timestamp::now());
            self.bridge = Some(bridge);
            if self.has_baseline && !found.is_empty() {
                self.file.mark_dirty();
            }
            Ok(Flows { kept: found, seen })
        };
        timeout(READ_TIMEOUT, reading).await.ok().context("it does not answer")?
    }

    /// A failure shows at the next scrape.
    async fn try_to_read(
        &mut self,
        filters: &[Filter],
        changed: &BTreeSet<&Name>,
    ) -> BTreeMap<FlowKey, Flow> {
        if filters.is_empty() || self.watches.is_resting() {
            return BTreeMap::new();
        }
        let outcome = self.read_flows(filters, changed).await;
        outcome.inspect_err(|_| self.watches.rest()).unwrap_or_default().kept
    }

    async fn follow_changes(&mut self, changed: BTreeSet<&Name>) {
        let mut filters = Vec::new();
        for &name in &changed {
            let searches = self.searches_for(name);
            // Without a search, at least the flows that are known to be in use are read.
            if searches.is_empty() {
                let known = self.known_flows(name).into_iter();
                filters.extend(
                    known.map(|key| Filter::Cookie(self.ledger.readings.flows[&key].cookie)),
                );
            }
            filters.extend(searches);
        }
        self.try_to_read(&filters, &changed).await;
        let known = changed.iter().flat_map(|name| self.known_flows(name)).collect();
        self.watch_outdated_flows(known);
    }

    /// The filters that find all of a Service's flows, unless too many have been searched for lately.
    fn searches_for(&mut self, name: &Name) -> Vec<Filter> {
        let state = self.agent.informer.state();
        let service = state.services.get(name);
        let served =
            service.filter(|service| service.is_served_by_agent(self.agent.settings.services));
        let filters = served.map(filters_for).unwrap_or_default();
        if self.watches.may_search(&filters, state.services.count()) { filters } else { Vec::new() }
    }

    /// Those of a Service's balancing flows that have counted something.
    fn known_flows(&self, name: &Name) -> Vec<FlowKey> {
        let state = self.agent.informer.state();
        let readings = &self.ledger.readings;
        let (Some(service), Some(node)) = (state.services.get(name), state.node(self.agent.node))
        else {
            return Vec::new();
        };
        if readings.flows.is_empty() {
            return Vec::new();
        }
        let flows = lookup::destinations_of(service, node)
            .into_iter()
            .flat_map(|destination| readings.flows_to(destination));
        flows.map(|(&key, _)| key).filter(|key| key.stage == Stage::Balancing).collect()
    }

    /// Watches those of these flows that do not lead to their Service's present backends.
    fn watch_outdated_flows(&mut self, keys: Vec<FlowKey>) {
        self.with_scene(|ledger, watches, scene| {
            let balancing = keys.iter().filter(|key| key.stage == Stage::Balancing);
            let mut by_service = BTreeMap::<Name, BTreeMap<_, _>>::new();
            let located = balancing.map(|&key| (key.destination, key));
            lookup::for_each_port(located, scene.node, scene.inputs, |at, key| {
                let outdated = by_service.entry(at.name.clone()).or_default();
                let flow = &ledger.readings.flows[&key];
                let next_backends = Backends::new(&at, flow, scene);
                if !ledger.leads_to(flow, &next_backends) {
                    outdated.insert(key, Outdated { cookie: flow.cookie, next_backends });
                }
            });
            for (name, outdated) in by_service {
                watches.start(&name, outdated);
            }
        });
    }

    async fn poll(&mut self) {
        let (due, filters) = self.watches.begin_poll();
        let found = self.try_to_read(&filters, &BTreeSet::new()).await;
        // The new flows are read while it is known which backends they have.
        let mut searches = Vec::new();
        for name in &due {
            if self.watches.has_replaced_flow(name, &found) {
                searches.extend(self.searches_for(name));
            }
        }
        self.try_to_read(&searches, &BTreeSet::new()).await;
        for name in due {
            self.watches.finish_poll(name, &found);
        }
    }

    /// Returns `None` if the node's own Node is missing.
    fn with_scene<T>(
        &mut self,
        act: impl FnOnce(&mut Ledger, &mut Watches, Scene) -> T,
    ) -> Option<T> {
        let NodeAgent { node: name, informer, settings, .. } = *self.agent;
        let state = &*informer.state();
        let inputs = Inputs { state, settings, foreign: &self.foreign.borrow() };
        let scene = Scene { name, node: state.node(name)?, inputs, now: Timestamp::now() };
        Some(act(&mut self.ledger, &mut self.watches, scene))
    }
}

impl Drop for Counting<'_> {
    fn drop(&mut self) {
        self.file.save_at_exit(&self.ledger);
    }
}
