//! How to recognise the rows that ovn-kubernetes makes.

use ipnet::IpNet;

use super::names::Names;
use crate::nbdb::models::{LoadBalancer, LogicalRouterPolicy};
use crate::nbdb::{Cache, Condition, Uuid};
use crate::util::{Name, Text, net};

const KIND_KEY: &str = "k8s.ovn.org/kind";
const OWNER_KEY: &str = "k8s.ovn.org/owner";
const DEFAULT_JOIN_SUBNETS: [&str; 2] = ["100.64.0.0/16", "fd98::/64"];

/// The priority of an egress service's reroute policies.
pub const REROUTE_PRIORITY: i64 = 101;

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
    if row.external_ids.get(KIND_KEY) != Some("Service") {
        return None;
    }
    row.external_ids.get(OWNER_KEY)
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

/// A router's policies with [`REROUTE_PRIORITY`], whoever made them.
pub fn reroute_policies(
    cache: &Cache,
    router: Option<Uuid>,
) -> impl Iterator<Item = (Uuid, &LogicalRouterPolicy)> {
    let router = router.and_then(|uuid| cache.routers.get(uuid));
    let uuids = router.into_iter().flat_map(|router| &router.policies);
    let rows = uuids.filter_map(|&uuid| Some((uuid, cache.policies.get(uuid)?)));
    rows.filter(|(_, row)| row.priority == REROUTE_PRIORITY)
}

/// The Service for which ovnkube made a reroute policy.
pub fn egress_service_of(row: &LogicalRouterPolicy) -> Option<&str> {
    row.external_ids.get("EgressSVC").map(|service| service.trim_end_matches(":ic"))
}
