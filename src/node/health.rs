//! The ports on which a node tells how it is: the gRPC probe, and each `healthCheckNodePort`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, anyhow};
use axum::http::StatusCode;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};

use crate::cluster::Name;
use crate::egress::HEALTH_SERVICE;
use crate::listen::Listen;

pub struct Probe {
    reporter: HealthReporter,
    _server: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl Probe {
    pub async fn serve(port: u16) -> anyhow::Result<Self> {
        let listener = Listen::Port(port)
            .open()
            .with_context(|| format!("cannot listen on port {port}; change --egress-probe-port"))?;
        let (reporter, service) = health_reporter();
        let server = Server::builder()
            .serve_with_incoming(service, TcpIncoming::from(listener).with_nodelay(Some(true)));
        let probe = Self { reporter, _server: AbortOnDropHandle::new(tokio::spawn(server)) };
        probe.report(false).await;
        Ok(probe)
    }

    pub async fn report(&self, works: bool) {
        let status = if works { ServingStatus::Serving } else { ServingStatus::NotServing };
        self.reporter.set_service_status(HEALTH_SERVICE, status).await;
    }
}

/// A Service, its ready endpoints here, and whether the helper works.
type Answer = (Name, usize, bool);

/// At a hand-over ovnkube holds the port for a moment longer. For this long that is no fault, and
/// the port is tried at short intervals.
const HAND_OVER_GRACE: Duration = Duration::from_secs(60);
const HAND_OVER_RETRY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct HealthPorts {
    open: BTreeMap<u16, (watch::Sender<Answer>, AbortOnDropHandle<std::io::Result<()>>)>,
    /// The ports that could not be opened, each with the end of its grace.
    taken: BTreeMap<u16, Instant>,
}

impl HealthPorts {
    pub fn close_all_but(&mut self, wanted: &BTreeMap<u16, (Name, usize)>) {
        self.open.retain(|port, _| wanted.contains_key(port));
        self.taken.retain(|port, _| wanted.contains_key(port));
    }

    /// Returns an error for each port that has stayed closed for too long.
    pub fn open(
        &mut self,
        wanted: &BTreeMap<u16, (Name, usize)>,
        works: bool,
    ) -> Vec<anyhow::Error> {
        let (now, mut errors) = (Instant::now(), Vec::new());
        for (&port, (name, endpoints)) in wanted {
            let answer = (name.clone(), *endpoints, works);
            if let Some((current, _)) = self.open.get(&port) {
                current.send_replace(answer);
                continue;
            }
            match Listen::Port(port).open() {
                Ok(listener) => {
                    let (sender, current) = watch::channel(answer);
                    let routes = axum::Router::new()
                        .fallback(move || async move { respond(current.borrow().clone()) });
                    let server = tokio::spawn(axum::serve(listener, routes).into_future());
                    self.open.insert(port, (sender, AbortOnDropHandle::new(server)));
                    self.taken.remove(&port);
                }
                Err(_) if now < *self.taken.entry(port).or_insert(now + HAND_OVER_GRACE) => {}
                Err(error) => errors.push(anyhow!(
                    "Service {name}: cannot open healthCheckNodePort {port}: {error}"
                )),
            }
        }
        errors
    }

    pub fn next_try(&self) -> Option<Instant> {
        let now = Instant::now();
        self.taken.values().any(|&end| now < end).then(|| now + HAND_OVER_RETRY)
    }
}

fn respond(
    (Name { namespace, name }, endpoints, works): Answer,
) -> impl axum::response::IntoResponse {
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

    #[tokio::test(start_paused = true)]
    async fn a_port_that_another_holds_is_tried_quietly_at_first() {
        let holder = Listen::Port(0).open().unwrap();
        let wanted =
            [(holder.local_addr().unwrap().port(), (Name::new("default", "web"), 1))].into();
        let mut ports = HealthPorts::default();
        assert_eq!((ports.open(&wanted, true).len(), ports.next_try().is_some()), (0, true));
        tokio::time::advance(HAND_OVER_GRACE).await;
        assert_eq!((ports.open(&wanted, true).len(), ports.next_try()), (1, None));
        drop(holder);
        assert_eq!((ports.open(&wanted, true).len(), ports.open.len()), (0, 1));
    }
}
