//! The gRPC health server on which the leader asks this node how it is.

use anyhow::Context;
use axum::serve::Listener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_check_response};
use tonic_health::server::{HealthReporter, HealthService};

use crate::failover::drains::PASSING_CHECK;
use crate::failover::election::reachability::HEALTH_SERVICE;
use crate::services::health::Target;
use crate::util::connections::Connections;
use crate::util::listen::Listen;

pub struct Probe {
    reporter: HealthReporter,
    /// The `resourceVersion` of the Services that the rules for passing follow.
    passing_revision: watch::Sender<u64>,
    _server: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

/// Answers [`PASSING_CHECK`], and leaves every other name to the reported statuses.
struct Checks {
    statuses: HealthService,
    passing_revision: watch::Receiver<u64>,
}

impl Probe {
    pub async fn serve(port: u16) -> anyhow::Result<Self> {
        let listener = Listen::Port(port)
            .open()
            .with_context(|| format!("cannot listen on port {port}; change --egress-probe-port"))?;
        let reporter = HealthReporter::new();
        let passing_revision = watch::Sender::new(0);
        let checks = Checks {
            statuses: HealthService::from_health_reporter(reporter.clone()),
            passing_revision: passing_revision.subscribe(),
        };
        let incoming = futures::stream::unfold(
            Connections::default().bound(listener),
            async |mut listener| {
                let (connection, _) = listener.accept().await;
                Some((connection.stream.set_nodelay(true).map(|()| connection), listener))
            },
        );
        let server = Server::builder().serve_with_incoming(HealthServer::new(checks), incoming);
        let _server = AbortOnDropHandle::new(tokio::spawn(server));
        let probe = Self { reporter, passing_revision, _server };
        probe.report(false).await;
        Ok(probe)
    }

    pub async fn report(&self, works: bool) {
        self.publish(HEALTH_SERVICE, works).await;
    }

    pub fn report_passing(&self, revision: u64) {
        self.passing_revision.send_replace(revision);
    }

    pub async fn report_endpoint(&self, target: &Target, passes: bool) {
        self.publish(&target.to_string(), passes).await;
    }

    pub async fn forget_endpoint(&self, target: &Target) {
        self.reporter.clone().clear_service_status(&target.to_string()).await;
    }

    async fn publish(&self, name: &str, is_serving: bool) {
        let status = if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        self.reporter.set_service_status(name, status).await;
    }
}

#[tonic::async_trait]
impl Health for Checks {
    type WatchStream = <HealthService as Health>::WatchStream;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let Some(revision) = request.get_ref().service.strip_prefix(PASSING_CHECK) else {
            return self.statuses.check(request).await;
        };
        let asked: u64 =
            revision.parse().map_err(|_| Status::invalid_argument("the revision is no number"))?;
        let mut written = self.passing_revision.clone();
        let stopping = |_| Status::unavailable("the agent is stopping");
        written.wait_for(|&written| written >= asked).await.map_err(stopping)?;
        let status = health_check_response::ServingStatus::Serving.into();
        Ok(Response::new(HealthCheckResponse { status }))
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        self.statuses.watch(request).await
    }
}
