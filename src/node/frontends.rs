//! What a host does with the traffic for a Service that reaches it before OVN.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;

use ipnet::IpNet;
use itertools::chain;
use serde::{Deserialize, Serialize};

use super::chains::SHARES;
use super::ranges::RangesId;
use super::steering_port::NetworkId;
use crate::base::net::{Destination, Family};
use crate::k8s::{FrontendKind, GatewayMode, Node};
use crate::services::{Clients, HostRoute, Model, Restricted, ServedFrontend};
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
    pub sources: Option<RangesId>,
    /// The timeout of affinity in seconds, where the host chooses among the backends.
    pub affinity: Option<u32>,
    pub network: NetworkId,
    /// For a large Service, the logarithm of the number of its elements.
    pub size_class: Option<u8>,
}

/// A Service with more elements than this is large.
const MAX_SMALL_SERVICE: usize = 1000;

/// One Service's frontends on a host, and the lists of source ranges that they name.
#[derive(Default)]
pub struct HostFrontends {
    pub frontends: Vec<(Destination, HostFrontend)>,
    pub source_ranges: BTreeMap<RangesId, Rc<[IpNet]>>,
    /// A Service has one list for each family, which is thus digested only once.
    ids: BTreeMap<Family, RangesId>,
}

impl HostFrontends {
    /// A host reaches no cluster IP of a user-defined network, and nothing of one that has no number yet.
    pub fn of(model: &Model, name: &str, node: &Node) -> Self {
        let mut all = Self::default();
        let network = model.network.and_then(|network| network.id);
        if model.network.is_some() && network.is_none() {
            return all;
        }
        for served in &model.frontends {
            let on_host = match served.frontend.kind {
                FrontendKind::ClusterIp if network.is_some() => None,
                FrontendKind::ClusterIp => internal(model, served, name, node),
                FrontendKind::NodePort | FrontendKind::IngressIp | FrontendKind::ExternalIp => {
                    Some(external(model, served, name, node))
                }
            };
            let Some(mut on_host) = on_host else { continue };
            on_host.network = network;
            on_host.sources = served
                .allowed_sources
                .as_ref()
                .map(|ranges| all.id_of(served.frontend.family, ranges));
            if on_host.targets().any(|&target| target != served.cluster_ip) {
                on_host.affinity = model.affinity;
            }
            let destinations = served.frontend.destinations(node.node_port_addresses());
            all.frontends.extend(destinations.map(|destination| (destination, on_host.clone())));
        }
        all.with_size_class()
    }

    /// The frontends of another proxy's Service, at which the host only drops barred clients.
    pub fn filtering(restricted: Vec<Restricted>) -> Self {
        let mut all = Self::default();
        for (frontend, ranges) in restricted {
            let filter = HostFrontend {
                sources: Some(all.id_of(frontend.family, &ranges)),
                ..HostFrontend::default()
            };
            all.frontends.extend(
                frontend.destinations(&[]).map(|destination| (destination, filter.clone())),
            );
        }
        all.with_size_class()
    }

    /// Frontends at which the host drops every client.
    pub fn closed(destinations: impl IntoIterator<Item = Destination>) -> Self {
        let mut all = Self::default();
        let nobody = Rc::default();
        for destination in destinations {
            let sources = Some(all.id_of(Family::of(destination.socket.ip()), &nobody));
            all.frontends.push((destination, HostFrontend { sources, ..HostFrontend::default() }));
        }
        all.with_size_class()
    }

    fn id_of(&mut self, family: Family, ranges: &Rc<[IpNet]>) -> RangesId {
        let id = *self.ids.entry(family).or_insert_with(|| RangesId::of(ranges));
        self.source_ranges.insert(id, ranges.clone());
        id
    }

    fn with_size_class(mut self) -> Self {
        let size: usize = self.frontends.iter().map(|(_, frontend)| frontend.element_count()).sum();
        if size > MAX_SMALL_SERVICE {
            self.frontends
                .iter_mut()
                .for_each(|(_, frontend)| frontend.size_class = Some(size.ilog2() as u8));
        }
        self
    }
}

impl HostFrontend {
    /// About how many elements of nftables it takes.
    fn element_count(&self) -> usize {
        const BESIDES_TARGETS_AND_SHARES: usize = 3;
        BESIDES_TARGETS_AND_SHARES + self.targets().count() + self.steered_shares % SHARES
    }

    pub fn targets(&self) -> impl Iterator<Item = &SocketAddr> {
        chain(self.from_outside.targets(), self.from_host.targets()).flatten()
    }

    pub fn only_filters(&self) -> bool {
        self.from_outside == Forwarding::Untouched && self.from_host == Forwarding::Untouched
    }

    pub fn without_dnat(&self) -> Self {
        let strip = |forwarding: &Forwarding| match forwarding.targets() {
            Some([_, ..]) => Forwarding::Untouched,
            _ => forwarding.clone(),
        };
        Self { from_outside: strip(&self.from_outside), from_host: strip(&self.from_host), ..*self }
    }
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
    // The gateway router has the Cluster set then, which an outside client of the cluster IP must not get.
    let from_outside = match served.outside.clients {
        Clients::Forwarded => Forwarding::Masqueraded(backends.clone()),
        Clients::All | Clients::Inside | Clients::Outside => Forwarding::Untouched,
    };
    Some(HostFrontend { from_outside, from_host, ..HostFrontend::default() })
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
        false if is_shared && !served.avoids_router_affinity => (SHARES, from_host.clone()),
        false => (0, from_host.clone()),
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

    HostFrontend { steered_shares, from_outside, from_host, ..HostFrontend::default() }
}
