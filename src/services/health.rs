//! Decides which endpoints get an active check, and who probes each.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use itertools::Itertools;

use super::api::HealthCheck;
use super::endpoints::Endpoints;
use crate::cluster::{Condition, Endpoint, Service, State};
use crate::settings::{FeatureGates, Settings};
use crate::util::net::{Family, Protocol};
use crate::util::{Name, Text};

const MAX_ENDPOINTS_OF_SERVICE: usize = 256;
/// The leader follows every checked endpoint of the cluster on its one thread.
const MAX_ENDPOINTS_OF_CLUSTER: usize = 2048;

/// One check of one endpoint. Services that ask for the same share it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Target {
    pub socket: SocketAddr,
    pub check: HealthCheck,
    /// The node whose agent probes. The leader probes an endpoint that is on no node.
    ///
    /// A NetworkPolicy always admits a pod's own node. From any other, a protected pod would look dead.
    pub node: Option<Text>,
}

/// Why a Service's endpoints are not checked.
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Unchecked {
    #[error("it has no TCP port")]
    NoTcpPort,
    /// From the host, the same address may be another network's pod.
    #[error("it is on a user-defined network")]
    UserDefinedNetwork,
    #[error("its {0} endpoints pass the limit of {MAX_ENDPOINTS_OF_SERVICE}")]
    TooManyEndpoints(usize),
    #[error(
        "older Services use up the cluster's limit of {MAX_ENDPOINTS_OF_CLUSTER} checked endpoints"
    )]
    ClusterIsFull,
}

impl Unchecked {
    pub fn message(&self) -> String {
        format!("its endpoints are not checked, because {self}")
    }
}

/// Whether the agent sends traffic to a Service's endpoints: it serves that Service, or one that gives it a share.
pub fn are_endpoints_used(name: &Name, state: &State, settings: &Settings) -> bool {
    let is_served = |name| state.is_served_by_agent(name, settings.services);
    is_served(name) || state.giving_share_to(name).iter().any(is_served)
}

/// Every Service that asks for a check, oldest first, with its targets.
pub fn all_targets<'a>(
    state: &'a State,
    settings: &Settings,
) -> Vec<(&'a Name, Result<BTreeSet<Target>, Unchecked>)> {
    let services =
        state.controlled().into_iter().filter_map(|name| Some((name, state.services.get(name)?)));
    let mut room = MAX_ENDPOINTS_OF_CLUSTER;
    let mut all = Vec::new();
    for (name, service) in services.sorted_by_key(|(_, service)| service.created) {
        let Some(check) = &service.controls().health_check else { continue };
        if !are_endpoints_used(name, state, settings) {
            continue;
        }
        let targets = targets(name, service, check, state).and_then(|targets| {
            room = room.checked_sub(targets.len()).ok_or(Unchecked::ClusterIsFull)?;
            Ok(targets)
        });
        all.push((name, targets));
    }
    all
}

/// The endpoints of a Service that serve, each at the target port of the Service's first TCP port.
fn targets(
    name: &Name,
    service: &Service,
    check: &HealthCheck,
    state: &State,
) -> Result<BTreeSet<Target>, Unchecked> {
    if state.networks.primary_network(name).is_some() {
        return Err(Unchecked::UserDefinedNetwork);
    }
    let port = service.ports.iter().find(|port| port.protocol == Protocol::Tcp);
    let port = port.ok_or(Unchecked::NoTcpPort)?;
    let endpoints = Endpoints::new(name, service, state, FeatureGates::default());
    let mut candidates = Vec::new();
    for &cluster_ip in &service.cluster_ips {
        candidates.extend(endpoints.candidates(port, Family::of(cluster_ip)).all);
    }
    candidates.retain(|candidate| {
        candidate.endpoint.condition != Condition::Unready
            && may_probe(candidate.endpoint.address, state)
    });
    if candidates.len() > MAX_ENDPOINTS_OF_SERVICE {
        return Err(Unchecked::TooManyEndpoints(candidates.len()));
    }
    let targets = candidates.iter().map(|candidate| Target {
        socket: candidate.weighted.backend.socket(),
        check: check.clone(),
        node: node_of(candidate.endpoint, state),
    });
    Ok(targets.collect())
}

/// Tenants write the addresses. None may lead to the prober itself, to a cloud's metadata, or to another Service.
pub fn may_probe(address: IpAddr, state: &State) -> bool {
    !is_special(address) && state.services_at(address).next().is_none()
}

/// The metadata services that are not link-local: those of AWS in IPv6, of Alibaba Cloud, and of Azure.
const METADATA_ADDRESSES: [IpAddr; 3] = [
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
];

/// Whether an address stands for the prober itself, for its link or its cloud, or for many hosts.
pub fn is_special(address: IpAddr) -> bool {
    let is_local = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    };
    is_local
        || METADATA_ADDRESSES.contains(&address)
        || address.is_loopback()
        || address.is_unspecified()
        || address.is_multicast()
}

/// A slice that someone wrote by hand may name no node, so the address counts too.
pub fn node_of(endpoint: &Endpoint, state: &State) -> Option<Text> {
    if let Some(node) = &endpoint.node
        && state.node(node).is_some()
    {
        return Some(node.clone());
    }
    if let Some(node) = state.node_at(endpoint.address) {
        return Some(node.into());
    }
    let mut nodes = state.nodes.iter();
    let (name, _) = nodes.find(|(_, node)| {
        node.pod_subnets.iter().any(|subnet| subnet.contains(&endpoint.address))
    })?;
    Some(name.name.clone())
}

/// Also the name under which a node agent publishes its verdict.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.socket, self.check)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::services::api::HEALTH_CHECK_ANNOTATION;
    use crate::testing::*;

    fn checked(service: Object) -> Object {
        service.annotate(HEALTH_CHECK_ANNOTATION, "tcp")
    }

    fn described(objects: Vec<serde_json::Value>) -> Vec<String> {
        let state = state(all![nodes(2), objects]);
        let describe = |target: &Target| {
            format!("{} by {}", target.socket, target.node.as_deref().unwrap_or("the leader"))
        };
        let all = all_targets(&state, &Settings::default()).into_iter();
        all.map(|(_, targets)| match targets {
            Ok(targets) => targets.iter().map(describe).join(", "),
            Err(why) => why.to_string(),
        })
        .collect()
    }

    #[test]
    fn an_endpoint_is_probed_by_its_own_node_or_the_leader_or_not_at_all() {
        let dual_stack = checked(service("web", "10.96.0.10 fd96::10"));
        let other = service("other", "10.96.0.11").external("192.0.2.9");
        for (endpoint, expected) in [
            ("10.244.1.3 n1", "10.244.1.3:8080 by n1"),
            ("10.244.1.3 n2", "10.244.1.3:8080 by n2"),
            ("10.244.2.3 gone", "10.244.2.3:8080 by n2"),
            ("172.18.0.2 gone", "172.18.0.2:8080 by n2"),
            ("203.0.113.5", "203.0.113.5:8080 by the leader"),
            ("10.244.1.3 n1 draining", "10.244.1.3:8080 by n1"),
            ("10.244.1.3 n1 unready", ""),
            ("127.0.0.1", ""),
            ("0.0.0.0", ""),
            ("169.254.169.254", ""),
            ("100.100.100.200", ""),
            ("224.0.0.1", ""),
            ("::1", ""),
            ("fe80::1", ""),
            ("10.96.0.11", ""),
            ("192.0.2.9", ""),
        ] {
            assert_eq!(
                described(all![dual_stack, other, slice("web", &[endpoint])]),
                [expected],
                "{endpoint}"
            );
        }
    }

    #[test]
    fn a_service_that_cannot_be_checked_says_why_and_older_ones_keep_their_checks() {
        let endpoints = |count: usize| {
            (0..count).map(|n| format!("203.0.{}.{}", n / 200, n % 200 + 1)).collect_vec()
        };
        let udp = checked(web()).set("spec.ports.0.protocol", "UDP");
        assert_eq!(described(all![udp]), ["it has no TCP port"]);
        let large = all![checked(web()), slice("web", &endpoints(257))];
        assert_eq!(described(large), ["its 257 endpoints pass the limit of 256"]);

        let mut many = Vec::new();
        for number in 1..=9 {
            let name = format!("s{number}");
            many.extend(all![
                checked(service(&name, &format!("10.96.0.{number}"))),
                slice(&name, &endpoints(256))
            ]);
        }
        let is_full =
            described(many).iter().map(|text| text.contains("cluster's limit")).collect_vec();
        assert_eq!(is_full, [[false].repeat(8), vec![true]].concat());
    }
}
