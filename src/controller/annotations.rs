//! Renders the outcome of elections as patches to Services, `EgressService`s and Nodes.

use std::collections::{BTreeMap, BTreeSet};

use itertools::chain;
use serde_json::{Map, json};

use super::patcher::{Patch, Target};
use crate::cluster::{FAILOVER_ANNOTATION, State};
use crate::egress::api::LAST_GOOD_ANNOTATION;
use crate::egress::{EgressServices, Request, is_agents_label, label_to_set};
use crate::failover::election::{Rejection, Role};
use crate::kube::ObjectEvent;
use crate::ovnkube::keys::EGRESS_HOST_ANNOTATION;
use crate::pools::api::ANNOUNCER_ANNOTATION;
use crate::settings::Settings;
use crate::util::{Name, Text};

/// The node that has a role.
#[derive(Clone, Copy)]
pub struct Elected<'a> {
    pub node: Option<&'a str>,
    pub failover_order: &'a [Text],
    /// The node that had the role before, and why it lost it.
    pub replaced: Option<&'a (Text, Rejection)>,
}

/// What one Service should record.
pub struct Recorded<'a> {
    pub name: &'a Name,
    pub request: Option<&'a Request>,
    pub host: Elected<'a>,
    pub announcer: Elected<'a>,
}

impl Recorded<'_> {
    /// The patches for what is not recorded yet.
    pub fn patches(
        &self,
        state: &State,
        settings: &Settings,
    ) -> impl Iterator<Item = Patch> + use<> {
        chain(self.status_patch(state, settings), self.annotation_patch(state, settings))
    }

    fn status_patch(&self, state: &State, settings: &Settings) -> Option<Patch> {
        if settings.is_egress_beside_ovnkube() {
            return None;
        }
        let resource = state.egress_services.get(self.name)?;
        if resource.host.as_deref() == self.host.node || state.services.is_malformed(self.name) {
            return None;
        }
        let body = json!({"status": {"host": self.host.node.unwrap_or_default()}});
        let events = self.event(Role::EgressHost, self.host, state).into_iter().collect();
        Some(Patch { events, ..Patch::new(Target::EgressService(self.name.clone()), body) })
    }

    fn annotation_patch(&self, state: &State, settings: &Settings) -> Option<Patch> {
        let service = state.services.get(self.name)?;
        let mut changes = Map::new();
        let mut events = Vec::new();
        if state.knows_pools() {
            if service.announcer() != self.announcer.node {
                changes.insert(ANNOUNCER_ANNOTATION.into(), json!(self.announcer.node));
                if let Some(event) = self.event(Role::Announcer, self.announcer, state) {
                    events.push(event);
                }
            }
            let elected = if self.announcer.node.is_some() { self.announcer } else { self.host };
            if *service.failover_order != *elected.failover_order {
                let order = elected.failover_order.join(",");
                let order = if order.is_empty() { None } else { Some(order) };
                changes.insert(FAILOVER_ANNOTATION.into(), json!(order));
            }
        }
        if settings.egress.is_some() {
            let recorded = service.egress.as_deref();
            let host = match self.request {
                Some(request) if !request.is_host_in_status => self.host.node,
                _ => None,
            };
            if recorded.and_then(|egress| egress.host.as_deref()) != host {
                changes.insert(EGRESS_HOST_ANNOTATION.into(), json!(host));
                if host.is_some()
                    && let Some(event) = self.event(Role::EgressHost, self.host, state)
                {
                    events.push(event);
                }
            }
            let spec = self.request.and_then(|request| request.spec.as_ref());
            if recorded.and_then(|egress| egress.last_good.as_ref()) != spec {
                let last_good = spec.map(|spec| json!(spec).to_string());
                changes.insert(LAST_GOOD_ANNOTATION.into(), json!(last_good));
            }
        }
        if changes.is_empty() {
            return None;
        }
        let body = json!({"metadata": {"annotations": changes}});
        Some(Patch { events, ..Patch::new(Target::Service(self.name.clone()), body) })
    }

    /// The Event for a newly elected node. A vacancy has none, because it gets a warning.
    fn event(&self, role: Role, elected: Elected, state: &State) -> Option<ObjectEvent> {
        let cause = match elected.replaced {
            Some((former, why)) => format!("in place of {former}: {why}"),
            None => "since it had none".into(),
        };
        let reason = if role == Role::Announcer { "AnnouncerElected" } else { "EgressHostElected" };
        let message = format!("its {role} is now {}, {cause}", elected.node?);
        Some(ObjectEvent::normal(self.name, state, reason, message))
    }
}

/// The patches that leave each node with the labels of exactly the services that it hosts.
pub fn label_patches<'a>(
    state: &State,
    egress: &'a EgressServices,
    settings: &Settings,
    host_of: impl Fn(&'a Name) -> Option<&'a str>,
) -> Vec<Patch> {
    let mut labels = Vec::new();
    for (name, request) in egress.requests() {
        if let Some(label) = label_to_set(name, state, settings) {
            labels.push((name, request, label));
        }
    }
    let mut desired: BTreeSet<(&str, &str)> = BTreeSet::new();
    let mut kept: BTreeSet<&str> = BTreeSet::new();
    for &(name, request, ref label) in &labels {
        if let Some(host) = host_of(name) {
            desired.insert((host, label.as_str()));
        }
        // The host of a Service whose `EgressService` cannot be read is not known, so its label stays where it is.
        if request.awaits_resource {
            kept.insert(label.as_str());
        }
    }

    let mut patches = Vec::new();
    for (name, node) in state.nodes.iter() {
        let host = name.name.as_str();
        // A null removes a label.
        let mut changes: BTreeMap<&str, Option<&str>> = BTreeMap::new();
        for label in node.labels.keys().map(Text::as_str) {
            if is_agents_label(label, settings)
                && !desired.contains(&(host, label))
                && !kept.contains(label)
            {
                changes.insert(label, None);
            }
        }
        let desired_here = desired.range((host, "")..).take_while(|(other, _)| *other == host);
        for &(_, label) in desired_here {
            if !node.labels.contains_key(label) {
                changes.insert(label, Some(""));
            }
        }
        if !changes.is_empty() {
            let body = json!({"metadata": {"labels": changes}});
            patches.push(Patch::new(Target::Node(name.clone()), body));
        }
    }
    patches
}
