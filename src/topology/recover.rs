//! Rebuilds from NB what is needed of a node that is malformed or was not given, so that it keeps
//! its rows.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::stored::{self, NODE_VARIABLE, SOURCE_RANGE_GROUP, address_variable};
use crate::cluster::{Completeness, Node, State, ZONE_LABEL};
use crate::nbdb::{Cache, Owner, Text};
use crate::ovnkube::{Gateway, GatewayMode, Names};
use crate::util::Name;
use crate::util::net::Family;

/// The bits of a masquerade subnet that number its addresses, as far as a hairpin address shows them.
const MASQUERADE_HOST_BITS: u8 = 3;

/// The nodes that have a switch in NB, but no usable Node in the state.
pub fn unknown_nodes(state: &State, cache: &Cache, names: &Names) -> BTreeMap<Text, Node> {
    let mut nodes = BTreeMap::new();
    for (_, switch) in cache.switches.iter() {
        let Some(name) = names.switch.node_in(&switch.name) else { continue };
        // No node's name has an underscore, and every user-defined network's prefix has.
        if name.contains('_') {
            continue;
        }
        let router =
            cache.routers.named(&names.gateway_router.for_node(name)).map(|(_, router)| router);
        let groups =
            || switch.load_balancer_group.iter().filter_map(|&uuid| cache.groups.get(uuid));
        let is_unknown = match state.nodes.object(&Name::global(name)) {
            Some(node) => node.value.is_err(),
            None => {
                state.completeness != Completeness::Live
                    && (router.is_some() || groups().any(|group| group.is_ours()))
            }
        };
        if !is_unknown {
            continue;
        }
        let zone = groups().find_map(|group| stored::zone_of_group(&group.name));
        let chassis = chassis_of(name, cache).or_else(|| router?.options.get("chassis"));
        let node = Node {
            labels: zone.map(|zone| (ZONE_LABEL.into(), zone.into())).into_iter().collect(),
            addresses: chassis.map(|chassis| addresses_of(chassis, cache)).unwrap_or_default(),
            chassis: chassis.map(Text::from),
            gateway: gateway_of(name, cache),
            ..Node::default()
        };
        nodes.insert(Text::from(name), node);
    }
    nodes
}

/// The addresses in a chassis' template variables.
fn addresses_of(chassis: &str, cache: &Cache) -> Vec<IpAddr> {
    let Some((_, row)) = cache.template_vars.named(chassis) else { return Vec::new() };
    let mut addresses = Vec::new();
    for family in Family::BOTH {
        for index in 0.. {
            let Some(value) = row.variables.get(&address_variable(family, index)) else { break };
            let Ok(address) = value.parse::<IpAddr>() else { break };
            addresses.push(address);
        }
    }
    addresses
}

/// The chassis whose variables were written for this node.
fn chassis_of<'a>(node: &str, cache: &'a Cache) -> Option<&'a str> {
    let rows = cache.template_vars.iter().map(|(_, row)| row);
    let of_node = rows.filter(|row| row.variables.get(NODE_VARIABLE) == Some(node));
    of_node.map(|row| row.chassis.as_str()).min()
}

/// A node's gateway, as far as the shared rows show it.
fn gateway_of(node: &str, cache: &Cache) -> Option<Gateway> {
    let (_, group) = cache.port_groups.named(SOURCE_RANGE_GROUP)?;
    let mut ports = group.ports.iter().filter_map(|&uuid| Some(&cache.ports.get(uuid)?.name));
    let localnet_port =
        ports.find(|name| name.rsplit_once('_').is_some_and(|(_, suffix)| suffix == node));
    let mode = match cache.ports.named(&stored::steering_port("", node)) {
        Some(_) => GatewayMode::Shared,
        None => GatewayMode::Local,
    };
    Some(Gateway {
        vlan: None,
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
    let lists = ours.filter_map(|(_, row)| row.options.get("hairpin_snat_ip"));
    let hairpins =
        lists.flat_map(|list| list.split(' ')).filter_map(|word| word.parse::<IpAddr>().ok());
    let subnets = hairpins.filter_map(|address| {
        IpNet::new(address, IpNet::from(address).max_prefix_len() - MASQUERADE_HOST_BITS).ok()
    });
    subnets.map(|subnet| subnet.trunc()).unique().sorted().collect()
}
