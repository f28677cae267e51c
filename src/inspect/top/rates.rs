//! The rates of each node, from its last two readings.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::AddAssign;

use serde::Serialize;

use crate::rpc::traffic::{CountedPort, Traffic};
use crate::util::{Name, Text};

/// Each of these is for one second.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Rates {
    pub connections: f64,
    pub rejected: f64,
    pub packets: f64,
    pub bytes: f64,
}

/// What one node has counted between two readings.
pub struct Measured {
    pub ports: BTreeMap<CountedPort, Rates>,
    /// The connections a second of each Service's backends, as far as they could be told apart.
    pub backends: BTreeMap<(Name, IpAddr), f64>,
    /// Whether the node had traffic to more ports than it counts singly.
    pub has_overflow: bool,
}

#[derive(Default)]
pub struct ClusterRates {
    nodes: BTreeMap<Text, NodeRates>,
    /// The nodes whose traffic is missing from the rates, each with the cause.
    pub silent_nodes: BTreeMap<Text, String>,
    pub(super) by_service: BTreeMap<Name, Rates>,
}

struct NodeRates {
    latest: Traffic,
    /// This is `None` until the node has given two readings.
    measured: Option<Measured>,
}

impl ClusterRates {
    /// Takes in each node's answer, or the reason why it has given none.
    pub fn update(&mut self, answers: BTreeMap<Text, Result<Traffic, String>>) {
        let mut earlier = std::mem::take(&mut self.nodes);
        self.silent_nodes.clear();
        for (node, answer) in answers {
            match answer {
                Err(why) | Ok(Traffic { problem: Some(why), .. }) => {
                    self.silent_nodes.insert(node, why);
                }
                Ok(latest) => {
                    let rates = NodeRates::new(earlier.remove(&node), latest);
                    self.nodes.insert(node, rates);
                }
            }
        }
        let mut by_service = BTreeMap::<Name, Rates>::new();
        for (port, &rates) in self.measured().flat_map(|(_, measured)| &measured.ports) {
            *by_service.entry(port.service.clone()).or_default() += rates;
        }
        self.by_service = by_service;
    }

    /// The nodes that have answered only once so far.
    pub fn unmeasured_nodes(&self) -> impl Iterator<Item = &Text> {
        self.nodes.iter().filter(|(_, rates)| rates.measured.is_none()).map(|(node, _)| node)
    }

    pub fn measured(&self) -> impl Iterator<Item = (&Text, &Measured)> {
        self.nodes.iter().filter_map(|(node, rates)| Some((node, rates.measured.as_ref()?)))
    }
}

impl NodeRates {
    fn new(earlier: Option<Self>, latest: Traffic) -> Self {
        let measured = match earlier {
            None => None,
            // A node that is asked again too soon repeats its answer.
            Some(earlier) if latest.read_at <= earlier.latest.read_at => earlier.measured,
            Some(earlier) => Some(Measured::between(&earlier.latest, &latest)),
        };
        Self { latest, measured }
    }
}

impl Measured {
    fn between(earlier: &Traffic, latest: &Traffic) -> Self {
        let seconds = latest.read_at.duration_since(earlier.read_at).as_secs_f64();
        let per_second = |now: u64, before: u64| now.saturating_sub(before) as f64 / seconds;
        let mut ports = BTreeMap::new();
        for (port, now) in &latest.ports {
            let before = earlier.ports.get(port).copied().unwrap_or_default();
            let rates = Rates {
                connections: per_second(now.connections, before.connections),
                rejected: per_second(now.rejected, before.rejected),
                packets: per_second(now.packets, before.packets),
                bytes: per_second(now.bytes, before.bytes),
            };
            ports.insert(port.clone(), rates);
        }
        let mut backends = BTreeMap::new();
        for (backend, &now) in &latest.backends {
            let before = earlier.backends.get(backend).copied().unwrap_or(0);
            backends.insert(backend.clone(), per_second(now, before));
        }
        Self { ports, backends, has_overflow: latest.overflow != earlier.overflow }
    }
}

impl AddAssign for Rates {
    fn add_assign(&mut self, other: Self) {
        self.connections += other.connections;
        self.rejected += other.rejected;
        self.packets += other.packets;
        self.bytes += other.bytes;
    }
}
