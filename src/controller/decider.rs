//! Makes the leader's decisions from the state. It sends nothing: `term.rs` does that.

use super::addresses::Addresses;
use super::decision::{Decision, DecisionInputs};
use super::drains::Drains;
use super::frr::{self, Routes};
use super::holds::Holds;
use super::hosts::Hosts;
use super::idling::Waking;
use super::traffic_controls::Checks;
use crate::cluster::State;
use crate::egress::EgressServices;
use crate::kube::ObjectEvent;
use crate::services::{self, Inputs};
use crate::settings::Settings;
use crate::topology::ForeignVips;
use crate::util::Name;
use crate::util::text::count;

/// What the leader remembers from one decision to the next.
pub struct Decider {
    pub egress: EgressServices,
    pub hosts: Hosts,
    pub addresses: Addresses,
    pub drains: Drains,
    pub waking: Waking,
    pub checks: Checks,
}

impl Decider {
    pub fn new(addresses: Addresses, holds: Holds, state: &State, settings: &Settings) -> Self {
        Self {
            egress: EgressServices::new(state, settings),
            hosts: Hosts::default(),
            addresses,
            drains: Drains::new(holds),
            waking: Waking::default(),
            checks: Checks::default(),
        }
    }

    /// Makes one decision. The patches that move addresses go first, since only so many are sent at once.
    pub fn decide(&mut self, inputs: DecisionInputs) -> Decision {
        let DecisionInputs { state, settings, metrics, reachability, pending, .. } = inputs;
        let mut decision = Decision::default();
        self.hosts.elect(state, &self.egress, settings, reachability, metrics, &mut decision);
        let mut routes = Routes::decide(inputs, &self.hosts, &self.egress);
        let desired_routes = routes.as_ref().map(|routes| &routes.configurations);
        let mut drains = self.drains.decide(inputs, &self.hosts, desired_routes);
        if !drains.held.is_empty() {
            self.hosts.hold(drains.held);
            routes = Routes::decide(inputs, &self.hosts, &self.egress);
        }
        let mut for_routes = Decision::default();
        if let Some(Routes { bgp, configurations }) = routes {
            frr::configure(bgp, &configurations, state, pending, &mut for_routes);
        }
        // An object gets one patch at a time, so a move is recorded before its announcer is.
        decision.patches.extend(drains.for_moves);
        self.hosts.record(state, &self.egress, settings, &mut decision);
        self.checks.record(state, settings, &mut decision);
        decision.patches.append(&mut for_routes.patches);
        decision.warnings.append(&mut for_routes.warnings);
        decision.warnings.append(&mut drains.warnings);
        self.addresses.allocate(inputs, &mut decision);
        self.waking.mark(state, settings, &mut decision);
        decision.patches.extend(drains.others);
        decision.warnings.extend(ejections(state).chain(restorations(state)));
        decision
    }
}

/// The Events for what is ignored of a Service, or keeps it frozen.
pub fn service_warnings(name: &Name, state: &State, settings: &Settings) -> Vec<ObjectEvent> {
    // The leader does not see NB, and so knows of no other owner's VIPs.
    let inputs = Inputs { state, settings, foreign: &ForeignVips::default() };
    let mut events = Vec::new();
    for warning in services::resolve(name, inputs).warnings() {
        events.push(ObjectEvent::warning(name, state, warning.reason(), warning));
    }
    if let Some(why) = services::frozen_reason(name, state)
        && let Some(reason) = why.reason()
    {
        let message = format_args!("it is frozen, because {why}");
        events.push(ObjectEvent::warning(name, state, reason, message));
    }
    events
}

fn ejections(state: &State) -> impl Iterator<Item = ObjectEvent> {
    state.liveness.passed_over.iter().filter_map(|node| {
        let node = state.nodes.object(&Name::global(node))?;
        let message = "it does not answer other nodes, so its endpoints get no new connections";
        Some(ObjectEvent::warning_in(&state.nodes, &node.name, "NodeEjected", message))
    })
}

/// The Events for the nodes that have told the leader of restoring their rules.
fn restorations(state: &State) -> impl Iterator<Item = ObjectEvent> {
    state.liveness.restorations.iter().filter_map(|(node, &times)| {
        let node = state.nodes.object(&Name::global(node))?;
        // Each message is an Event of its own, so the count is rounded down to a power of two.
        let power_of_two = 1 << times.ilog2();
        let times = count(power_of_two, "time");
        let message = format_args!(
            "something flushed or changed the agent's nftables rules, and it has restored them at least {times}"
        );
        Some(ObjectEvent::warning_in(&state.nodes, &node.name, "RulesRestored", message))
    })
}
