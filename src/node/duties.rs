//! What one node must do, decided from the cluster's state.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools;

use crate::cluster::{Condition, GatewayMode, Name, Node, State, TrafficPolicy};
use crate::egress::{EVERY_NODE, Egress};
use crate::net::{Family, Protocol};
use crate::services::Subject;
use crate::services::backends::Candidates;
use crate::services::frontends::{Frontend, Frontends, Kind};
use crate::settings::Settings;

const USUAL_BRIDGE: &str = "breth0";

#[derive(Debug, Default)]
pub struct Duties {
    pub node: String,
    pub bridge: String,
    /// Whether outside traffic is passed to the gateway router, as in shared gateway mode.
    pub has_door: bool,
    pub entrances: Vec<Entrance>,
    pub egress: Option<EgressDuties>,
    pub announced: BTreeSet<IpAddr>,
    /// For each `healthCheckNodePort`, the Service and its ready endpoints on this node.
    pub health_ports: BTreeMap<u16, (Name, usize)>,
}

/// An address and port at which a Service's traffic reaches the host.
#[derive(Debug)]
pub struct Entrance {
    pub socket: SocketAddr,
    pub protocol: Protocol,
    pub from_outside: Way,
    pub from_host: Way,
    /// The only clients allowed, where the host and not OVN sees them.
    pub sources: Option<Vec<IpNet>>,
    pub affinity: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Way {
    /// Unchanged to the gateway router.
    Door,
    /// Masqueraded to one of these, and refused if there is none.
    Masqueraded(Vec<SocketAddr>),
    /// To one of these with its source kept, and refused if there is none.
    Kept(Vec<SocketAddr>),
}

#[derive(Debug, Default)]
pub struct EgressDuties {
    pub pod_subnets: Vec<IpNet>,
    pub own_subnets: Vec<IpNet>,
    /// Destinations within the cluster.
    pub internal: Vec<IpNet>,
    /// Pods with the address that they leave with, and the destinations left alone.
    pub sources: Vec<(Vec<IpAddr>, IpAddr, Vec<IpNet>)>,
    /// Pods that leave with whatever address their network gives them.
    pub untouched: Vec<IpAddr>,
    /// Pods with the routing table that they use.
    pub tables: BTreeSet<(IpAddr, u32)>,
}

impl Duties {
    /// Gives nothing if the node is unknown or malformed.
    pub fn of(name: &str, state: &State, settings: &Settings) -> Option<Self> {
        let node = state.node(name)?;
        let gateway = node.gateway.as_ref();
        let announced = state.pool_users().filter(|(_, service)| {
            service
                .pool
                .as_ref()
                .is_some_and(|marks| marks.assigned && marks.announcer.as_deref() == Some(name))
        });
        let mut duties = Self {
            node: name.into(),
            bridge: gateway
                .and_then(|gateway| gateway.bridge.as_deref())
                .filter(|bridge| crate::cluster::is_name(bridge))
                .unwrap_or(USUAL_BRIDGE)
                .into(),
            has_door: gateway.is_some_and(|gateway| gateway.mode == GatewayMode::Shared),
            egress: settings.egress.as_ref().map(|_| EgressDuties::of(name, node, state, settings)),
            announced: announced
                .flat_map(|(_, service)| &service.ingress)
                .map(|ingress| ingress.address)
                .collect(),
            ..Self::default()
        };
        for subject in
            state.exposed().filter_map(|(service, _)| Subject::served(service, state, settings))
        {
            for frontend in Frontends::of(subject, None)
                .granted
                .iter()
                .filter(|frontend| frontend.kind != Kind::ClusterIp)
            {
                duties.add_entrances(subject, frontend, node);
            }
            if let Some(port) = subject.service.health_check_node_port {
                let endpoints = state.slices_of(subject.name).flat_map(|slice| &slice.endpoints);
                let ready = endpoints.filter(|endpoint| {
                    endpoint.condition == Condition::Ready && endpoint.node.as_deref() == Some(name)
                });
                // A dual-stack pod is one endpoint, though it is in a slice of each family.
                let by_family =
                    ready.map(|endpoint| endpoint.address).unique().counts_by(Family::of);
                duties.health_ports.insert(
                    port,
                    (subject.name.clone(), by_family.into_values().max().unwrap_or(0)),
                );
            }
        }
        Some(duties)
    }

    fn add_entrances(&mut self, subject: Subject, frontend: &Frontend, node: &Node) {
        let (service, name) = (subject.service, self.node.as_str());
        let candidates = Candidates::of(subject, frontend.service_port, frontend.family);
        // The cluster IP leads to the Cluster set and follows the endpoints by itself, unless it is `Local`.
        let cluster_ips =
            service.cluster_ips.iter().filter(|&&address| frontend.family.has(address));
        let cluster = Way::Masqueraded(match service.internal_policy {
            TrafficPolicy::Cluster => cluster_ips
                .map(|&address| SocketAddr::new(address, frontend.service_port.port))
                .collect(),
            TrafficPolicy::Local => candidates.cluster(Some(name), node.zone()).backends,
        });
        let from_outside = match service.external_policy {
            TrafficPolicy::Cluster if self.has_door => Way::Door,
            TrafficPolicy::Cluster => cluster.clone(),
            TrafficPolicy::Local => {
                let local = candidates.local(name).backends;
                // The router would have to masquerade what it sends to its own node.
                let has_pod = local.iter().any(|backend| !node.addresses.contains(&backend.ip()));
                if self.has_door && has_pod { Way::Door } else { Way::Kept(local) }
            }
        };
        let own = node
            .node_port_addresses()
            .iter()
            .copied()
            .filter(|&address| frontend.family.has(address));
        self.entrances.extend(
            frontend
                .address
                .map_or_else(|| own.collect(), |address| vec![address])
                .into_iter()
                .map(|address| Entrance {
                    socket: SocketAddr::new(address, frontend.port),
                    protocol: frontend.service_port.protocol,
                    from_outside: from_outside.clone(),
                    from_host: cluster.clone(),
                    sources: frontend.allowed_sources(service),
                    affinity: service.affinity.is_some(),
                }),
        );
    }
}

impl EgressDuties {
    fn of(name: &str, node: &Node, state: &State, settings: &Settings) -> Self {
        let pod_subnets = settings.pod_subnets(state);
        let nodes = state.nodes.iter().flat_map(|(_, node)| node.every_address()).map(IpNet::from);
        let internal = nodes
            .chain(pod_subnets.iter().copied())
            .chain(settings.router_subnets(state))
            .collect();
        let mut duties = Self {
            pod_subnets,
            own_subnets: node.pod_subnets.clone(),
            internal,
            ..Self::default()
        };
        for egress in Egress::all(state, settings)
            .filter(|egress| egress.host == Some(name) || egress.host == Some(EVERY_NODE))
        {
            let (request, everywhere) =
                (egress.request.clone().unwrap_or_default(), egress.leaves_from_every_node());
            if everywhere != (egress.host == Some(EVERY_NODE)) {
                continue;
            }
            let pods = egress
                .pods(state, settings)
                .into_iter()
                .filter(|(_, node)| !everywhere || *node == Some(name));
            let pods = pods.map(|(address, _)| address).collect_vec();
            if let Some(&table) = settings
                .egress
                .as_ref()
                .and_then(|egress| egress.networks.get(request.network.as_str()))
            {
                duties.tables.extend(pods.iter().map(|&pod| (pod, table)));
            }
            if everywhere {
                duties.untouched.extend(pods);
                continue;
            }
            for source in Family::BOTH.into_iter().filter_map(|family| egress.source(family)) {
                duties.sources.push((pods.clone(), source, request.except.clone()));
            }
        }
        duties
    }
}
