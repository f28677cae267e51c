//! The policies on the cluster router.
//!
//! Every match names address sets and none sets `pkt_mark`: ovnkube takes over a priority-102
//! policy of any other shape as its own.

use std::fmt::Display;

use compact_str::{ToCompactString, format_compact};
use ipnet::IpNet;
use itertools::{Itertools, chain};

use super::work::{egress_owner, shared_egress_owner as shared_owner};
use crate::base::net::{Family, Protocol, complement};
use crate::base::settings::Settings;
use crate::base::text::digest;
use crate::base::{Name, Text};
use crate::egress::{self, Exempt, Model, Reroute};
use crate::k8s::State;
use crate::nbdb::diff::{Attached, ROLE_KEY, Wanted};
use crate::nbdb::models::{
    AddressSet, LogicalRouter, LogicalRouterPolicy, LogicalRouterStaticRoute, LogicalSwitch, Qos,
};
use crate::nbdb::{Cache, Owner, Slot};
use crate::topology::Topology;
use crate::topology::ovnkube::{self, REPLY_MARK, REROUTE_PRIORITY};

const NO_REROUTE_PRIORITY: i64 = 102;
/// Only the highest QoS rule that matches acts, and a reply that another took would be rerouted and lost.
const REPLY_MARK_PRIORITY: i64 = 32_767;

/// The default of `net.ipv4.ip_local_port_range`, which each pod has for itself.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// Keeps traffic between pods, and to the join subnet, from being rerouted.
pub fn shared(state: &State, cache: &Cache, topology: &Topology, settings: &Settings) -> Wanted {
    let Some(mut rows) = Rows::new(shared_owner(), topology).filter(|_| settings.egress.is_some())
    else {
        return Wanted::default();
    };
    let join_subnets = ovnkube::join_subnets(cache, &settings.names);
    let Exempt { nodes, pods, routers } = Exempt::of(state, settings, &join_subnets);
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
        let subnets = |all: &[IpNet]| {
            all.iter()
                .filter(|subnet| family.has(subnet.addr()))
                .map(|s| s.to_compact_string())
                .collect()
        };
        let nodes = nodes.iter().filter(|&&address| family.has(address));
        set("nodes", nodes.map(|address| address.to_compact_string()).collect());
        if cache.has_qos_marks {
            set(
                "outside",
                subnets(&complement(family.everything(), &[&pods[..], &routers].concat())),
            );
        }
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

/// Every other route beats this one.
fn route_of_last_resort(
    family: Family,
    state: &State,
    cache: &Cache,
    topology: &Topology,
) -> Option<LogicalRouterStaticRoute> {
    let ip_prefix = if family == Family::IPv4 { "0.0.0.0/0" } else { "::/0" }.into();
    let Some(next_hop) = egress::last_resort_hop(family, state, topology) else {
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
    name: &Name,
    model: &Model,
    reroutes: Vec<Reroute>,
    topology: &Topology,
    cache: &Cache,
) -> Wanted {
    let Some(mut rows) = Rows::new(egress_owner(name), topology) else { return Wanted::default() };
    let id = digest(&name.to_string());
    let by_port = from_ports(model.reply_ports.iter());
    for Reroute { family, pods, next_hop, except } in reroutes {
        let ip = family.version();
        let set = rows.set(format_compact!("ovn_nb_agent_egress_{id}_v{ip}"), pods);
        let (from, nodes) = (format_compact!("ip{ip}.src == ${set}"), shared_set("nodes", family));
        rows.allow("nodes", family, format_compact!("{from} && ip{ip}.dst == ${nodes}"));
        if cache.has_qos_marks {
            rows.mark_replies(
                family,
                &format!("{from} && ({})", from_server_port(model)),
                topology,
            );
            rows.allow("replies", family, format_compact!("{from} && pkt.mark == {REPLY_MARK}"));
        } else if !by_port.is_empty() {
            rows.allow("replies", family, format_compact!("{from} && ({by_port})"));
        }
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

/// Matches what a pod sends as a server. Once conntrack has lost a connection, as in a restart of Open
/// vSwitch, it takes whoever speaks next for the client. A pod's own connection would then pass for an
/// inbound one and leave as the node, if its ephemeral port did not tell otherwise.
fn from_server_port(model: &Model) -> String {
    let below = FIRST_EPHEMERAL_PORT;
    let usual = format!("icmp || tcp.src < {below} || udp.src < {below} || sctp.src < {below}");
    let high =
        from_ports(model.reply_ports.iter().filter(|(_, port)| *port >= FIRST_EPHEMERAL_PORT));
    if high.is_empty() { usual } else { format!("{usual} || {high}") }
}

/// Matches these source ports. Before OVN 24.03, replies can be known only by those.
fn from_ports<'a>(ports: impl Iterator<Item = &'a (Protocol, u16)>) -> String {
    let ports = ports.map(|&(protocol, port)| (protocol.keyword(), port));
    let by_protocol = ports.into_group_map().into_iter().sorted();
    let test = |(protocol, ports): (_, Vec<_>)| {
        format!("{protocol}.src == {{{}}}", ports.iter().join(", "))
    };
    by_protocol.map(test).join(" || ")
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

    /// A router's policy cannot see conntrack, so the pods' switches mark the replies for it. Those
    /// within the cluster need no mark, and the userspace datapath finds no tunnel for a marked packet.
    fn mark_replies(&mut self, family: Family, from: &str, topology: &Topology) {
        let switches = topology.nodes.iter().filter_map(|node| node.switch);
        let to =
            switches.map(|switch| Slot::of::<LogicalSwitch>(switch, "qos_rules")).collect_vec();
        let (ip, outside) = (family.version(), shared_set("outside", family));
        let row = Qos {
            priority: REPLY_MARK_PRIORITY,
            direction: "from-lport".into(),
            condition: format_compact!("{from} && ip{ip}.dst == ${outside} && ct.trk && ct.rpl"),
            action: [("mark".into(), REPLY_MARK.into())].into(),
            external_ids: self.owner.external_ids().with(ROLE_KEY, &format!("replies_v{ip}")),
        };
        if !to.is_empty() {
            self.wanted.qos_rules.push(Attached { row, to });
        }
    }

    fn policy(&mut self, role: &str, family: Family, mut row: LogicalRouterPolicy) {
        row.external_ids =
            self.owner.external_ids().with(ROLE_KEY, &format!("{role}_v{}", family.version()));
        self.wanted.policies.push(Attached { row, to: vec![self.router] });
    }
}
