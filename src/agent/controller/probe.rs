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

use crate::egress::HEALTH_SERVICE;
use crate::egress::reachability::Answer;
use crate::nbdb::Text;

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
    /// Probes the nodes all at once.
    pub async fn round(self, nodes: Vec<(Text, IpAddr)>) -> Vec<(Text, Answer)> {
        let probe = async |(node, address)| {
            let answer = timeout(self.timeout, self.ask(address)).await.unwrap_or(Answer::Silent);
            let is_own = || std::net::UdpSocket::bind((address, 0)).is_ok();
            (node, if answer == Answer::Alive && is_own() { Answer::Own } else { answer })
        };
        futures::future::join_all(nodes.into_iter().map(probe)).await
    }

    async fn ask(self, address: IpAddr) -> Answer {
        let usual = if self.method == Method::Grpc { HELPER_PORT } else { DISCARD_PORT };
        let socket = SocketAddr::new(address, self.port.unwrap_or(usual));
        if self.method == Method::Grpc && serves(socket).await == Some(true) {
            return Answer::Alive;
        }
        match TcpStream::connect(socket).await {
            Err(error) if error.kind() != ErrorKind::ConnectionRefused => Answer::Silent,
            _ if self.method == Method::Grpc => Answer::Unready,
            _ => Answer::Alive,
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
