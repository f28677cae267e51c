//! The format of a scenario.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    /// As in `config.yaml`.
    #[serde(default)]
    pub settings: Map<String, Value>,
    #[serde(default)]
    pub cluster: Layout,
    pub steps: Vec<Step>,
}

/// The cluster that exists before the first step.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layout {
    pub nodes: usize,
    /// `shared` or `local`.
    pub gateway: String,
    /// Whether each node has an NB of its own. The snapshot then has that of n1.
    pub interconnect: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self { nodes: 2, gateway: "shared".into(), interconnect: false }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Step {
    pub name: String,
    /// Objects to create, or to merge into those that exist.
    #[serde(default)]
    pub apply: Vec<Value>,
    /// Objects to delete, each as `KIND NAME` or `KIND NAMESPACE/NAME`.
    #[serde(default)]
    pub delete: Vec<String>,
    /// The nodes that their peers take for dead from now on.
    pub dead: Option<Vec<String>>,
    /// The endpoints that fail their health checks from now on. All others pass.
    pub failing: Option<Vec<IpAddr>>,
    /// Whether the leader and every node agent restart before the step.
    #[serde(default)]
    pub restart: bool,
    /// Whether no node confirms its rules for a move in this step.
    #[serde(default)]
    pub slow_nodes: bool,
    /// The addresses and NodePorts for which n1 traps a packet.
    #[serde(default)]
    pub miss: Vec<String>,
    /// Has n1 make a round of evictions, while connections to these addresses and NodePorts are open.
    pub evict: Option<Vec<String>>,
    /// What to ask `explain` about.
    #[serde(default)]
    pub explain: Vec<String>,
}
