//! The owners and the names under which the agent's rows are stored. They cannot change.

use compact_str::{ToCompactString, format_compact};

use crate::nbdb::{GROUP_PREFIX, Owner};
use crate::util::net::Family;
use crate::util::text::digest;
use crate::util::{Name, Text};

pub const SERVICE_KIND: &str = "Service";
pub const EGRESS_KIND: &str = "EgressService";
pub const SHARED_KIND: &str = "Cluster";
pub const NETWORK_KIND: &str = "Network";

pub fn service_owner(name: &Name) -> Owner {
    Owner { kind: SERVICE_KIND.into(), name: name.to_compact_string() }
}

pub fn egress_owner(name: &Name) -> Owner {
    Owner { kind: EGRESS_KIND.into(), name: name.to_compact_string() }
}

/// The owner of the rows that all Services share.
pub fn topology_owner() -> Owner {
    Owner { kind: SHARED_KIND.into(), name: "topology".into() }
}

/// The owner of the rows that the Services of a user-defined network share.
pub fn network_owner(network: &str) -> Owner {
    Owner { kind: NETWORK_KIND.into(), name: network.into() }
}

/// The owner of the rows that all egress services share.
pub fn shared_egress_owner() -> Owner {
    Owner { kind: SHARED_KIND.into(), name: "egress".into() }
}

/// The priority of the ACLs that enforce source ranges.
pub const SOURCE_RANGE_PRIORITY: i64 = 1100;
/// The port group whose ACLs enforce `loadBalancerSourceRanges`.
pub const SOURCE_RANGE_GROUP: &str = "ovn_nb_agent_source_ranges";

/// The port group whose ACLs enforce source ranges on a user-defined network.
pub fn source_range_group(network: &str) -> Text {
    format_compact!("{SOURCE_RANGE_GROUP}_{}", digest(network))
}

/// A template variable that no row uses. It ties a chassis to its node while the Node is unknown.
pub const NODE_VARIABLE: &str = "NODEIP_IPv4_agent_node";

/// The template variable that holds a node's address with this index. ovnkube deletes variables
/// whose names do not start as its own do.
pub fn address_variable(family: Family, index: usize) -> Text {
    format_compact!("NODEIP_{family}_agent_{index}")
}

pub fn is_our_variable(name: &str) -> bool {
    name.starts_with("NODEIP_IPv4_agent_") || name.starts_with("NODEIP_IPv6_agent_")
}

/// The port through which the node agent hands outside traffic to its gateway router on the
/// network with this prefix.
pub fn steering_port(prefix: &str, node: &str) -> Text {
    format_compact!("ovn-nb-agent-door_{prefix}{node}")
}

/// The zone whose load balancer group has this name.
pub fn zone_of_group(name: &str) -> Option<&str> {
    let zone_and_side = name.strip_prefix(GROUP_PREFIX)?.strip_prefix("zone_")?;
    let (zone, _side) = zone_and_side.rsplit_once('_')?;
    Some(zone)
}

/// The owner of the address sets that list the traps of on-demand programming.
pub fn trap_sets_owner() -> Owner {
    Owner { kind: SHARED_KIND.into(), name: "trap-sets".into() }
}

/// The owner of the ACLs that match those sets, and of their meters.
pub fn traps_owner() -> Owner {
    Owner { kind: SHARED_KIND.into(), name: "traps".into() }
}

/// The name of the ACLs that trap the packets to a cold Service's addresses. OVN puts an ACL's name into each packet-in.
pub const COLD_ADDRESS_ACL: &str = "ovn-nb-agent:cold";
/// The same for a Service that is idle and still has its rows.
pub const IDLE_ADDRESS_ACL: &str = "ovn-nb-agent:idle";
/// The same for a NodePort of either.
pub const NODE_PORT_ACL: &str = "ovn-nb-agent:node-port";

pub const WAKE_ACL_PREFIX: &str = "ovn-nb-agent:wake:";

/// The name of an idled Service's ACLs, and of their meter. An ACL's name has at most 63 characters.
pub fn wake_acl(service: &Name) -> Text {
    format_compact!("{WAKE_ACL_PREFIX}{}", digest(&service.to_string()))
}
