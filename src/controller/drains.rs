//! Records each planned move on its Service, and says which moves must wait for the nodes.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use super::decision::DecisionInputs;
use super::holds::{Holds, Progress, Recording};
use super::hosts::Hosts;
use super::patcher::{Patch, Target};
use crate::cluster::Service;
use crate::failover::drains::{Entries, Member, all_serve, next_record, outlasts_drain_time};
use crate::failover::election::Verdict;
use crate::kube::ObjectEvent;
use crate::pools::api::metallb::frr::FrrConfiguration;
use crate::pools::api::{DRAINING_ANNOTATION, Draining, Haste, MAX_RING};
use crate::pools::bgp::advertisers;
use crate::util::Name;
use crate::util::text::some_of;

pub struct Drains {
    pub holds: Holds,
    /// When the next node's drain time ends.
    next_end: Option<Instant>,
}

#[derive(Default)]
pub struct DrainDecision {
    /// These must be sent before a Service's announcer changes.
    pub for_moves: Vec<Patch>,
    pub others: Vec<Patch>,
    pub warnings: Vec<ObjectEvent>,
    /// The Services whose announcers, egress hosts and routes must stay as they are for now.
    pub held: HashSet<Name>,
}

/// A Service that has a record, or may need one.
struct Subject<'a> {
    name: &'a Name,
    service: &'a Service,
    entries: Entries<'a>,
    /// Whether a node that is recorded as drawing the traffic has died.
    has_dead_entry: bool,
}

impl Drains {
    pub fn new(holds: Holds) -> Self {
        Self { holds, next_end: None }
    }

    pub fn deadline(&self) -> Option<Instant> {
        chain(self.next_end, self.holds.deadline()).min()
    }

    /// `desired_routes` is `None` if the leader leaves the nodes' BGP configurations as they are.
    pub fn decide(
        &mut self,
        inputs: DecisionInputs,
        hosts: &Hosts,
        desired_routes: Option<&BTreeMap<Name, FrrConfiguration>>,
    ) -> DrainDecision {
        let DecisionInputs { state, now, .. } = inputs;
        let subjects = subjects(inputs, hosts, desired_routes);
        let moving = subjects.iter().filter(|subject| subject.entries.are_moving()).collect_vec();
        self.holds.follow(moving.iter().map(|subject| (subject.name, &subject.entries.desired)));
        // The Services that share an address move together, so the one in the greatest hurry counts.
        let mut failing_over = HashSet::new();
        let mut urgent = HashSet::new();
        for subject in moving {
            if subject.has_dead_entry {
                failing_over.extend(subject.service.ingress_ips());
            } else if self.holds.is_out_of_patience(subject.name) || !subject.can_wait(inputs) {
                urgent.extend(subject.service.ingress_ips());
            }
        }

        let mut decision = DrainDecision::default();
        let mut held_addresses = HashSet::new();
        let mut next_end: Option<Timestamp> = None;
        for subject in &subjects {
            let Subject { name, service, .. } = *subject;
            let is_planned_move = subject.entries.are_moving() && !subject.has_any(&failing_over);
            let haste = if subject.has_any(&urgent) { Haste::Urgent } else { Haste::CanWait };
            let mut record = subject.next_record(inputs);
            if is_planned_move && !record.is_empty() && !subject.entries.desired.is_empty() {
                record.pending_move = Some(haste);
            }
            let ends = record.ring.values().copied().filter(|&end| end > now);
            next_end = chain(next_end, ends).min();
            match self.progress(subject, &record, inputs) {
                Progress::Held => held_addresses.extend(service.ingress_ips()),
                Progress::Released => {}
                Progress::Unconfirmed(nodes) => {
                    let nodes = some_of(nodes, MAX_RING);
                    let message = format_args!(
                        "it moves although {nodes} did not confirm the rules for that in time, so open connections may be reset"
                    );
                    let warning = ObjectEvent::warning(name, state, "MoveUnconfirmed", message);
                    decision.warnings.push(warning);
                }
            }
            subject.add_patch(&record, is_planned_move, inputs, &mut decision);
        }
        let held = subjects.iter().filter(|subject| subject.has_any(&held_addresses));
        decision.held = held.map(|subject| subject.name.clone()).collect();
        let time_left = next_end.and_then(|end| Duration::try_from(end.duration_since(now)).ok());
        self.next_end = time_left.and_then(|time| Instant::now().checked_add(time));
        decision
    }

    fn progress<'a>(
        &mut self,
        subject: &Subject<'a>,
        record: &'a Draining,
        inputs: DecisionInputs,
    ) -> Progress<'a> {
        let Subject { name, service, ref entries, .. } = *subject;
        if record.pending_move.is_none() {
            return self.holds.release(name);
        }
        let ring = record.ring.keys().map(|node| node.as_str());
        let nodes = chain!(ring, entries.present.iter().copied(), entries.desired.iter().copied());
        // An agent that has long been out of service will not confirm.
        let nodes = nodes.filter(|node| inputs.verdict(node).keeps_addresses()).collect();
        let recording = Recording {
            record,
            is_done: service.draining() == Some(record),
            has_failed: inputs.pending.refusal(&Target::Service(name.clone())).is_some(),
            revision: inputs.state.services.object(name).map_or(0, |object| object.revision()),
        };
        self.holds.advance(name, recording, &nodes)
    }
}

impl Subject<'_> {
    fn has_any(&self, addresses: &HashSet<IpAddr>) -> bool {
        self.service.ingress_ips().any(|address| addresses.contains(&address))
    }

    /// Whether new connections are served while the move waits.
    fn can_wait(&self, inputs: DecisionInputs) -> bool {
        let present = &self.entries.present;
        !present.is_empty()
            && present.iter().all(|node| inputs.verdict(node).keeps_addresses())
            && all_serve(present, self.name, self.service, inputs.state, inputs.settings)
    }

    fn next_record(&self, inputs: DecisionInputs) -> Draining {
        let DecisionInputs { state, settings, now, .. } = inputs;
        let Self { name, service, entries, .. } = self;
        if !service.is_assigned() || service.ingress.is_empty() {
            return Draining::default();
        }
        let member = |node: &str| {
            if !is_alive(node, inputs) {
                Member::Dead
            } else if outlasts_drain_time(node, name, service, state) {
                Member::Untimed
            } else {
                Member::Timed
            }
        };
        let no_record = &Draining::default();
        let recorded = service.draining().unwrap_or(no_record);
        next_record(recorded, entries, member, now, settings.drain_time)
    }

    fn add_patch(
        &self,
        record: &Draining,
        is_planned_move: bool,
        inputs: DecisionInputs,
        decision: &mut DrainDecision,
    ) {
        if *record == self.service.draining().cloned().unwrap_or_default() {
            return;
        }
        let target = Target::Service(self.name.clone());
        // A record that will never be taken, as when the annotations are full, must not keep the announcer's patch from being sent.
        let is_refused = inputs.pending.refusal(&target).is_some_and(|error| !error.is_transient());
        // A null removes the annotation.
        let text = if record.is_empty() { None } else { Some(record.to_string()) };
        let body = json!({"metadata": {"annotations": {DRAINING_ANNOTATION: text}}});
        if is_planned_move && !is_refused {
            decision.for_moves.push(Patch::new(target, body));
        } else {
            decision.others.push(Patch::new(target, body));
        }
    }
}

fn subjects<'a>(
    inputs: DecisionInputs<'a>,
    hosts: &'a Hosts,
    desired_routes: Option<&BTreeMap<Name, FrrConfiguration>>,
) -> Vec<Subject<'a>> {
    let DecisionInputs { state, settings, .. } = inputs;
    // Until the pools are listed, no announcer is elected, which would look like a move of every address.
    if !state.knows_pools() {
        return Vec::new();
    }
    let present_routes = &state.metallb.frr_configurations;
    let present = |name: &Name| present_routes.get(name);
    let desired = |name: &Name| match desired_routes {
        Some(routes) => routes.get(name),
        None => present(name),
    };
    let mut configurations =
        chain(present_routes.names(), desired_routes.into_iter().flat_map(BTreeMap::keys));
    let do_routes_change = configurations.any(|name| present(name) != desired(name));
    let living = |nodes: &BTreeSet<&'a str>| -> BTreeSet<&'a str> {
        nodes.iter().copied().filter(|node| is_alive(node, inputs)).collect()
    };

    let mut subjects = Vec::new();
    for (name, service) in state.pool_users() {
        let elected = hosts.announcer(name);
        if service.draining().is_none() && !do_routes_change && service.announcer() == elected {
            continue;
        }
        let mut present_nodes = advertisers(service, state, settings, present);
        present_nodes.extend(service.announcer());
        let mut desired_nodes = advertisers(service, state, settings, desired);
        desired_nodes.extend(elected);
        let entries = Entries { present: living(&present_nodes), desired: living(&desired_nodes) };
        let has_dead_entry = entries.present != present_nodes;
        subjects.push(Subject { name, service, entries, has_dead_entry });
    }
    subjects
}

/// Whether a node may still have connections.
fn is_alive(node: &str, inputs: DecisionInputs) -> bool {
    let liveness = &inputs.state.liveness;
    if inputs.state.node(node).is_none() {
        return false;
    }
    match inputs.verdict(node) {
        Verdict::Dead => false,
        Verdict::Ejected => {
            liveness.returning.contains(node) && !liveness.reported_dead.contains(node)
        }
        Verdict::Serving | Verdict::Unprobed | Verdict::Faltering | Verdict::OutOfService => true,
    }
}
