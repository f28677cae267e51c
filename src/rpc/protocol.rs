//! The questions and their answers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::failover::api::Liveness;
use crate::kube::Right;
use crate::services::hand_over::{Awaited, MAX_SERVICES_ASKED, Question};
use crate::util::Text;

/// The header that has the caller's token. The API server keeps `Authorization` for itself.
pub const TOKEN_HEADER: &str = "x-ovn-nb-agent-token";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Answer<T> {
    /// The nodes that the agent's NB has. An agent without NB has none.
    pub nodes: Vec<Text>,
    pub body: T,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    /// The flags that all parts must agree on.
    pub flags: BTreeMap<String, String>,
    /// Why the agent does not follow its NB or the cluster. It is `None` if all is well.
    pub problem: Option<String>,
    pub schema_notes: Vec<String>,
    /// Whether the agent has removed all that it made, because of an uninstall.
    pub is_uninstalled: bool,
    pub rerouted_by_ovnkube: Vec<Text>,
    pub ejections: Ejections,
}

/// The part of an agent's [`Liveness`] that decides its rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ejections {
    observer: Option<Text>,
    ejected: BTreeMap<Text, Timestamp>,
    pub passed_over: BTreeSet<Text>,
}

impl From<&Liveness> for Ejections {
    fn from(Liveness { observer, ejected, passed_over, .. }: &Liveness) -> Self {
        Self {
            observer: observer.clone(),
            ejected: ejected.clone(),
            passed_over: passed_over.clone(),
        }
    }
}

impl From<Ejections> for Liveness {
    fn from(Ejections { observer, ejected, passed_over }: Ejections) -> Self {
        Self { observer, ejected, passed_over, ..Self::default() }
    }
}

/// What one agent gives to a support bundle.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Dump {
    pub version: String,
    /// The settings that the agent was given, as flags by their keys.
    pub settings: BTreeMap<String, String>,
    pub ejections: Ejections,
    /// The rows in the agent's cache.
    pub nb: serde_json::Value,
    /// What a node agent has listed of its host, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub host: BTreeMap<String, String>,
}

/// What a caller may ask. The chart has a service account for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    Read,
    /// To have an agent make connections, or give all its rows and rules.
    Debug,
}

impl Access {
    /// The right that the token's account must have. Kubernetes has no such subresource, but RBAC can grant any.
    pub fn right(self) -> Right {
        match self {
            Self::Read => ("list", "services"),
            Self::Debug => ("get", "services/debug"),
        }
    }

    /// What follows the release's name in the name of the account.
    pub(super) fn account(self) -> &'static str {
        match self {
            Self::Read => "reader",
            Self::Debug => "debugger",
        }
    }
}

/// What a node has that a drain takes from it. The numbers are of established TCP connections.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Connections {
    /// The addresses whose recorded announcer or egress host is this node.
    pub announced: BTreeSet<IpAddr>,
    /// Outside clients' connections, by the ingress IP or external IP that they go to.
    pub incoming: BTreeMap<IpAddr, usize>,
    /// Egress services' connections, by the address that they leave with.
    pub egress: BTreeMap<IpAddr, usize>,
}

/// A [`Question`] as the query of a URL.
#[derive(Deserialize)]
pub struct ConfirmQuery {
    awaited: Awaited,
    /// The Services' names, with commas between.
    services: String,
    revision: u64,
}

impl From<&Question> for ConfirmQuery {
    fn from(Question { awaited, services, revision }: &Question) -> Self {
        Self { awaited: *awaited, services: services.iter().join(","), revision: *revision }
    }
}

impl ConfirmQuery {
    pub fn encode(&self) -> String {
        let awaited = serde_json::json!(self.awaited);
        encode_query(&[
            ("awaited", awaited.as_str().unwrap_or_default()),
            ("services", &self.services),
            ("revision", &self.revision.to_string()),
        ])
    }

    pub fn decode(&self) -> Result<Question, &'static str> {
        let services: Vec<_> = self.services.split_terminator(',').map(str::parse).try_collect()?;
        if services.len() > MAX_SERVICES_ASKED {
            return Err("it names too many Services");
        }
        Ok(Question { awaited: self.awaited, services, revision: self.revision })
    }
}

/// Encodes names and values as the query of a URL.
pub fn encode_query(pairs: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}
