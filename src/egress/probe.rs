//! Probes nodes at their management addresses.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::nbdb::Text;

/// The service that the node helper reports on.
pub const HEALTH_SERVICE: &str = "Service_Egress_IP";
/// The node helper's port. ovnkube-node has 9107.
pub const HELPER_PORT: u16 = 9481;
const DISCARD_PORT: u16 = 9;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Method {
    /// Ask the node helper, so that a node without a working one is not elected
    Grpc,
    /// Connect; a refusal also means alive
    Tcp,
}

#[derive(Debug, Clone, Copy)]
pub struct Probing {
    pub method: Method,
    pub port: Option<u16>,
    pub interval: Duration,
    pub timeout: Duration,
    pub misses: u32,
}

impl Probing {
    /// Probes the nodes all at once, and says of each whether it answered.
    pub async fn round(self, nodes: Vec<(Text, IpAddr)>) -> Vec<(Text, bool)> {
        let probe = async |(node, address)| {
            (node, timeout(self.timeout, self.answers(address)).await == Ok(true))
        };
        futures::future::join_all(nodes.into_iter().map(probe)).await
    }

    async fn answers(self, address: IpAddr) -> bool {
        match self.method {
            Method::Grpc => {
                serves(SocketAddr::new(address, self.port.unwrap_or(HELPER_PORT))).await
                    == Some(true)
            }
            Method::Tcp => {
                let attempt =
                    TcpStream::connect((address, self.port.unwrap_or(DISCARD_PORT))).await;
                attempt.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused)
            }
        }
    }
}

async fn serves(address: SocketAddr) -> Option<bool> {
    let channel = Endpoint::from_shared(format!("http://{address}")).ok()?.connect().await.ok()?;
    let reply = HealthClient::new(channel)
        .check(HealthCheckRequest { service: HEALTH_SERVICE.into() })
        .await
        .ok()?;
    Some(reply.into_inner().status() == ServingStatus::Serving)
}
