//! Rebuilds from NB what is needed of a node that is malformed or was not given, so that it keeps
//! its rows.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::{Census, address_variable, groups};
use crate::cluster::{Name, Node, State, ZONE_LABEL};
use crate::nbdb::models::LogicalSwitch;
use crate::nbdb::{Cache, Owner, Text};
use crate::net::Family;
use crate::settings::Names;

pub fn unknown_nodes(
    state: &State,
    census: Census,
    cache: &Cache,
    names: &Names,
) -> BTreeMap<Text, Node> {
    let recall = |switch: &LogicalSwitch| {
        let name = names.switch.node_in(&switch.name)?;
        let router = cache.routers.named(&names.gateway_router.of(name)).map(|(_, router)| router);
        let groups =
            || switch.load_balancer_group.iter().filter_map(|&uuid| cache.groups.get(uuid));
        let unknown = match state.nodes.object(&Name::global(name)) {
            Some(node) => node.value.is_err(),
            None => {
                census == Census::Partial
                    && (router.is_some() || groups().any(|group| group.is_ours()))
            }
        };
        if !unknown {
            return None;
        }
        let zone = groups().find_map(|group| groups::zone_in(&group.name));
        let chassis =
            super::shared::chassis_of(name, cache).or_else(|| router?.options.get("chassis"));
        let variables = chassis.and_then(|chassis| cache.template_vars.named(chassis));
        let address = |family, index| {
            variables?.1.variables.get(&address_variable(family, index))?.parse().ok()
        };
        let addresses = |family| (0..).map_while(move |index| address(family, index));
        let node = Node {
            labels: zone.map(|zone| (ZONE_LABEL.into(), zone.into())).into_iter().collect(),
            addresses: Family::BOTH.into_iter().flat_map(addresses).collect(),
            chassis: chassis.map(Text::from),
            gateway: super::shared::recalled_gateway(name, cache),
            ..Node::default()
        };
        Some((name.into(), node))
    };
    cache.switches.iter().filter_map(|(_, switch)| recall(switch)).collect()
}

/// The masquerade subnets that the agent's rows were written with.
pub fn masquerade_subnets(cache: &Cache) -> Vec<IpNet> {
    let ours =
        cache.load_balancers.iter().filter(|(_, row)| Owner::of(&row.external_ids).is_some());
    let hairpins =
        ours.filter_map(|(_, row)| row.options.get("hairpin_snat_ip")?.parse::<IpAddr>().ok());
    let subnets = hairpins
        .filter_map(|address| IpNet::new(address, IpNet::from(address).max_prefix_len() - 3).ok());
    subnets.map(|subnet| subnet.trunc()).unique().sorted().collect()
}
