//! The ports on which a node tells how it is: the gRPC probe, and each `healthCheckNodePort`.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::Context;
use axum::http::StatusCode;
use tokio::sync::watch;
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

#[derive(Default)]
pub struct HealthPorts(
    BTreeMap<u16, (watch::Sender<Answer>, AbortOnDropHandle<std::io::Result<()>>)>,
);

impl HealthPorts {
    /// Returns an error for each port that cannot be opened yet.
    pub fn keep(
        &mut self,
        wanted: &BTreeMap<u16, (Name, usize)>,
        works: bool,
    ) -> Vec<anyhow::Error> {
        self.0.retain(|port, _| wanted.contains_key(port));
        let keep = |(&port, (name, endpoints)): (&u16, &(Name, usize))| {
            let answer = (name.clone(), *endpoints, works);
            match self.0.entry(port) {
                Entry::Occupied(open) => drop(open.get().0.send_replace(answer)),
                Entry::Vacant(closed) => {
                    let listener = Listen::Port(port).open().with_context(|| {
                        format!("Service {name}: cannot open healthCheckNodePort {port}")
                    })?;
                    let (sender, current) = watch::channel(answer);
                    let routes = axum::Router::new()
                        .fallback(move || async move { respond(current.borrow().clone()) });
                    closed.insert((
                        sender,
                        AbortOnDropHandle::new(tokio::spawn(
                            axum::serve(listener, routes).into_future(),
                        )),
                    ));
                }
            }
            Ok(())
        };
        wanted.iter().map(keep).filter_map(Result::err).collect()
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
