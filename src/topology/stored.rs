//! The names under which the agent's shared rows are stored. They cannot change.

use compact_str::format_compact;

use crate::base::Text;
use crate::base::net::Family;
use crate::base::text::digest;
use crate::nbdb::GROUP_PREFIX;

/// The priority of the ACLs that enforce source ranges.
pub const SOURCE_RANGE_PRIORITY: i64 = 1100;
/// The port group whose ACLs enforce `loadBalancerSourceRanges`.
pub const SOURCE_RANGE_GROUP: &str = "ovn_nb_agent_source_ranges";

/// The same on a user-defined network.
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

/// The port through which a node's helper hands outside traffic to its gateway router on the
/// network with this prefix.
pub fn steering_port(prefix: &str, node: &str) -> Text {
    format_compact!("ovn-nb-agent-door_{prefix}{node}")
}

/// The zone whose load balancer group has this name.
pub fn zone_of_group(name: &str) -> Option<&str> {
    Some(name.strip_prefix(GROUP_PREFIX)?.strip_prefix("zone_")?.rsplit_once('_')?.0)
}
