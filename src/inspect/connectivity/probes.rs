//! One node's connections to one Service. The caller names only the Service, so it cannot choose an address.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::cluster::{FrontendKind, Node, State};
use crate::inspect::effect::EffectsByNetwork;
use crate::services::health::{is_special, may_probe, node_of};
use crate::services::{Clients, Inputs, Model, Resolved, Rule, ServedFrontend, resolve_as_ours};
use crate::util::net::Protocol;
use crate::util::{Name, Text};
use crate::writer::rows::{View, placements};

/// The time between a node's connections.
const PACE: Duration = Duration::from_millis(10);
/// This outlasts one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A frontend picks one backend for each connection, so one attempt says little.
const FRONTEND_ATTEMPTS: usize = 3;
/// These limits keep a node's answer within the time for which the API server's client waits.
const MAX_FRONTENDS: usize = 64;
const MAX_BACKENDS: usize = 512;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    pub(super) probes: Vec<Probe>,
    pub(super) not_tested: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Probe {
    pub address: SocketAddr,
    pub target: Target,
    /// This is `None` if every attempt has succeeded.
    pub failure: Option<Failure>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Target {
    Backend {
        node: Option<Text>,
    },
    Frontend {
        name: String,
        /// The backends that this node should get.
        backends: Vec<SocketAddr>,
        /// How this node's NB differs from that, if it does.
        difference: Option<String>,
    },
    /// Another node's NodePort, which is reached over the nodes' network.
    NodePortOf {
        node: Text,
    },
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error,
)]
#[serde(rename_all = "camelCase")]
pub(super) enum Failure {
    #[error("refused")]
    Refused,
    #[error("unreachable")]
    Unreachable,
    #[error("timed out")]
    TimedOut,
}

impl NodeReport {
    /// The connections that a node should make, with none made yet.
    pub fn plan(view: View, node_name: &str, name: &Name) -> Result<Self, String> {
        let View { state, settings, foreign, .. } = view;
        let node = state.node(node_name).ok_or("it has not found its Node")?;
        let untested = |why: String| Self { not_tested: vec![why], ..Self::default() };
        let resolved = resolve_as_ours(name, Inputs { state, settings, foreign });
        let Resolved::Served(model) = &resolved else {
            return Ok(untested(resolved.obstacle().unwrap_or_default()));
        };
        if model.network.is_some() {
            return Ok(untested(
                "it is on a user-defined network, which a node does not reach".into(),
            ));
        }

        let differences = differences(view, model, node_name);
        let mut report = Self::default();
        let mut frontends = Vec::new();
        let mut backends = BTreeMap::new();
        for served in &model.frontends {
            let frontend = served.frontend;
            if frontend.protocol() != Protocol::Tcp || served.ranges.is_some() {
                report.not_tested.push("UDP, SCTP and port ranges".into());
                continue;
            }
            if served.wakes {
                report.not_tested.push("it is idled, and a connection would wake it".into());
                continue;
            }
            for (backend, endpoint) in model.ready_backends(&frontend) {
                if may_probe(backend.address, state) {
                    backends.entry(backend.socket()).or_insert_with(|| node_of(endpoint, state));
                } else {
                    report
                        .not_tested
                        .push("its endpoints at a special address, or at another Service's".into());
                }
            }
            if served.allowed_sources.is_some() {
                report.not_tested.push(format!("{frontend}, which has source ranges"));
                continue;
            }
            let difference = differences.get(&frontend.to_string()).cloned();
            frontends.extend(frontend_probes(served, node_name, node, difference, state));
        }
        if frontends.len() > MAX_FRONTENDS || backends.len() > MAX_BACKENDS {
            report.not_tested.push(format!(
                "all but its first {MAX_FRONTENDS} frontends and {MAX_BACKENDS} backends"
            ));
        }
        let backends = backends
            .into_iter()
            .map(|(address, node)| Probe::new(address, Target::Backend { node }));
        report.probes =
            chain(backends.take(MAX_BACKENDS), frontends.into_iter().take(MAX_FRONTENDS)).collect();
        report.not_tested = report.not_tested.into_iter().unique().collect();
        Ok(report)
    }

    /// Makes the connections. Each is closed as soon as it is open.
    pub async fn run(mut self) -> Self {
        let mut attempts = Vec::new();
        let mut delay = Duration::ZERO;
        for (at, probe) in self.probes.iter().enumerate() {
            for _ in 0..probe.attempts() {
                attempts
                    .push(connect_after(delay, probe.address).map(move |failure| (at, failure)));
                delay += PACE;
            }
        }
        for (at, failure) in join_all(attempts).await {
            self.probes[at].failure = self.probes[at].failure.max(failure);
        }
        self
    }
}

async fn connect_after(delay: Duration, address: SocketAddr) -> Option<Failure> {
    sleep(delay).await;
    match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
        Ok(Ok(_)) => None,
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Some(Failure::Refused),
        Ok(Err(_)) => Some(Failure::Unreachable),
        Err(_) => Some(Failure::TimedOut),
    }
}

impl Probe {
    pub fn new(address: SocketAddr, target: Target) -> Self {
        Self { address, target, failure: None }
    }

    pub fn attempts(&self) -> usize {
        match self.target {
            Target::Backend { .. } => 1,
            Target::Frontend { .. } | Target::NodePortOf { .. } => FRONTEND_ATTEMPTS,
        }
    }
}

/// A node tries a frontend itself, and a NodePort also on the next node.
fn frontend_probes(
    served: &ServedFrontend,
    node_name: &str,
    node: &Node,
    difference: Option<String>,
    state: &State,
) -> Vec<Probe> {
    let frontend = served.frontend;
    let selection = served.inside.backend_set.at(node_name, node.zone());
    let address_on = |node: &Node| {
        let destination = frontend.destinations(node.node_port_addresses()).next()?;
        Some(destination.socket).filter(|socket| !is_special(socket.ip()))
    };
    let mut probes = Vec::new();
    // Under `internalTrafficPolicy: Local`, a node without an endpoint is right to reject while another has one.
    let is_served_elsewhere = !served.inside.backend_set.by_node.is_empty();
    if !(selection.rule == Rule::NoLocalEndpoint && is_served_elsewhere)
        && let Some(address) = address_on(node)
    {
        let backends = selection.backends.iter().map(|backend| backend.socket()).collect();
        probes.push(Probe::new(
            address,
            Target::Frontend { name: frontend.to_string(), backends, difference },
        ));
    }
    let later = state.nodes.iter().skip_while(|(name, _)| name.name != node_name).skip(1);
    if frontend.kind == FrontendKind::NodePort
        && served.outside.clients == Clients::All
        && let Some((next_name, next)) =
            later.chain(state.nodes.iter()).find(|(_, other)| !other.is_windows())
        && next_name.name != node_name
        && let Some(address) = address_on(next)
    {
        probes.push(Probe::new(address, Target::NodePortOf { node: next_name.name.clone() }));
    }
    probes
}

/// How a node's NB differs from a Service that the agent serves there, by the frontend's name.
fn differences(view: View, model: &Model, node_name: &str) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    let Some(position) = view.topology.position(node_name) else { return found };
    if !matches!(view.resolve(model.name), Resolved::Served(_)) || view.warmth(model).is_cold() {
        return found;
    }
    let mut effects = EffectsByNetwork::default();
    for placement in placements::place(model, view.topology) {
        let differences = effects.for_network(view).differences(&placement);
        let own = differences.into_iter().filter(|(_, nodes)| nodes.contains(&position)).min();
        found.extend(own.map(|(difference, _)| {
            (placement.served.frontend.to_string(), difference.to_string())
        }));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nbdb::Cache;
    use crate::testing::*;
    use crate::writer::rows::Derived;

    #[test]
    fn a_node_connects_only_to_what_the_service_has_and_a_tenant_cannot_aim_it() {
        let pods = || slice("web", &["10.244.2.3 n2"]);
        let aimed =
            slice("web", &["127.0.0.1", "169.254.169.254", "10.96.0.11", "10.244.1.9 unready"]);
        let idled = web().annotate("idling.alpha.openshift.io/idled-at", "2030-01-01T00:00:00Z");
        let restricted =
            web().ingress("198.51.100.1").set("spec.loadBalancerSourceRanges", ["10.0.0.0/8"]);
        for (objects, expected) in [
            (all![web(), pods()], "10.244.2.3:8080 10.96.0.10:80"),
            (
                all![web().node_port(30080), pods()],
                "10.244.2.3:8080 10.96.0.10:80 172.18.0.1:30080 172.18.0.2:30080",
            ),
            (
                all![web().node_port(30080).local(), pods()],
                "10.244.2.3:8080 10.96.0.10:80 172.18.0.1:30080",
            ),
            (all![web().internally_local(), pods()], "10.244.2.3:8080"),
            (
                all![web(), aimed, service("other", "10.96.0.11")],
                "10.96.0.10:80 but not its endpoints",
            ),
            (all![web().internally_local()], "10.96.0.10:80"),
            (all![web().external("169.254.169.254"), pods()], "10.244.2.3:8080 10.96.0.10:80"),
            (all![restricted, pods()], "10.244.2.3:8080 10.96.0.10:80 but not ingress IP"),
            (all![web().set("spec.ports.0.protocol", "UDP")], "but not UDP"),
            (all![idled], "but not it is idled"),
            (all![], "but not there is no such Service"),
        ] {
            let Cluster { state, settings, .. } = &Cluster::new(all![nodes(2), objects]);
            let cache = &Cache::default();
            let derived = Derived::new(state, cache, settings);
            let report =
                NodeReport::plan(derived.view(state, cache, settings), "n1", &name("web")).unwrap();
            let addresses = report.probes.iter().map(|probe| probe.address.to_string());
            let found =
                chain(addresses, report.not_tested.iter().map(|what| format!("but not {what}")))
                    .join(" ");
            assert!(
                found == expected || (expected.contains("but not") && found.starts_with(expected)),
                "{found}"
            );
        }
    }
}
