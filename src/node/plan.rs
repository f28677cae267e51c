//! What one node's kernel must do, kept up to date one Service at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::chain;

use super::frontends::{self, Forwarding, HostFrontend};
use super::keyed::{Before, Keyed};
use super::steering_port::NetworkId;
use crate::base::net::{Destination, Family, Protocol};
use crate::base::settings::{Served, Settings};
use crate::base::{Name, Text};
use crate::egress::{self, EgressServices, Exempt, Hosted, HostedPod};
use crate::k8s::{Changed, GatewayMode, Node};
use crate::services::hand_over::is_ovnkubes;
use crate::services::{self, Inputs, Resolved, StillAsked};
use crate::topology::stored::steering_port;

#[derive(Debug, Default)]
pub struct NodePlan {
    pub name: Text,
    /// As it was last seen well-formed.
    pub node: Node,
    pub frontends: Keyed<Destination, HostFrontend>,
    /// The user-defined networks that those are on, each by its number and with its prefix.
    pub networks: Keyed<u16, Text>,
    /// The Services that keep their outside frontends until they are released, each with a cluster IP.
    pub handed_back: BTreeMap<Name, IpAddr>,
    /// Each `healthCheckNodePort`, with its Service and the ready endpoints on this node.
    pub health_ports: Keyed<u16, (Name, usize)>,
    /// Present if egress services are served.
    pub subnets: Option<Subnets>,
    pub egress_pods: Keyed<IpAddr, HostedPod>,
    /// The addresses that those pods leave with.
    pub egress_sources: Keyed<IpAddr, ()>,
    /// Sources, each with the number of its routing table.
    pub ip_rules: Keyed<(IpAddr, u32), ()>,
    egress: EgressServices,
    has_new_subnets: bool,
    has_new_node: bool,
}

/// What the egress rules know of the cluster.
#[derive(Debug, PartialEq)]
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
    pub egress_pods: Before<IpAddr, HostedPod>,
    pub egress_sources: Before<IpAddr, ()>,
    pub subnets: bool,
    pub ip_rules: bool,
}

impl NodePlan {
    /// Gives nothing while there is no well-formed Node.
    pub fn new(name: &str, inputs: Inputs) -> Option<Self> {
        let Inputs { state, settings, .. } = inputs;
        let (node, egress) = (state.node(name)?.clone(), EgressServices::of(state, settings));
        let mut plan = Self { name: name.into(), node, egress, ..Self::default() };
        state.services.names().for_each(|name| plan.update_service(name, inputs));
        state.egress_names().for_each(|name| plan.update_egress(name, inputs));
        plan.update_subnets(inputs);
        Some(plan)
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
        for name in chain(&self.egress.update(changed, state, settings), thawed) {
            self.update_egress(name, inputs);
        }
        if changed.nodes {
            self.update_subnets(inputs);
        }
    }

    pub fn take_changes(&mut self) -> Changes {
        let (by_source, by_mark) = (self.ip_rules.take_changes(), self.networks.take_changes());
        Changes {
            frontends: self.frontends.take_changes(),
            egress_pods: self.egress_pods.take_changes(),
            egress_sources: self.egress_sources.take_changes(),
            subnets: std::mem::take(&mut self.has_new_subnets),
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

    /// Whether any port of this address is steered to this network.
    pub fn steers(&self, address: IpAddr, network: NetworkId) -> bool {
        let first = Destination { socket: SocketAddr::new(address, 0), protocol: Protocol::Tcp };
        let mut ports =
            self.frontends.range(first..).take_while(|(key, _)| key.socket.ip() == address);
        ports.any(|(_, frontend)| frontend.steered_shares > 0 && frontend.network == network)
    }

    /// Leaves a Service that was handed back to ovnkube-node.
    pub fn release(&mut self, name: &Name) {
        self.handed_back.remove(name);
        self.frontends.set(name, []);
        self.networks.set(name, []);
    }

    fn update_service(&mut self, name: &Name, inputs: Inputs) {
        self.handed_back.remove(name);
        let model = match services::resolve(name, inputs) {
            Resolved::Frozen(_) => {
                let Some(asked) = StillAsked::of(name, inputs.state) else { return };
                self.health_ports.retain(name, |port| asked.health_check_node_port == Some(port));
                let is_asked = |it: Destination| {
                    asked.frontend(Some(it.socket.ip()), it.protocol, it.socket.port())
                };
                return self.frontends.retain(name, is_asked);
            }
            Resolved::Absent(_) => None,
            Resolved::Served(model) => Some(model),
        };
        let health = model.as_ref().and_then(|model| model.health_check(&self.name));
        self.health_ports.set(name, health.map(|(port, ready)| (port, (name.clone(), ready))));
        let frontends = match model {
            Some(model) => frontends::of(&model, &self.name, &self.node),
            None => self.hand_back(name, inputs).unwrap_or_default(),
        };
        let network = inputs.state.networks.known(name).filter(|_| !frontends.is_empty());
        self.networks.set(name, network.and_then(|it| Some((it.id?, it.prefix()))));
        self.frontends.set(name, frontends);
    }

    /// The outside frontends that a Service has here, if ovnkube-node is about to take them over.
    /// They go on following its endpoints.
    fn hand_back(
        &mut self,
        name: &Name,
        inputs: Inputs,
    ) -> Option<Vec<(Destination, HostFrontend)>> {
        let present: BTreeSet<_> = self.frontends.keys_of(name).iter().collect();
        if present.is_empty() || !is_ovnkubes(name, inputs.state, inputs.settings) {
            return None;
        }
        let settings = &Settings { services: Served::All, ..inputs.settings.clone() };
        let Resolved::Served(model) = services::resolve(name, Inputs { settings, ..inputs }) else {
            return None;
        };
        let mut kept = frontends::of(&model, &self.name, &self.node);
        kept.retain(|(key, it)| present.contains(key) && it.from_outside != Forwarding::Untouched);
        let family = Family::of(kept.first()?.0.socket.ip());
        let served = model.frontends.iter().find(|it| it.frontend.family == family)?;
        self.handed_back.insert(name.clone(), served.cluster_ip.ip());
        Some(kept)
    }

    fn update_egress(&mut self, name: &Name, inputs: Inputs) {
        let Hosted { pods, tables } = match self.egress.resolve(name, inputs.state) {
            egress::Resolved::Frozen(_) => return,
            egress::Resolved::Absent => Hosted::default(),
            egress::Resolved::Served(model) => Hosted::on(&self.name, model),
        };
        let sources: BTreeSet<_> = pods.iter().filter_map(|(_, it)| it.source()).collect();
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

/// Elections change a node's labels often, and no rule depends on those but for the zone.
fn gives_same_rules(a: &Node, b: &Node) -> bool {
    (a.zone(), &a.addresses, &a.gateway, &a.pod_subnets, &a.masquerade_subnets)
        == (b.zone(), &b.addresses, &b.gateway, &b.pod_subnets, &b.masquerade_subnets)
}
