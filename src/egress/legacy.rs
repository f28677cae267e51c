//! The policies that ovn-kubernetes' own egress service controller leaves in NB.

use ipnet::IpNet;

use super::policies::REROUTE_PRIORITY;
use crate::cluster::State;
use crate::nbdb::models::{LogicalRouter, LogicalRouterPolicy};
use crate::nbdb::{Cache, Changes, Slot, Uuid};
use crate::settings::Settings;
use crate::topology::Topology;
use crate::{net, ovnkube};

fn policies<'a>(
    cache: &'a Cache,
    topology: &Topology,
) -> impl Iterator<Item = (Uuid, &'a LogicalRouterPolicy)> + use<'a> {
    let router = topology.cluster_router.and_then(|uuid| cache.routers.get(uuid));
    let rows = router
        .into_iter()
        .flat_map(|router| &router.policies)
        .filter_map(|&uuid| Some((uuid, cache.policies.get(uuid)?)));
    rows.filter(|(_, row)| row.priority == REROUTE_PRIORITY)
}

/// The Services that ovnkube reroutes, each as often as it has a policy.
pub fn rerouted<'a>(
    cache: &'a Cache,
    topology: &Topology,
) -> impl Iterator<Item = &'a str> + use<'a> {
    policies(cache, topology).filter_map(|(_, row)| ovnkube::egress_service_of(row))
}

/// Removes ovnkube's reroutes, and the no-reroute policies that its old releases had beside them.
pub fn removal(state: &State, cache: &Cache, topology: &Topology, settings: &Settings) -> Changes {
    let (pods, routers) = (settings.pod_subnets(state), settings.router_subnets(state));
    let meets = |subnets: &[IpNet], other: IpNet| {
        subnets.iter().any(|own| own.contains(&other) || other.contains(own))
    };
    let is_internal =
        |to: IpNet| meets(&pods, to) || meets(&routers, to) || state.node_at(to.addr()).is_some();
    let is_old_no_reroute = |row: &LogicalRouterPolicy| {
        let between = subnets_in(&row.condition)
            .is_some_and(|(from, to)| meets(&pods, from) && to.prefix_len() > 0 && is_internal(to));
        row.action == "allow" && row.external_ids.is_empty() && between
    };
    let mut changes = Changes::default();
    for (uuid, row) in policies(cache, topology) {
        if let Some(router) = topology
            .cluster_router
            .filter(|_| ovnkube::egress_service_of(row).is_some() || is_old_no_reroute(row))
        {
            changes.detach(Slot::of::<LogicalRouter>(router, "policies"), uuid);
        }
    }
    changes
}

/// The two subnets in a match of the form `ip4.src == A && ip4.dst == B`.
fn subnets_in(condition: &str) -> Option<(IpNet, IpNet)> {
    let subnet = |text| net::parse_cidr(text).or_else(|| net::parse_address(text).map(IpNet::from));
    match condition.split_whitespace().collect::<Vec<_>>()[..] {
        ["ip4.src" | "ip6.src", "==", from, "&&", "ip4.dst" | "ip6.dst", "==", to] => {
            Some((subnet(from)?, subnet(to)?))
        }
        _ => None,
    }
}
