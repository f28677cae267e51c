//! Decides which Services a node may leave without rows, and which traps then catch their first packets.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::{Either, chain};

use super::claims::is_shared;
use super::hand_over::is_ovnkubes;
use super::{Inputs, Model};
use crate::cluster::{ALWAYS_PROGRAMMED_ANNOTATION, Endpoint, Port, Service, State};
use crate::util::Name;
use crate::util::net::{Family, Protocol};

const DNS_PORT: u16 = 53;

/// The rows of a Service with more frontends times endpoints than this would keep a first packet waiting too long.
const MAX_COLD_ENTRIES: usize = 2_000;

/// The packets that OVN passes to the node agent while their Service has no rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Trap {
    /// All packets to a cluster IP, an ingress IP or an external IP.
    Address(IpAddr),
    /// The TCP packets to this port on the node's own addresses.
    NodePort(Family, u16),
}

/// Why a Service has its rows on a node, used or not.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum AlwaysProgrammed {
    #[error("it has the annotation {ALWAYS_PROGRAMMED_ANNOTATION}")]
    Annotated,
    /// A node agent that restarts cannot write rows before it has reached the API server.
    #[error("it is the API server's")]
    ApiServer,
    /// Its own ACLs catch the first packets then.
    #[error("it is idled")]
    Idled,
    /// The traps are only on the switches of the Service's own network.
    #[error("a ClusterNetworkConnect shares it with other networks")]
    Connected,
    #[error("it serves DNS")]
    Dns,
    /// Connections that ovnkube's rows began would otherwise keep backends that have gone.
    #[error("it is changing proxies")]
    ChangingProxies,
    /// A pod that reaches itself needs the row's hairpin flows for as long as the connection lasts.
    #[error("it has an endpoint on this node")]
    LocalEndpoint,
    /// A trap on that address would hold the other owner's packets too.
    #[error("something else uses its address {0}")]
    SharedAddress(IpAddr),
    #[error("another Service has its NodePort {0}")]
    SharedNodePort(u16),
    /// An ACL cannot match the port of a fragment, so a fragmented datagram would pass the trap.
    #[error("it has a UDP NodePort")]
    UdpNodePort,
    #[error("it has an SCTP port")]
    Sctp,
    /// Ranges may have SCTP ports, and their ACLs may drop a packet before a trap sees it.
    #[error("it has port ranges")]
    PortRanges,
    #[error("its frontends times its endpoints pass {MAX_COLD_ENTRIES}")]
    Large,
}

impl Trap {
    pub fn family(self) -> Family {
        match self {
            Self::Address(address) => Family::of(address),
            Self::NodePort(family, _) => family,
        }
    }

    /// The Services that ask for this address or NodePort.
    pub fn services(self, state: &State) -> impl Iterator<Item = &Name> {
        match self {
            Self::Address(address) => Either::Left(state.services_at(address)),
            Self::NodePort(family, number) => {
                let port = Port { protocol: Protocol::Tcp, number, family, address: None };
                Either::Right(state.claims.on(port).map(|claim| &claim.service))
            }
        }
    }

    /// Every trap that a Service could have, whichever of its frontends are served.
    pub fn possible_for(service: &Service) -> BTreeSet<Self> {
        let addresses = chain(service.cluster_ips.iter().copied(), service.exposed_addresses());
        let mut traps: BTreeSet<_> = addresses.map(Self::Address).collect();
        let tcp_ports = service.ports.iter().filter(|port| port.protocol == Protocol::Tcp);
        for number in tcp_ports.filter_map(|port| port.node_port) {
            for &cluster_ip in &service.cluster_ips {
                traps.insert(Self::NodePort(Family::of(cluster_ip), number));
            }
        }
        traps
    }
}

/// The traps that stand in for a Service's rows on a node. `None` stands for a node without an endpoint.
pub fn traps(
    model: &Model,
    node: Option<&str>,
    inputs: Inputs,
) -> Result<BTreeSet<Trap>, AlwaysProgrammed> {
    let Inputs { state, foreign, .. } = inputs;
    if let Some(reason) = reason_in_service(model, inputs) {
        return Err(reason);
    }
    let endpoints = || state.slices_of(model.name).flat_map(|slice| &slice.endpoints);
    if let Some(node) = node
        && endpoints().any(|endpoint| is_on_node(endpoint, node, state))
    {
        return Err(AlwaysProgrammed::LocalEndpoint);
    }
    if model.frontends.len() * endpoints().count().max(1) > MAX_COLD_ENTRIES {
        return Err(AlwaysProgrammed::Large);
    }
    let mut traps = BTreeSet::new();
    for served in &model.frontends {
        let frontend = served.frontend;
        let trap = match (frontend.protocol(), frontend.address) {
            (Protocol::Sctp, _) => return Err(AlwaysProgrammed::Sctp),
            (Protocol::Udp, None) => return Err(AlwaysProgrammed::UdpNodePort),
            (Protocol::Tcp, None) => {
                let trap = Trap::NodePort(frontend.family, frontend.port);
                if trap.services(state).any(|user| user != model.name) {
                    return Err(AlwaysProgrammed::SharedNodePort(frontend.port));
                }
                trap
            }
            (Protocol::Tcp | Protocol::Udp, Some(address)) => {
                if is_shared(address, model.name, state, foreign) {
                    return Err(AlwaysProgrammed::SharedAddress(address));
                }
                Trap::Address(address)
            }
        };
        traps.insert(trap);
    }
    Ok(traps)
}

fn reason_in_service(model: &Model, inputs: Inputs) -> Option<AlwaysProgrammed> {
    let Model { name, service, .. } = *model;
    if service.is_always_programmed != Some(false) {
        Some(AlwaysProgrammed::Annotated)
    } else if name.namespace == "default" && name.name == "kubernetes" {
        Some(AlwaysProgrammed::ApiServer)
    } else if service.idling.wakes_on_traffic() {
        Some(AlwaysProgrammed::Idled)
    } else if service.has_port_ranges() {
        Some(AlwaysProgrammed::PortRanges)
    } else if service.ports.iter().any(|port| port.port == DNS_PORT) {
        Some(AlwaysProgrammed::Dns)
    } else if service.hand_over.phase.is_some() || is_ovnkubes(name, inputs.state, inputs.settings)
    {
        Some(AlwaysProgrammed::ChangingProxies)
    } else {
        None
    }
}

/// A slice that someone wrote by hand may name no node, so the address counts too.
fn is_on_node(endpoint: &Endpoint, name: &str, state: &State) -> bool {
    if endpoint.node.as_deref() == Some(name) {
        return true;
    }
    let Some(node) = state.node(name) else { return false };
    node.addresses.contains(&endpoint.address)
        || node.pod_subnets.iter().any(|subnet| subnet.contains(&endpoint.address))
}
