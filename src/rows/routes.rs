//! Lays a Service's model over the topology: which backends each frontend has on which datapaths,
//! in as few pieces as can be.

use std::net::SocketAddr;
use std::rc::Rc;

use itertools::{Itertools, chain};

use crate::k8s::FrontendKind;
use crate::services::{Choice, Clients, Model, Rule, Selection, ServedFrontend, Warning};
use crate::topology::{Datapaths, NodeSet, Side, Topology};

/// The nodes that share a choice of backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// All that no narrower scope covers.
    Cluster,
    /// A zone, by its position in the topology.
    Zone(usize),
    /// A node, by its position in the topology.
    Node(usize),
}

#[derive(Debug, Clone)]
pub struct Route<'a> {
    pub served: &'a ServedFrontend<'a>,
    pub clients: Clients,
    pub scope: Scope,
    pub on: Datapaths,
    pub selection: Rc<Selection>,
    /// Whether these are the nodes that have no backend of their own, and may use no other.
    pub is_local_refusal: bool,
    /// Whether its rows leave out the affinity that the Service has.
    pub omits_affinity: bool,
}

impl Route<'_> {
    /// Where it is reached on one node.
    pub fn sockets_at(&self, topology: &Topology, node: usize) -> impl Iterator<Item = SocketAddr> {
        let addresses = topology.nodes[node].node_port_addresses();
        self.served.frontend.destinations(addresses).map(|destination| destination.socket)
    }

    /// Its backends as one datapath must name them. A gateway router shares its node's address,
    /// and reaches the node only under another, and masqueraded. So where the source is kept it has
    /// only the pods, and the node helper serves the others.
    pub fn backends_at(&self, topology: &Topology, node: usize, side: Side) -> Vec<SocketAddr> {
        let (family, own) = (self.served.frontend.family, &topology.nodes[node]);
        if self.keeps_source(topology, node) {
            return self.selection.pods_and_hosts(&own.addresses).0;
        }
        let host = topology.host_masquerade_address(family).filter(|_| side == Side::Router);
        let shared = own.gateway_address(family);
        let rename = |backend: &SocketAddr| match host.filter(|_| shared == Some(backend.ip())) {
            Some(host) => SocketAddr::new(host, backend.port()),
            None => *backend,
        };
        self.selection.backends.iter().map(rename).unique().collect()
    }

    /// Whether a node's router leaves the client's address alone.
    pub fn keeps_source(&self, topology: &Topology, node: usize) -> bool {
        self.clients == Clients::Outside
            && !self.selection.pods_and_hosts(&topology.nodes[node].addresses).0.is_empty()
    }

    /// In local gateway mode a host cannot DNAT to the pods of a user-defined network itself, since
    /// their router would masquerade the replies. This node sends `Local` traffic to this VIP instead.
    pub fn management_vip(&self, topology: &Topology) -> Option<(usize, SocketAddr)> {
        let (frontend, Scope::Node(node)) = (self.served.frontend, self.scope) else { return None };
        let address = topology.local_masquerade_address(frontend.family)?;
        let is_needed = topology.management_router().is_some()
            && topology.nodes[node].is_local_gateway
            && self.clients == Clients::Outside
            && frontend.kind == FrontendKind::NodePort;
        is_needed.then_some((node, SocketAddr::new(address, frontend.port)))
    }

    /// Moves some of the datapaths to a route of their own.
    pub(super) fn split_off(&mut self, datapaths: &Datapaths) -> Option<Self> {
        let on = self.on.take(datapaths);
        (!on.is_empty()).then(|| Self { on, selection: self.selection.clone(), ..*self })
    }
}

/// For each frontend, routes that cover once every datapath that serves it.
pub fn of<'a>(model: &'a Model<'a>, topology: &Topology) -> Vec<Route<'a>> {
    let mut routes = Vec::new();
    for served in &model.frontends {
        let sides = match served.inside.clients == served.outside.clients {
            _ if model.only_on_switches.is_some() => {
                vec![(&served.inside, topology.all.on(Side::Switch))]
            }
            true => vec![(&served.inside, topology.all.clone())],
            false => vec![
                (&served.inside, topology.all.on(Side::Switch)),
                (&served.outside, topology.all.on(Side::Router)),
            ],
        };
        for (traffic, datapaths) in sides {
            for (scope, nodes, selection) in partition(&traffic.choice, topology) {
                let is_empty = selection.backends.is_empty();
                let mut route = Route {
                    served,
                    clients: traffic.clients,
                    scope,
                    on: datapaths.of(&nodes),
                    selection,
                    is_local_refusal: traffic.choice.is_local && is_empty,
                    omits_affinity: false,
                };
                if served.allowed_sources.is_some() && !is_empty {
                    let selection = Selection::none(Rule::Unenforced).into();
                    routes.extend(
                        route.split_off(&topology.unenforced).map(|it| Route { selection, ..it }),
                    );
                }
                routes.push(route);
            }
        }
    }
    routes
}

/// The warnings that depend on the topology.
pub fn warnings(routes: &[Route], topology: &Topology) -> impl Iterator<Item = Warning> {
    let by = |rule| routes.iter().filter(move |route| route.selection.rule == rule);
    let is_unhinted = move |nodes| by(Rule::NoHintHere).any(|route| !route.on.of(nodes).is_empty());
    let unhinted = topology.zones.iter().filter(move |(_, nodes)| is_unhinted(nodes));
    chain(
        unhinted.map(|(zone, _)| Warning::NoHintForZone(zone.clone())),
        by(Rule::Unenforced).next().map(|_| Warning::Unenforced),
    )
}

/// Gives each node to the narrowest scope that has it.
fn partition(choice: &Choice, topology: &Topology) -> Vec<(Scope, NodeSet, Rc<Selection>)> {
    let nodes = choice.by_node.iter().filter_map(|(name, selection)| {
        let node = topology.position(name)?;
        Some((Scope::Node(node), NodeSet::only(node), selection))
    });
    let zones = topology.zones.iter().enumerate().filter_map(|(at, (zone, nodes))| {
        let selection = choice.by_zone.get(zone.as_str())?;
        Some((Scope::Zone(at), nodes.clone(), selection))
    });
    let (mut rest, mut parts) = (topology.every_node(), Vec::new());
    for (scope, nodes, selection) in chain(nodes, zones) {
        let nodes = &nodes & &rest;
        rest = &rest - &nodes;
        parts.push((scope, nodes, selection.clone()));
    }
    parts.push((Scope::Cluster, rest, choice.otherwise.clone()));
    parts
}
