//! The questions and their answers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::Text;

/// The API server keeps `Authorization` for itself.
pub const TOKEN_HEADER: &str = "x-ovn-nb-agent-token";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Answer<T> {
    /// The nodes that its NB has. An agent without NB has none.
    pub nodes: Vec<Text>,
    pub body: T,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    /// The flags that all parts must agree on.
    pub flags: BTreeMap<String, String>,
    /// Why it does not follow its NB or the cluster, if so.
    pub problem: Option<String>,
    pub schema_notes: Vec<String>,
    /// How many Services have rows in its NB.
    pub services_with_rows: usize,
    /// How many frontends have rules on its node.
    pub host_frontends: usize,
    pub rerouted_by_ovnkube: Vec<Text>,
}
