//! Finds the endpoints that can serve each port of a Service, with their weights and their health.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use itertools::Itertools;

use super::api::{DEFAULT_WEIGHT, TrafficControls};
use super::backend::Backend;
use super::backends::{Candidate, Candidates, Omission, Rule};
use super::slots::{self, HashOf, Weighted};
use super::warning::Warning;
use crate::cluster::{
    Condition, Endpoint, EndpointSlice, Service, ServicePort, State, TrafficPolicy,
};
use crate::failover::api::Liveness;
use crate::ovnkube::Network;
use crate::settings::{FeatureGates, Settings};
use crate::util::Name;
use crate::util::net::{Family, Protocol};
use crate::util::ports::ANY_PORT;
use crate::util::text::some_of;

/// The most ports of a slice that an [`Omission::NoSuchPort`] lists.
const MAX_PORTS_NAMED: usize = 8;

/// The slices that serve a Service, by the ports that they offer.
pub struct Endpoints<'a> {
    /// The Services that have shares, or else only the Service itself.
    backings: Vec<Backing<'a>>,
    /// The Service's own controls. It has none if another proxy serves it.
    controls: Option<&'a TrafficControls>,
    hash: Option<HashOf>,
    follow_hints: bool,
    /// Whether the Service's proxy wakes it when a client comes while it has no endpoint.
    wakes_on_traffic: bool,
    /// The nodes' liveness, if some are ejected and the Service follows ejections.
    liveness: Option<&'a Liveness>,
    /// The Service's user-defined network. If there is one, only its addresses count.
    network: Option<&'a Network>,
    state: &'a State,
}

/// One Service whose endpoints serve.
struct Backing<'a> {
    weight: u16,
    slices: Vec<&'a EndpointSlice>,
    /// The numbered ports of all slices, sorted by their keys for a binary search.
    ports: Vec<OfferedPort<'a>>,
    /// The name that this Service gives each port number. A Service that serves itself needs none.
    port_names: HashMap<(Protocol, u16), &'a str>,
    controls: Option<&'a TrafficControls>,
}

/// One port of one slice.
struct OfferedPort<'a> {
    /// The name and the protocol, by which a slice knows a Service's port.
    key: (&'a str, Protocol),
    target: u16,
    slice: &'a EndpointSlice,
}

impl<'a> Backing<'a> {
    fn own(name: &Name, state: &'a State) -> Self {
        let slices = state.own_slices_of(name).collect_vec();
        let mut ports = Vec::new();
        for &slice in &slices {
            for port in slice.ports.iter() {
                let Some(target) = port.number else { continue };
                let key = (port.name.as_str(), port.protocol);
                ports.push(OfferedPort { key, target, slice });
            }
        }
        ports.sort_by_key(|offered| offered.key);
        let controls = state.controls_of(name);
        Self { weight: DEFAULT_WEIGHT, slices, ports, port_names: HashMap::new(), controls }
    }

    /// Returns `None` if there is no such Service.
    fn for_share(name: &Name, weight: u16, state: &'a State) -> Option<Self> {
        state.services.object(name)?;
        let ports = state.services.get(name).into_iter().flat_map(|service| &service.ports);
        let port_names = ports.map(|port| ((port.protocol, port.port), port.name.as_str()));
        Some(Self { weight, port_names: port_names.collect(), ..Self::own(name, state) })
    }

    /// The name in the slices for a port of the served Service. A port with the same number wins over one with the
    /// same name.
    fn name_for<'p>(&'p self, port: &'p ServicePort) -> &'p str {
        self.port_names.get(&(port.protocol, port.port)).copied().unwrap_or(&port.name)
    }

    /// The slices that offer a port, each with its target port. All offer [`ANY_PORT`].
    fn offering(&self, port: &ServicePort) -> Vec<(&'a EndpointSlice, u16)> {
        if port.port == ANY_PORT {
            return self.slices.iter().map(|&slice| (slice, ANY_PORT)).collect();
        }
        let key = (self.name_for(port), port.protocol);
        let first = self.ports.partition_point(|offered| offered.key < key);
        let matching = self.ports[first..].iter().take_while(|offered| offered.key == key);
        matching.map(|offered| (offered.slice, offered.target)).collect()
    }
}

impl<'a> Endpoints<'a> {
    pub fn new(name: &Name, service: &'a Service, state: &'a State, gates: FeatureGates) -> Self {
        let controls = service.controls();
        let mut backings = Vec::new();
        for share in &controls.shares {
            let named = Name::new(&name.namespace, &share.service);
            backings.extend(Backing::for_share(&named, share.weight, state));
        }
        if controls.shares.is_empty() {
            backings.push(Backing::own(name, state));
        }
        let follow_hints = gates.service_traffic_distribution
            || (gates.topology_aware_hints && service.asks_for_hints);
        let ejects = service.follows_ejections == Some(true) && !state.liveness.ejected.is_empty();
        Self {
            backings,
            controls: Some(controls),
            hash: slots::consistent_hash(service),
            follow_hints,
            wakes_on_traffic: service.idling.wakes_on_traffic(),
            liveness: if ejects { Some(&state.liveness) } else { None },
            network: state.networks.known(name),
            state,
        }
    }

    /// The endpoints as the Service's own proxy has them. ovnkube, unlike the agent, serves those that are outside a
    /// user-defined network, wakes an idled Service only at its cluster IP, and knows no traffic controls.
    pub fn as_served(
        name: &Name,
        service: &'a Service,
        state: &'a State,
        settings: &Settings,
    ) -> Self {
        let mut endpoints = Self::new(name, service, state, settings.gates);
        if !service.proxy.is_agent(settings.services) {
            endpoints.network = None;
            endpoints.wakes_on_traffic = false;
            endpoints.controls = None;
            endpoints.backings = vec![Backing::own(name, state)];
        }
        endpoints
    }

    fn all(&self) -> impl Iterator<Item = &'a Endpoint> {
        let slices = self.backings.iter().flat_map(|backing| &backing.slices);
        slices.flat_map(|&slice| &slice.endpoints)
    }

    /// A network's subnet may overlap the nodes', and their addresses are never its own.
    fn is_on_network(&self, &Endpoint { address, .. }: &Endpoint) -> bool {
        let Some(network) = self.network else { return true };
        network.contains(address) && self.state.node_at(address).is_none()
    }

    pub fn off_network(&self) -> impl Iterator<Item = IpAddr> {
        self.all().filter(|endpoint| !self.is_on_network(endpoint)).map(|endpoint| endpoint.address)
    }

    /// Why an endpoint cannot serve a port that its slice offers.
    fn obstacle(&self, endpoint: &Endpoint, port: &ServicePort) -> Option<Omission> {
        if !self.is_on_network(endpoint) {
            return Some(Omission::OffNetwork);
        }
        // A range that led to a node would publish the node's own ports, such as the kubelet's.
        if port.port == ANY_PORT && self.state.node_at(endpoint.address).is_some() {
            return Some(Omission::NodeAddress);
        }
        None
    }

    /// The endpoints that can serve one port of the Service in one family.
    pub fn candidates(&self, port: &ServicePort, family: Family) -> Candidates<'a> {
        let mut all = Vec::new();
        for (share, backing) in self.backings.iter().enumerate() {
            for (slice, target) in backing.offering(port) {
                let weight = self.weight_of(slice, backing);
                for endpoint in &slice.endpoints {
                    if !family.has(endpoint.address) || self.obstacle(endpoint, port).is_some() {
                        continue;
                    }
                    let backend = Backend { address: endpoint.address, port: target };
                    all.push(Candidate {
                        weighted: Weighted { backend, share, share_weight: backing.weight, weight },
                        endpoint,
                        is_failing: self.is_failing(endpoint, backing),
                        is_ejected: self.is_ejected(endpoint),
                    });
                }
            }
        }
        Candidates::new(all, self.follow_hints, self.hash, self.wakes_on_traffic)
    }

    fn weight_of(&self, slice: &EndpointSlice, backing: &Backing) -> u16 {
        let (Some(weight), Some(own)) = (&slice.weight, self.controls) else {
            return DEFAULT_WEIGHT;
        };
        // The last valid weight is recorded on the slice's own Service.
        weight.in_force(&backing.controls.unwrap_or(own).recorded).unwrap_or(DEFAULT_WEIGHT)
    }

    /// Whether an endpoint fails the check of the served Service, or that of the Service whose endpoint it is.
    fn is_failing(&self, endpoint: &Endpoint, backing: &Backing) -> bool {
        let Some(own) = self.controls else { return false };
        own.is_failing(endpoint.address)
            || backing.controls.is_some_and(|controls| controls.is_failing(endpoint.address))
    }

    fn is_ejected(&self, endpoint: &Endpoint) -> bool {
        let (Some(liveness), Some(node)) = (self.liveness, &endpoint.node) else { return false };
        liveness.ejected.contains_key(node)
    }

    /// The warnings for the slices whose weights cannot be read.
    pub fn invalid_weights(&self) -> impl Iterator<Item = Warning> {
        let slices = self.backings.iter().flat_map(|backing| &backing.slices);
        let errors = slices.filter_map(|slice| slice.weight.as_ref()?.value.as_ref().err());
        errors.cloned().map(Warning::InvalidControl)
    }

    /// The endpoints that are no candidates, because their slices lack the port or its number, or because of their
    /// addresses.
    pub fn unmatched(&self, port: &ServicePort, family: Family) -> Vec<(IpAddr, Omission)> {
        let mut unmatched = Vec::new();
        for backing in &self.backings {
            for slice in &backing.slices {
                let missing_port = missing_port(slice, backing.name_for(port), port);
                for endpoint in
                    slice.endpoints.iter().filter(|endpoint| family.has(endpoint.address))
                {
                    if let Some(why) =
                        missing_port.clone().or_else(|| self.obstacle(endpoint, port))
                    {
                        unmatched.push((endpoint.address, why));
                    }
                }
            }
        }
        unmatched
    }

    /// Whether the Service's addresses are worth announcing: a client would be served, or would wake it.
    pub fn expects_clients(&self) -> bool {
        self.wakes_on_traffic || self.any_serves()
    }

    pub fn any_serves(&self) -> bool {
        self.all().any(|endpoint| {
            endpoint.condition != Condition::Unready && self.is_on_network(endpoint)
        })
    }

    /// The addresses of the ready endpoints on a node, which a `healthCheckNodePort` reports.
    pub fn ready_on(&self, service: &Service, node: &str) -> BTreeSet<IpAddr> {
        let mut addresses = BTreeSet::new();
        for (port, family) in service.ports.iter().cartesian_product(Family::BOTH) {
            for candidate in self.candidates(port, family).all {
                let endpoint = candidate.endpoint;
                if candidate.condition() == Condition::Ready
                    && endpoint.node.as_deref() == Some(node)
                {
                    addresses.insert(endpoint.address);
                }
            }
        }
        addresses
    }

    /// The nodes to which outside traffic should be drawn, or `None` if any will do. They are
    /// those that serve every port that is served at all or, if there is none such, some port.
    /// A node with only terminating endpoints counts while no other has a ready one.
    pub fn entry_nodes(&self, service: &Service) -> Option<BTreeSet<&'a str>> {
        self.nodes_serving_ports(service, |rule, is_any_ready| {
            !is_any_ready || rule == Rule::LocalReady
        })
    }

    /// The [entry nodes](Self::entry_nodes), and those that still serve from terminating endpoints.
    pub fn serving_nodes(&self, service: &Service) -> Option<BTreeSet<&'a str>> {
        self.nodes_serving_ports(service, |_, _| true)
    }

    /// `counts` is given a node's rule for a port, and whether any node has a ready endpoint for that port.
    fn nodes_serving_ports(
        &self,
        service: &Service,
        counts: impl Fn(Rule, bool) -> bool,
    ) -> Option<BTreeSet<&'a str>> {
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
                if counts(selection.rule, is_any_ready) {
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

/// Why a slice does not offer a port that it should know by `name`.
fn missing_port(slice: &EndpointSlice, name: &str, port: &ServicePort) -> Option<Omission> {
    let matching = slice
        .ports
        .iter()
        .filter(|offered| offered.name == name && offered.protocol == port.protocol);
    let matching = matching.collect_vec();
    if port.port == ANY_PORT || matching.iter().any(|offered| offered.number.is_some()) {
        return None;
    }
    let describe = |name: &str, protocol| format!("{name:?} ({protocol})");
    let wanted = describe(name, port.protocol);
    if !matching.is_empty() {
        return Some(Omission::NoPortNumber(wanted));
    }
    let offered = slice.ports.iter().map(|port| describe(&port.name, port.protocol));
    let offered = some_of(offered.pad_using(1, |_| "none".into()), MAX_PORTS_NAMED);
    Some(Omission::NoSuchPort { wanted, offered })
}
