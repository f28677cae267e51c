//! The rows of egress services: the policies and routes on the cluster router, their address sets, and the QoS rules
//! that mark replies.
//!
//! Every match names address sets and none sets `pkt_mark`: ovnkube takes over a priority-102
//! policy of any other shape as its own.

use std::collections::BTreeMap;
use std::fmt::Display;

use compact_str::{ToCompactString, format_compact};
use ipnet::IpNet;
use itertools::Itertools;

use super::{Exempt, Model, Reroute};
use crate::cluster::State;
use crate::egress;
use crate::nbdb::diff::{self, Attached, Desired, ROLE_KEY};
use crate::nbdb::models::{
    AddressSet, LogicalRouter, LogicalRouterPolicy, LogicalRouterStaticRoute, LogicalSwitch, Qos,
};
use crate::nbdb::{Cache, Changes, ColumnRef, Members, Owner};
use crate::ovnkube::{self, REPLY_MARK, REROUTE_PRIORITY};
use crate::settings::Settings;
use crate::topology::Topology;
use crate::topology::stored::{egress_owner, shared_egress_owner as shared_owner};
use crate::util::net::{Family, Protocol, complement};
use crate::util::text::digest;
use crate::util::{Name, Text};

/// An ovnkube with its own egress services on deletes, when it starts, every policy of [`REROUTE_PRIORITY`] that
/// is not its own (`repair` in `egressservice_zone.go`). So beside it, the agent's are above all of ovnkube's.
const REROUTE_PRIORITY_BESIDE_OVNKUBE: i64 = 103;
/// Only the highest QoS rule that matches acts, and a reply that another took would be rerouted and lost.
const REPLY_MARK_PRIORITY: i64 = 32_767;

const POD_SET_PREFIX: &str = "ovn_nb_agent_egress_";

/// The default of `net.ipv4.ip_local_port_range`, which each pod has for itself.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// Keeps traffic between pods, and to the join subnet, from being rerouted.
pub fn shared(state: &State, cache: &Cache, topology: &Topology, settings: &Settings) -> Desired {
    if settings.egress.is_none() {
        return Desired::default();
    }
    let Some(mut rows) = Rows::new(shared_owner(), topology, settings) else {
        return Desired::default();
    };
    let join_subnets = ovnkube::join_subnets(cache, &settings.names);
    let Exempt { nodes, pods, routers } = Exempt::new(state, settings, &join_subnets);
    for family in Family::BOTH {
        let mut add_set = |purpose: &str, mut members: Vec<Text>| {
            let name = shared_set(purpose, family);
            if topology.has_unknown_nodes {
                // What an unknown node contributed cannot be told from the rest, so nothing is dropped.
                for (_, old) in cache.address_sets.owned_by(&rows.owner) {
                    if old.name == name {
                        members.extend(old.addresses.iter().cloned());
                    }
                }
            }
            rows.set(name, members)
        };
        let node_addresses = nodes.iter().filter(|&&address| family.has(address));
        add_set("nodes", node_addresses.map(|address| address.to_compact_string()).collect());
        if cache.has_qos_marks {
            let internal = [&pods[..], &routers].concat();
            let outside = complement(family.everything(), &internal);
            add_set("outside", members_in(family, &outside));
        }
        let pod_set = add_set("pods", members_in(family, &pods));
        let router_set = add_set("routers", members_in(family, &routers));

        let ip = family.version();
        let to_pods = format_compact!("ip{ip}.src == ${pod_set} && ip{ip}.dst == ${pod_set}");
        rows.allow("pods", family, to_pods);
        let to_routers = format_compact!("ip{ip}.src == ${pod_set} && ip{ip}.dst == ${router_set}");
        rows.allow("routers", family, to_routers);
        if let Some(row) = route_of_last_resort(family, state, cache, topology) {
            let to = vec![ColumnRef { column: "static_routes", ..rows.router }];
            rows.desired.static_routes.push(Attached { row, to });
        }
    }
    rows.desired
}

/// The subnets of one family, as the members of an address set.
fn members_in(family: Family, subnets: &[IpNet]) -> Vec<Text> {
    let of_family = subnets.iter().filter(|subnet| family.has(subnet.addr()));
    of_family.map(|subnet| subnet.to_compact_string()).collect()
}

/// The route to [`egress::last_resort_hop`]. Every other route beats this one.
fn route_of_last_resort(
    family: Family,
    state: &State,
    cache: &Cache,
    topology: &Topology,
) -> Option<LogicalRouterStaticRoute> {
    let ip_prefix = if family == Family::IPv4 { "0.0.0.0/0" } else { "::/0" }.into();
    let Some(next_hop) = egress::last_resort_hop(family, state, topology) else {
        if !topology.has_unknown_nodes {
            return None;
        }
        // The next hop may be on a node that is not known, so the present route stays.
        let mut old = cache.static_routes.owned_by(&shared_owner()).map(|(_, row)| row);
        return old.find(|row| row.ip_prefix == ip_prefix).cloned();
    };
    if !cache.has_static_routes {
        return None;
    }
    Some(LogicalRouterStaticRoute {
        ip_prefix,
        policy: Some("src-ip".into()),
        nexthop: next_hop.to_compact_string(),
        external_ids: shared_owner().external_ids(),
    })
}

/// Whether the shared policies are there, which they must be before any reroute is.
pub fn are_shared_in_place(cache: &Cache) -> bool {
    /// There is one policy for traffic to pods, and one for traffic to routers.
    const POLICIES_PER_FAMILY: usize = 2;
    cache.policies.owned_by(&shared_owner()).count() >= POLICIES_PER_FAMILY * Family::BOTH.len()
}

/// One egress service's rows.
pub fn for_service(
    name: &Name,
    model: &Model,
    reroutes: Vec<Reroute>,
    topology: &Topology,
    cache: &Cache,
    settings: &Settings,
) -> Desired {
    let Some(mut rows) = Rows::new(egress_owner(name), topology, settings) else {
        return Desired::default();
    };
    let id = digest(&name.to_string());
    let by_port = from_ports(model.reply_ports.iter());
    for Reroute { family, pods, next_hop, except } in reroutes {
        let ip = family.version();
        let set = rows.set(format_compact!("{POD_SET_PREFIX}{id}_v{ip}"), pods);
        let from = format_compact!("ip{ip}.src == ${set}");
        let nodes = shared_set("nodes", family);
        rows.allow("nodes", family, format_compact!("{from} && ip{ip}.dst == ${nodes}"));
        if cache.has_qos_marks {
            let from_server = format!("{from} && ({})", from_server_port(model));
            rows.mark_replies(family, &from_server, topology);
            let replies = format_compact!("{from} && pkt.mark == {REPLY_MARK}");
            if !model.reroutes_range_replies {
                rows.allow("replies", family, replies);
            } else if !by_port.is_empty() {
                rows.allow("replies", family, format_compact!("{replies} && ({by_port})"));
            }
        } else if !by_port.is_empty() {
            rows.allow("replies", family, format_compact!("{from} && ({by_port})"));
        }
        if !except.is_empty() {
            let except = rows.set(format_compact!("ovn_nb_agent_except_{id}_v{ip}"), except);
            let mut excepted = format_compact!("{from} && ip{ip}.dst == ${except}");
            // A reply from a port range must pass the host, whoever its client is.
            if model.reroutes_range_replies {
                excepted += " && pkt.mark == 0";
            }
            rows.allow("except", family, excepted);
        }
        let policy = LogicalRouterPolicy {
            priority: rows.reroute_priority,
            condition: from,
            action: if next_hop.is_some() { "reroute" } else { "drop" }.into(),
            nexthops: next_hop.iter().map(|address| address.to_compact_string()).collect(),
            ..Default::default()
        };
        rows.policy("reroute", family, policy);
    }
    rows.desired
}

/// Takes the pods that have departed out of a frozen egress service's rows.
pub fn release_departed_pods(name: &Name, state: &State, cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    for (uuid, set) in cache.address_sets.owned_by(&egress_owner(name)) {
        if !set.name.starts_with(POD_SET_PREFIX) {
            continue;
        }
        let mut kept = set.addresses.clone();
        kept.retain(|pod| !pod.parse().is_ok_and(|pod| egress::has_departed(name, pod, state)));
        let target = ColumnRef::of::<AddressSet>(uuid, "addresses");
        diff::members(target, &set.addresses, &kept, Members::Texts, &mut changes);
    }
    changes
}

/// Matches what a pod sends as a server. Once conntrack has lost a connection, as in a restart of Open
/// vSwitch, it takes whoever speaks next for the client. A pod's own connection would then pass for an
/// inbound one and leave as the node, if its ephemeral port did not tell otherwise.
fn from_server_port(model: &Model) -> String {
    let below = FIRST_EPHEMERAL_PORT;
    let usual = format!("icmp || tcp.src < {below} || udp.src < {below} || sctp.src < {below}");
    let high =
        from_ports(model.reply_ports.iter().filter(|(_, port)| *port >= FIRST_EPHEMERAL_PORT));
    let ranges = model.reply_ranges.ovn_match("src");
    [usual, high, ranges].iter().filter(|part| !part.is_empty()).join(" || ")
}

/// Matches these source ports. Before OVN 24.03, replies can be known only by those.
fn from_ports<'a>(ports: impl Iterator<Item = &'a (Protocol, u16)>) -> String {
    let mut by_protocol = BTreeMap::<_, Vec<u16>>::new();
    for &(protocol, port) in ports {
        by_protocol.entry(protocol.keyword()).or_default().push(port);
    }
    let mut matches = Vec::new();
    for (protocol, ports) in by_protocol {
        matches.push(format!("{protocol}.src == {{{}}}", ports.iter().join(", ")));
    }
    matches.join(" || ")
}

fn shared_set(purpose: &str, family: Family) -> Text {
    format_compact!("ovn_nb_agent_{purpose}_v{}", family.version())
}

/// Collects one owner's rows.
struct Rows {
    owner: Owner,
    router: ColumnRef,
    reroute_priority: i64,
    /// The priority of the policies that exempt traffic, just above the reroutes.
    exemption_priority: i64,
    desired: Desired,
}

impl Rows {
    /// Returns `None` if NB has no cluster router.
    fn new(owner: Owner, topology: &Topology, settings: &Settings) -> Option<Self> {
        let reroute_priority = if settings.is_egress_beside_ovnkube() {
            REROUTE_PRIORITY_BESIDE_OVNKUBE
        } else {
            REROUTE_PRIORITY
        };
        Some(Self {
            owner,
            reroute_priority,
            exemption_priority: reroute_priority + 1,
            router: ColumnRef::of::<LogicalRouter>(topology.cluster_router?, "policies"),
            desired: Desired::default(),
        })
    }

    /// Adds an address set, and returns its name.
    fn set(&mut self, name: Text, members: impl IntoIterator<Item: Display>) -> Text {
        let addresses = members.into_iter().map(|member| member.to_compact_string()).collect();
        self.desired.address_sets.push(AddressSet {
            name: name.clone(),
            addresses,
            external_ids: self.owner.external_ids(),
        });
        name
    }

    /// Adds a policy that exempts the matching traffic from reroutes.
    fn allow(&mut self, role: &str, family: Family, condition: Text) {
        let policy = LogicalRouterPolicy {
            priority: self.exemption_priority,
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
        let to = switches
            .map(|switch| ColumnRef::of::<LogicalSwitch>(switch, "qos_rules"))
            .collect_vec();
        let ip = family.version();
        let outside = shared_set("outside", family);
        let row = Qos {
            priority: REPLY_MARK_PRIORITY,
            direction: "from-lport".into(),
            condition: format_compact!("{from} && ip{ip}.dst == ${outside} && ct.trk && ct.rpl"),
            action: [("mark".into(), REPLY_MARK.into())].into(),
            external_ids: self.owner.external_ids().with(ROLE_KEY, &format!("replies_v{ip}")),
        };
        if !to.is_empty() {
            self.desired.qos_rules.push(Attached { row, to });
        }
    }

    fn policy(&mut self, role: &str, family: Family, mut row: LogicalRouterPolicy) {
        row.external_ids =
            self.owner.external_ids().with(ROLE_KEY, &format!("{role}_v{}", family.version()));
        self.desired.policies.push(Attached { row, to: vec![self.router] });
    }
}
