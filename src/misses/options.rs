//! What the loops must know of their node.

use std::path::PathBuf;
use std::time::Duration;

pub struct Options {
    pub node: String,
    /// The folder of Open vSwitch's sockets.
    pub ovs_folder: PathBuf,
    pub ovs_db: Option<String>,
    pub integration_bridge: String,
    /// The interface that has the pods' MTU.
    pub management_interface: String,
    pub eviction_interval: Duration,
}
