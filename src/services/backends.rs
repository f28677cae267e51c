//! Kubernetes' rules for which endpoints a node uses.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use serde::Serialize;

use super::Subject;
use crate::cluster::{Condition, Endpoint, ServicePort};
use crate::net::Family;

/// The rule that chose some backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, thiserror::Error)]
#[serde(rename_all = "camelCase")]
pub enum Rule {
    #[error("their hints name this node")]
    NodeHint,
    #[error("their hints name this zone")]
    ZoneHint,
    #[error("all ready endpoints")]
    AllReady,
    #[error("all ready endpoints; the feature gates say not to follow hints")]
    HintsOff,
    #[error("all ready endpoints; hints are ignored because {0} has none")]
    HintsIncomplete(IpAddr),
    #[error("all ready endpoints; no hint names this node or its zone")]
    NoHintHere,
    #[error("none is ready, so those that still serve while terminating")]
    Draining,
    #[error("there is no ready endpoint for this port")]
    NoEndpoint,
    #[error("the policy is Local, so this node's own ready endpoints")]
    LocalReady,
    #[error("the policy is Local and none here is ready, so this node's terminating endpoints")]
    LocalDraining,
    #[error("the policy is Local, and there is no endpoint on this node")]
    NoLocalEndpoint,
    #[error("source ranges cannot be enforced here, so nobody is served")]
    Unguarded,
}

/// Why an endpoint is not a backend.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Omission {
    #[error("not ready")]
    Unready,
    #[error("terminating")]
    Terminating,
    #[error("on another node")]
    Elsewhere,
    #[error("hinted for elsewhere")]
    Hinted,
    #[error("nobody is served here")]
    Unguarded,
    #[error("the Service's port is {wanted}, but its slice has {offered}")]
    NoSuchPort { wanted: String, offered: String },
}

#[derive(Debug, Clone, PartialEq)]
pub struct Selection {
    pub rule: Rule,
    pub backends: Vec<SocketAddr>,
}

/// The endpoints of one port in one family, each once and in its best condition.
pub struct Candidates<'a> {
    pub all: Vec<(SocketAddr, &'a Endpoint)>,
    follow_hints: bool,
}

impl<'a> Candidates<'a> {
    pub fn of(subject: Subject<'a>, port: &ServicePort, family: Family) -> Self {
        let mut all = Vec::new();
        for slice in subject.state.slices_of(subject.name) {
            for target in slice.targets(port) {
                let endpoints =
                    slice.endpoints.iter().filter(|endpoint| family.has(endpoint.address));
                all.extend(
                    endpoints.map(|endpoint| (SocketAddr::new(endpoint.address, target), endpoint)),
                );
            }
        }
        all.sort_unstable();
        all.dedup_by_key(|(socket, _)| *socket);
        Self { all, follow_hints: subject.settings.gates.follow_hints(subject.service) }
    }

    /// The Cluster set, as seen from a node in a zone.
    pub fn cluster(&self, node: Option<&str>, zone: Option<&str>) -> Selection {
        let by_node = || self.hinted(Rule::NodeHint, Endpoint::for_nodes, node?);
        let by_zone = || self.hinted(Rule::ZoneHint, Endpoint::for_zones, zone?);
        (by_node().or_else(by_zone))
            .or_else(|| self.select(self.fallback(), Condition::Ready, |_| true))
            .or_else(|| self.select(Rule::Draining, Condition::Draining, |_| true))
            .unwrap_or(Selection::none(Rule::NoEndpoint))
    }

    /// The Local set of a node.
    pub fn local(&self, node: &str) -> Selection {
        let here = |endpoint: &Endpoint| endpoint.node.as_deref() == Some(node);
        (self.select(Rule::LocalReady, Condition::Ready, here))
            .or_else(|| self.select(Rule::LocalDraining, Condition::Draining, here))
            .unwrap_or(Selection::none(Rule::NoLocalEndpoint))
    }

    /// Why all ready endpoints are used where they are.
    pub fn fallback(&self) -> Rule {
        let unhinted = |endpoint: &Endpoint| {
            endpoint.for_zones().is_empty() && endpoint.for_nodes().is_empty()
        };
        if self.ready().all(unhinted) {
            Rule::AllReady
        } else if !self.follow_hints {
            Rule::HintsOff
        } else if self.all_have(Endpoint::for_zones) || self.all_have(Endpoint::for_nodes) {
            Rule::NoHintHere
        } else {
            let lacking = self
                .ready()
                .find(|endpoint| unhinted(endpoint))
                .or_else(|| self.ready().find(|endpoint| endpoint.for_zones().is_empty()));
            lacking.map_or(Rule::AllReady, |endpoint| Rule::HintsIncomplete(endpoint.address))
        }
    }

    /// The candidates that a selection does not have.
    pub fn left_out(&self, selection: &Selection) -> Vec<(SocketAddr, Omission)> {
        let why = |endpoint: &Endpoint| match (endpoint.condition, selection.rule) {
            (Condition::Unready, _) => Omission::Unready,
            (_, Rule::Unguarded) => Omission::Unguarded,
            (_, Rule::LocalDraining | Rule::NoLocalEndpoint)
            | (Condition::Ready, Rule::LocalReady) => Omission::Elsewhere,
            (Condition::Draining, _) => Omission::Terminating,
            (Condition::Ready, _) => Omission::Hinted,
        };
        let others =
            self.all.iter().filter(|(socket, _)| selection.backends.binary_search(socket).is_err());
        others.map(|(socket, endpoint)| (*socket, why(endpoint))).collect()
    }

    /// The endpoints that are no candidates, because their slices do not have the port.
    pub fn unmatched(
        subject: Subject,
        port: &ServicePort,
        family: Family,
    ) -> Vec<(IpAddr, Omission)> {
        let describe = |name: &str, protocol| format!("{name:?} ({protocol})");
        let mut unmatched = Vec::new();
        for slice in subject
            .state
            .slices_of(subject.name)
            .filter(|slice| slice.targets(port).next().is_none())
        {
            let offered = slice
                .ports
                .iter()
                .map(|port| describe(&port.name, port.protocol))
                .pad_using(1, |_| "none".into())
                .join(", ");
            let why = Omission::NoSuchPort { wanted: describe(&port.name, port.protocol), offered };
            unmatched.extend(
                slice
                    .endpoints
                    .iter()
                    .filter(|endpoint| family.has(endpoint.address))
                    .map(|endpoint| (endpoint.address, why.clone())),
            );
        }
        unmatched
    }

    pub fn ready(&self) -> impl Iterator<Item = &'a Endpoint> {
        self.all
            .iter()
            .map(|(_, endpoint)| *endpoint)
            .filter(|endpoint| endpoint.condition == Condition::Ready)
    }

    fn all_have(&self, hints: Hints) -> bool {
        self.ready().all(|endpoint| !hints(endpoint).is_empty())
    }

    fn hinted(&self, rule: Rule, hints: Hints, place: &str) -> Option<Selection> {
        let names_it = |endpoint: &Endpoint| hints(endpoint).iter().any(|hint| hint == place);
        (self.follow_hints && self.all_have(hints))
            .then(|| self.select(rule, Condition::Ready, names_it))?
    }

    fn select(
        &self,
        rule: Rule,
        condition: Condition,
        test: impl Fn(&Endpoint) -> bool,
    ) -> Option<Selection> {
        let chosen = self
            .all
            .iter()
            .filter(|(_, endpoint)| endpoint.condition == condition && test(endpoint));
        let backends: Vec<_> = chosen.map(|(socket, _)| *socket).collect();
        (!backends.is_empty()).then_some(Selection { rule, backends })
    }
}

type Hints = fn(&Endpoint) -> &[crate::nbdb::Text];

impl Selection {
    pub fn none(rule: Rule) -> Self {
        Self { rule, backends: Vec::new() }
    }
}
