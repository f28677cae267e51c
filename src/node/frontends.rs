//! What a host does with the traffic for a Service that reaches it before OVN.

use std::net::SocketAddr;

use ipnet::IpNet;
use itertools::Itertools;

use crate::cluster::{Condition, GatewayMode, Node, TrafficPolicy};
use crate::net::{Family, Protocol};
use crate::services::Subject;
use crate::services::backends::Candidates;
use crate::services::frontends::{Frontend, Frontends, Kind};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub socket: SocketAddr,
    pub protocol: Protocol,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct HostFrontend {
    /// Whether what arrives on the gateway bridge is passed unchanged to the gateway router.
    pub is_steered: bool,
    /// For all else that arrives, on any interface.
    pub from_outside: Forwarding,
    pub from_host: Forwarding,
    /// The only clients allowed, where the host and not OVN sees them.
    pub sources: Option<Vec<IpNet>>,
    pub affinity: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Forwarding {
    #[default]
    Untouched,
    /// Untranslated to the node's switch, instead of to its gateway router.
    ViaManagementPort,
    /// Masqueraded to one of these, and refused if there is none.
    Masqueraded(Vec<SocketAddr>),
    /// To one of these with its source kept, and refused if there is none.
    Kept(Vec<SocketAddr>),
}

impl Forwarding {
    /// Nothing, if the destination is not translated.
    pub fn targets(&self) -> Option<&[SocketAddr]> {
        match self {
            Self::Untouched | Self::ViaManagementPort => None,
            Self::Masqueraded(targets) | Self::Kept(targets) => Some(targets),
        }
    }
}

pub fn of(subject: Subject, name: &str, node: &Node) -> Vec<(Key, HostFrontend)> {
    let mut all = Vec::new();
    for frontend in Frontends::of(subject, None).granted {
        let on_host = match frontend.kind {
            Kind::ClusterIp => internal(subject, &frontend, name, node),
            _ => Some(external(subject, &frontend, name, node)),
        };
        let Some(on_host) = on_host else { continue };
        let addresses = match &frontend.address {
            Some(address) => std::slice::from_ref(address),
            None => node.node_port_addresses(),
        };
        for &address in addresses.iter().filter(|&&address| frontend.family.has(address)) {
            let socket = SocketAddr::new(address, frontend.port);
            all.push((Key { socket, protocol: frontend.service_port.protocol }, on_host.clone()));
        }
    }
    all
}

/// ovnkube routes a host's traffic for cluster IPs to the gateway router. That cannot refuse it,
/// since the two share a MAC address, and may not have the Local set.
fn internal(
    subject: Subject,
    frontend: &Frontend,
    name: &str,
    node: &Node,
) -> Option<HostFrontend> {
    node.gateway.as_ref()?;
    let candidates = Candidates::of(subject, frontend.service_port, frontend.family);
    let from_host = match subject.service.internal_policy {
        TrafficPolicy::Cluster
            if candidates.cluster(Some(name), node.zone()).backends.is_empty() =>
        {
            Forwarding::ViaManagementPort
        }
        TrafficPolicy::Cluster => return None,
        TrafficPolicy::Local => {
            let local = candidates.local(name).backends;
            // The host drops a packet of its own that the switch sends back to it.
            match local.iter().any(|backend| node.addresses.contains(&backend.ip())) {
                true => Forwarding::Masqueraded(local),
                false => Forwarding::ViaManagementPort,
            }
        }
    };
    Some(HostFrontend {
        from_host,
        affinity: subject.service.affinity.is_some(),
        ..Default::default()
    })
}

fn external(subject: Subject, frontend: &Frontend, name: &str, node: &Node) -> HostFrontend {
    let service = subject.service;
    let candidates = Candidates::of(subject, frontend.service_port, frontend.family);
    let mut targets = candidates.cluster(Some(name), node.zone()).backends;
    // The cluster IP leads to the Cluster set, and follows the endpoints by itself. Under an
    // internal `Local` policy it does so only on a gateway router.
    if !targets.is_empty()
        && (node.gateway.is_some() || service.internal_policy == TrafficPolicy::Cluster)
    {
        let cluster_ips = service.cluster_ips.iter().filter(|&&it| frontend.family.has(it));
        targets = cluster_ips.map(|&it| SocketAddr::new(it, frontend.service_port.port)).collect();
    }
    let from_host = Forwarding::Masqueraded(targets);
    let is_shared = node.gateway_mode() == Some(GatewayMode::Shared);
    let (is_steered, from_outside) = match service.external_policy {
        TrafficPolicy::Cluster => (is_shared, from_host.clone()),
        TrafficPolicy::Local => {
            let local = candidates.local(name).backends;
            // The router would have to masquerade what it sends to its own node.
            let has_pod = local.iter().any(|backend| !node.addresses.contains(&backend.ip()));
            // In shared gateway mode a pod's replies leave through the router, so what does not
            // come that way can neither keep its source nor choose among the backends.
            if has_pod && is_shared {
                (true, from_host.clone())
            } else {
                (false, Forwarding::Kept(local))
            }
        }
    };
    HostFrontend {
        is_steered,
        from_outside,
        from_host,
        sources: frontend.allowed_sources(service),
        affinity: service.affinity.is_some(),
    }
}

/// The `healthCheckNodePort`, with the ready endpoints on this node. A dual-stack pod is one
/// endpoint, though it is in a slice of each family.
pub fn health_port(subject: Subject, node: &str) -> Option<(u16, usize)> {
    let port = subject.service.health_check_node_port?;
    let ready = (subject.state.slices_of(subject.name).flat_map(|slice| &slice.endpoints))
        .filter(|it| it.condition == Condition::Ready && it.node.as_deref() == Some(node));
    let by_family = ready.map(|endpoint| endpoint.address).unique().counts_by(Family::of);
    Some((port, by_family.into_values().max().unwrap_or(0)))
}
