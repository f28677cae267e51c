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
    service: Name,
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
    pub snats: Vec<Snat>,
    /// Pods that leave with whatever address their network gives them.
    pub untouched: Vec<IpAddr>,
    /// Pods with the routing table that they use.
    pub tables: BTreeSet<(IpAddr, u32)>,
}

/// Pods with the address that they leave with.
#[derive(Debug)]
pub struct Snat {
    service: Name,
    pub pods: Vec<IpAddr>,
    pub source: IpAddr,
    /// The destinations left alone.
    pub except: Vec<IpNet>,
}

impl Duties {
    /// What is in doubt stays as it was `before`, as its rows in NB do: a Service with a malformed
    /// slice, or all but announcing if the Node is gone or malformed.
    pub fn of(
        name: &str,
        state: &State,
        settings: &Settings,
        before: Option<Self>,
    ) -> Option<Self> {
        let fresh = state.node(name).map(|node| Self::afresh(name, node, state, settings));
        let mut duties = match (fresh, before) {
            (Some(fresh), Some(before)) => fresh.keeping(before, state),
            (fresh, before) => fresh.or(before)?,
        };
        let announced = (state.pool_users().map(|(_, service)| service))
            .filter(|service| service.is_assigned() && service.announcer() == Some(name));
        duties.announced = announced.flat_map(|it| &it.ingress).map(|it| it.address).collect();
        Some(duties)
    }

    /// Each UDP address and port that the host itself translates, with each of its targets.
    pub fn udp_translations(&self) -> BTreeSet<(SocketAddr, SocketAddr)> {
        let mut translations = BTreeSet::new();
        for entrance in self.entrances.iter().filter(|it| it.protocol == Protocol::Udp) {
            for way in [&entrance.from_outside, &entrance.from_host] {
                if let Way::Masqueraded(targets) | Way::Kept(targets) = way {
                    translations.extend(targets.iter().map(|&target| (entrance.socket, target)));
                }
            }
        }
        translations
    }

    fn keeping(mut self, before: Self, state: &State) -> Self {
        let in_doubt = |service: &Name| state.doubt(service).is_some();
        self.entrances.retain(|new| !in_doubt(&new.service));
        self.entrances.extend(before.entrances.into_iter().filter(|old| in_doubt(&old.service)));
        if let (Some(egress), Some(before)) = (&mut self.egress, before.egress) {
            egress.snats.retain(|new| !in_doubt(&new.service));
            egress.snats.extend(before.snats.into_iter().filter(|old| in_doubt(&old.service)));
        }
        self
    }

    fn afresh(name: &str, node: &Node, state: &State, settings: &Settings) -> Self {
        let gateway = node.gateway.as_ref();
        let mut duties = Self {
            node: name.into(),
            bridge: gateway
                .and_then(|gateway| gateway.bridge.as_deref())
                .filter(|bridge| crate::cluster::is_name(bridge))
                .unwrap_or(USUAL_BRIDGE)
                .into(),
            has_door: gateway.is_some_and(|gateway| gateway.mode == GatewayMode::Shared),
            egress: settings.egress.as_ref().map(|_| EgressDuties::of(name, node, state, settings)),
            ..Self::default()
        };
        for subject in state.exposed().filter_map(|(it, _)| Subject::served(it, state, settings)) {
            let frontends = Frontends::of(subject, None).granted;
            for frontend in frontends.iter().filter(|frontend| frontend.kind != Kind::ClusterIp) {
                duties.add_entrances(subject, frontend, node);
            }
            if let Some(port) = subject.service.health_check_node_port {
                duties.health_ports.insert(port, (subject.name.clone(), ready_on(name, subject)));
            }
        }
        duties
    }

    fn add_entrances(&mut self, subject: Subject, frontend: &Frontend, node: &Node) {
        let (service, name) = (subject.service, self.node.as_str());
        let candidates = Candidates::of(subject, frontend.service_port, frontend.family);
        // The cluster IP leads to the Cluster set and follows the endpoints by itself, unless it is
        // `Local`.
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
        let addresses = match &frontend.address {
            Some(address) => std::slice::from_ref(address),
            None => node.node_port_addresses(),
        };
        for &address in addresses.iter().filter(|&&address| frontend.family.has(address)) {
            self.entrances.push(Entrance {
                service: subject.name.clone(),
                socket: SocketAddr::new(address, frontend.port),
                protocol: frontend.service_port.protocol,
                from_outside: from_outside.clone(),
                from_host: cluster.clone(),
                sources: frontend.allowed_sources(service),
                affinity: service.affinity.is_some(),
            });
        }
    }
}

/// A dual-stack pod is one endpoint, though it is in a slice of each family.
fn ready_on(node: &str, subject: Subject) -> usize {
    let ready = (subject.state.slices_of(subject.name).flat_map(|slice| &slice.endpoints))
        .filter(|it| it.condition == Condition::Ready && it.node.as_deref() == Some(node));
    let by_family = ready.map(|endpoint| endpoint.address).unique().counts_by(Family::of);
    by_family.into_values().max().unwrap_or(0)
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
            duties.snats.extend(egress.sources().map(|source| Snat {
                service: egress.name.clone(),
                pods: pods.clone(),
                source,
                except: request.except.clone(),
            }));
        }
        duties
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::manifest::Manifests;

    const NODE: &str = "{kind: Node, metadata: {name: n1}}";

    fn service(announcer: &str) -> String {
        format!(
            "{{kind: Service,
              metadata: {{name: web, annotations: {{ovn-nb-agent/announcer: {announcer}}}}},
              spec: {{type: LoadBalancer, clusterIP: 10.96.0.10, externalTrafficPolicy: Local,
                ports: [{{port: 80}}]}},
              status: {{loadBalancer: {{ingress: [{{ip: 192.0.2.1}}]}},
                conditions: [{{type: ovn-nb-agent/AddressAssigned}}]}}}}"
        )
    }

    fn slice(port: i32) -> String {
        format!(
            "{{kind: EndpointSlice,
              metadata: {{name: web, labels: {{kubernetes.io/service-name: web}}}},
              ports: [{{port: {port}}}], endpoints: [{{addresses: [10.244.1.3], nodeName: n1}}]}}"
        )
    }

    fn duties(objects: &[&str], before: Option<Duties>) -> Option<Duties> {
        let mut manifests = Manifests::default();
        manifests.add_text("test", &objects.join("\n---\n"));
        Duties::of("n1", &manifests.state, &Settings::default(), before)
    }

    #[test]
    fn a_service_with_a_malformed_slice_keeps_its_way_in() {
        let before = duties(&[NODE, &service("n1"), &slice(8080)], None);
        let after = duties(&[NODE, &service("n1"), &slice(70_000)], before).unwrap();
        let ways = after.entrances.into_iter().map(|entrance| entrance.from_outside).collect_vec();
        assert_eq!(ways, [Way::Kept(vec!["10.244.1.3:8080".parse().unwrap()])]);
    }

    #[test]
    fn a_deleted_node_keeps_its_rules_but_stops_announcing_once_replaced() {
        let before = duties(&[NODE, &service("n1")], None).unwrap();
        assert_eq!(before.announced.len(), 1);
        let after = duties(&[&service("n2")], Some(before)).unwrap();
        assert_eq!((after.entrances.len(), after.announced.len()), (1, 0));
    }
}
