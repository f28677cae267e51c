//! Rebuilds from NB what is needed of a node that is malformed or was not given, so that it keeps
//! its rows.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::stored::{self, NODE_VARIABLE, SOURCE_RANGE_GROUP, address_variable};
use crate::base::Name;
use crate::base::net::Family;
use crate::base::settings::Names;
use crate::k8s::{Completeness, Gateway, GatewayMode, Node, State, ZONE_LABEL};
use crate::nbdb::models::LogicalSwitch;
use crate::nbdb::{Cache, Owner, Text};

pub fn unknown_nodes(state: &State, cache: &Cache, names: &Names) -> BTreeMap<Text, Node> {
    let recover = |switch: &LogicalSwitch| {
        // No node's name has an underscore, and every user-defined network's prefix has.
        let name = names.switch.node_in(&switch.name).filter(|name| !name.contains('_'))?;
        let router = cache.routers.named(&names.gateway_router.of(name)).map(|(_, router)| router);
        let groups =
            || switch.load_balancer_group.iter().filter_map(|&uuid| cache.groups.get(uuid));
        let unknown = match state.nodes.object(&Name::global(name)) {
            Some(node) => node.value.is_err(),
            None => {
                state.completeness != Completeness::Live
                    && (router.is_some() || groups().any(|group| group.is_ours()))
            }
        };
        if !unknown {
            return None;
        }
        let zone = groups().find_map(|group| stored::zone_of_group(&group.name));
        let chassis = chassis_of(name, cache).or_else(|| router?.options.get("chassis"));
        let variables = chassis.and_then(|chassis| cache.template_vars.named(chassis));
        let address = |family, index| {
            variables?.1.variables.get(&address_variable(family, index))?.parse().ok()
        };
        let addresses = |family| (0..).map_while(move |index| address(family, index));
        let node = Node {
            labels: zone.map(|zone| (ZONE_LABEL.into(), zone.into())).into_iter().collect(),
            addresses: Family::BOTH.into_iter().flat_map(addresses).collect(),
            chassis: chassis.map(Text::from),
            gateway: gateway_of(name, cache),
            ..Node::default()
        };
        Some((name.into(), node))
    };
    cache.switches.iter().filter_map(|(_, switch)| recover(switch)).collect()
}

/// The chassis whose variables were written for this node.
fn chassis_of<'a>(node: &str, cache: &'a Cache) -> Option<&'a str> {
    let rows = cache.template_vars.iter().map(|(_, row)| row);
    let its = rows.filter(|row| row.variables.get(NODE_VARIABLE) == Some(node));
    its.map(|row| row.chassis.as_str()).min()
}

/// A node's gateway, as far as the shared rows show it.
fn gateway_of(node: &str, cache: &Cache) -> Option<Gateway> {
    let (_, group) = cache.port_groups.named(SOURCE_RANGE_GROUP)?;
    let mut ports = group.ports.iter().filter_map(|&uuid| Some(&cache.ports.get(uuid)?.name));
    let localnet_port = ports.find(|name| name.rsplit_once('_').is_some_and(|(_, it)| it == node));
    let mode = match cache.ports.named(&stored::steering_port("", node)) {
        Some(_) => GatewayMode::Shared,
        None => GatewayMode::Local,
    };
    Some(Gateway {
        next_hops: Vec::new(),
        mode,
        bridge: None,
        localnet_port: localnet_port.cloned(),
        node_ports: true,
    })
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
