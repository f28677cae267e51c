//! The policies that ovn-kubernetes' own egress service controller leaves in NB.

use ipnet::IpNet;

use super::Exempt;
use crate::cluster::State;
use crate::nbdb::models::{LogicalRouter, LogicalRouterPolicy};
use crate::nbdb::{Cache, Changes, ColumnRef};
use crate::ovnkube;
use crate::settings::Settings;
use crate::topology::Topology;
use crate::util::net;

/// Removes ovnkube's reroutes, and the no-reroute policies that its old releases had beside them.
pub fn removal(state: &State, cache: &Cache, topology: &Topology, settings: &Settings) -> Changes {
    let join_subnets = ovnkube::join_subnets(cache, &settings.names);
    let Exempt { pods, routers, .. } = Exempt::new(state, settings, &join_subnets);
    let is_internal = |to: IpNet| {
        overlaps(&pods, to) || overlaps(&routers, to) || state.node_at(to.addr()).is_some()
    };
    let is_old_no_reroute = |row: &LogicalRouterPolicy| {
        let Some((from, to)) = subnets_in(&row.condition) else { return false };
        let is_within_cluster = overlaps(&pods, from) && to.prefix_len() > 0 && is_internal(to);
        row.action == "allow" && row.external_ids.is_empty() && is_within_cluster
    };
    let mut changes = Changes::default();
    let Some(router) = topology.cluster_router else { return changes };
    for (uuid, row) in ovnkube::reroute_policies(cache, Some(router)) {
        if ovnkube::egress_service_of(row).is_some() || is_old_no_reroute(row) {
            changes.detach(ColumnRef::of::<LogicalRouter>(router, "policies"), uuid);
        }
    }
    changes
}

fn overlaps(subnets: &[IpNet], other: IpNet) -> bool {
    subnets.iter().any(|own| own.contains(&other) || other.contains(own))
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
