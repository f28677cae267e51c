//! Decides which datapath serves each client on each node, which one rejects, and whether the source is kept.
//!
//! `backends.rs` says which backends a client gets. This file says how its packets reach them. The rows of NB
//! (`writer::rows`), the node's nftables (`node::plan`) and `check` (`inspect::effect`) only render the
//! answers. `docs/packet-path.md` follows the packets.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools;

use super::backend::Backend;
use super::backends::{Clients, Selection};
use super::model::{HostRoute, Model, ServedFrontend};
use crate::cluster::{FrontendKind, Node, Service, ServicePort, State};
use crate::ovnkube::{GatewayMode, host_masquerade_address, local_masquerade_address};
use crate::topology::{Side, Topology};
use crate::util::net::Family;

/// A row that rejects one port of an ingress IP is on nearly every router and fits no group, so each new
/// node costs a reference for each such row. An NB with more nodes than this leaves that to the node agents.
const MAX_NODES_WITH_REJECTING_ROWS: usize = 16;

/// All that the path depends on of one node. The node agent knows it from the Node, and the writer from NB too.
#[derive(Debug, Clone, Copy)]
pub struct NodeFacts<'a> {
    name: &'a str,
    zone: Option<&'a str>,
    /// The gateway's addresses come first.
    addresses: &'a [IpAddr],
    /// `None` if ovn-kubernetes has given the node no gateway.
    gateway_mode: Option<GatewayMode>,
    has_own_nb: bool,
    masquerade_subnets: &'a [IpNet],
}

impl<'a> NodeFacts<'a> {
    pub fn new(name: &'a str, node: &'a Node) -> Self {
        Self {
            name,
            zone: node.zone(),
            addresses: &node.addresses,
            gateway_mode: node.gateway_mode(),
            has_own_nb: node.has_own_nb,
            masquerade_subnets: &node.masquerade_subnets,
        }
    }

    pub fn in_topology(topology: &'a Topology, position: usize) -> Self {
        let node = &topology.nodes[position];
        Self {
            name: &node.name,
            zone: node.zone.as_deref(),
            addresses: &node.addresses,
            gateway_mode: node.gateway_mode,
            has_own_nb: topology.is_one_node_zone,
            masquerade_subnets: &topology.masquerade_subnets,
        }
    }

    /// Whether a backend is on this node's host network.
    fn is_own(&self, backend: &Backend) -> bool {
        self.addresses.contains(&backend.address)
    }
}

/// The way of the packets that a node's host sees before OVN does.
#[derive(Debug, Clone, PartialEq)]
pub enum Path {
    /// The host does nothing. ovn-kubernetes' own routes and flows lead to the gateway router.
    Untouched,
    /// The host routes the packets untranslated through the management port, so the node's switch serves.
    Switch,
    /// The host passes the frames unchanged through the steering port, so the gateway router serves.
    GatewayRouter,
    /// The host translates to one of these targets, and masquerades.
    HostMasquerade(Vec<SocketAddr>),
    /// The host translates to one of these targets, which sees the client's address.
    HostDnatKeepingSource(Vec<SocketAddr>),
    /// The gateway router serves as many `pods`, and the host serves the backends on its own network. Both
    /// keep the source.
    Split {
        pods: usize,
        hosts: Vec<SocketAddr>,
    },
    HostRejects,
}

/// One frontend's paths on one node. Pods are always served by their node's switch.
#[derive(Debug, Clone, PartialEq)]
pub struct Paths {
    /// For the node's own processes.
    pub from_host: Path,
    /// For the packets that arrive from elsewhere.
    pub from_outside: Path,
}

/// How a Service's pods send their replies from the ports of its ranges.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RangeReplies {
    /// The replies take the usual way for the node's gateway mode.
    Usual,
    /// The Service's egress reroutes them through this node's host.
    ThroughThisHost,
    /// The Service's egress reroutes them, but not to this node.
    Elsewhere,
}

pub fn on_host(
    model: &Model,
    served: &ServedFrontend,
    node: NodeFacts,
    replies: RangeReplies,
) -> Paths {
    match served.frontend.kind {
        FrontendKind::ClusterIp => cluster_ip_paths(model, served, node),
        FrontendKind::NodePort | FrontendKind::IngressIp | FrontendKind::ExternalIp => Paths {
            from_host: by_way_of_cluster_ip(model, served, node),
            from_outside: external_path(model, served, node, replies),
        },
    }
}

/// ovn-kubernetes routes a host's packets for cluster IPs to the gateway router. That is wrong where the router has
/// no row or not the Local set. Nor can the router reject, because it shares the host's MAC address.
fn cluster_ip_paths(model: &Model, served: &ServedFrontend, node: NodeFacts) -> Paths {
    // A host reaches no cluster IP of a user-defined network.
    if model.network.is_some() || node.gateway_mode.is_none() {
        return Paths { from_host: Path::Untouched, from_outside: Path::Untouched };
    }
    let backend_set = &served.inside.backend_set;
    let backends = backend_set.at(node.name, node.zone).slots();
    let router_serves = model.only_on_switches.is_none() && !backend_set.is_local;
    // The host would drop a packet of its own that the switch sends back to it.
    let may_return_to_host = model.only_on_switches == Some(HostRoute::Direct)
        || backends.iter().any(|backend| node.is_own(backend));

    let from_host = if backends.is_empty() {
        Path::Switch
    } else if router_serves {
        Path::Untouched
    } else if may_return_to_host {
        masquerade_to(backends)
    } else {
        Path::Switch
    };
    let from_outside = match served.outside.clients {
        // The gateway router has the Cluster set then, which an outside client of the cluster IP must not get.
        Clients::Forwarded => masquerade_to(backends),
        Clients::All | Clients::Inside | Clients::Outside | Clients::Fallback => Path::Untouched,
    };
    Paths { from_host, from_outside }
}

/// The cluster IP leads to the Cluster set and follows the endpoints by itself, so the host's rules need not.
fn by_way_of_cluster_ip(model: &Model, served: &ServedFrontend, node: NodeFacts) -> Path {
    let backends = served.inside.backend_set.at(node.name, node.zone).slots();
    // Under `internalTrafficPolicy: Local`, only a gateway router has the Cluster set at the cluster IP.
    let is_cluster_ip_local = model.is_internally_local() && node.gateway_mode.is_none();
    // Only OVN can wake an idled Service, so the host must not reject its clients.
    if (backends.is_empty() && !served.wakes) || is_cluster_ip_local {
        return masquerade_to(backends);
    }
    Path::HostMasquerade(vec![served.cluster_ip])
}

/// The way of an outside client whom the host masquerades. Behind the cluster IP all such clients look alike, so the
/// host picks the backend if that depends on the client.
fn through_host(model: &Model, served: &ServedFrontend, node: NodeFacts) -> Path {
    let slots = served.inside.backend_set.at(node.name, node.zone).slots();
    if model.host_may_pick && !slots.is_empty() {
        return masquerade_to(slots);
    }
    by_way_of_cluster_ip(model, served, node)
}

/// The way of an outside client to a NodePort, an ingress IP or an external IP.
fn external_path(
    model: &Model,
    served: &ServedFrontend,
    node: NodeFacts,
    replies: RangeReplies,
) -> Path {
    let is_shared_gateway = node.gateway_mode == Some(GatewayMode::Shared);
    let backends = served.outside.backend_set.at(node.name, node.zone).slots();
    // An egress service's replies come to the ports of the ranges too. Steering has no conntrack to tell those from
    // new clients, so the host must see both.
    let may_steer =
        is_shared_gateway && !served.ranges.as_ref().is_some_and(|ranges| ranges.is_egress_source);
    let falls_back = backends.is_empty() && served.fallback.is_some();
    if served.outside.clients != Clients::Outside || falls_back {
        if may_steer && !served.avoids_router_affinity {
            return Path::GatewayRouter;
        }
        return through_host(model, served, node);
    }

    // Only OVN can wake an idled Service.
    if served.wakes && may_steer {
        return Path::GatewayRouter;
    }
    if served.wakes {
        return by_way_of_cluster_ip(model, served, node);
    }
    let (hosts, pods): (Vec<Backend>, Vec<Backend>) =
        backends.iter().partition(|backend| node.is_own(backend));
    if backends.is_empty() {
        // Only the router knows the open connections of a pod that has stopped being ready. It can have the rest of
        // the clients too, if a row rejects those.
        let may_have_connections = served.outside.backend_set.with_unready.contains(node.name);
        let nodes_in_nb = if node.has_own_nb { 1 } else { usize::MAX };
        let has_rejecting_row = rejecter(served, nodes_in_nb) != Rejecter::Host;
        let router_serves = may_steer && may_have_connections && has_rejecting_row;
        return if router_serves { Path::GatewayRouter } else { Path::HostRejects };
    }
    if pods.is_empty() {
        return Path::HostDnatKeepingSource(sockets(&hosts));
    }
    if served.ranges.is_some() {
        // The source can be kept only if the replies come back through whatever translated the request.
        match replies {
            RangeReplies::ThroughThisHost => return Path::HostDnatKeepingSource(sockets(backends)),
            RangeReplies::Usual if may_steer || !is_shared_gateway => {}
            RangeReplies::Usual | RangeReplies::Elsewhere => {
                return through_host(model, served, node);
            }
        }
    }
    // In shared gateway mode a pod's replies leave through the router, so only the router can keep its clients'
    // addresses. But the router must masquerade what it sends to its own node.
    if is_shared_gateway && hosts.is_empty() {
        return Path::GatewayRouter;
    }
    if is_shared_gateway {
        return Path::Split { pods: pods.len(), hosts: sockets(&hosts) };
    }
    if model.network.is_none() {
        return Path::HostDnatKeepingSource(sockets(backends));
    }
    match management_vip(served.frontend.service_port, served.frontend.family, node) {
        Some(vip) => Path::HostDnatKeepingSource(vec![vip]),
        None => by_way_of_cluster_ip(model, served, node),
    }
}

fn masquerade_to(backends: &[Backend]) -> Path {
    if backends.is_empty() { Path::HostRejects } else { Path::HostMasquerade(sockets(backends)) }
}

fn sockets(backends: &[Backend]) -> Vec<SocketAddr> {
    backends.iter().map(Backend::socket).collect()
}

/// The VIP to which a host in local gateway mode sends the `Local` clients of a user-defined network.
///
/// The host cannot DNAT to that network's pods itself, because their router would masquerade the replies. The
/// VIP has the same address on every node, so it needs an NB for each node, and the NodePort makes it unique.
pub fn management_vip(port: &ServicePort, family: Family, node: NodeFacts) -> Option<SocketAddr> {
    if node.gateway_mode != Some(GatewayMode::Local) || !node.has_own_nb {
        return None;
    }
    // The host and the writer could guess different subnets for a Node that names none.
    if node.masquerade_subnets.is_empty() {
        return None;
    }
    let address = local_masquerade_address(node.masquerade_subnets, family);
    Some(SocketAddr::new(address, port.node_port?))
}

/// Whether some node masquerades the outside clients of a `Local` Service on a user-defined network.
pub fn loses_source_on_user_network(service: &Service, state: &State) -> bool {
    if !service.is_externally_local() {
        return false;
    }
    // A port that has no NodePort sorts first, and one such port is enough. Port ranges never have one.
    let Some(port) = service.ports.iter().min_by_key(|port| port.node_port) else { return false };
    state.nodes.iter().any(|(name, node)| {
        let node = NodeFacts::new(&name.name, node);
        node.gateway_mode == Some(GatewayMode::Local)
            && (service.has_port_ranges() || management_vip(port, Family::IPv4, node).is_none())
    })
}

/// What a gateway router does to the source address of the clients that it serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Kept,
    Masqueraded,
}

/// One frontend as a node's gateway router serves it.
#[derive(Debug, Clone, PartialEq)]
pub struct OnRouter {
    pub slots: Vec<Backend>,
    pub source: Source,
}

/// The source that these clients have at a backend that is not the router's own node.
pub fn source_at_pods(clients: Clients) -> Source {
    match clients {
        Clients::Outside => Source::Kept,
        Clients::All | Clients::Inside | Clients::Forwarded | Clients::Fallback => {
            Source::Masqueraded
        }
    }
}

/// The backends to write into the row of one node's gateway router.
///
/// A gateway router has its node's IP, so it cannot DNAT to a host-network endpoint there. ovn-kubernetes uses the
/// host masquerade IP instead, which works only with SNAT. So where the source is kept, the router has only the
/// pods, and the host serves the others (see [`Path::Split`]).
pub fn on_router(clients: Clients, selection: &Selection, node: NodeFacts) -> OnRouter {
    if let Some(pods) = pods_keeping_source(clients, selection, node) {
        return OnRouter { slots: pods, source: Source::Kept };
    }
    let mut slots = selection.slots().to_vec();
    for backend in &mut slots {
        let family = Family::of(backend.address);
        let gateway_address = node.addresses.iter().find(|&&address| family.has(address));
        if gateway_address == Some(&backend.address) {
            backend.address = host_masquerade_address(node.masquerade_subnets, family);
        }
    }
    OnRouter { slots, source: Source::Masqueraded }
}

/// The slots of a router that keeps its clients' source, or `None` if it masquerades them.
fn pods_keeping_source(
    clients: Clients,
    selection: &Selection,
    node: NodeFacts,
) -> Option<Vec<Backend>> {
    if source_at_pods(clients) == Source::Masqueraded {
        return None;
    }
    let pods =
        selection.slots().iter().filter(|backend| !node.is_own(backend)).copied().collect_vec();
    if pods.is_empty() { None } else { Some(pods) }
}

/// The backends that a frontend's VIP lists on one side of a node, in the row's order and by their own addresses.
pub fn slots_in_row(served: &ServedFrontend, side: Side, node: NodeFacts) -> Vec<Backend> {
    if side == Side::Switch {
        return served.inside.backend_set.at(node.name, node.zone).slots().to_vec();
    }
    let has_none = served.outside.backend_set.at(node.name, node.zone).backends.is_empty();
    let traffic = match &served.fallback {
        Some(fallback) if has_none => fallback,
        _ => &served.outside,
    };
    let selection = traffic.backend_set.at(node.name, node.zone);
    pods_keeping_source(traffic.clients, selection, node)
        .unwrap_or_else(|| selection.slots().to_vec())
}

/// What rejects the clients of a `Local` frontend on the nodes that have no endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rejecter {
    /// A VIP without a port. It lies beneath the VIPs that have one, so one row can be on every node.
    RowForAddress(IpAddr),
    /// The frontend's own VIP, on those nodes alone.
    RowForPort(SocketAddr),
    /// Only the host's rules (see [`Path::HostRejects`]).
    Host,
}

pub fn rejecter(served: &ServedFrontend, nodes_in_nb: usize) -> Rejecter {
    // A NodePort has no row, because a gateway router drops what is sent to its own address.
    let Some(socket) = served.frontend.socket() else { return Rejecter::Host };
    if served.owns_address {
        return Rejecter::RowForAddress(socket.ip());
    }
    match served.frontend.kind {
        FrontendKind::IngressIp if nodes_in_nb > MAX_NODES_WITH_REJECTING_ROWS => Rejecter::Host,
        FrontendKind::ClusterIp | FrontendKind::IngressIp | FrontendKind::ExternalIp => {
            Rejecter::RowForPort(socket)
        }
        FrontendKind::NodePort => Rejecter::Host,
    }
}
