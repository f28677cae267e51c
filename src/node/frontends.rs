//! What a host does with the traffic for a Service that reaches it before OVN.

use std::net::SocketAddr;
use std::rc::Rc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::chains::SHARES;
use super::steering_port::NetworkId;
use crate::base::net::Destination;
use crate::k8s::{FrontendKind, GatewayMode, Node};
use crate::services::{Clients, HostRoute, Model, ServedFrontend};
use crate::topology::ovnkube::local_masquerade_address;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HostFrontend {
    /// How many of the [`SHARES`] of what arrives on the gateway bridge are passed unchanged to
    /// the gateway router.
    pub steered_shares: usize,
    /// For all else that arrives, on any interface.
    pub from_outside: Forwarding,
    pub from_host: Forwarding,
    /// The only clients allowed, where the host and not OVN sees them.
    pub sources: Option<Rc<[IpNet]>>,
    pub affinity: bool,
    pub network: NetworkId,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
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

/// A host reaches no cluster IP of a user-defined network, and nothing of one that has no number yet.
pub fn of(model: &Model, name: &str, node: &Node) -> Vec<(Destination, HostFrontend)> {
    let (mut all, network) = (Vec::new(), model.network.and_then(|it| it.id));
    for served in model.frontends.iter().filter(|_| model.network.is_some() == network.is_some()) {
        let on_host = match served.frontend.kind {
            FrontendKind::ClusterIp => {
                internal(model, served, name, node).filter(|_| network.is_none())
            }
            _ => Some(external(model, served, name, node)),
        };
        if let Some(on_host) = on_host {
            let on_host = HostFrontend { affinity: model.affinity.is_some(), network, ..on_host };
            let destinations = served.frontend.destinations(node.node_port_addresses());
            all.extend(destinations.map(|destination| (destination, on_host.clone())));
        }
    }
    all
}

/// ovnkube routes a host's traffic for cluster IPs to the gateway router. That cannot refuse it,
/// since the two share a MAC address, and may have no row for it or not the Local set.
fn internal(
    model: &Model,
    served: &ServedFrontend,
    name: &str,
    node: &Node,
) -> Option<HostFrontend> {
    node.gateway.as_ref()?;
    let choice = &served.inside.choice;
    let backends = &choice.at(name, node.zone()).backends;
    let is_own_backend = backends.iter().any(|it| node.addresses.contains(&it.ip()));
    let from_host = match model.only_on_switches {
        _ if backends.is_empty() => Forwarding::ViaManagementPort,
        None if !choice.is_local => return None,
        Some(HostRoute::Direct) => Forwarding::Masqueraded(backends.clone()),
        // The host drops a packet of its own that the switch sends back to it.
        _ if is_own_backend => Forwarding::Masqueraded(backends.clone()),
        _ => Forwarding::ViaManagementPort,
    };
    Some(HostFrontend { from_host, ..HostFrontend::default() })
}

fn external(model: &Model, served: &ServedFrontend, name: &str, node: &Node) -> HostFrontend {
    // The cluster IP leads to the same backends, and follows the endpoints by itself. Under an
    // internal `Local` policy it does so only on a gateway router.
    let is_cluster_ip_usable = node.gateway.is_some() || !model.is_internally_local();
    let from_host =
        Forwarding::Masqueraded(match &served.inside.choice.at(name, node.zone()).backends {
            backends if backends.is_empty() || !is_cluster_ip_usable => backends.clone(),
            _ => vec![served.cluster_ip],
        });
    let is_shared = node.gateway_mode() == Some(GatewayMode::Shared);
    let outside = served.outside.choice.at(name, node.zone());
    let (pods, hosts) = outside.pods_and_hosts(&node.addresses);
    let (steered_shares, from_outside) = match served.outside.clients == Clients::Outside {
        false => (if is_shared { SHARES } else { 0 }, from_host.clone()),
        true if !is_shared && model.network.is_some() && !pods.is_empty() => {
            let address =
                local_masquerade_address(&node.masquerade_subnets, served.frontend.family);
            let port = served.frontend.service_port.node_port.filter(|_| node.has_own_nb);
            let vip = address.zip(port).map(SocketAddr::from);
            (0, vip.map_or(from_host.clone(), |vip| Forwarding::Kept(vec![vip])))
        }
        true if !is_shared || pods.is_empty() => (0, Forwarding::Kept(outside.backends.clone())),
        // In shared gateway mode a pod's replies leave through the router, so what does not come
        // that way can neither keep its source nor choose among the backends.
        true if hosts.is_empty() => (SHARES, from_host.clone()),
        // The router would have to masquerade what it sends to its own node.
        true => ((SHARES * pods.len() / outside.backends.len()).max(1), Forwarding::Kept(hosts)),
    };
    let sources = served.allowed_sources.clone();
    HostFrontend { steered_shares, from_outside, from_host, sources, ..HostFrontend::default() }
}
