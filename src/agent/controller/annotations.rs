//! The outcome of elections as patches to Services, `EgressService`s and Nodes.

use std::collections::{BTreeMap, BTreeSet};

use itertools::chain;
use serde_json::{Map, json};

use crate::base::settings::Settings;
use crate::base::{Name, Text};
use crate::egress::{EgressServices, LABEL_PREFIX, Request, host_label};
use crate::election::{Rejection, Role};
use crate::k8s::{
    ANNOUNCER_ANNOTATION, FAILOVER_ANNOTATION, HOST_ANNOTATION, LAST_GOOD_ANNOTATION, Node,
    ObjectEvent, Patch, State, Target,
};

/// The node that has a role.
#[derive(Clone, Copy)]
pub struct Elected<'a> {
    pub node: Option<&'a str>,
    pub failover_order: &'a [Text],
    /// The node before it, and why that lost the role.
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
        chain(self.status_patch(state), self.annotation_patch(state, settings))
    }

    fn status_patch(&self, state: &State) -> Option<Patch> {
        let resource = state.egress_services.get(self.name)?;
        let body = json!({"status": {"host": self.host.node.unwrap_or_default()}});
        (resource.host.as_deref() != self.host.node && !state.services.is_malformed(self.name))
            .then(|| Patch {
                events: self.event(Role::EgressHost, self.host, state).into_iter().collect(),
                ..Patch::new(Target::EgressService(self.name.clone()), body)
            })
    }

    fn annotation_patch(&self, state: &State, settings: &Settings) -> Option<Patch> {
        let service = state.services.get(self.name)?;
        let (mut changes, mut events) = (Map::new(), Vec::new());
        if state.knows_pools() && service.announcer() != self.announcer.node {
            changes.insert(ANNOUNCER_ANNOTATION.into(), json!(self.announcer.node));
            events.extend(self.event(Role::Announcer, self.announcer, state));
        }
        let elected = if self.announcer.node.is_some() { self.announcer } else { self.host };
        if state.knows_pools() && *service.failover_order != *elected.failover_order {
            let order = Some(elected.failover_order.join(",")).filter(|it| !it.is_empty());
            changes.insert(FAILOVER_ANNOTATION.into(), json!(order));
        }
        let annotations = service.egress.as_deref();
        let host = self.request.filter(|request| !request.by_resource).and(self.host.node);
        if settings.egress.is_some() && annotations.and_then(|it| it.host.as_deref()) != host {
            changes.insert(HOST_ANNOTATION.into(), json!(host));
            events.extend(host.and_then(|_| self.event(Role::EgressHost, self.host, state)));
        }
        let spec = self.request.and_then(|request| request.spec.as_ref());
        if settings.egress.is_some() && annotations.and_then(|it| it.last_good.as_ref()) != spec {
            changes
                .insert(LAST_GOOD_ANNOTATION.into(), json!(spec.map(|it| json!(it).to_string())));
        }
        (!changes.is_empty()).then(|| {
            let body = json!({"metadata": {"annotations": changes}});
            Patch { events, ..Patch::new(Target::Service(self.name.clone()), body) }
        })
    }

    /// A vacancy has a warning in place of this.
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
    let label = |(name, _)| Some((name, host_label(name, state, settings)?));
    let labels: Vec<_> = egress.requests().filter_map(label).collect();
    let wanted: BTreeSet<_> =
        labels.iter().filter_map(|(name, label)| Some((host_of(name)?, label.as_str()))).collect();
    // The host of a Service whose `EgressService` cannot be read is not known, so its label stays where it is.
    let is_unknown = |name| egress.request(name).is_some_and(|request| request.awaits_resource);
    let kept: BTreeSet<_> = labels
        .iter()
        .filter(|(name, _)| is_unknown(name))
        .map(|(_, label)| label.as_str())
        .collect();
    let patch = |(name, node): (&Name, &Node)| {
        let host = name.name.as_str();
        let stale = (node.labels.keys().map(Text::as_str))
            .filter(|key| key.starts_with(LABEL_PREFIX) && !wanted.contains(&(host, key)))
            .filter(|key| !kept.contains(key));
        let missing = (wanted.range((host, "")..).take_while(|(its, _)| *its == host))
            .filter(|(_, key)| !node.labels.contains_key(*key));
        let changes: BTreeMap<_, _> =
            chain(stale.map(|key| (key, None)), missing.map(|&(_, key)| (key, Some("")))).collect();
        let body = (!changes.is_empty()).then(|| json!({"metadata": {"labels": changes}}))?;
        Some(Patch::new(Target::Node(name.clone()), body))
    };
    state.nodes.iter().filter_map(patch).collect()
}
