//! Answers on each `healthCheckNodePort`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::anyhow;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::util::Name;
use crate::util::connections::Connections;
use crate::util::listen::Listen;

/// What a `healthCheckNodePort` answers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HealthCheck {
    pub service: Name,
    /// The addresses of the ready endpoints on this node.
    pub addresses: BTreeSet<IpAddr>,
    /// Whether the Service is changing proxies, so that ovnkube must be able to listen on the port.
    pub is_ovnkubes_port: bool,
}

impl HealthCheck {
    /// A dual-stack pod is one endpoint, though it has an address in each family.
    pub fn endpoints(&self) -> usize {
        let ipv4 = self.addresses.iter().filter(|address| address.is_ipv4()).count();
        ipv4.max(self.addresses.len() - ipv4)
    }
}

/// After a hand-over ovnkube holds the port for a moment longer, so a port in use is no error for this long.
const HAND_OVER_GRACE: Duration = Duration::from_secs(60);
const HAND_OVER_RETRY: Duration = Duration::from_millis(200);

/// Asks the kernel to choose a free port.
const ANY_PORT: u16 = 0;

/// A server that stops when it is dropped.
struct HttpServer {
    port: u16,
    _task: AbortOnDropHandle<io::Result<()>>,
}

/// Two processes cannot listen on one port. So while ovnkube has it or is about to, the checks take
/// a **detour**: the host's rules redirect them to another port, where the agent answers.
///
/// Call [`Self::open`], apply [`Self::detours`] to the rules, and then call [`Self::settle`].
#[derive(Default)]
pub struct HealthPorts {
    ports: BTreeMap<u16, Port>,
    /// The ports that have changed, could not be opened or need a detour. Only these are looked at again.
    unsettled: BTreeSet<u16>,
    works: watch::Sender<bool>,
    connections: Connections,
}

struct Port {
    check: watch::Sender<HealthCheck>,
    is_desired: bool,
    direct: Option<HttpServer>,
    detour: Option<HttpServer>,
    failure: Option<Failure>,
}

/// Why a port cannot be opened.
struct Failure {
    error: io::Error,
    /// The error is reported only from this time on.
    grace_end: Instant,
}

impl Port {
    fn is_ovnkubes(&self) -> bool {
        self.check.borrow().is_ovnkubes_port
    }

    fn is_in_grace(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| Instant::now() < failure.grace_end)
    }

    fn needs_detour(&self) -> bool {
        self.is_desired && (self.is_ovnkubes() || self.failure.is_some())
    }

    fn listen(
        &self,
        port: u16,
        works: &watch::Sender<bool>,
        connections: &Connections,
    ) -> io::Result<HttpServer> {
        let listener = Listen::Port(port).open()?;
        let port = listener.local_addr()?.port();
        let check = self.check.subscribe();
        let works = works.subscribe();
        let routes = axum::Router::new()
            .fallback(move || async move { respond(check.borrow().clone(), *works.borrow()) });
        let server = axum::serve(connections.bound(listener), routes).into_future();
        Ok(HttpServer { port, _task: AbortOnDropHandle::new(tokio::spawn(server)) })
    }
}

impl HealthPorts {
    /// Takes in the checks that have changed or are gone, and opens what is missing.
    pub fn open(&mut self, changes: impl Iterator<Item = (u16, Option<HealthCheck>)>) {
        for (number, check) in changes {
            self.note(number, check);
        }
        for &number in &self.unsettled {
            let Some(port) = self.ports.get_mut(&number) else { continue };
            let earlier_grace_end = port.failure.take().map(|failure| failure.grace_end);
            if port.is_desired && !port.is_ovnkubes() && port.direct.is_none() {
                match port.listen(number, &self.works, &self.connections) {
                    Ok(server) => port.direct = Some(server),
                    Err(error) => {
                        let grace_end =
                            earlier_grace_end.unwrap_or(Instant::now() + HAND_OVER_GRACE);
                        port.failure = Some(Failure { error, grace_end });
                    }
                }
            }
            if port.needs_detour() && port.detour.is_none() {
                port.detour = port.listen(ANY_PORT, &self.works, &self.connections).ok();
            }
        }
    }

    fn note(&mut self, number: u16, check: Option<HealthCheck>) {
        match (self.ports.get_mut(&number), check) {
            (None, None) => return,
            (Some(port), None) => port.is_desired = false,
            (Some(port), Some(check)) => {
                port.check.send_replace(check);
            }
            (None, Some(check)) => {
                let check = watch::Sender::new(check);
                let port =
                    Port { check, is_desired: true, direct: None, detour: None, failure: None };
                self.ports.insert(number, port);
            }
        }
        self.unsettled.insert(number);
    }

    /// Lists each health port that needs a detour, with the port to redirect it to.
    pub fn detours(&self) -> impl Iterator<Item = (u16, u16)> {
        self.unsettled.iter().filter_map(|&number| {
            let port = self.ports.get(&number).filter(|port| port.needs_detour())?;
            Some((number, port.detour.as_ref()?.port))
        })
    }

    /// Closes what the rules no longer lead to. Returns an error for each port that has been
    /// another's for too long.
    pub fn settle(&mut self, works: bool) -> Vec<anyhow::Error> {
        self.works.send_replace(works);
        let mut errors = Vec::new();
        self.unsettled.retain(|&number| {
            let Some(port) = self.ports.get_mut(&number).filter(|port| port.is_desired) else {
                self.ports.remove(&number);
                return false;
            };
            if port.is_ovnkubes() {
                port.direct = None;
            }
            if !port.needs_detour() {
                port.detour = None;
                return false;
            }
            if let Some(Failure { error, .. }) = &port.failure
                && !port.is_in_grace()
            {
                let service = &port.check.borrow().service;
                errors.push(anyhow!(
                    "Service {service}: cannot open healthCheckNodePort {number}: {error}"
                ));
            }
            true
        });
        errors
    }

    /// When to try again to open a port that ovnkube may be about to give up.
    pub fn next_try(&self) -> Option<Instant> {
        let is_waiting = self.unsettled.iter().any(|number| self.ports[number].is_in_grace());
        if is_waiting { Some(Instant::now() + HAND_OVER_RETRY) } else { None }
    }
}

fn respond(check: HealthCheck, works: bool) -> impl axum::response::IntoResponse {
    let endpoints = check.endpoints();
    let Name { namespace, name } = check.service;
    let status =
        if endpoints > 0 && works { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let headers = [
        ("content-type", "application/json".into()),
        ("x-load-balancing-endpoint-weight", endpoints.to_string()),
    ];
    let body = serde_json::json!({
        "service": {"namespace": namespace, "name": name},
        "localEndpoints": endpoints,
        "serviceProxyHealthy": works,
    });
    (status, headers, body.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{ip, name};

    #[test]
    fn a_dual_stack_pod_is_one_endpoint() {
        let all = ["10.244.1.3", "fd00:1::3", "fd00:1::4", "10.244.1.4"].map(ip);
        for (count, endpoints) in [(0, 0), (1, 1), (2, 1), (3, 2), (4, 2)] {
            let addresses = all[..count].iter().copied().collect();
            let check = HealthCheck { service: name("web"), addresses, is_ovnkubes_port: false };
            assert_eq!(check.endpoints(), endpoints, "{count}");
        }
    }

    /// Does one pass of the rules' loop, and returns the number of detours and of errors.
    fn run_once(ports: &mut HealthPorts, change: Option<(u16, bool)>) -> (usize, usize) {
        let check = |(port, is_ovnkubes_port)| {
            let service = Name::new("default", "web");
            (port, Some(HealthCheck { service, addresses: BTreeSet::new(), is_ovnkubes_port }))
        };
        ports.open(change.map(check).into_iter());
        (ports.detours().count(), ports.settle(true).len())
    }

    #[tokio::test(start_paused = true)]
    async fn a_port_that_another_holds_takes_a_detour_and_is_reported_after_a_while() {
        let holder = Listen::Port(0).open().unwrap();
        let number = holder.local_addr().unwrap().port();
        let mut ports = HealthPorts::default();
        assert_eq!(run_once(&mut ports, Some((number, false))), (1, 0));
        assert!(ports.next_try().is_some());
        tokio::time::advance(HAND_OVER_GRACE).await;
        assert_eq!((run_once(&mut ports, None), ports.next_try()), ((1, 1), None));
        drop(holder);
        assert_eq!(run_once(&mut ports, None), (0, 0));
        assert!(ports.ports[&number].direct.is_some());
    }

    #[tokio::test]
    async fn a_port_that_ovnkube_needs_is_closed_only_once_its_detour_is_open() {
        let number = Listen::Port(0).open().unwrap().local_addr().unwrap().port();
        let mut ports = HealthPorts::default();
        assert_eq!(run_once(&mut ports, Some((number, false))), (0, 0));
        assert_eq!(run_once(&mut ports, Some((number, true))), (1, 0));
        assert!(ports.ports[&number].direct.is_none());
        ports.open([(number, None)].into_iter());
        assert_eq!((ports.detours().count(), ports.ports.len()), (0, 1));
        assert_eq!((ports.settle(true).len(), ports.ports.len()), (0, 0));
    }
}
