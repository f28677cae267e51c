//! Kubernetes' rules for which endpoints a node uses.

use std::net::SocketAddr;

use serde::Serialize;

use super::Subject;
use crate::cluster::{Condition, Endpoint, ServicePort};
use crate::net::Family;

/// The rule that chose some backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Rule {
    NodeHint,
    ZoneHint,
    /// All ready endpoints; none has a hint.
    AllReady,
    /// All ready endpoints, because the feature gates say not to follow hints.
    HintsOff,
    /// All ready endpoints, because some of them have no hint.
    HintsIncomplete,
    /// All ready endpoints, because no hint names the node or its zone.
    NoHintHere,
    /// None is ready, so those that serve while they terminate.
    Draining,
    NoEndpoint,
    LocalReady,
    LocalDraining,
    NoLocalEndpoint,
    /// Source ranges cannot be enforced here, so nobody is served.
    Unguarded,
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
            for target in
                slice.ports.iter().filter(|p| p.name == port.name && p.protocol == port.protocol)
            {
                let endpoints =
                    slice.endpoints.iter().filter(|endpoint| family.has(endpoint.address));
                all.extend(
                    endpoints
                        .map(|endpoint| (SocketAddr::new(endpoint.address, target.port), endpoint)),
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
            Rule::HintsIncomplete
        }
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
