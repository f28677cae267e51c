//! Holds elections, and records their outcome on Services, `EgressService`s and Nodes.

use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::chain;
use tokio::time::Instant;

use super::annotations::{self, Elected, Recorded};
use super::corrections::Corrections;
use super::decision::Decision;
use crate::cluster::State;
use crate::egress::{EVERY_NODE, EgressServices, Resolved, unserved_reason};
use crate::failover::api::succession;
use crate::failover::election::reachability::Reachability;
use crate::failover::election::{Rejection, Request, Role, elect};
use crate::kube::ObjectEvent;
use crate::settings::Settings;
use crate::util::metrics::Metrics;
use crate::util::{Name, Text};

#[derive(Default)]
pub struct Hosts {
    /// The last outcome, which the watch may not show yet.
    holders: HashMap<(Name, Role), Holder>,
    /// The nodes that have a role, or `None` if no Service needs a node.
    elected: Option<BTreeSet<Text>>,
    /// The Services on which the watch last showed the right host.
    confirmed: HashSet<Name>,
    corrections: Corrections,
    /// The Services that keep their recorded nodes in this decision, whatever the election says.
    held: HashSet<Name>,
}

struct Holder {
    /// The Service's UID, so that a new Service of the same name inherits nothing.
    uid: Text,
    node: Option<Text>,
    failover_order: Vec<Text>,
    /// The node that had the role before, and why it lost it.
    replaced: Option<(Text, Rejection)>,
}

impl Hosts {
    pub fn elected(&self) -> Option<&BTreeSet<Text>> {
        self.elected.as_ref()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.corrections.deadline()
    }

    pub fn held(&self) -> &HashSet<Name> {
        &self.held
    }

    /// Leaves these Services as they are recorded, until the next election.
    pub fn hold(&mut self, services: HashSet<Name>) {
        self.held = services;
    }

    pub fn elect(
        &mut self,
        state: &State,
        egress: &EgressServices,
        settings: &Settings,
        reachability: &Reachability,
        metrics: &Metrics,
        decision: &mut Decision,
    ) {
        self.held.clear();
        let uid = |name: &Name| state.services.uid(name);
        let mut before = std::mem::take(&mut self.holders);
        before.retain(|(name, _), holder| holder.uid == uid(name));
        let mut requests = Request::all(state, egress, settings);
        for request in &mut requests {
            if let Some(holder) = before.get(&(request.name.clone(), request.role)) {
                request.current = holder.node.as_deref();
                request.failover_order = &holder.failover_order;
            }
        }
        let mut vacancies = 0;
        for outcome in elect(requests, state, reachability) {
            let Request { name, role, current, .. } = &outcome.request;
            let host = outcome.host;
            let key = (Name::clone(name), *role);
            let mut replaced = before.get(&key).and_then(|holder| holder.replaced.clone());
            if host != *current {
                replaced =
                    outcome.replaced(state, reachability).map(|(former, why)| (former.into(), why));
                self.corrections.forget(name);
                if current.is_some() {
                    metrics.failovers.inc();
                }
            }
            let failover_order = outcome.failover_order.iter().map(Text::new).collect();
            let holder =
                Holder { uid: uid(name), node: host.map(Text::from), failover_order, replaced };
            self.holders.insert(key, holder);
            if host.is_some() {
                continue;
            }
            vacancies += 1;
            let rejected = outcome.rejected(state, reachability);
            let by_reason = &rejected.nodes;
            let is_starting = by_reason.contains_key(&Rejection::Unprobed)
                || by_reason.contains_key(&Rejection::NotServing);
            if reachability.has_warmed_up() || !is_starting {
                let reason = if *role == Role::Announcer { "NoAnnouncer" } else { "NoEgressHost" };
                let message = format_args!("no node can be its {role}: {rejected}");
                decision.warnings.push(ObjectEvent::warning(name, state, reason, message));
            }
        }
        let nodes = self.holders.values().filter_map(|holder| holder.node.clone());
        self.elected = if self.holders.is_empty() { None } else { Some(nodes.collect()) };
        metrics.vacancies.set(vacancies);
    }

    pub fn record(
        &mut self,
        state: &State,
        egress: &EgressServices,
        settings: &Settings,
        decision: &mut Decision,
    ) {
        self.confirmed.retain(|name| state.services.object(name).is_some());
        self.corrections.expire();
        let names = chain(state.egress_names(), state.pool_users().map(|(name, _)| name));
        for name in names.collect::<BTreeSet<_>>() {
            let request = egress.request(name);
            if let Some(why) = unserved_reason(name, state, settings) {
                decision.warnings.push(ObjectEvent::warning(name, state, "EgressNotServed", why));
            }
            if let Resolved::Served(model) = egress.resolve(name, state)
                && let Some(why) = model.ineffective_reason(state)
            {
                decision.warnings.push(ObjectEvent::warning(name, state, "EgressNotServed", why));
            }
            if let Some(request) = request
                && let Some(why) = &request.error
            {
                let consequence = match request.spec {
                    Some(_) => "its last good request stays in force",
                    None => "nothing is changed",
                };
                let message = format_args!("{why}; {consequence}");
                let warning = ObjectEvent::warning(name, state, "InvalidEgressRequest", message);
                decision.warnings.push(warning);
            }
            if self.corrections.is_paused(name) {
                let message = "something keeps overwriting its host; \
                               if that is ovnkube, run it without --enable-egress-service, \
                               or the agent with --egress-beside-ovnkube";
                let warning = ObjectEvent::warning(name, state, "EgressHostContested", message);
                decision.warnings.push(warning);
                continue;
            }
            if self.held.contains(name) {
                continue;
            }
            let host = self.egress_host(name, egress, state);
            let announcer = self.holder(name, Role::Announcer);
            let is_confirmed = request.is_some_and(|request| request.host.as_deref() == host.node);
            let recorded = Recorded { name, request, host, announcer };
            decision.patches.extend(recorded.patches(state, settings));
            if is_confirmed {
                self.confirmed.insert(name.clone());
            } else if self.confirmed.remove(name) && request.is_some() {
                self.corrections.note(name);
            }
        }
        if settings.egress.is_some() {
            let host_of = |name| self.egress_host(name, egress, state).node;
            decision.patches.extend(annotations::label_patches(state, egress, settings, host_of));
        }
    }

    /// An egress service's host and then its standbys, or an empty list if it has no single host.
    pub fn succession<'a>(
        &'a self,
        name: &Name,
        egress: &'a EgressServices,
        state: &'a State,
    ) -> Vec<&'a str> {
        let Elected { node, failover_order, .. } = self.egress_host(name, egress, state);
        match node {
            Some(host) if host != EVERY_NODE => succession(host, failover_order),
            _ => Vec::new(),
        }
    }

    pub fn announcer(&self, name: &Name) -> Option<&str> {
        self.holder(name, Role::Announcer).node
    }

    fn holder(&self, name: &Name, role: Role) -> Elected<'_> {
        let Some(holder) = self.holders.get(&(name.clone(), role)) else {
            return Elected { node: None, failover_order: &[], replaced: None };
        };
        Elected {
            node: holder.node.as_deref(),
            failover_order: &holder.failover_order,
            replaced: holder.replaced.as_ref(),
        }
    }

    fn egress_host<'a>(
        &'a self,
        name: &Name,
        egress: &'a EgressServices,
        state: &'a State,
    ) -> Elected<'a> {
        let node = match egress.resolve(name, state) {
            Resolved::Absent => None,
            Resolved::Frozen(_) => egress.request(name).and_then(|request| request.host.as_deref()),
            Resolved::Served(model) if model.leaves_from_every_node() => Some(EVERY_NODE),
            Resolved::Served(model) if self.held.contains(name) => {
                let service = state.services.get(name);
                let failover_order = service.map_or(&[][..], |service| &service.failover_order);
                let node = model.recorded_host.as_deref();
                return Elected { node, failover_order, replaced: None };
            }
            Resolved::Served(_) => return self.holder(name, Role::EgressHost),
        };
        Elected { node, failover_order: &[], replaced: None }
    }
}
