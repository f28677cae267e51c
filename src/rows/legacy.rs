//! The policies that ovn-kubernetes' own egress service controller leaves in NB.

use ipnet::IpNet;

use crate::base::net;
use crate::base::settings::Settings;
use crate::egress::Exempt;
use crate::k8s::State;
use crate::nbdb::models::{LogicalRouter, LogicalRouterPolicy};
use crate::nbdb::{Cache, Changes, Slot};
use crate::topology::{Topology, ovnkube};

/// Removes ovnkube's reroutes, and the no-reroute policies that its old releases had beside them.
pub fn removal(state: &State, cache: &Cache, topology: &Topology, settings: &Settings) -> Changes {
    let join_subnets = ovnkube::join_subnets(cache, &settings.names);
    let Exempt { pods, routers, .. } = Exempt::of(state, settings, &join_subnets);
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
    for (uuid, row) in ovnkube::reroute_policies(cache, topology.cluster_router) {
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
