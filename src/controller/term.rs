//! What the leader does and remembers for as long as it leads.

use std::collections::{BTreeSet, HashSet};
use std::net::SocketAddr;
use std::rc::Rc;

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::addresses::Addresses;
use super::decider::{Decider, service_warnings};
use super::decision::DecisionInputs;
use super::holds::Holds;
use super::passing_checks::PassingChecks;
use super::patcher::Patcher;
use super::probe::Probing;
use super::prober::{Prober, probe_address};
use crate::active_checks::{Monitor, Observer};
use crate::cluster::{Changed, Informer, Pod, Service, State};
use crate::kube::{Client, IfRecorded, ObjectEvent, Recorder};
use crate::rpc::Agents;
use crate::services::health::Target;
use crate::settings::Settings;
use crate::util::metrics::Metrics;
use crate::util::timing::sleep_until_some;
use crate::util::{Deduper, Name};

/// A decision looks at every pool user and egress service. The next one waits this many times as
/// long as it took, so that a run of changes costs in proportion to its own length.
const PAUSE_RATIO: u32 = 10;
/// The pause is shorter while an urgent move is held, because that move needs one or two more decisions.
const URGENT_PAUSE_RATIO: u32 = 1;
/// How many Services' warnings are looked at before other work may run.
const MAX_SERVICES_IN_BATCH: usize = 100;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub informer: &'a Informer,
    pub settings: &'a Settings,
    pub metrics: &'a Metrics,
    pub recorder: &'a Recorder,
    /// The namespace of the agent's pods.
    pub namespace: &'a str,
    /// The port on which the node agents publish their verdicts on endpoints, and confirm their rules.
    pub node_agent_port: u16,
}

pub struct Term<'a> {
    pub number: i32,
    context: Context<'a>,
    decider: Decider,
    patcher: Patcher,
    agents: Rc<Mutex<Agents>>,
    prober: Prober,
    monitor: Monitor,
    passing_checks: PassingChecks,
    /// Services whose warnings are to be looked at.
    dirty: BTreeSet<Name>,
    warnings: Deduper<Name, ObjectEvent>,
    /// The warnings of the last decision.
    decision_warnings: HashSet<ObjectEvent>,
    needs_decision: bool,
    next_decision: Instant,
    /// Whether every Service's warnings have been looked at once in this term.
    has_warned: bool,
    /// Whether this term has made a decision with everything listed and its fencing done.
    has_decided: bool,
}

impl<'a> Term<'a> {
    pub fn begin(
        number: i32,
        client: Client,
        probing: Option<Probing>,
        context: Context<'a>,
    ) -> Self {
        let state = context.informer.state();
        let agents = Agents::new(client.clone(), context.namespace.into());
        Self {
            number,
            context,
            decider: Decider::new(
                Addresses::new(number, probing.is_some()),
                Holds::new(probing.is_some()),
                &state,
                context.settings,
            ),
            patcher: Patcher::new(client),
            agents: Rc::new(Mutex::new(agents)),
            prober: Prober::new(probing),
            monitor: Monitor::default(),
            passing_checks: PassingChecks::default(),
            dirty: state.services.names().cloned().collect(),
            warnings: Deduper::default(),
            decision_warnings: HashSet::new(),
            needs_decision: true,
            next_decision: Instant::now(),
            has_warned: false,
            has_decided: false,
        }
    }

    pub fn advance(&mut self, changed: &Changed) {
        let state = &*self.context.informer.state();
        self.dirty.extend(changed.dirty_services().cloned());
        let egress = self.decider.egress.update(changed, state, self.context.settings);
        self.needs_decision |= self.patcher.observe(state)
            || changed.nodes
            || changed.liveness
            || changed.pools
            || changed.controls
            || !egress.is_empty()
            || changed.services.iter().any(|name| state.is_egress_name(name))
            || changed.dirty_services().any(|name| state.is_idling(name))
            || self.decider.addresses.is_waiting()
            || self.deadline().is_some_and(|end| end <= Instant::now());
        let start = Instant::now();
        // A standby that has taken over should not wait to be recorded.
        let is_urgent = changed.liveness && !state.liveness.unreachable.is_empty();
        if self.needs_decision && (is_urgent || start >= self.next_decision) {
            self.decide(state);
            self.needs_decision = false;
            let is_hurried = self.decider.drains.holds.has_urgent_move();
            let ratio = if is_hurried { URGENT_PAUSE_RATIO } else { PAUSE_RATIO };
            self.next_decision = Instant::now() + start.elapsed() * ratio;
        }
        self.patcher.flush();
        // A node is probed before it advertises a new prefix, as before it is elected.
        let no_hosts = BTreeSet::new();
        let has_bgp = state.metallb.peers.names().next().is_some();
        let hosts = match self.decider.hosts.elected() {
            None if has_bgp => Some(&no_hosts),
            elected => elected,
        };
        self.prober.schedule(state, hosts);
        self.warn(state);
    }

    /// Waits until [`Self::advance`] has something to do although the cluster has not changed.
    pub async fn wait(&mut self) {
        let deadline = if self.needs_decision { Some(self.next_decision) } else { self.deadline() };
        tokio::select! {
            () = self.decider.addresses.wait() => self.needs_decision = true,
            events = self.patcher.wait() => {
                for event in events {
                    event.log();
                    self.context.recorder.record(event, IfRecorded::CountRepeat);
                }
            }
            has_changed = self.prober.wait() => {
                if has_changed {
                    // A failover does not wait.
                    self.needs_decision = true;
                    self.next_decision = Instant::now();
                }
            }
            (target, verdict) = self.monitor.next() => {
                self.needs_decision |= self.decider.checks.verdicts.insert(target, verdict) != Some(verdict);
            }
            (node, revision) = self.passing_checks.next() => {
                self.decider.drains.holds.confirmed.insert(node, revision);
                self.needs_decision = true;
            }
            () = sleep_until_some(deadline) => {}
            () = tokio::task::yield_now(), if !self.dirty.is_empty() => {}
        }
    }

    /// When a field that another controller kept overwriting may be written again, a Service has waited too
    /// long for its first pod, or a drain or the hold on a move ends.
    fn deadline(&self) -> Option<Instant> {
        let Decider { hosts, addresses, waking, drains, .. } = &self.decider;
        chain!(hosts.deadline(), addresses.deadline(), waking.next_deadline, drains.deadline())
            .min()
    }

    fn decide(&mut self, state: &State) {
        let Context { informer, settings, metrics, recorder, .. } = self.context;
        let watches = &mut *informer.watches();
        watches.follow_passwords(state, settings);
        let decision = self.decider.decide(DecisionInputs {
            state,
            settings,
            metrics,
            reachability: &self.prober.reachability,
            pending: &self.patcher.pending,
            now: Timestamp::now(),
            has_listed_services: watches.have_loaded::<Service>(),
            has_listed_bgp: watches.have_loaded_bgp() && watches.have_loaded::<Pod>(),
        });
        if decision.needs_fresh_services {
            watches.watch::<Service>();
        }
        self.follow_checks(state);
        let reachability = &self.prober.reachability;
        let addresses = &mut self.decider.addresses;
        let unfiltered = std::mem::take(&mut addresses.unfiltered);
        addresses.filters.ask_about(unfiltered, &self.agents, state, reachability);
        self.patcher.replace(decision.patches, state);
        let if_recorded = if self.has_decided { IfRecorded::CountRepeat } else { IfRecorded::Skip };
        for warning in decision.warnings.iter().unique() {
            if !self.decision_warnings.contains(warning) {
                warning.log();
                recorder.record(warning.clone(), if_recorded);
            }
        }
        self.decision_warnings = decision.warnings.into_iter().collect();
        self.has_decided |= watches.are_all_loaded() && !self.decider.addresses.is_waiting();
    }

    fn follow_checks(&mut self, state: &State) {
        let node_agent = |node: &str| {
            let address = probe_address(state.node(node)?)?;
            Some(SocketAddr::new(address, self.context.node_agent_port))
        };
        self.passing_checks.follow(&self.decider.drains.holds.awaited, node_agent);
        let observer_of = |target: &Target| match &target.node {
            Some(node) => node_agent(node).map(Observer::NodeAgent),
            None => Some(Observer::ThisProcess),
        };
        let targets = self.decider.checks.targets.iter();
        let observed = targets.filter_map(|target| Some((target.clone(), observer_of(target)?)));
        self.monitor.follow(observed.collect());
    }

    fn warn(&mut self, state: &State) {
        let Context { settings, recorder, .. } = self.context;
        let if_recorded = if self.has_warned { IfRecorded::CountRepeat } else { IfRecorded::Skip };
        for _ in 0..MAX_SERVICES_IN_BATCH {
            let Some(name) = self.dirty.pop_first() else { break };
            let events = service_warnings(&name, state, settings);
            for event in self.warnings.fresh(&name, events) {
                recorder.record(event, if_recorded);
            }
        }
        self.has_warned |= self.dirty.is_empty();
    }
}
