//! What the loops must know of their node.

use std::time::Duration;

use crate::util::ovs::OpenVswitch;

pub struct Options {
    pub node: String,
    pub ovs: OpenVswitch,
    /// The interface that has the pods' MTU.
    pub management_interface: String,
    pub eviction_interval: Duration,
}
