//! Kubernetes' rules for which endpoints each client gets on each node.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::net::{Family, Protocol};
use crate::base::settings::{FeatureGates, Settings};
use crate::base::text::some_of;
use crate::base::{Name, Text};
use crate::k8s::{
    Condition, Endpoint, EndpointSlice, FrontendKind, Liveness, Network, Service, ServicePort,
    State, TrafficPolicy,
};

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
}

#[derive(Debug, Clone, PartialEq)]
pub struct Selection {
    pub rule: Rule,
    pub backends: Vec<SocketAddr>,
}

/// The backends on every node.
#[derive(Debug)]
pub struct Choice<'a> {
    /// Whether each node has only its own endpoints.
    pub is_local: bool,
    pub by_node: BTreeMap<&'a str, Rc<Selection>>,
    /// For the nodes that are not in `by_node`.
    pub by_zone: BTreeMap<&'a str, Rc<Selection>>,
    pub otherwise: Rc<Selection>,
}

/// What one kind of client gets.
#[derive(Debug, Clone)]
pub struct Traffic<'a> {
    pub clients: Clients,
    pub choice: Rc<Choice<'a>>,
}

/// A Service's slices, by the ports that they offer.
pub struct Endpoints<'a> {
    slices: Vec<&'a EndpointSlice>,
    /// In the order of the names and protocols.
    ports: Vec<((&'a str, Protocol), u16, &'a EndpointSlice)>,
    follow_hints: bool,
    /// Present if some nodes are ejected, and the Service follows that.
    liveness: Option<&'a Liveness>,
    /// If it is on a user-defined network, only addresses of that count.
    network: Option<&'a Network>,
    state: &'a State,
}

/// The endpoints of one port in one family, each once and in its best condition.
#[derive(Debug)]
pub struct Candidates<'a> {
    all: Vec<(SocketAddr, &'a Endpoint)>,
    /// Those that the Cluster set leaves out because their nodes are ejected, in order. A node's
    /// Local set keeps them, having no others.
    ejected: Vec<SocketAddr>,
    follow_hints: bool,
    cluster: OnceCell<Rc<Choice<'a>>>,
    local: OnceCell<Rc<Choice<'a>>>,
}

impl Selection {
    pub fn none(rule: Rule) -> Self {
        Self { rule, backends: Vec::new() }
    }

    /// The backends that are pods, and those on the host network of the node with these addresses.
    pub fn pods_and_hosts(&self, node_addresses: &[IpAddr]) -> (Vec<SocketAddr>, Vec<SocketAddr>) {
        self.backends.iter().partition(|backend| !node_addresses.contains(&backend.ip()))
    }
}

impl Choice<'_> {
    pub fn at(&self, node: &str, zone: Option<&str>) -> &Selection {
        self.by_node.get(node).or_else(|| self.by_zone.get(zone?)).unwrap_or(&self.otherwise)
    }
}

impl<'a> Endpoints<'a> {
    pub fn new(name: &Name, service: &Service, state: &'a State, gates: FeatureGates) -> Self {
        let slices = state.slices_of(name).collect_vec();
        let offered = |&slice: &&'a EndpointSlice| {
            slice.ports.iter().map(move |it| ((it.name.as_str(), it.protocol), it.port, slice))
        };
        let mut ports = slices.iter().flat_map(offered).collect_vec();
        ports.sort_by_key(|(key, ..)| *key);
        let follow_hints = gates.service_traffic_distribution
            || (gates.topology_aware_hints && service.asks_for_hints);
        let ejects = service.follows_ejections == Some(true) && !state.liveness.ejected.is_empty();
        let (liveness, network) = (ejects.then_some(&state.liveness), state.networks.known(name));
        Self { slices, ports, follow_hints, liveness, network, state }
    }

    /// The endpoints as the Service's own proxy has them. ovnkube, unlike the agent, serves those that
    /// are outside a user-defined network.
    pub fn as_served(
        name: &Name,
        service: &Service,
        state: &'a State,
        settings: &Settings,
    ) -> Self {
        let mut endpoints = Self::new(name, service, state, settings.gates);
        if !service.proxy.is_agent(settings.services) {
            endpoints.network = None;
        }
        endpoints
    }

    /// A network's subnet may overlap the nodes', and their addresses are never its own.
    fn is_on_network(&self, &Endpoint { address, .. }: &Endpoint) -> bool {
        self.network.is_none_or(|it| it.contains(address) && self.state.node_at(address).is_none())
    }

    pub fn off_network(&self) -> impl Iterator<Item = IpAddr> {
        let endpoints = self.slices.iter().flat_map(|slice| &slice.endpoints);
        endpoints.filter(|it| !self.is_on_network(it)).map(|it| it.address)
    }

    /// A slice knows a Service's port by its name and protocol.
    pub fn candidates(&self, port: &ServicePort, family: Family) -> Candidates<'a> {
        let key = (port.name.as_str(), port.protocol);
        let from = &self.ports[self.ports.partition_point(|(other, ..)| *other < key)..];
        let mut all = Vec::new();
        for &(_, target, slice) in from.iter().take_while(|(other, ..)| *other == key) {
            let endpoints = slice
                .endpoints
                .iter()
                .filter(|it| family.has(it.address) && self.is_on_network(it));
            all.extend(endpoints.map(|it| (SocketAddr::new(it.address, target), it)));
        }
        all.sort_unstable();
        all.dedup_by_key(|(socket, _)| *socket);
        let (cluster, local) = Default::default();
        Candidates {
            ejected: self.ejected(&all),
            all,
            follow_hints: self.follow_hints,
            cluster,
            local,
        }
    }

    /// Those on ejected nodes, unless no other would be left to serve.
    fn ejected(&self, all: &[(SocketAddr, &Endpoint)]) -> Vec<SocketAddr> {
        let Some(liveness) = self.liveness else { return Vec::new() };
        let serving = all.iter().filter(|(_, endpoint)| endpoint.condition != Condition::Unready);
        let (ejected, left): (Vec<&(_, _)>, _) = serving.partition(|(_, it)| {
            it.node.as_ref().is_some_and(|node| liveness.ejected.contains_key(node))
        });
        ejected.into_iter().filter(|_| !left.is_empty()).map(|&(socket, _)| socket).collect()
    }

    /// The endpoints that are no candidates, because their slices lack the port or their network lacks them.
    pub fn unmatched(&self, port: &ServicePort, family: Family) -> Vec<(IpAddr, Omission)> {
        let describe = |name: &str, protocol| format!("{name:?} ({protocol})");
        let (wanted, mut unmatched) = (describe(&port.name, port.protocol), Vec::new());
        for slice in &self.slices {
            if slice.ports.iter().any(|it| it.name == port.name && it.protocol == port.protocol) {
                let strangers = slice
                    .endpoints
                    .iter()
                    .filter(|it| family.has(it.address) && !self.is_on_network(it));
                unmatched.extend(strangers.map(|it| (it.address, Omission::OffNetwork)));
                continue;
            }
            let offered = slice.ports.iter().map(|port| describe(&port.name, port.protocol));
            let offered = some_of(offered.pad_using(1, |_| "none".into()), 8);
            let why = Omission::NoSuchPort { wanted: wanted.clone(), offered };
            let addresses = slice.endpoints.iter().map(|endpoint| endpoint.address);
            unmatched.extend(addresses.filter(|&it| family.has(it)).map(|it| (it, why.clone())));
        }
        unmatched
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
            let of_port = |port| self.candidates(port, family).all;
            let here = (service.ports.iter().flat_map(of_port).map(|(_, endpoint)| endpoint))
                .filter(|it| it.condition == Condition::Ready && it.node.as_deref() == Some(node));
            here.map(|endpoint| endpoint.address).unique().count()
        };
        Family::BOTH.into_iter().map(in_family).max().unwrap_or(0)
    }

    /// The nodes to which outside traffic should be drawn, or nothing if any will do. They are
    /// those that serve every port that is served at all or, if there is none such, some port.
    /// A node with only terminating endpoints counts while no other has a ready one.
    pub fn entry_nodes(&self, service: &Service) -> Option<BTreeSet<&'a str>> {
        if service.external_policy != TrafficPolicy::Local {
            return None;
        }
        let (mut served, mut ports_by_node) = (0, BTreeMap::<&str, usize>::new());
        let families = service.ingress_ips().map(Family::of).unique().collect_vec();
        for (port, &family) in service.ports.iter().cartesian_product(&families) {
            let local = self.candidates(port, family).local();
            let is_any_ready = local.by_node.values().any(|it| it.rule == Rule::LocalReady);
            let best =
                local.by_node.iter().filter(|(_, it)| !is_any_ready || it.rule == Rule::LocalReady);
            best.for_each(|(node, _)| *ports_by_node.entry(node).or_default() += 1);
            served += usize::from(!local.by_node.is_empty());
        }
        if ports_by_node.values().contains(&served) {
            ports_by_node.retain(|_, ports| *ports == served);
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
        let cluster = |clients| Traffic { clients, choice: self.cluster() };
        let local = |clients| Traffic { clients, choice: self.local() };
        let is_internal = kind == FrontendKind::ClusterIp;
        match if is_internal { service.internal_policy } else { service.external_policy } {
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

    /// The Cluster set.
    fn cluster(&self) -> Rc<Choice<'a>> {
        let choose = || {
            let otherwise = (self.select(self.fallback(), Condition::Ready))
                .or_else(|| self.select(Rule::Draining, Condition::Draining))
                .unwrap_or(Selection::none(Rule::NoEndpoint));
            let hinted = |rule, hints: Places| match self.follow_hints && self.all_have(hints) {
                true => select_by(self.living(Condition::Ready), hints, rule),
                false => BTreeMap::new(),
            };
            Rc::new(Choice {
                is_local: false,
                by_node: hinted(Rule::NodeHint, Endpoint::for_nodes),
                by_zone: hinted(Rule::ZoneHint, Endpoint::for_zones),
                otherwise: otherwise.into(),
            })
        };
        self.cluster.get_or_init(choose).clone()
    }

    /// The Local set.
    fn local(&self) -> Rc<Choice<'a>> {
        let choose = || {
            let node: Places = |endpoint| endpoint.node.as_slice();
            let mut by_node =
                select_by(self.having(Condition::Draining), node, Rule::LocalDraining);
            by_node.extend(select_by(self.having(Condition::Ready), node, Rule::LocalReady));
            let otherwise = Selection::none(Rule::NoLocalEndpoint).into();
            Rc::new(Choice { is_local: true, by_node, by_zone: BTreeMap::new(), otherwise })
        };
        self.local.get_or_init(choose).clone()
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
        let why = |socket, endpoint: &Endpoint| match (endpoint.condition, selection.rule) {
            (Condition::Unready, _) => Omission::Unready,
            (_, Rule::Unenforced) => Omission::Unenforced,
            (_, Rule::LocalDraining | Rule::NoLocalEndpoint)
            | (Condition::Ready, Rule::LocalReady) => Omission::Elsewhere,
            _ if self.is_ejected(socket) => Omission::Ejected,
            (Condition::Draining, _) => Omission::Terminating,
            (Condition::Ready, _) => Omission::Hinted,
        };
        let others =
            self.all.iter().filter(|(socket, _)| selection.backends.binary_search(socket).is_err());
        others.map(|(socket, endpoint)| (*socket, why(socket, endpoint))).collect()
    }

    fn ready(&self) -> impl Iterator<Item = &'a Endpoint> {
        self.living(Condition::Ready).map(|(_, endpoint)| endpoint)
    }

    fn is_ejected(&self, socket: &SocketAddr) -> bool {
        self.ejected.binary_search(socket).is_ok()
    }

    fn living(&self, condition: Condition) -> impl Iterator<Item = (SocketAddr, &'a Endpoint)> {
        self.having(condition).filter(|(socket, _)| !self.is_ejected(socket))
    }

    fn having(&self, condition: Condition) -> impl Iterator<Item = (SocketAddr, &'a Endpoint)> {
        self.all.iter().copied().filter(move |(_, endpoint)| endpoint.condition == condition)
    }

    fn all_have(&self, hints: Places) -> bool {
        self.ready().all(|endpoint| !hints(endpoint).is_empty())
    }

    fn select(&self, rule: Rule, condition: Condition) -> Option<Selection> {
        let backends = self.living(condition).map(|(socket, _)| socket).collect_vec();
        (!backends.is_empty()).then_some(Selection { rule, backends })
    }
}

/// A selection for each place that an endpoint names.
fn select_by<'a>(
    endpoints: impl Iterator<Item = (SocketAddr, &'a Endpoint)>,
    places: Places,
    rule: Rule,
) -> BTreeMap<&'a str, Rc<Selection>> {
    let mut by_place = BTreeMap::<&str, Vec<_>>::new();
    for (socket, endpoint) in endpoints {
        for place in places(endpoint) {
            let backends = by_place.entry(place).or_default();
            backends.extend((backends.last() != Some(&socket)).then_some(socket));
        }
    }
    let select = |(place, backends)| (place, Rc::new(Selection { rule, backends }));
    by_place.into_iter().map(select).collect()
}

/// Some nodes or zones of an endpoint.
type Places = fn(&Endpoint) -> &[Text];

#[cfg(test)]
mod tests;
