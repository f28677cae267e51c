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

use crate::base::Name;
use crate::base::listen::Listen;
use crate::election::reachability::HEALTH_SERVICE;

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

/// A Service, and its ready endpoints here.
type Answer = (Name, usize);

/// At a hand-over ovnkube holds the port for a moment longer. For this long that is no fault, and
/// the port is tried at short intervals.
const HAND_OVER_GRACE: Duration = Duration::from_secs(60);
const HAND_OVER_RETRY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct HealthPorts {
    open: BTreeMap<u16, (watch::Sender<Answer>, AbortOnDropHandle<std::io::Result<()>>)>,
    /// The ports that are not open yet, each with the end of its grace.
    waiting: BTreeMap<u16, (Answer, Instant)>,
    works: watch::Sender<bool>,
}

impl HealthPorts {
    pub fn close(&mut self, port: u16) {
        self.open.remove(&port);
        self.waiting.remove(&port);
    }

    /// Takes in new answers, and tries the ports that are not open. Returns an error for each that
    /// has stayed closed for too long.
    pub fn update(
        &mut self,
        answers: impl Iterator<Item = (u16, Answer)>,
        works: bool,
    ) -> Vec<anyhow::Error> {
        let (now, mut errors) = (Instant::now(), Vec::new());
        self.works.send_replace(works);
        for (port, answer) in answers {
            if let Some((current, _)) = self.open.get(&port) {
                current.send_replace(answer);
            } else {
                let grace = self.waiting.get(&port).map_or(now + HAND_OVER_GRACE, |(_, end)| *end);
                self.waiting.insert(port, (answer, grace));
            }
        }
        self.waiting.retain(|&port, (answer, grace)| match Listen::Port(port).open() {
            Ok(listener) => {
                let ((sender, current), works) =
                    (watch::channel(answer.clone()), self.works.subscribe());
                let routes = axum::Router::new().fallback(move || async move {
                    respond(current.borrow().clone(), *works.borrow())
                });
                let server = tokio::spawn(axum::serve(listener, routes).into_future());
                self.open.insert(port, (sender, AbortOnDropHandle::new(server)));
                false
            }
            Err(error) => {
                let error = anyhow!(
                    "Service {}: cannot open healthCheckNodePort {port}: {error}",
                    answer.0
                );
                errors.extend((now >= *grace).then_some(error));
                true
            }
        });
        errors
    }

    pub fn next_try(&self) -> Option<Instant> {
        let now = Instant::now();
        self.waiting.values().any(|&(_, end)| now < end).then(|| now + HAND_OVER_RETRY)
    }
}

fn respond(
    (Name { namespace, name }, endpoints): Answer,
    works: bool,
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
        let wanted = (holder.local_addr().unwrap().port(), (Name::new("default", "web"), 1));
        let mut ports = HealthPorts::default();
        let errors = ports.update([wanted].into_iter(), true);
        assert_eq!((errors.len(), ports.next_try().is_some()), (0, true));
        tokio::time::advance(HAND_OVER_GRACE).await;
        assert_eq!((ports.update(std::iter::empty(), true).len(), ports.next_try()), (1, None));
        drop(holder);
        assert_eq!((ports.update(std::iter::empty(), true).len(), ports.open.len()), (0, 1));
    }
}
