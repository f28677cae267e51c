//! How to recognise the rows that ovn-kubernetes makes, and the packets that it marks.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::base::net::{self, Family};
use crate::base::settings::{Names, Served, Settings};
use crate::base::{Name, Text};
use crate::nbdb::models::{LoadBalancer, LogicalRouterPolicy};
use crate::nbdb::{Cache, Condition, Uuid};

const KIND_KEY: &str = "k8s.ovn.org/kind";
const OWNER_KEY: &str = "k8s.ovn.org/owner";
const DEFAULT_JOIN_SUBNETS: [&str; 2] = ["100.64.0.0/16", "fd98::/64"];

/// The priority of an egress service's reroute policies.
pub const REROUTE_PRIORITY: i64 = 101;

/// The packet mark of a pod's replies, which are not rerouted.
pub const REPLY_MARK: u32 = 42;
/// The packet mark of traffic from pods to nodes.
pub const TO_NODE_MARK: u32 = 1008;
/// The packet mark of an EgressIP's traffic that leaves through another interface of the host.
pub const EGRESS_IP_MARK: u32 = 1009;
/// The packet mark for which the host routes cluster IPs through the management port.
pub const VIA_MANAGEMENT_PORT_MARK: u32 = 0x0017_45ec;

/// The priority of the `ip rule`s that route by [`network_mark`].
pub const NETWORK_RULE_PRIORITY: u32 = 2000;

/// The packet mark by which the host and the gateway bridge route to a user-defined network.
pub fn network_mark(id: u16) -> u32 {
    0x1000 + u32::from(id)
}

/// The address that the host routes to a user-defined network's switch, where that is of no pod.
pub fn local_masquerade_address(subnets: &[IpNet], family: Family) -> Option<IpAddr> {
    net::host_in(subnets, family, 3)
}

/// The cluster router's port on the join switch.
pub fn join_port(names: &Names) -> Text {
    format!("rtoj-{}", names.cluster_router).into()
}

/// The subnets between the cluster router and the gateway routers, or ovnkube's defaults if NB has
/// no such port.
pub fn join_subnets(cache: &Cache, names: &Names) -> Vec<IpNet> {
    let Some((_, port)) = cache.router_ports.named(&join_port(names)) else {
        return DEFAULT_JOIN_SUBNETS.into_iter().filter_map(net::parse_cidr).collect();
    };
    port.networks.iter().filter_map(|network| net::parse_cidr(network)).collect()
}

/// The `<namespace>/<name>` of the Service for which ovnkube made a load balancer.
pub fn service_of(row: &LoadBalancer) -> Option<&str> {
    row.external_ids.get(OWNER_KEY).filter(|_| row.external_ids.get(KIND_KEY) == Some("Service"))
}

/// Matches the load balancers that are not ovnkube's for a Service.
pub fn not_a_service_row() -> Condition {
    Condition::Unmarked(KIND_KEY, "Service".into())
}

/// Matches the switch ports that are not pods'.
pub fn not_a_pod_port() -> Condition {
    Condition::Unmarked("pod", "true".into())
}

/// Matches ovnkube's load balancers for one Service.
pub fn rows_of_service(name: &Name) -> Vec<Condition> {
    vec![
        Condition::Marked(OWNER_KEY, name.to_string().into()),
        Condition::Marked(KIND_KEY, "Service".into()),
    ]
}

/// Fails if the agent serves all Services and ovnkube serves some, since both would serve each VIP.
pub fn refuse_its_services(cache: &Cache, settings: &Settings) -> anyhow::Result<()> {
    refuse_among(cache.load_balancers.iter().map(|(_, row)| row), settings)
}

/// The same for some rows only.
pub fn refuse_among<'a>(
    rows: impl Iterator<Item = &'a LoadBalancer>,
    settings: &Settings,
) -> anyhow::Result<()> {
    if settings.services == Served::Labelled {
        return Ok(());
    }
    match rows.filter_map(service_of).min() {
        Some(service) => anyhow::bail!(
            "NB has ovnkube's own load balancers, such as those of {service}, so --services all \
             would serve them twice; run with --services labelled, and label the Services to hand \
             over"
        ),
        None => Ok(()),
    }
}

/// A router's policies of that priority, whoever made them.
pub fn reroute_policies(
    cache: &Cache,
    router: Option<Uuid>,
) -> impl Iterator<Item = (Uuid, &LogicalRouterPolicy)> {
    let uuids =
        router.and_then(|uuid| cache.routers.get(uuid)).into_iter().flat_map(|it| &it.policies);
    let rows = uuids.filter_map(|&uuid| Some((uuid, cache.policies.get(uuid)?)));
    rows.filter(|(_, row)| row.priority == REROUTE_PRIORITY)
}

/// The Service for which ovnkube made a reroute policy.
pub fn egress_service_of(row: &LogicalRouterPolicy) -> Option<&str> {
    row.external_ids.get("EgressSVC").map(|service| service.trim_end_matches(":ic"))
}
