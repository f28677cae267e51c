//! The packet marks that ovn-kubernetes sets or routes by.

/// The packet mark of a pod's replies, which are not rerouted.
pub const REPLY_MARK: u32 = 42;
/// The packet mark of traffic from pods to nodes.
pub const TO_NODE_MARK: u32 = 1008;
/// The packet mark of an EgressIP's traffic that leaves through another interface of the host.
pub const EGRESS_IP_MARK: u32 = 1009;
/// The packet mark for which the host routes cluster IPs through the management port.
pub const VIA_MANAGEMENT_PORT_MARK: u32 = 0x0017_45ec;

/// The priority of the `ip rule`s that route by [`network_mark`].
pub const NETWORK_RULE_PRIORITY: u32 = 2000;

/// The packet mark by which the host and the gateway bridge route to a user-defined network.
pub fn network_mark(id: u16) -> u32 {
    0x1000 + u32::from(id)
}
