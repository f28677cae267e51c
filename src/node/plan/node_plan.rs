//! What one node's kernel must do, kept up to date one Service at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use ipnet::IpNet;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use super::frontends::{Forwarding, HostFrontend, HostFrontends, NetworkId};
use super::keyed::{Before, Keyed};
use crate::cluster::{Changed, Node, Service, State};
use crate::egress::{self, EgressServices, Exempt, Hosted, HostedPod};
use crate::handover::api::Phase;
use crate::node::hand_back::Successor;
use crate::node::health::HealthCheck;
use crate::ovnkube::GatewayMode;
use crate::services::hand_over::is_ovnkubes;
use crate::services::{
    self, Inputs, Model, Resolved, StillAsked, allowed_sources, restricted_for_other_proxy,
};
use crate::settings::Settings;
use crate::topology::stored::steering_port;
use crate::util::net::{Destination, Family, Protocol};
use crate::util::ports::ANY_PORT;
use crate::util::{Name, RangesId, Text};

/// Owns the frontends that redirect health ports. No Service has an empty name.
static HEALTH_DETOURS: Name = Name { namespace: Text::const_new(""), name: Text::const_new("") };

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct NodePlan {
    pub name: Text,
    /// The Node as it was last seen well-formed.
    pub node: Node,
    pub frontends: Keyed<Destination, HostFrontend>,
    /// The lists of source ranges that the frontends name.
    pub source_ranges: Keyed<RangesId, Rc<[IpNet]>>,
    /// The restricted addresses that ovnkube's rules would let anyone reach if ours were gone.
    #[serde(rename = "guarded_addresses")]
    pub xfrm_addresses: Keyed<IpAddr, ()>,
    /// The addresses from the agent's pools, whoever serves them.
    #[serde(default)]
    pub pool_addresses: Keyed<IpAddr, ()>,
    /// The addresses that have a frontend for port ranges.
    #[serde(default)]
    pub ranged_addresses: Keyed<IpAddr, ()>,
    /// The user-defined networks that the frontends are on, each by its number and with its prefix.
    pub networks: Keyed<u16, Text>,
    /// The Services that keep their rules until ovnkube-node has its own.
    #[serde(skip)]
    pub handed_back: BTreeMap<Name, Successor>,
    pub health_ports: Keyed<u16, HealthCheck>,
    /// The subnets are present only if egress services are served.
    pub subnets: Option<Subnets>,
    pub egress_pods: Keyed<IpAddr, HostedPod>,
    /// The lists of excepted destinations that those pods name.
    #[serde(default)]
    pub egress_exceptions: Keyed<RangesId, Rc<[IpNet]>>,
    /// The addresses that the egress pods leave with.
    pub egress_sources: Keyed<IpAddr, ()>,
    /// The ports at the egress sources that the gateway bridge leads to a load balancer, and not to the host.
    pub egress_ports: Keyed<Destination, ()>,
    /// The sources that need an `ip rule`, each with the number of its routing table.
    pub ip_rules: Keyed<(IpAddr, u32), ()>,
    #[serde(skip)]
    egress: EgressServices,
    #[serde(skip)]
    has_new_subnets: bool,
    #[serde(skip)]
    has_new_node: bool,
}

/// What the egress rules know of the cluster.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Subnets {
    pub pods: Vec<IpNet>,
    pub own_pods: Vec<IpNet>,
    /// Destinations within the cluster.
    pub internal: Vec<IpNet>,
    /// The pods that leave through the host whether or not they are rerouted.
    pub passing: Vec<IpNet>,
}

/// What the rules have to catch up with.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub frontends: Before<Destination, HostFrontend>,
    pub pool_addresses: Before<IpAddr, ()>,
    pub egress_pods: Before<IpAddr, HostedPod>,
    pub egress_sources: Before<IpAddr, ()>,
    pub egress_ports: Before<Destination, ()>,
    pub subnets: bool,
    pub xfrm_addresses: bool,
    pub ip_rules: bool,
}

impl NodePlan {
    /// Plans every Service. The `saved` plan gives what a restart could not work out again: the rules of frozen
    /// Services, and which Services ovnkube is yet to take back.
    pub fn new(name: &str, node: &Node, saved: Option<Self>, inputs: Inputs) -> Self {
        let Inputs { state, settings, .. } = inputs;
        let mut plan = Self {
            name: name.into(),
            node: node.clone(),
            egress: EgressServices::new(state, settings),
            has_new_node: true,
            ..saved.unwrap_or_default()
        };
        let saved: BTreeSet<_> = chain!(
            plan.frontends.services(),
            plan.health_ports.services(),
            plan.pool_addresses.services()
        )
        .cloned()
        .collect();
        let gone = saved.iter().filter(|name| state.services.object(name).is_none());
        for name in chain(state.services.names(), gone).filter(|name| !name.namespace.is_empty()) {
            // The label stands in for a saved plan that is missing.
            let phase = state.services.get(name).and_then(|service| service.hand_over.phase);
            let may_have_rules = plan.has_rules(name) || phase == Some(Phase::Returning);
            plan.program(name, may_have_rules, inputs);
        }
        let hosted: BTreeSet<_> =
            chain(plan.egress_pods.services(), plan.ip_rules.services()).cloned().collect();
        for name in chain(state.egress_names(), &hosted) {
            plan.update_egress(name, inputs);
        }
        plan.update_subnets(inputs);
        plan
    }

    pub fn update(&mut self, changed: &Changed, inputs: Inputs) {
        let Inputs { state, settings, .. } = inputs;
        let with_other_egress = self.egress.update(changed, state, settings);
        if changed.nodes
            && let Some(node) = state.node(&self.name)
            && !gives_same_rules(node, &self.node)
        {
            self.node = node.clone();
            self.has_new_node = true;
            let gone = changed.services.iter().filter(|name| state.services.object(name).is_none());
            for name in chain(state.services.names(), gone) {
                self.update_service(name, inputs);
            }
        } else {
            // The path of a Service's port ranges depends on its egress.
            let has_ranges =
                |name: &&Name| state.services.get(name).is_some_and(Service::has_port_ranges);
            for name in chain(changed.dirty_services(), with_other_egress.iter().filter(has_ranges))
            {
                self.update_service(name, inputs);
            }
            // Whether the host may pick a backend depends on the other nodes' subnets.
            if changed.nodes {
                for name in state.controlled() {
                    self.update_service(name, inputs);
                }
            }
        }
        let with_other_ports = self.egress_with_changed_ports(changed, state);
        for name in &with_other_egress {
            self.update_egress(name, inputs);
        }
        if changed.unknown_claims {
            // A Service that was malformed has no egress model, so the resolver would not report its end.
            for name in changed.services.iter() {
                self.update_egress(name, inputs);
            }
        }
        for name in &with_other_ports {
            self.update_egress(name, inputs);
        }
        if changed.nodes {
            self.update_subnets(inputs);
        }
    }

    pub fn take_changes(&mut self) -> Changes {
        // A list has a digest for its key, so the frontends and the pods change with it.
        self.source_ranges.take_changes();
        self.egress_exceptions.take_changes();
        self.ranged_addresses.take_changes();
        let rules_by_source = self.ip_rules.take_changes();
        let rules_by_mark = self.networks.take_changes();
        Changes {
            frontends: self.frontends.take_changes(),
            pool_addresses: self.pool_addresses.take_changes(),
            egress_pods: self.egress_pods.take_changes(),
            egress_sources: self.egress_sources.take_changes(),
            egress_ports: self.egress_ports.take_changes(),
            subnets: std::mem::take(&mut self.has_new_subnets),
            xfrm_addresses: !self.xfrm_addresses.take_changes().is_empty(),
            ip_rules: std::mem::take(&mut self.has_new_node)
                || !rules_by_source.is_empty()
                || !rules_by_mark.is_empty(),
        }
    }

    /// The name in NB of each network's steering port. Only shared gateway mode has these ports.
    pub fn steering_ports(&self) -> BTreeMap<NetworkId, Text> {
        let mut ports = BTreeMap::new();
        if self.node.gateway_mode() != Some(GatewayMode::Shared) {
            return ports;
        }
        ports.insert(None, steering_port("", &self.name));
        for (id, prefix) in self.networks.iter() {
            ports.insert(Some(id), steering_port(prefix.as_str(), &self.name));
        }
        ports
    }

    /// The user-defined networks to which the host routes IPv6 by their marks.
    pub fn ipv6_networks(&self) -> impl Iterator<Item = u16> {
        let is_routed = self.node.gateway_mode() == Some(GatewayMode::Local)
            && self.node.addresses.iter().any(IpAddr::is_ipv6);
        let networks = if is_routed { Some(self.networks.iter()) } else { None };
        networks.into_iter().flatten().map(|(id, _)| id)
    }

    /// The frontends with this address.
    pub fn at(&self, address: IpAddr) -> impl Iterator<Item = (Destination, &HostFrontend)> {
        let first = Destination { socket: SocketAddr::new(address, 0), protocol: Protocol::Tcp };
        self.frontends.range(first..).take_while(move |(key, _)| key.socket.ip() == address)
    }

    /// The frontend whose port ranges have this destination.
    pub fn ranges_with(
        &self,
        Destination { socket, protocol }: Destination,
    ) -> Option<&HostFrontend> {
        let without_port =
            self.at(socket.ip()).take_while(|(key, _)| key.socket.port() == ANY_PORT);
        without_port
            .map(|(_, frontend)| frontend)
            .find(|frontend| frontend.port_ranges.contains(protocol, socket.port()))
    }

    /// Whether any port of this address is steered to this network.
    pub fn steers(&self, address: IpAddr, network: NetworkId) -> bool {
        self.at(address)
            .any(|(_, frontend)| frontend.steered_shares > 0 && frontend.network == network)
    }

    /// Whether the node has rules that serve a Service. Those that only enforce its source ranges do not count.
    pub fn has_rules(&self, name: &Name) -> bool {
        let first = self.frontends.entries_of(name).next();
        first.is_some_and(|(_, frontend)| !frontend.only_filters())
            || !self.health_ports.keys_of(name).is_empty()
    }

    /// Stops serving a Service. Its source ranges stay enforced if its address is from the agent's pools.
    pub fn release(&mut self, name: &Name, state: &State, settings: &Settings) {
        self.handed_back.remove(name);
        let restricted = restricted_for_other_proxy(name, state, settings);
        self.set_frontends(name, HostFrontends::filtering(restricted));
        self.networks.set(name, []);
        self.health_ports.set(name, []);
    }

    pub(super) fn set_frontends(&mut self, name: &Name, on_host: HostFrontends) {
        let ranged =
            on_host.frontends.iter().filter(|(_, frontend)| !frontend.port_ranges.is_empty());
        self.ranged_addresses.set(name, ranged.map(|(key, _)| (key.socket.ip(), ())));
        self.frontends.set(name, on_host.frontends);
        self.source_ranges.set(name, on_host.source_ranges);
    }

    /// Redirects health ports on the node's addresses. Each pair is a health port and the port of its detour.
    pub fn set_health_detours(&mut self, detours: impl Iterator<Item = (u16, u16)>) {
        let frontends =
            detours.cartesian_product(&self.node.addresses).map(|((port, detour), &ip)| {
                let forwarding = Forwarding::Kept(vec![SocketAddr::new(ip, detour)]);
                let frontend = HostFrontend {
                    from_outside: forwarding.clone(),
                    from_host: forwarding,
                    ..HostFrontend::default()
                };
                let socket = SocketAddr::new(ip, port);
                (Destination { socket, protocol: Protocol::Tcp }, frontend)
            });
        self.frontends.set(&HEALTH_DETOURS, frontends);
    }

    fn update_service(&mut self, name: &Name, inputs: Inputs) {
        self.program(name, self.has_rules(name), inputs);
    }

    /// A Service that `had_rules` and is ovnkube's again is served as before, until it is released.
    fn program(&mut self, name: &Name, had_rules: bool, inputs: Inputs) {
        let Inputs { state, settings, .. } = inputs;
        if !state.has_unknown_claims(name) {
            self.update_freed_ports(name, state);
            let holder = state.services.get(name).filter(|service| service.is_assigned());
            let granted = holder.into_iter().flat_map(Service::ingress_ips);
            self.pool_addresses.set(name, granted.map(|address| (address, ())));
            let restricted = match state.services.get(name) {
                Some(service) => addresses_needing_xfrm(service, settings),
                None => Vec::new(),
            };
            self.xfrm_addresses.set(name, restricted.into_iter().map(|address| (address, ())));
        }
        let is_returning = had_rules && is_ovnkubes(name, state, settings);
        let resolve = if is_returning { services::resolve_as_ours } else { services::resolve };
        match resolve(name, inputs) {
            Resolved::Absent(_) => {
                self.release(name, state, settings);
                return;
            }
            Resolved::Served(model) => self.serve(&model, inputs),
            Resolved::Frozen(_) => {
                let Some(asked) = StillAsked::new(name, inputs) else { return };
                self.keep_while_frozen(name, &asked);
            }
        }
        self.handed_back.remove(name);
        if let Some(service) = state.services.get(name)
            && is_returning
            && self.has_rules(name)
        {
            self.handed_back.insert(name.clone(), self.successor(name, service));
        }
    }

    fn keep_while_frozen(&mut self, name: &Name, asked: &StillAsked) {
        let mut health = None;
        if let Some((port, check)) = self.health_ports.entries_of(name).next()
            && asked.health_check_node_port() == Some(port)
        {
            let mut check = check.clone();
            check
                .addresses
                .retain(|&address| asked.backend(address, &self.node.masquerade_subnets));
            health = Some((port, check));
        }
        self.health_ports.set(name, health);
        let ranges = self.source_ranges.entries_of(name).map(|(id, list)| (id, list.clone()));
        let present = self.frontends.entries_of(name);
        let kept = HostFrontends::while_frozen(present, ranges.collect(), asked, &self.node);
        self.set_frontends(name, kept);
    }

    fn serve(&mut self, model: &Model, inputs: Inputs) {
        let Inputs { state, settings, .. } = inputs;
        let name = model.name;
        let is_moving = state
            .services
            .get(name)
            .is_some_and(|service| is_moving_or_ovnkubes(service, settings));
        let health = model.health_check(&self.name).map(|(port, addresses)| {
            (port, HealthCheck { service: name.clone(), addresses, is_ovnkubes_port: is_moving })
        });
        self.health_ports.set(name, health);
        let egress = match self.egress.resolve(name, state) {
            egress::Resolved::Served(egress) => Some(egress),
            egress::Resolved::Absent | egress::Resolved::Frozen(_) => None,
        };
        let on_host = HostFrontends::serving(model, egress, &self.name, &self.node);
        if !on_host.frontends.is_empty()
            && let Some(network) = model.network
            && let Some(id) = network.id
        {
            self.networks.set(name, [(id, network.prefix())]);
        } else {
            self.networks.set(name, []);
        }
        self.set_frontends(name, on_host);
    }

    /// What ovnkube-node will have for a Service once it serves it. Without `--nodeport` that is nothing.
    fn successor(&self, name: &Name, service: &Service) -> Successor {
        let has_phase_label = service.hand_over.phase.is_some();
        if !self.node.gateway.as_ref().is_some_and(|gateway| gateway.node_ports) {
            return Successor { has_phase_label, ..Successor::default() };
        }
        let is_for_outside = |key: &Destination| !service.cluster_ips.contains(&key.socket.ip());
        let has_dnat = self.frontends.keys_of(name).iter().any(is_for_outside);
        Successor {
            has_phase_label,
            dnat_targets: if has_dnat { service.cluster_ips.to_vec() } else { Vec::new() },
            health_port: self.health_ports.keys_of(name).first().copied(),
        }
    }

    /// The hosted egress services whose [`Self::egress_ports`] may have changed.
    fn egress_with_changed_ports(&self, changed: &Changed, state: &State) -> BTreeSet<Name> {
        if self.has_new_node {
            return self.egress_sources.services().cloned().collect();
        }
        let addresses = changed.exposed_addresses.iter().copied();
        let sources = addresses.filter(|&address| self.egress_sources.get(address).is_some());
        let holders = sources.flat_map(|source| state.exposed_at(source));
        holders.filter(|name| !self.egress_sources.keys_of(name).is_empty()).cloned().collect()
    }

    fn update_egress(&mut self, name: &Name, inputs: Inputs) {
        let Hosted { pods, exceptions, tables } = match self.egress.resolve(name, inputs.state) {
            egress::Resolved::Frozen(_) => return self.release_departed_pods(name, inputs.state),
            egress::Resolved::Absent => Hosted::default(),
            egress::Resolved::Served(model) => Hosted::on(&self.name, model),
        };
        let sources: BTreeSet<_> = pods.iter().filter_map(|(_, pod)| pod.source()).collect();
        let mut ports = BTreeSet::new();
        if self.node.gateway_mode() == Some(GatewayMode::Shared) {
            ports = ports_exposed_at(&sources, inputs.state);
            // Some ports of the Service's ranges may be steered too.
            let own = self.frontends.keys_of(name).iter();
            ports.extend(
                own.filter(|key| {
                    sources.contains(&key.socket.ip()) && key.socket.port() != ANY_PORT
                }),
            );
        }
        self.egress_ports.set(name, ports.into_iter().map(|port| (port, ())));
        self.egress_sources.set(name, sources.into_iter().map(|source| (source, ())));
        self.ip_rules.set(name, tables.into_iter().map(|rule| (rule, ())));
        self.egress_exceptions.set(name, exceptions);
        self.egress_pods.set(name, pods);
    }

    fn release_departed_pods(&mut self, name: &Name, state: &State) {
        let pods = self.egress_pods.keys_of(name).iter().copied();
        let departed: BTreeSet<_> =
            pods.filter(|&pod| egress::has_departed(name, pod, state)).collect();
        self.egress_pods.retain(name, |pod| !departed.contains(&pod));
        self.ip_rules.retain(name, |(source, _)| !departed.contains(&source));
    }

    /// The destinations to which an egress pod's traffic is left alone.
    pub fn exceptions_of(&self, pod: &HostedPod) -> &[IpNet] {
        pod.except().and_then(|id| self.egress_exceptions.get(id)).map_or(&[], |list| list)
    }

    fn update_subnets(&mut self, inputs: Inputs) {
        let Inputs { state, settings, .. } = inputs;
        let mut subnets = None;
        if settings.egress.is_some() {
            // OVN routes the join subnets itself, so the host need not know them.
            let exempt = Exempt::new(state, settings, &[]);
            let own_pods = self.node.pod_subnets.clone();
            let is_local_gateway = self.node.gateway_mode() == Some(GatewayMode::Local);
            let passing = if is_local_gateway { own_pods.clone() } else { Vec::new() };
            subnets =
                Some(Subnets { internal: exempt.all(), pods: exempt.pods, own_pods, passing });
        }
        self.has_new_subnets |= self.subnets != subnets;
        self.subnets = subnets;
    }
}

/// The ports of all Services that are exposed at these addresses.
fn ports_exposed_at(addresses: &BTreeSet<IpAddr>, state: &State) -> BTreeSet<Destination> {
    let mut ports = BTreeSet::new();
    for &address in addresses {
        for holder in state.exposed_at(address) {
            let Some(service) = state.services.get(holder) else { continue };
            for port in &service.ports {
                let socket = SocketAddr::new(address, port.port);
                ports.insert(Destination { socket, protocol: port.protocol });
            }
        }
    }
    ports
}

/// A Service's restricted pool addresses, if ovnkube serves it or may still have rules for it.
fn addresses_needing_xfrm(service: &Service, settings: &Settings) -> Vec<IpAddr> {
    if !service.is_assigned() || !is_moving_or_ovnkubes(service, settings) {
        return Vec::new();
    }
    service
        .ingress_ips()
        .filter(|&address| allowed_sources(service, Family::of(address)).is_some())
        .collect()
}

fn is_moving_or_ovnkubes(service: &Service, settings: &Settings) -> bool {
    !service.proxy.is_agent(settings.services) || service.hand_over.phase == Some(Phase::Leaving)
}

/// Elections change a node's labels often, and no rule depends on those but for the zone. All that is not
/// named here counts, so that a new field cannot be forgotten.
fn gives_same_rules(a: &Node, b: &Node) -> bool {
    let without_status = |node: &Node| Node {
        labels: BTreeMap::new(),
        ready: true,
        network_unavailable: false,
        cordoned: false,
        ..node.clone()
    };
    a.zone() == b.zone() && without_status(a) == without_status(b)
}
