//! The rules for which endpoints each client gets on each node.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::rc::Rc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::backend::{Backend, shares_in};
use super::direct::Load;
use super::slots::{self, HashOf, Weighted};
use crate::cluster::{Condition, Endpoint, FrontendKind, Node, Service, State, TrafficPolicy};
use crate::util::Text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Clients {
    All,
    /// Pods and nodes, which are short-circuited to the Cluster set.
    Inside,
    /// Outside clients whose address is kept, by the policy `Local` or by direct server return.
    Outside,
    /// Clients of the other frontends, whom a host passes to its gateway router by way of the
    /// cluster IP. The internal policy is not meant for them.
    Forwarded,
    /// Such clients on a node with no endpoint, if the Service falls back. They are masqueraded.
    Fallback,
}

/// The rule that chose some backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "camelCase")]
pub enum Rule {
    #[error("their hints name this node")]
    NodeHint,
    #[error("their hints name this zone")]
    ZoneHint,
    #[error("all ready endpoints")]
    AllReady,
    /// The cause is the feature gates or the Service's annotation, and the Service's warning says which.
    #[error("all ready endpoints; hints are off for this Service")]
    HintsOff,
    #[error("all ready endpoints; hints are ignored because {0} has none")]
    HintsIncomplete(IpAddr),
    #[error("all ready endpoints; no hint names this node or its zone")]
    NoHintHere,
    #[error("none is ready, so those that still serve while terminating")]
    Draining,
    #[error("there is no ready endpoint for this port")]
    NoEndpoint,
    #[error("the Service is idled, so a new connection asks for pods and waits for them")]
    Idled,
    #[error("the policy is Local, so this node's own ready endpoints")]
    LocalReady,
    #[error("the policy is Local and none here is ready, so this node's terminating endpoints")]
    LocalDraining,
    #[error("the policy is Local, and there is no endpoint on this node")]
    NoLocalEndpoint,
    #[error("source ranges cannot be enforced here, so nobody is served")]
    #[serde(rename = "unguarded")]
    Unenforced,
}

/// Why an endpoint is not a backend.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Omission {
    #[error("not ready")]
    Unready,
    #[error("its weight is 0")]
    NoWeight,
    #[error("fails its health check")]
    Failing,
    #[error("a node's address, which port ranges may not lead to")]
    NodeAddress,
    #[error("terminating")]
    Terminating,
    #[error("on another node")]
    Elsewhere,
    #[error("its node is ejected")]
    Ejected,
    #[error("hinted for elsewhere")]
    Hinted,
    #[error("nobody is served here")]
    Unenforced,
    #[error("not an address of its network")]
    OffNetwork,
    #[error("the Service's port is {wanted}, but its slice has {offered}")]
    NoSuchPort { wanted: String, offered: String },
    #[error("its slice gives no number for the port {0}")]
    NoPortNumber(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Selection {
    pub rule: Rule,
    /// The backends, sorted and each once.
    pub backends: Vec<Backend>,
    /// The list to pick from, if weights or a consistent hash make it differ from `backends`.
    weighted: Option<Vec<Backend>>,
}

/// The backends that one kind of client gets, on each node.
#[derive(Debug)]
pub struct BackendSet<'a> {
    /// Whether each node has only its own endpoints.
    pub is_local: bool,
    pub by_node: BTreeMap<&'a str, Rc<Selection>>,
    /// The selections of the nodes that are not in `by_node`.
    pub by_zone: BTreeMap<&'a str, Rc<Selection>>,
    /// The selection of the nodes that neither map covers.
    pub otherwise: Rc<Selection>,
    /// In a Local set, the nodes with endpoints that take no new connections but may have open ones.
    pub with_unready: BTreeSet<&'a str>,
}

/// What one kind of client gets.
#[derive(Debug, Clone)]
pub struct Traffic<'a> {
    pub clients: Clients,
    pub backend_set: Rc<BackendSet<'a>>,
}

/// An endpoint that has the port and the family of a frontend.
#[derive(Debug, Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub weighted: Weighted,
    pub endpoint: &'a Endpoint,
    /// Whether the endpoint fails its active check, and so counts as not ready.
    pub is_failing: bool,
    /// Whether the Cluster set leaves the endpoint out because its node is ejected. A node's Local set keeps it,
    /// because that has no others.
    pub is_ejected: bool,
}

/// The endpoints of one port in one family, each once for each share and in its best condition.
#[derive(Debug)]
pub struct Candidates<'a> {
    /// The candidates, sorted by their backends.
    pub(super) all: Vec<Candidate<'a>>,
    follow_hints: bool,
    hash: Option<HashOf>,
    /// Whether the Service is idled, and no endpoint serves this port.
    pub wakes: bool,
    cluster: OnceCell<Rc<BackendSet<'a>>>,
    local: OnceCell<Rc<BackendSet<'a>>>,
}

impl Selection {
    pub fn none(rule: Rule) -> Self {
        Self { rule, backends: Vec::new(), weighted: None }
    }

    /// The list from which a datapath picks evenly. A backend may be in it several times, and the order matters.
    pub fn slots(&self) -> &[Backend] {
        self.weighted.as_ref().unwrap_or(&self.backends)
    }

    /// How many of the backends found no room in the slots.
    pub fn without_slot(&self) -> usize {
        self.weighted
            .as_ref()
            .map_or(0, |slots| self.backends.len() - slots.iter().unique().count())
    }
}

impl BackendSet<'_> {
    pub fn at(&self, node: &str, zone: Option<&str>) -> &Selection {
        self.by_node.get(node).or_else(|| self.by_zone.get(zone?)).unwrap_or(&self.otherwise)
    }

    pub fn selections(&self) -> impl Iterator<Item = &Rc<Selection>> {
        self.by_node.values().chain(self.by_zone.values()).chain([&self.otherwise])
    }
}

impl Candidate<'_> {
    /// The endpoint's condition, once its weight and its check are taken into account.
    pub fn condition(&self) -> Condition {
        if self.has_no_weight() || self.is_failing {
            Condition::Unready
        } else {
            self.endpoint.condition
        }
    }

    fn has_no_weight(&self) -> bool {
        self.weighted.weight == 0 || self.weighted.share_weight == 0
    }

    fn serves(&self) -> bool {
        self.condition() != Condition::Unready
    }
}

impl<'a> Candidates<'a> {
    pub(super) fn new(
        mut all: Vec<Candidate<'a>>,
        follow_hints: bool,
        hash: Option<HashOf>,
        wakes_on_traffic: bool,
    ) -> Self {
        // An endpoint can be in several slices. Its best condition sorts first, so that entry stays.
        all.sort_unstable_by_key(|&Candidate { weighted, endpoint, .. }| {
            (weighted.backend, weighted.share, endpoint, weighted.weight)
        });
        all.dedup_by_key(|candidate| (candidate.weighted.backend, candidate.weighted.share));
        // A check or an ejection may be mistaken, so neither takes the last endpoints away.
        if !all.iter().any(Candidate::serves) {
            all.iter_mut().for_each(|candidate| candidate.is_failing = false);
        }
        if !all.iter().any(|candidate| candidate.serves() && !candidate.is_ejected) {
            all.iter_mut().for_each(|candidate| candidate.is_ejected = false);
        }
        let wakes = wakes_on_traffic && !all.iter().any(Candidate::serves);
        Self { all, follow_hints, hash, wakes, cluster: OnceCell::new(), local: OnceCell::new() }
    }

    /// What a node's pods and the node itself get, and what its gateway router's clients get.
    /// `is_forwarded` says that a cluster IP's row on the router is only for other frontends' clients.
    /// `is_direct` says that the frontend has direct server return, in which each node serves from its own endpoints.
    pub fn traffic(
        &self,
        service: &Service,
        kind: FrontendKind,
        is_forwarded: bool,
        is_direct: bool,
    ) -> [Traffic<'a>; 2] {
        let cluster = |clients| Traffic { clients, backend_set: self.cluster() };
        let local = |clients| Traffic { clients, backend_set: self.local() };
        let is_internal = kind.is_internal();
        let policy = if is_internal { service.internal_policy } else { service.external_policy };
        match policy {
            _ if is_direct => [cluster(Clients::Inside), local(Clients::Outside)],
            TrafficPolicy::Cluster => [cluster(Clients::All), cluster(Clients::All)],
            TrafficPolicy::Local if !is_internal => {
                [cluster(Clients::Inside), local(Clients::Outside)]
            }
            TrafficPolicy::Local if is_forwarded => {
                [local(Clients::All), cluster(Clients::Forwarded)]
            }
            TrafficPolicy::Local => [local(Clients::All), local(Clients::All)],
        }
    }

    /// What outside clients get on the nodes without an endpoint of their own, if they are not rejected there.
    pub fn local_fallback(&self, service: &Service, outside: &Traffic) -> Option<Traffic<'a>> {
        // Under `Cluster`, such a node serves the clients that direct server return cannot pass on.
        let falls_back =
            service.has_local_fallback || service.external_policy == TrafficPolicy::Cluster;
        if !falls_back || outside.clients != Clients::Outside {
            return None;
        }
        Some(Traffic { clients: Clients::Fallback, backend_set: self.cluster() })
    }

    /// What each living node has of the endpoints. A drained node takes no new connections while another can.
    pub(super) fn loads(&self, state: &State) -> Rc<[Load]> {
        let mut parts = shares_in(self.cluster().otherwise.slots());
        let mut by_node = BTreeMap::new();
        for candidate in &self.all {
            let Some(node) = &candidate.endpoint.node else { continue };
            if candidate.is_ejected && state.liveness.is_down(node) {
                continue;
            }
            let load =
                by_node.entry(node).or_insert(Load { node: node.clone(), part: 0.0, endpoints: 0 });
            load.part += parts.remove(&candidate.weighted.backend).unwrap_or(0.0);
            load.endpoints += 1;
        }
        let is_drained = |load: &Load| state.node(&load.node).is_some_and(Node::is_drained);
        if by_node.values().any(|load| load.part > 0.0 && !is_drained(load)) {
            by_node.values_mut().filter(|load| is_drained(load)).for_each(|load| load.part = 0.0);
        }
        by_node.into_values().collect()
    }

    /// The Cluster set, which has the endpoints of all nodes, narrowed by their hints.
    fn cluster(&self) -> Rc<BackendSet<'a>> {
        let choose = || {
            let otherwise = self
                .select_all(self.fallback(), Condition::Ready)
                .or_else(|| self.select_all(Rule::Draining, Condition::Draining))
                .unwrap_or_else(|| self.none(Rule::NoEndpoint));
            Rc::new(BackendSet {
                is_local: false,
                by_node: self.select_by_hints(Endpoint::for_nodes, Rule::NodeHint),
                by_zone: self.select_by_hints(Endpoint::for_zones, Rule::ZoneHint),
                otherwise,
                with_unready: BTreeSet::new(),
            })
        };
        self.cluster.get_or_init(choose).clone()
    }

    /// The Local set, in which each node has its own ready endpoints or, failing those, its terminating ones.
    pub(super) fn local(&self) -> Rc<BackendSet<'a>> {
        let choose = || {
            let mut by_node = BTreeMap::new();
            for (condition, rule) in
                [(Condition::Draining, Rule::LocalDraining), (Condition::Ready, Rule::LocalReady)]
            {
                for (node, members) in
                    by_place(self.having(condition), |endpoint| endpoint.node.as_slice())
                {
                    by_node.insert(node, self.select(rule, &members));
                }
            }
            let otherwise = self.none(Rule::NoLocalEndpoint);
            let unready = self.having(Condition::Unready);
            let with_unready =
                unready.filter_map(|candidate| candidate.endpoint.node.as_deref()).collect();
            Rc::new(BackendSet {
                is_local: true,
                by_node,
                by_zone: BTreeMap::new(),
                otherwise,
                with_unready,
            })
        };
        self.local.get_or_init(choose).clone()
    }

    /// A selection for each place that a hint names. Each share follows its own hints, and a share that has none for
    /// a place has all its endpoints there. So a canary keeps its part in the zones where it has no pod.
    fn select_by_hints(&self, hints: Places, rule: Rule) -> BTreeMap<&'a str, Rc<Selection>> {
        if !self.follow_hints || !self.has_hints() {
            return BTreeMap::new();
        }
        let shares = self.ready_by_share();
        let hinted = shares.values().filter(|members| all_have(members, hints)).flatten();
        let mut selections = BTreeMap::new();
        for (place, mut members) in by_place(hinted.copied(), hints) {
            for (&share, whole_share) in &shares {
                if members.iter().all(|member| member.share != share) {
                    members.extend(whole_share.iter().map(|candidate| candidate.weighted));
                }
            }
            members.sort_by_key(|member| member.backend);
            selections.insert(place, self.select(rule, &members));
        }
        selections
    }

    /// The reason why the nodes that follow no hint get all ready endpoints.
    pub fn fallback(&self) -> Rule {
        if !self.has_hints() {
            return Rule::AllReady;
        }
        if !self.follow_hints {
            return Rule::HintsOff;
        }
        for members in self.ready_by_share().values() {
            let endpoints = || members.iter().map(|candidate| candidate.endpoint);
            let is_complete =
                all_have(members, Endpoint::for_zones) || all_have(members, Endpoint::for_nodes);
            if is_complete || endpoints().all(is_unhinted) {
                continue;
            }
            let without_hints = endpoints().find(|endpoint| is_unhinted(endpoint));
            let without_zone = || endpoints().find(|endpoint| endpoint.for_zones().is_empty());
            if let Some(endpoint) = without_hints.or_else(without_zone) {
                return Rule::HintsIncomplete(endpoint.address);
            }
        }
        Rule::NoHintHere
    }

    /// The candidates that a selection does not have.
    pub fn left_out(&self, selection: &Selection) -> Vec<(Backend, Omission)> {
        let why = |candidate: &Candidate| match (candidate.endpoint.condition, selection.rule) {
            (Condition::Unready, _) => Omission::Unready,
            _ if candidate.has_no_weight() => Omission::NoWeight,
            _ if candidate.is_failing => Omission::Failing,
            (_, Rule::Unenforced) => Omission::Unenforced,
            (_, Rule::LocalDraining | Rule::NoLocalEndpoint)
            | (Condition::Ready, Rule::LocalReady) => Omission::Elsewhere,
            _ if candidate.is_ejected => Omission::Ejected,
            (Condition::Draining, _) => Omission::Terminating,
            (Condition::Ready, _) => Omission::Hinted,
        };
        let others = self.all.iter().filter(|candidate| {
            selection.backends.binary_search(&candidate.weighted.backend).is_err()
        });
        others.map(|candidate| (candidate.weighted.backend, why(candidate))).collect()
    }

    /// The selection of a node that has no backend, for this reason unless the Service is idled.
    fn none(&self, rule: Rule) -> Rc<Selection> {
        Rc::new(Selection::none(if self.wakes { Rule::Idled } else { rule }))
    }

    fn has_hints(&self) -> bool {
        self.not_ejected(Condition::Ready).any(|candidate| !is_unhinted(candidate.endpoint))
    }

    fn ready_by_share(&self) -> BTreeMap<usize, Vec<&Candidate<'a>>> {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for candidate in self.not_ejected(Condition::Ready) {
            shares.entry(candidate.weighted.share).or_default().push(candidate);
        }
        shares
    }

    fn not_ejected(&self, condition: Condition) -> impl Iterator<Item = &Candidate<'a>> {
        self.having(condition).filter(|candidate| !candidate.is_ejected)
    }

    fn having(&self, condition: Condition) -> impl Iterator<Item = &Candidate<'a>> {
        self.all.iter().filter(move |candidate| candidate.condition() == condition)
    }

    fn select_all(&self, rule: Rule, condition: Condition) -> Option<Rc<Selection>> {
        let members = self.not_ejected(condition).map(|candidate| candidate.weighted).collect_vec();
        if members.is_empty() {
            return None;
        }
        Some(self.select(rule, &members))
    }

    /// `members` must be sorted by their backends.
    fn select(&self, rule: Rule, members: &[Weighted]) -> Rc<Selection> {
        let backends = members.iter().map(|member| member.backend).dedup().collect();
        Rc::new(Selection { rule, backends, weighted: slots::slots(members, self.hash) })
    }
}

fn is_unhinted(endpoint: &Endpoint) -> bool {
    endpoint.for_zones().is_empty() && endpoint.for_nodes().is_empty()
}

fn all_have(candidates: &[&Candidate], hints: Places) -> bool {
    candidates.iter().all(|candidate| !hints(candidate.endpoint).is_empty())
}

/// Groups candidates by the places that their endpoints name.
fn by_place<'a: 'b, 'b>(
    candidates: impl Iterator<Item = &'b Candidate<'a>>,
    places: Places,
) -> BTreeMap<&'a str, Vec<Weighted>> {
    let mut by_place = BTreeMap::<&str, Vec<Weighted>>::new();
    for candidate in candidates {
        for place in places(candidate.endpoint) {
            let members = by_place.entry(place).or_default();
            // An endpoint's hints may name one place twice.
            if members.last() != Some(&candidate.weighted) {
                members.push(candidate.weighted);
            }
        }
    }
    by_place
}

/// Gives the nodes or the zones that an endpoint is meant for.
type Places = fn(&Endpoint) -> &[Text];

#[cfg(test)]
mod tests;
