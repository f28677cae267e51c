//! The policies on the cluster router.
//!
//! Every match names address sets and none sets `pkt_mark`: ovnkube takes over a priority-102
//! policy of any other shape as its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::IpAddr;

use compact_str::{ToCompactString, format_compact};
use itertools::{Itertools, chain};

use super::{Egress, owner};
use crate::cluster::{EgressRequest, State};
use crate::nbdb::diff::{Attached, ROLE_KEY, Wanted};
use crate::nbdb::models::{
    AddressSet, LogicalRouter, LogicalRouterPolicy, LogicalRouterStaticRoute,
};
use crate::nbdb::{Cache, Owner, Slot, Text};
use crate::net::Family;
use crate::settings::Settings;
use crate::text::digest;
use crate::topology::{Topology, shared};

pub const REROUTE_PRIORITY: i64 = 101;
const NO_REROUTE_PRIORITY: i64 = 102;

/// The owner of the rows that all egress services share.
pub fn shared_owner() -> Owner {
    Owner { name: "egress".into(), ..shared::owner() }
}

/// Keeps traffic between pods, and to the join subnet, from being rerouted.
pub fn shared(state: &State, cache: &Cache, topology: &Topology, settings: &Settings) -> Wanted {
    let Some(mut rows) = Rows::new(shared_owner(), topology).filter(|_| settings.egress.is_some())
    else {
        return Wanted::default();
    };
    let (pods, routers) = (settings.pod_subnets(state), settings.router_subnets(state));
    for family in Family::BOTH {
        let mut set = |purpose, members: Vec<Text>| {
            // What an unknown node contributed cannot be told from the rest, so nothing is dropped.
            let name = shared_set(purpose, family);
            let old = cache
                .address_sets
                .owned_by(&rows.owner)
                .filter(|(_, set)| topology.has_unknown_nodes && set.name == name);
            let old = old.flat_map(|(_, set)| set.addresses.iter().cloned()).collect_vec();
            rows.set(name, chain(members, old))
        };
        let subnets = |all: &[ipnet::IpNet]| {
            all.iter()
                .filter(|subnet| family.has(subnet.addr()))
                .map(|s| s.to_compact_string())
                .collect()
        };
        let nodes = state
            .nodes
            .iter()
            .flat_map(|(_, node)| node.every_address())
            .filter(|&address| family.has(address));
        set("nodes", nodes.map(|address| address.to_compact_string()).collect());
        let (pods, routers) = (set("pods", subnets(&pods)), set("routers", subnets(&routers)));
        let ip = family.version();
        rows.allow(
            "pods",
            family,
            format_compact!("ip{ip}.src == ${pods} && ip{ip}.dst == ${pods}"),
        );
        rows.allow(
            "routers",
            family,
            format_compact!("ip{ip}.src == ${pods} && ip{ip}.dst == ${routers}"),
        );
        let route = route_of_last_resort(family, state, cache, topology);
        let to = vec![Slot { column: "static_routes", ..rows.router }];
        rows.wanted.static_routes.extend(route.map(|row| Attached { row, to }));
    }
    rows.wanted
}

/// A router drops a packet that has no route before it looks at policies, and with interconnect it
/// has none for another zone's pod that is bound for the outside. Every other route beats this one.
fn route_of_last_resort(
    family: Family,
    state: &State,
    cache: &Cache,
    topology: &Topology,
) -> Option<LogicalRouterStaticRoute> {
    let ip_prefix = if family == Family::IPv4 { "0.0.0.0/0" } else { "::/0" }.into();
    let here = topology.all.switches.iter().filter_map(|at| state.node(&topology.sites[at].name));
    let mut interconnected = here.filter(|node| !node.transit.is_empty());
    let Some(next_hop) = interconnected.find_map(|node| node.management_address(family)) else {
        let mut old = cache.static_routes.owned_by(&shared_owner()).map(|(_, row)| row);
        return old.find(|row| topology.has_unknown_nodes && row.ip_prefix == ip_prefix).cloned();
    };
    cache.has_static_routes.then(|| LogicalRouterStaticRoute {
        ip_prefix,
        policy: Some("src-ip".into()),
        nexthop: next_hop.to_compact_string(),
        external_ids: shared_owner().external_ids(),
    })
}

/// Whether the shared policies are there, which they must be before any reroute is.
pub fn are_shared_in_place(cache: &Cache) -> bool {
    cache.policies.owned_by(&shared_owner()).count() >= 2 * Family::BOTH.len()
}

/// One egress service's rows.
pub fn of(
    egress: &Egress,
    request: &EgressRequest,
    state: &State,
    topology: &Topology,
    settings: &Settings,
) -> Wanted {
    let Some(mut rows) =
        Rows::new(owner(egress.name), topology).filter(|_| !egress.leaves_from_every_node())
    else {
        return Wanted::default();
    };
    let is_here =
        |node: &str| topology.site(node).is_some_and(|site| topology.all.switches.has(site));
    let (pods, id) = (egress.pods(state, settings), digest(&egress.name.to_string()));
    let replies = replies(egress, |address| pods.contains_key(&address), state);
    for family in Family::BOTH {
        let next_hop =
            egress.source(family).and_then(|_| next_hop(egress.host?, family, state, is_here));
        // The host's zone also reroutes what arrives from the other zones. To fail closed, so must
        // a zone that has not heard yet that it is the host's: ovnkube's EgressIP gives it a route
        // that would let such traffic out with the node's address.
        let all = request.fail_closed || (next_hop.is_some() && egress.host.is_some_and(is_here));
        let steered = pods
            .iter()
            .filter(|(address, node)| family.has(**address) && (all || node.is_some_and(is_here)));
        let steered = steered.map(|(address, _)| address).collect_vec();
        if steered.is_empty() || (next_hop.is_none() && !request.fail_closed) {
            continue;
        }
        let ip = family.version();
        let set = rows.set(format_compact!("ovn_nb_agent_egress_{id}_v{ip}"), steered);
        let from = format_compact!("ip{ip}.src == ${set}");
        rows.allow(
            "nodes",
            family,
            format_compact!("{from} && ip{ip}.dst == ${}", shared_set("nodes", family)),
        );
        if let Some(replies) = &replies {
            rows.allow("replies", family, format_compact!("{from} && ({replies})"));
        }
        let except = request
            .except
            .iter()
            .filter(|subnet| family.has(subnet.addr()))
            .map(|subnet| subnet.trunc())
            .collect_vec();
        if !except.is_empty() {
            let except = rows.set(format_compact!("ovn_nb_agent_except_{id}_v{ip}"), except);
            rows.allow("except", family, format_compact!("{from} && ip{ip}.dst == ${except}"));
        }
        let policy = LogicalRouterPolicy {
            priority: REROUTE_PRIORITY,
            condition: from,
            action: if next_hop.is_some() { "reroute" } else { "drop" }.into(),
            nexthops: next_hop.iter().map(|address| address.to_compact_string()).collect(),
            ..Default::default()
        };
        rows.policy("reroute", family, policy);
    }
    rows.wanted
}

fn next_hop(
    host: &str,
    family: Family,
    state: &State,
    is_here: impl Fn(&str) -> bool,
) -> Option<IpAddr> {
    let node = state.node(host)?;
    match is_here(host) {
        true => node.management_address(family),
        false => node.transit.iter().map(|cidr| cidr.addr()).find(|&address| family.has(address)),
    }
}

/// A policy cannot see conntrack, so replies to inbound connections are known by their source port.
/// A pod's other Services count if it answers their outside clients under those clients' addresses.
fn replies(egress: &Egress, is_steered: impl Fn(IpAddr) -> bool, state: &State) -> Option<String> {
    let neighbours = state.services.iter_in(&egress.name.namespace);
    let shared = neighbours
        .filter(|(_, service)| service.shows_outside_clients())
        .flat_map(|(name, _)| state.slices_of(name))
        .filter(|slice| slice.endpoints.iter().any(|endpoint| is_steered(endpoint.address)));
    let mut ports = BTreeMap::<_, BTreeSet<u16>>::new();
    for port in chain(state.slices_of(egress.name), shared).flat_map(|slice| &slice.ports) {
        ports.entry(port.protocol.keyword()).or_default().insert(port.port);
    }
    let mut tests = ports
        .iter()
        .map(|(protocol, ports)| format!("{protocol}.src == {{{}}}", ports.iter().join(", ")));
    (!ports.is_empty()).then(|| tests.join(" || "))
}

fn shared_set(purpose: &str, family: Family) -> Text {
    format_compact!("ovn_nb_agent_{purpose}_v{}", family.version())
}

struct Rows {
    owner: Owner,
    router: Slot,
    wanted: Wanted,
}

impl Rows {
    fn new(owner: Owner, topology: &Topology) -> Option<Self> {
        Some(Self {
            owner,
            router: Slot::of::<LogicalRouter>(topology.cluster_router?, "policies"),
            wanted: Wanted::default(),
        })
    }

    fn set(&mut self, name: Text, members: impl IntoIterator<Item: Display>) -> Text {
        let addresses = members.into_iter().map(|member| member.to_compact_string()).collect();
        self.wanted.address_sets.push(AddressSet {
            name: name.clone(),
            addresses,
            external_ids: self.owner.external_ids(),
        });
        name
    }

    fn allow(&mut self, role: &str, family: Family, condition: Text) {
        let policy = LogicalRouterPolicy {
            priority: NO_REROUTE_PRIORITY,
            condition,
            action: "allow".into(),
            ..Default::default()
        };
        self.policy(role, family, policy);
    }

    fn policy(&mut self, role: &str, family: Family, mut row: LogicalRouterPolicy) {
        row.external_ids =
            self.owner.external_ids().with(ROLE_KEY, &format!("{role}_v{}", family.version()));
        self.wanted.policies.push(Attached { row, to: vec![self.router] });
    }
}
