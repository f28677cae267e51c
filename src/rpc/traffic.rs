//! What one node has counted of the Services' traffic.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::AddAssign;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::util::net::Protocol;
use crate::util::{Name, pairs};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    /// When the counters were last read, by the node's clock.
    pub read_at: Timestamp,
    /// Why they could not be read again just now.
    pub problem: Option<String>,
    #[serde(with = "pairs")]
    pub ports: BTreeMap<CountedPort, Counts>,
    /// The connections of each Service's backends, as far as they could be told apart.
    #[serde(with = "pairs")]
    pub backends: BTreeMap<(Name, IpAddr), u64>,
    /// The traffic of the ports for which the node has no room.
    pub overflow: Counts,
}

impl Traffic {
    pub fn in_namespace(&self, namespace: &str) -> Self {
        let mut traffic = self.clone();
        traffic.ports.retain(|port, _| port.service.namespace == namespace);
        traffic.backends.retain(|(service, _), _| service.namespace == namespace);
        traffic
    }
}

/// One port of a Service, at all its addresses.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CountedPort {
    pub service: Name,
    /// The port as `spec.ports` lists it. `None` stands for all others, such as those of the Service's ranges.
    pub port: Option<(Protocol, u16)>,
}

impl CountedPort {
    /// The port as metrics and tables name it.
    pub fn label(&self) -> String {
        match self.port {
            Some((protocol, number)) => format!("{number}/{protocol}"),
            None => "other".into(),
        }
    }
}

/// Packets and bytes are those that clients send.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    /// New connections, with the rejected ones.
    pub connections: u64,
    pub rejected: u64,
    pub packets: u64,
    pub bytes: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.connections += other.connections;
        self.rejected += other.rejected;
        self.packets += other.packets;
        self.bytes += other.bytes;
    }
}
