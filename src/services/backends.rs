//! Kubernetes' rules for which endpoints each client gets on each node.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::rc::Rc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::backend::Backend;
use crate::cluster::{
    Condition, Endpoint, EndpointSlice, FrontendKind, Service, ServicePort, State, TrafficPolicy,
};
use crate::failover::api::Liveness;
use crate::ovnkube::Network;
use crate::settings::{FeatureGates, Settings};
use crate::util::net::{Family, Protocol};
use crate::util::text::some_of;
use crate::util::{Name, Text};

/// The most ports of a slice that an [`Omission::NoSuchPort`] lists.
const MAX_PORTS_NAMED: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Clients {
    All,
    /// Pods and nodes, which are short-circuited to the Cluster set.
    Inside,
    /// Outside clients of a `Local` Service, whose address is kept.
    Outside,
    /// Clients of the other frontends, whom a host passes to its gateway router by way of the
    /// cluster IP. The internal policy is not meant for them.
    Forwarded,
    /// Outside clients of a `Local` Service that falls back, on a node with no endpoint. They are masqueraded.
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
    pub backends: Vec<Backend>,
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
}

/// What one kind of client gets.
#[derive(Debug, Clone)]
pub struct Traffic<'a> {
    pub clients: Clients,
    pub backend_set: Rc<BackendSet<'a>>,
}

/// A Service's slices, by the ports that they offer.
pub struct Endpoints<'a> {
    slices: Vec<&'a EndpointSlice>,
    /// The numbered ports of all slices, sorted by their keys for a binary search.
    ports: Vec<OfferedPort<'a>>,
    follow_hints: bool,
    /// Whether the Service's proxy wakes it when a client comes while it has no endpoint.
    wakes_on_traffic: bool,
    /// The nodes' liveness, if some are ejected and the Service follows ejections.
    liveness: Option<&'a Liveness>,
    /// The Service's user-defined network. If there is one, only its addresses count.
    network: Option<&'a Network>,
    state: &'a State,
}

/// One port of one slice.
struct OfferedPort<'a> {
    /// The name and the protocol, by which a slice knows a Service's port.
    key: (&'a str, Protocol),
    target: u16,
    slice: &'a EndpointSlice,
}

/// The endpoints of one port in one family, each once and in its best condition.
#[derive(Debug)]
pub struct Candidates<'a> {
    all: Vec<(Backend, &'a Endpoint)>,
    /// The backends that the Cluster set leaves out because their nodes are ejected, sorted. A node's Local set
    /// keeps them, because it has no others.
    ejected: Vec<Backend>,
    follow_hints: bool,
    /// Whether the Service is idled, and no endpoint serves this port.
    pub wakes: bool,
    cluster: OnceCell<Rc<BackendSet<'a>>>,
    local: OnceCell<Rc<BackendSet<'a>>>,
}

impl Selection {
    pub fn none(rule: Rule) -> Self {
        Self { rule, backends: Vec::new() }
    }
}

impl BackendSet<'_> {
    pub fn at(&self, node: &str, zone: Option<&str>) -> &Selection {
        self.by_node.get(node).or_else(|| self.by_zone.get(zone?)).unwrap_or(&self.otherwise)
    }
}

impl<'a> Endpoints<'a> {
    pub fn new(name: &Name, service: &Service, state: &'a State, gates: FeatureGates) -> Self {
        let slices = state.slices_of(name).collect_vec();
        let mut ports = Vec::new();
        for &slice in &slices {
            for port in slice.ports.iter() {
                let Some(target) = port.number else { continue };
                let key = (port.name.as_str(), port.protocol);
                ports.push(OfferedPort { key, target, slice });
            }
        }
        ports.sort_by_key(|offered| offered.key);
        let follow_hints = gates.service_traffic_distribution
            || (gates.topology_aware_hints && service.asks_for_hints);
        let ejects = service.follows_ejections == Some(true) && !state.liveness.ejected.is_empty();
        let liveness = if ejects { Some(&state.liveness) } else { None };
        let network = state.networks.known(name);
        let wakes_on_traffic = service.idling.wakes_on_traffic();
        Self { slices, ports, follow_hints, wakes_on_traffic, liveness, network, state }
    }

    /// The endpoints as the Service's own proxy has them. ovnkube, unlike the agent, serves those that
    /// are outside a user-defined network, and wakes an idled Service only at its cluster IP.
    pub fn as_served(
        name: &Name,
        service: &Service,
        state: &'a State,
        settings: &Settings,
    ) -> Self {
        let mut endpoints = Self::new(name, service, state, settings.gates);
        if !service.proxy.is_agent(settings.services) {
            endpoints.network = None;
            endpoints.wakes_on_traffic = false;
        }
        endpoints
    }

    /// A network's subnet may overlap the nodes', and their addresses are never its own.
    fn is_on_network(&self, &Endpoint { address, .. }: &Endpoint) -> bool {
        let Some(network) = self.network else { return true };
        network.contains(address) && self.state.node_at(address).is_none()
    }

    pub fn off_network(&self) -> impl Iterator<Item = IpAddr> {
        let endpoints = self.slices.iter().flat_map(|slice| &slice.endpoints);
        endpoints.filter(|endpoint| !self.is_on_network(endpoint)).map(|endpoint| endpoint.address)
    }

    /// The endpoints that can serve one port of the Service in one family.
    pub fn candidates(&self, port: &ServicePort, family: Family) -> Candidates<'a> {
        let key = (port.name.as_str(), port.protocol);
        let first = self.ports.partition_point(|offered| offered.key < key);
        let mut all = Vec::new();
        for offered in self.ports[first..].iter().take_while(|offered| offered.key == key) {
            for endpoint in &offered.slice.endpoints {
                if family.has(endpoint.address) && self.is_on_network(endpoint) {
                    all.push((Backend::new(endpoint, offered.target), endpoint));
                }
            }
        }
        // An endpoint can be in several slices. Its best condition sorts first, so that entry stays.
        all.sort_unstable();
        all.dedup_by_key(|(backend, _)| *backend);
        let none_serves = all.iter().all(|(_, endpoint)| endpoint.condition == Condition::Unready);
        Candidates {
            ejected: self.ejected(&all),
            wakes: self.wakes_on_traffic && none_serves,
            all,
            follow_hints: self.follow_hints,
            cluster: OnceCell::new(),
            local: OnceCell::new(),
        }
    }

    /// The backends on ejected nodes, unless no other would be left to serve.
    fn ejected(&self, all: &[(Backend, &Endpoint)]) -> Vec<Backend> {
        let Some(liveness) = self.liveness else { return Vec::new() };
        let mut ejected = Vec::new();
        let mut is_any_left = false;
        for (backend, endpoint) in all {
            if endpoint.condition == Condition::Unready {
                continue;
            }
            if endpoint.node.as_ref().is_some_and(|node| liveness.ejected.contains_key(node)) {
                ejected.push(*backend);
            } else {
                is_any_left = true;
            }
        }
        if is_any_left { ejected } else { Vec::new() }
    }

    /// The endpoints that are no candidates, because their slices lack the port or its number, or their
    /// network lacks them.
    pub fn unmatched(&self, port: &ServicePort, family: Family) -> Vec<(IpAddr, Omission)> {
        let describe = |name: &str, protocol| format!("{name:?} ({protocol})");
        let wanted = describe(&port.name, port.protocol);
        let mut unmatched = Vec::new();
        for slice in &self.slices {
            let in_family = slice.endpoints.iter().filter(|endpoint| family.has(endpoint.address));
            let matching = slice
                .ports
                .iter()
                .filter(|offered| offered.name == port.name && offered.protocol == port.protocol)
                .collect_vec();
            if matching.iter().any(|offered| offered.number.is_some()) {
                let off_network = in_family.filter(|endpoint| !self.is_on_network(endpoint));
                unmatched
                    .extend(off_network.map(|endpoint| (endpoint.address, Omission::OffNetwork)));
                continue;
            }
            let why = if matching.is_empty() {
                let offered = slice.ports.iter().map(|port| describe(&port.name, port.protocol));
                let offered = some_of(offered.pad_using(1, |_| "none".into()), MAX_PORTS_NAMED);
                Omission::NoSuchPort { wanted: wanted.clone(), offered }
            } else {
                Omission::NoPortNumber(wanted.clone())
            };
            unmatched.extend(in_family.map(|endpoint| (endpoint.address, why.clone())));
        }
        unmatched
    }

    /// Whether the Service's addresses are worth announcing: a client would be served, or would wake it.
    pub fn expects_clients(&self) -> bool {
        self.wakes_on_traffic || self.any_serves()
    }

    pub fn any_serves(&self) -> bool {
        let mut endpoints = self.slices.iter().flat_map(|slice| &slice.endpoints);
        endpoints.any(|endpoint| {
            endpoint.condition != Condition::Unready && self.is_on_network(endpoint)
        })
    }

    /// What a `healthCheckNodePort` reports. A dual-stack pod is one endpoint, though it is in a
    /// slice of each family.
    pub fn ready_on(&self, service: &Service, node: &str) -> usize {
        let in_family = |family| {
            let mut addresses = HashSet::new();
            for port in service.ports.iter() {
                for (_, endpoint) in self.candidates(port, family).all {
                    if endpoint.condition == Condition::Ready
                        && endpoint.node.as_deref() == Some(node)
                    {
                        addresses.insert(endpoint.address);
                    }
                }
            }
            addresses.len()
        };
        Family::BOTH.into_iter().map(in_family).max().unwrap_or(0)
    }

    /// The nodes to which outside traffic should be drawn, or `None` if any will do. They are
    /// those that serve every port that is served at all or, if there is none such, some port.
    /// A node with only terminating endpoints counts while no other has a ready one.
    pub fn entry_nodes(&self, service: &Service) -> Option<BTreeSet<&'a str>> {
        let is_asleep = self.wakes_on_traffic && !self.any_serves();
        if service.external_policy != TrafficPolicy::Local || is_asleep {
            return None;
        }
        let mut served_ports = 0;
        let mut ports_by_node = BTreeMap::<&str, usize>::new();
        let families = service.ingress_ips().map(Family::of).unique().collect_vec();
        for (port, &family) in service.ports.iter().cartesian_product(&families) {
            let local = self.candidates(port, family).local();
            let is_any_ready =
                local.by_node.values().any(|selection| selection.rule == Rule::LocalReady);
            for (&node, selection) in &local.by_node {
                if !is_any_ready || selection.rule == Rule::LocalReady {
                    *ports_by_node.entry(node).or_default() += 1;
                }
            }
            if !local.by_node.is_empty() {
                served_ports += 1;
            }
        }
        if ports_by_node.values().contains(&served_ports) {
            ports_by_node.retain(|_, ports| *ports == served_ports);
        }
        Some(ports_by_node.into_keys().collect())
    }
}

impl<'a> Candidates<'a> {
    /// What a node's pods and the node itself get, and what its gateway router's clients get.
    /// `is_forwarded` says that a cluster IP's row on the router is only for other frontends' clients.
    pub fn traffic(
        &self,
        service: &Service,
        kind: FrontendKind,
        is_forwarded: bool,
    ) -> [Traffic<'a>; 2] {
        let cluster = |clients| Traffic { clients, backend_set: self.cluster() };
        let local = |clients| Traffic { clients, backend_set: self.local() };
        let is_internal = kind.is_internal();
        let policy = if is_internal { service.internal_policy } else { service.external_policy };
        match policy {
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

    /// What a `Local` Service's outside clients get on the nodes without an endpoint, if they are not rejected.
    pub fn local_fallback(&self, service: &Service, outside: &Traffic) -> Option<Traffic<'a>> {
        if !service.has_local_fallback || outside.clients != Clients::Outside {
            return None;
        }
        Some(Traffic { clients: Clients::Fallback, backend_set: self.cluster() })
    }

    /// The Cluster set, which has the endpoints of all nodes, narrowed by their hints.
    fn cluster(&self) -> Rc<BackendSet<'a>> {
        let choose = || {
            let otherwise = self
                .select(self.fallback(), Condition::Ready)
                .or_else(|| self.select(Rule::Draining, Condition::Draining))
                .unwrap_or(self.none(Rule::NoEndpoint));
            let hinted = |rule, hints: Places| {
                if self.follow_hints && self.all_have(hints) {
                    select_by(self.not_ejected(Condition::Ready), hints, rule)
                } else {
                    BTreeMap::new()
                }
            };
            Rc::new(BackendSet {
                is_local: false,
                by_node: hinted(Rule::NodeHint, Endpoint::for_nodes),
                by_zone: hinted(Rule::ZoneHint, Endpoint::for_zones),
                otherwise: otherwise.into(),
            })
        };
        self.cluster.get_or_init(choose).clone()
    }

    /// The Local set, in which each node has its own ready endpoints or, failing those, its terminating ones.
    fn local(&self) -> Rc<BackendSet<'a>> {
        let choose = || {
            let node: Places = |endpoint| endpoint.node.as_slice();
            let mut by_node =
                select_by(self.having(Condition::Draining), node, Rule::LocalDraining);
            by_node.extend(select_by(self.having(Condition::Ready), node, Rule::LocalReady));
            let otherwise = self.none(Rule::NoLocalEndpoint).into();
            Rc::new(BackendSet { is_local: true, by_node, by_zone: BTreeMap::new(), otherwise })
        };
        self.local.get_or_init(choose).clone()
    }

    /// The reason why the nodes that follow no hint get all ready endpoints.
    pub fn fallback(&self) -> Rule {
        let unhinted = |endpoint: &Endpoint| {
            endpoint.for_zones().is_empty() && endpoint.for_nodes().is_empty()
        };
        if self.ready().all(unhinted) {
            return Rule::AllReady;
        }
        if !self.follow_hints {
            return Rule::HintsOff;
        }
        if self.all_have(Endpoint::for_zones) || self.all_have(Endpoint::for_nodes) {
            return Rule::NoHintHere;
        }
        let without_hints = self.ready().find(|endpoint| unhinted(endpoint));
        let without_zone = || self.ready().find(|endpoint| endpoint.for_zones().is_empty());
        match without_hints.or_else(without_zone) {
            Some(endpoint) => Rule::HintsIncomplete(endpoint.address),
            None => Rule::AllReady,
        }
    }

    /// The candidates that a selection does not have.
    pub fn left_out(&self, selection: &Selection) -> Vec<(Backend, Omission)> {
        let why = |backend, endpoint: &Endpoint| match (endpoint.condition, selection.rule) {
            (Condition::Unready, _) => Omission::Unready,
            (_, Rule::Unenforced) => Omission::Unenforced,
            (_, Rule::LocalDraining | Rule::NoLocalEndpoint)
            | (Condition::Ready, Rule::LocalReady) => Omission::Elsewhere,
            _ if self.is_ejected(backend) => Omission::Ejected,
            (Condition::Draining, _) => Omission::Terminating,
            (Condition::Ready, _) => Omission::Hinted,
        };
        let others = self
            .all
            .iter()
            .filter(|(backend, _)| selection.backends.binary_search(backend).is_err());
        others.map(|(backend, endpoint)| (*backend, why(backend, endpoint))).collect()
    }

    /// The selection of a node that has no backend, for this reason unless the Service is idled.
    fn none(&self, rule: Rule) -> Selection {
        Selection::none(if self.wakes { Rule::Idled } else { rule })
    }

    fn ready(&self) -> impl Iterator<Item = &'a Endpoint> {
        self.not_ejected(Condition::Ready).map(|(_, endpoint)| endpoint)
    }

    fn is_ejected(&self, backend: &Backend) -> bool {
        self.ejected.binary_search(backend).is_ok()
    }

    fn not_ejected(&self, condition: Condition) -> impl Iterator<Item = (Backend, &'a Endpoint)> {
        self.having(condition).filter(|(backend, _)| !self.is_ejected(backend))
    }

    fn having(&self, condition: Condition) -> impl Iterator<Item = (Backend, &'a Endpoint)> {
        self.all.iter().copied().filter(move |(_, endpoint)| endpoint.condition == condition)
    }

    fn all_have(&self, hints: Places) -> bool {
        self.ready().all(|endpoint| !hints(endpoint).is_empty())
    }

    fn select(&self, rule: Rule, condition: Condition) -> Option<Selection> {
        let backends = self.not_ejected(condition).map(|(backend, _)| backend).collect_vec();
        if backends.is_empty() {
            return None;
        }
        Some(Selection { rule, backends })
    }
}

/// A selection for each place that an endpoint names.
fn select_by<'a>(
    endpoints: impl Iterator<Item = (Backend, &'a Endpoint)>,
    places: Places,
    rule: Rule,
) -> BTreeMap<&'a str, Rc<Selection>> {
    let mut by_place = BTreeMap::<&str, Vec<_>>::new();
    for (backend, endpoint) in endpoints {
        for place in places(endpoint) {
            let backends = by_place.entry(place).or_default();
            // An endpoint's hints may name one place twice.
            if backends.last() != Some(&backend) {
                backends.push(backend);
            }
        }
    }
    let select = |(place, backends)| (place, Rc::new(Selection { rule, backends }));
    by_place.into_iter().map(select).collect()
}

/// Gives the nodes or the zones that an endpoint is meant for.
type Places = fn(&Endpoint) -> &[Text];

#[cfg(test)]
mod tests;
