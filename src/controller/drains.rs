//! Records each planned move on its Service, before the move is made.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use itertools::chain;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use super::decision::DecisionInputs;
use super::hosts::Hosts;
use super::patcher::{Patch, Target};
use crate::failover::drains::{Entries, Member, next_record, outlasts_drain_time};
use crate::failover::election::Verdict;
use crate::pools::api::metallb::frr::FrrConfiguration;
use crate::pools::api::{DRAINING_ANNOTATION, Draining};
use crate::pools::bgp::advertisers;
use crate::util::Name;

#[derive(Default)]
pub struct Drains {
    /// When the next node's drain time ends.
    pub next_deadline: Option<Instant>,
}

#[derive(Default)]
pub struct DrainPatches {
    /// These must be sent before a Service's announcer changes.
    pub for_moves: Vec<Patch>,
    pub others: Vec<Patch>,
    /// Whether the routes must stay as they are until one of `for_moves` has been carried out.
    pub hold_routes: bool,
}

impl Drains {
    /// `desired_routes` is `None` if the leader leaves the nodes' BGP configurations as they are.
    pub fn record(
        &mut self,
        inputs: DecisionInputs,
        hosts: &Hosts,
        desired_routes: Option<&BTreeMap<Name, FrrConfiguration>>,
    ) -> DrainPatches {
        let DecisionInputs { state, settings, reachability, pending, now, .. } = inputs;
        // Until the pools are listed, no announcer is elected, which would look like a move of every address.
        if !state.knows_pools() {
            self.next_deadline = None;
            return DrainPatches::default();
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
        let is_alive = |node: &str| {
            let verdict = Verdict::for_node(node, &state.liveness, reachability);
            state.node(node).is_some() && !matches!(verdict, Verdict::Ejected | Verdict::Dead)
        };

        let no_record = &Draining::default();
        let mut patches = DrainPatches::default();
        let mut next_end: Option<Timestamp> = None;
        for (name, service) in state.pool_users() {
            let recorded = service.draining().unwrap_or(no_record);
            let elected = hosts.announcer(name);
            if recorded.is_empty() && !do_routes_change && service.announcer() == elected {
                continue;
            }
            let living = |announcer, advertisers: BTreeSet<_>| {
                chain(announcer, advertisers).filter(|&node| is_alive(node)).collect()
            };
            let present_advertisers = advertisers(service, state, settings, present);
            let desired_advertisers = advertisers(service, state, settings, desired);
            let has_other_advertisers = present_advertisers != desired_advertisers;
            let entries = Entries {
                present: living(service.announcer(), present_advertisers),
                desired: living(elected, desired_advertisers),
            };
            let member = |node: &str| {
                if !is_alive(node) {
                    Member::Dead
                } else if outlasts_drain_time(node, name, service, state) {
                    Member::Held
                } else {
                    Member::Timed
                }
            };
            let record = if service.is_assigned() && !service.ingress.is_empty() {
                next_record(recorded, &entries, member, now, settings.drain_time)
            } else {
                Draining::default()
            };
            next_end =
                chain(next_end, record.ring.values().copied().filter(|&end| end > now)).min();
            if record == *recorded {
                continue;
            }

            let target = Target::Service(name.clone());
            // A null removes the annotation.
            let text = if record.is_empty() { None } else { Some(record.to_string()) };
            let body = json!({"metadata": {"annotations": {DRAINING_ANNOTATION: text}}});
            // A record that will never be taken, as when the annotations are full, must not hold the move up.
            let is_refused = pending.refusal(&target).is_some_and(|error| !error.is_transient());
            if entries.are_moving() && !is_refused {
                patches.hold_routes |= has_other_advertisers && pending.refusal(&target).is_none();
                patches.for_moves.push(Patch::new(target, body));
            } else {
                patches.others.push(Patch::new(target, body));
            }
        }
        let time_left = next_end.and_then(|end| Duration::try_from(end.duration_since(now)).ok());
        self.next_deadline = time_left.and_then(|time| Instant::now().checked_add(time));
        patches
    }
}
