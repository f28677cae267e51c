//! What one node's kernel must do, kept up to date one Service at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use ipnet::IpNet;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use super::frontends::{Forwarding, HostFrontend, HostFrontends};
use super::hand_back::Successor;
use super::health::HealthCheck;
use super::keyed::{Before, Keyed};
use super::ranges::RangesId;
use super::steering_port::NetworkId;
use crate::base::net::{Destination, Family, Protocol};
use crate::base::settings::Settings;
use crate::base::{Name, Text};
use crate::egress::{self, EgressServices, Exempt, Hosted, HostedPod};
use crate::k8s::{Changed, GatewayMode, Node, Phase, Service, State};
use crate::services::hand_over::is_ovnkubes;
use crate::services::{
    self, Inputs, Model, Resolved, StillAsked, allowed_sources, restricted_for_other_proxy,
};
use crate::topology::stored::steering_port;

/// Owns the frontends that redirect health ports. No Service has an empty name.
static HEALTH_DETOURS: Name = Name { namespace: Text::const_new(""), name: Text::const_new("") };

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct NodePlan {
    pub name: Text,
    /// As it was last seen well-formed.
    pub node: Node,
    pub frontends: Keyed<Destination, HostFrontend>,
    /// The lists that those name.
    pub source_ranges: Keyed<RangesId, Rc<[IpNet]>>,
    /// The restricted addresses that ovnkube's rules would let anyone reach if ours were gone.
    pub guarded_addresses: Keyed<IpAddr, ()>,
    /// The addresses from the agent's pools, whoever serves them.
    #[serde(default)]
    pub pool_addresses: Keyed<IpAddr, ()>,
    /// The user-defined networks that the frontends are on, each by its number and with its prefix.
    pub networks: Keyed<u16, Text>,
    /// The Services that keep their rules until ovnkube-node has its own.
    #[serde(skip)]
    pub handed_back: BTreeMap<Name, Successor>,
    pub health_ports: Keyed<u16, HealthCheck>,
    /// Present if egress services are served.
    pub subnets: Option<Subnets>,
    pub egress_pods: Keyed<IpAddr, HostedPod>,
    /// The addresses that those pods leave with.
    pub egress_sources: Keyed<IpAddr, ()>,
    /// The ports at those addresses that the gateway bridge leads to a load balancer, and not to the host.
    pub egress_ports: Keyed<Destination, ()>,
    /// Sources, each with the number of its routing table.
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
    pub guarded_addresses: bool,
    pub ip_rules: bool,
}

impl NodePlan {
    /// Of the `saved` plan it keeps what a restart could not work out again: the rules of frozen
    /// Services, and which Services ovnkube is yet to take back.
    pub fn new(name: &str, node: &Node, saved: Option<Self>, inputs: Inputs) -> Self {
        let Inputs { state, settings, .. } = inputs;
        let mut plan = Self {
            name: name.into(),
            node: node.clone(),
            egress: EgressServices::of(state, settings),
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
        chain(state.egress_names(), &hosted).for_each(|name| plan.update_egress(name, inputs));
        plan.update_subnets(inputs);
        plan
    }

    pub fn update(&mut self, changed: &Changed, inputs: Inputs) {
        let Inputs { state, settings, .. } = inputs;
        match state
            .node(&self.name)
            .filter(|&node| changed.nodes && !gives_same_rules(node, &self.node))
        {
            Some(node) => {
                (self.node, self.has_new_node) = (node.clone(), true);
                let gone =
                    changed.services.iter().filter(|name| state.services.object(name).is_none());
                chain(state.services.names(), gone)
                    .for_each(|name| self.update_service(name, inputs));
            }
            None => changed.dirty_services().for_each(|name| self.update_service(name, inputs)),
        }
        // One that was malformed has no model whose end would be noticed.
        let thawed = changed.services.iter().filter(|_| changed.unknown_claims);
        let with_other_ports = self.egress_with_changed_ports(changed, state);
        let with_other_egress = self.egress.update(changed, state, settings);
        for name in chain!(&with_other_egress, thawed, &with_other_ports) {
            self.update_egress(name, inputs);
        }
        if changed.nodes {
            self.update_subnets(inputs);
        }
    }

    pub fn take_changes(&mut self) -> Changes {
        // A list has a digest for its key, so the frontends change with it.
        self.source_ranges.take_changes();
        let (by_source, by_mark) = (self.ip_rules.take_changes(), self.networks.take_changes());
        Changes {
            frontends: self.frontends.take_changes(),
            pool_addresses: self.pool_addresses.take_changes(),
            egress_pods: self.egress_pods.take_changes(),
            egress_sources: self.egress_sources.take_changes(),
            egress_ports: self.egress_ports.take_changes(),
            subnets: std::mem::take(&mut self.has_new_subnets),
            guarded_addresses: !self.guarded_addresses.take_changes().is_empty(),
            ip_rules: std::mem::take(&mut self.has_new_node)
                || !by_source.is_empty()
                || !by_mark.is_empty(),
        }
    }

    /// Each network's steering port in NB.
    pub fn steering_ports(&self) -> BTreeMap<NetworkId, Text> {
        let own = self.networks.iter().map(|(id, prefix)| (Some(id), prefix.as_str()));
        let all = chain([(None, "")], own)
            .filter(|_| self.node.gateway_mode() == Some(GatewayMode::Shared));
        all.map(|(network, prefix)| (network, steering_port(prefix, &self.name))).collect()
    }

    /// The user-defined networks to which the host routes IPv6 by their marks.
    pub fn ipv6_networks(&self) -> impl Iterator<Item = u16> {
        let is_routed = self.node.gateway_mode() == Some(GatewayMode::Local)
            && self.node.addresses.iter().any(IpAddr::is_ipv6);
        self.networks.iter().map(|(id, _)| id).take_while(move |_| is_routed)
    }

    /// The frontends with this address.
    pub fn at(&self, address: IpAddr) -> impl Iterator<Item = (Destination, &HostFrontend)> {
        let first = Destination { socket: SocketAddr::new(address, 0), protocol: Protocol::Tcp };
        self.frontends.range(first..).take_while(move |(key, _)| key.socket.ip() == address)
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
        self.set_frontends(
            name,
            HostFrontends::filtering(restricted_for_other_proxy(name, state, settings)),
        );
        self.networks.set(name, []);
        self.health_ports.set(name, []);
    }

    pub(super) fn set_frontends(&mut self, name: &Name, on_host: HostFrontends) {
        self.frontends.set(name, on_host.frontends);
        self.source_ranges.set(name, on_host.source_ranges);
    }

    /// Redirects each of these health ports to the other port with it.
    pub fn set_health_detours(&mut self, detours: impl Iterator<Item = (u16, u16)>) {
        let frontends =
            detours.cartesian_product(&self.node.addresses).map(|((port, detour), &ip)| {
                let forwarding = Forwarding::Kept(vec![SocketAddr::new(ip, detour)]);
                let frontend = HostFrontend {
                    from_outside: forwarding.clone(),
                    from_host: forwarding,
                    ..HostFrontend::default()
                };
                (
                    Destination { socket: SocketAddr::new(ip, port), protocol: Protocol::Tcp },
                    frontend,
                )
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
            let guarded = state.services.get(name).map(|it| guarded_addresses(it, settings));
            self.guarded_addresses.set(name, guarded.into_iter().flatten().map(|it| (it, ())));
        }
        let is_returning = had_rules && is_ovnkubes(name, state, settings);
        let resolve = if is_returning { services::resolve_as_ours } else { services::resolve };
        match resolve(name, inputs) {
            Resolved::Absent(_) => return self.release(name, state, settings),
            Resolved::Served(model) => self.serve(&model, inputs),
            Resolved::Frozen(_) => {
                let Some(asked) = StillAsked::of(name, state) else { return };
                self.health_ports.retain(name, |port| asked.health_check_node_port == Some(port));
                self.frontends.retain(name, |Destination { socket, protocol }| {
                    asked.frontend(Some(socket.ip()), protocol, socket.port())
                });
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

    fn serve(&mut self, model: &Model, Inputs { state, settings, .. }: Inputs) {
        let name = model.name;
        let is_moving = state
            .services
            .get(name)
            .is_some_and(|service| is_moving_or_ovnkubes(service, settings));
        let health = model.health_check(&self.name).map(|(port, ready)| {
            (port, HealthCheck { service: name.clone(), ready, is_ovnkubes_port: is_moving })
        });
        self.health_ports.set(name, health);
        let on_host = HostFrontends::of(model, &self.name, &self.node);
        let network = model.network.filter(|_| !on_host.frontends.is_empty());
        self.networks.set(name, network.and_then(|it| Some((it.id?, it.prefix()))));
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
        let Hosted { pods, tables } = match self.egress.resolve(name, inputs.state) {
            egress::Resolved::Frozen(_) => return,
            egress::Resolved::Absent => Hosted::default(),
            egress::Resolved::Served(model) => Hosted::on(&self.name, model),
        };
        let sources: BTreeSet<_> = pods.iter().filter_map(|(_, it)| it.source()).collect();
        let is_shared = self.node.gateway_mode() == Some(GatewayMode::Shared);
        let mut ports = BTreeMap::new();
        for &source in sources.iter().filter(|_| is_shared) {
            let holders = inputs.state.exposed_at(source).iter();
            let holders = holders.filter_map(|holder| inputs.state.services.get(holder));
            for port in holders.flat_map(|service| &service.ports) {
                let socket = SocketAddr::new(source, port.port);
                ports.insert(Destination { socket, protocol: port.protocol }, ());
            }
        }
        self.egress_ports.set(name, ports);
        self.egress_sources.set(name, sources.into_iter().map(|source| (source, ())));
        self.ip_rules.set(name, tables.into_iter().map(|rule| (rule, ())));
        self.egress_pods.set(name, pods);
    }

    fn update_subnets(&mut self, Inputs { state, settings, .. }: Inputs) {
        let subnets = settings.egress.as_ref().map(|_| {
            // OVN routes the join subnets itself, so the host need not know them.
            let exempt = Exempt::of(state, settings, &[]);
            let own_pods = self.node.pod_subnets.clone();
            let is_local_gateway = self.node.gateway_mode() == Some(GatewayMode::Local);
            let passing = if is_local_gateway { own_pods.clone() } else { Vec::new() };
            Subnets { internal: exempt.all(), pods: exempt.pods, own_pods, passing }
        });
        self.has_new_subnets |= self.subnets != subnets;
        self.subnets = subnets;
    }
}

/// A Service's restricted pool addresses, if ovnkube serves it or may still have rules for it.
fn guarded_addresses(service: &Service, settings: &Settings) -> Vec<IpAddr> {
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
