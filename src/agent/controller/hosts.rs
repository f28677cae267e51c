//! Holds elections, and records their outcome on Services, `EgressService`s and Nodes.

use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::chain;
use tokio::time::Instant;

use super::annotations::{self, Elected, Recorded};
use super::corrections::Corrections;
use super::decision::Decision;
use crate::base::metrics::Metrics;
use crate::base::settings::Settings;
use crate::base::{Name, Text};
use crate::egress::{EVERY_NODE, EgressServices, Resolved, unserved_reason};
use crate::election::reachability::Reachability;
use crate::election::{Rejection, Request, Role, elect};
use crate::k8s::{ObjectEvent, State, succession};

#[derive(Default)]
pub struct Hosts {
    /// The last outcome, which the watch may not show yet.
    holders: HashMap<(Name, Role), Holder>,
    /// The nodes among those, or nothing if no Service needs one.
    elected: Option<BTreeSet<Text>>,
    /// The Services on which the watch last showed the right host.
    confirmed: HashSet<Name>,
    corrections: Corrections,
}

struct Holder {
    /// The Service's.
    uid: Text,
    node: Option<Text>,
    failover_order: Vec<Text>,
    /// The node before it, and why that lost the role.
    replaced: Option<(Text, Rejection)>,
}

impl Hosts {
    pub fn elected(&self) -> Option<&BTreeSet<Text>> {
        self.elected.as_ref()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.corrections.deadline()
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
            let (Request { name, role, current, .. }, host) = (&outcome.request, outcome.host);
            let key = (Name::clone(name), *role);
            let mut replaced = before.get(&key).and_then(|holder| holder.replaced.clone());
            if host != *current {
                replaced = outcome.replaced(state, reachability).map(|(it, why)| (it.into(), why));
                self.corrections.forget(name);
                metrics.failovers.inc_by(current.is_some().into());
            }
            let failover_order = outcome.failover_order.iter().map(Text::new).collect();
            self.holders.insert(
                key,
                Holder { uid: uid(name), node: host.map(Text::from), failover_order, replaced },
            );
            if host.is_some() {
                continue;
            }
            vacancies += 1;
            let rejected = outcome.rejected(state, reachability);
            let is_starting = [Rejection::Unprobed, Rejection::NotServing]
                .iter()
                .any(|it| rejected.0.contains_key(it));
            if reachability.has_warmed_up() || !is_starting {
                let reason = if *role == Role::Announcer { "NoAnnouncer" } else { "NoEgressHost" };
                let message = format_args!("no node can be its {role}: {rejected}");
                decision.warnings.push(ObjectEvent::warning(name, state, reason, message));
            }
        }
        let nodes = self.holders.values().filter_map(|holder| holder.node.clone());
        self.elected = (!self.holders.is_empty()).then(|| nodes.collect());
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
            let unserved = unserved_reason(name, state, settings);
            decision.warnings.extend(
                unserved.map(|why| ObjectEvent::warning(name, state, "EgressNotServed", why)),
            );
            if let Some((request, why)) = request.and_then(|it| Some((it, it.error.as_ref()?))) {
                let consequence = match request.spec {
                    Some(_) => "its last good request stays in force",
                    None => "nothing is changed",
                };
                let message = format_args!("{why}; {consequence}");
                decision.warnings.push(ObjectEvent::warning(
                    name,
                    state,
                    "InvalidEgressRequest",
                    message,
                ));
            }
            if self.corrections.is_paused(name) {
                let message = "something keeps overwriting its host; \
                               if that is ovnkube, run it without --enable-egress-service";
                decision.warnings.push(ObjectEvent::warning(
                    name,
                    state,
                    "EgressHostContested",
                    message,
                ));
                continue;
            }
            let (host, announcer) =
                (self.egress_host(name, egress, state), self.holder(name, Role::Announcer));
            let is_confirmed = request.is_some_and(|it| it.host.as_deref() == host.node);
            decision
                .patches
                .extend(Recorded { name, request, host, announcer }.patches(state, settings));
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

    /// An egress service's host and then its standbys, or nothing if it has no one host.
    pub fn succession<'a>(
        &'a self,
        name: &Name,
        egress: &'a EgressServices,
        state: &State,
    ) -> Vec<&'a str> {
        let Elected { node, failover_order, .. } = self.egress_host(name, egress, state);
        let host = node.filter(|&node| node != EVERY_NODE);
        host.map(|host| succession(host, failover_order)).unwrap_or_default()
    }

    fn holder(&self, name: &Name, role: Role) -> Elected<'_> {
        let holder = self.holders.get(&(name.clone(), role));
        Elected {
            node: holder.and_then(|it| it.node.as_deref()),
            failover_order: holder.map_or(&[], |it| &it.failover_order),
            replaced: holder.and_then(|it| it.replaced.as_ref()),
        }
    }

    fn egress_host<'a>(
        &'a self,
        name: &Name,
        egress: &'a EgressServices,
        state: &State,
    ) -> Elected<'a> {
        let node = match egress.resolve(name, state) {
            Resolved::Absent => None,
            Resolved::Frozen(_) => egress.request(name).and_then(|request| request.host.as_deref()),
            Resolved::Served(model) if model.leaves_from_every_node() => Some(EVERY_NODE),
            Resolved::Served(_) => return self.holder(name, Role::EgressHost),
        };
        Elected { node, failover_order: &[], replaced: None }
    }
}
