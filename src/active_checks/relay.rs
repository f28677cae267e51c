//! Follows a node agent's verdict on one endpoint, through gRPC's health protocol.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::services::health::Target;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(2);
/// Pings find a connection whose node has gone, and keep the node agent from closing it as idle.
const PING_INTERVAL: Duration = Duration::from_secs(5);
/// A node agent that restarts is back sooner than this.
const PATIENCE: Duration = Duration::from_secs(15);

/// A connection to a node agent's probe port. It is opened, and opened again, when it is needed.
pub fn connect(node_agent: SocketAddr) -> Option<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://{node_agent}")).ok()?;
    let endpoint = endpoint
        .connect_timeout(TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(TIMEOUT);
    Some(endpoint.connect_lazy())
}

/// Calls `report` with whether the endpoint passes, or with `None` while the node agent has long been silent.
pub async fn run(channel: Channel, target: &Target, report: impl Fn(Option<bool>)) {
    let mut client = HealthClient::new(channel);
    let mut last_heard = Instant::now();
    loop {
        let request = HealthCheckRequest { service: target.to_string() };
        // The call fails until the node agent has a first verdict.
        if let Ok(Ok(response)) = timeout(TIMEOUT, client.watch(request)).await {
            let mut updates = response.into_inner();
            while let Ok(Some(update)) = updates.message().await {
                report(Some(update.status() == ServingStatus::Serving));
            }
            last_heard = Instant::now();
        }
        if last_heard.elapsed() > PATIENCE {
            report(None);
        }
        sleep(RETRY_PAUSE).await;
    }
}
