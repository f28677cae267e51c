//! Lays a Service's model over the topology: which backends each frontend has on which datapaths,
//! in as few pieces as can be.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;

use itertools::chain;

use crate::services::path::{self, NodeFacts, OnRouter, Rejecter};
use crate::services::{BackendSet, Clients, Model, Rule, Selection, ServedFrontend, Warning};
use crate::topology::{Datapaths, NodeSet, Side, Topology};

/// The nodes that share a selection of backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// All nodes that no narrower scope covers.
    Cluster,
    /// A zone, by its position in the topology.
    Zone(usize),
    /// A node, by its position in the topology.
    Node(usize),
}

#[derive(Debug, Clone)]
pub struct Placement<'a> {
    pub served: &'a ServedFrontend<'a>,
    pub clients: Clients,
    pub scope: Scope,
    pub on: Datapaths,
    pub selection: Rc<Selection>,
    /// Whether these are the nodes that have no backend of their own, and may use no other.
    pub lacks_local_backends: bool,
    /// Whether the placement's rows leave out the affinity that the Service has.
    pub omits_affinity: bool,
}

impl Placement<'_> {
    /// The addresses and ports at which the frontend is reached on one node.
    pub fn sockets_at(&self, topology: &Topology, node: usize) -> impl Iterator<Item = SocketAddr> {
        let addresses = topology.nodes[node].node_port_addresses();
        self.served.frontend.destinations(addresses).map(|destination| destination.socket)
    }

    /// The backends and the source on one node's gateway router.
    pub fn on_router(&self, topology: &Topology, node: usize) -> OnRouter {
        path::on_router(self.clients, &self.selection, NodeFacts::in_topology(topology, node))
    }

    /// The node that needs a [`path::management_vip`] for this placement, with that VIP.
    pub fn management_vip(&self, topology: &Topology) -> Option<(usize, SocketAddr)> {
        let Scope::Node(node) = self.scope else { return None };
        let frontend = self.served.frontend;
        // All external frontends of a port share the VIP, so it is written once, with the NodePort.
        let is_node_port = frontend.address.is_none();
        if !is_node_port
            || self.clients != Clients::Outside
            || topology.management_router().is_none()
        {
            return None;
        }
        let facts = NodeFacts::in_topology(topology, node);
        Some((node, path::management_vip(frontend.service_port, frontend.family, facts)?))
    }

    /// What rejects the clients, if these nodes have no backend of their own and may use no other.
    pub fn rejecter(&self, topology: &Topology) -> Option<Rejecter> {
        if !self.lacks_local_backends {
            return None;
        }
        Some(path::rejecter(self.served, topology.nodes.len()))
    }

    /// Moves some of the datapaths to a placement of their own.
    pub(super) fn split_off(&mut self, datapaths: &Datapaths) -> Option<Self> {
        let on = self.on.take(datapaths);
        if on.is_empty() {
            return None;
        }
        Some(Self { on, selection: self.selection.clone(), ..*self })
    }
}

/// For each frontend, placements that cover once every datapath that serves it.
pub fn place<'a>(model: &'a Model<'a>, topology: &Topology) -> Vec<Placement<'a>> {
    let mut placements = Vec::new();
    for served in &model.frontends {
        let sides = if model.only_on_switches.is_some() {
            vec![(&served.inside, topology.all.on(Side::Switch))]
        } else if served.inside.clients == served.outside.clients {
            vec![(&served.inside, topology.all.clone())]
        } else {
            vec![
                (&served.inside, topology.all.on(Side::Switch)),
                (&served.outside, topology.all.on(Side::Router)),
            ]
        };
        let mut sides = VecDeque::from(sides);
        while let Some((traffic, datapaths)) = sides.pop_front() {
            for (scope, nodes, selection) in partition(&traffic.backend_set, topology) {
                let is_empty = selection.backends.is_empty();
                if is_empty
                    && traffic.clients == Clients::Outside
                    && let Some(fallback) = &served.fallback
                {
                    sides.push_back((fallback, datapaths.on_nodes(&nodes)));
                    continue;
                }
                let mut placement = Placement {
                    served,
                    clients: traffic.clients,
                    scope,
                    on: datapaths.on_nodes(&nodes),
                    selection,
                    lacks_local_backends: traffic.backend_set.is_local && is_empty,
                    omits_affinity: false,
                };
                // A datapath that cannot enforce the source ranges, or close the other ports, serves nobody.
                if served.needs_acls()
                    && !is_empty
                    && let Some(unenforced) = placement.split_off(&topology.unenforced)
                {
                    let selection = Selection::none(Rule::Unenforced).into();
                    placements.push(Placement { selection, ..unenforced });
                }
                placements.push(placement);
            }
        }
    }
    placements
}

/// The warnings that depend on the topology.
pub fn warnings(placements: &[Placement], topology: &Topology) -> impl Iterator<Item = Warning> {
    let mut warnings = Vec::new();
    for (zone, nodes) in &topology.zones {
        let is_unhinted = placements.iter().any(|placement| {
            placement.selection.rule == Rule::NoHintHere && !placement.on.on_nodes(nodes).is_empty()
        });
        if is_unhinted {
            warnings.push(Warning::NoHintForZone(zone.clone()));
        }
    }
    if placements.iter().any(|placement| placement.selection.rule == Rule::Unenforced) {
        warnings.push(Warning::Unenforced);
    }
    warnings.into_iter()
}

/// Gives each node to the narrowest scope that has it.
fn partition(
    backend_set: &BackendSet,
    topology: &Topology,
) -> Vec<(Scope, NodeSet, Rc<Selection>)> {
    let nodes = backend_set.by_node.iter().filter_map(|(name, selection)| {
        let node = topology.position(name)?;
        Some((Scope::Node(node), NodeSet::only(node), selection))
    });
    let zones = topology.zones.iter().enumerate().filter_map(|(at, (zone, nodes))| {
        let selection = backend_set.by_zone.get(zone.as_str())?;
        Some((Scope::Zone(at), nodes.clone(), selection))
    });
    let mut rest = topology.every_node();
    let mut parts = Vec::new();
    for (scope, nodes, selection) in chain(nodes, zones) {
        let nodes = &nodes & &rest;
        rest = &rest - &nodes;
        parts.push((scope, nodes, selection.clone()));
    }
    parts.push((Scope::Cluster, rest, backend_set.otherwise.clone()));
    parts
}
