//! What a node needs besides nftables: steering ports, `ip rule`s, xfrm policies and a clean conntrack table.

pub mod conntrack;
pub mod ip_rules;
pub mod steering_port;
pub mod uplinks;
pub mod xfrm;
