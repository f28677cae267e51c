//! Probes nodes at their management addresses.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use nix::sys::socket::SockaddrStorage;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::Code;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::failover::election::reachability::{Answer, HEALTH_SERVICE, NODE_AGENT_PORT};
use crate::util::Text;

const DISCARD_PORT: u16 = 9;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Method {
    /// Ask the node agent, so that a node without a working one is not elected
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

/// A function that probes one address, with no timeout of its own.
pub type Ask = fn(Probing, IpAddr) -> BoxFuture<'static, Answer>;

pub const OVER_THE_NETWORK: Ask = |probing, address| probing.ask(address).boxed();

impl Probing {
    /// Probes the nodes all at once.
    pub async fn round(self, ask: Ask, nodes: Vec<(Text, IpAddr)>) -> Vec<(Text, Answer)> {
        let own = own_addresses();
        let probe = async |(node, address)| {
            let answer = timeout(self.timeout, ask(self, address)).await.unwrap_or(Answer::Silent);
            let is_own = answer == Answer::Alive && own.contains(&address);
            (node, if is_own { Answer::Own } else { answer })
        };
        futures::future::join_all(nodes.into_iter().map(probe)).await
    }

    async fn ask(self, address: IpAddr) -> Answer {
        let default_port = match self.method {
            Method::Grpc => NODE_AGENT_PORT,
            Method::Tcp => DISCARD_PORT,
        };
        let socket = SocketAddr::new(address, self.port.unwrap_or(default_port));
        if self.method == Method::Grpc
            && check_health(socket, HEALTH_SERVICE.into()).await == Ok(ServingStatus::Serving)
        {
            return Answer::Alive;
        }
        match TcpStream::connect(socket).await {
            Err(error) if error.kind() != ErrorKind::ConnectionRefused => Answer::Silent,
            _ if self.method == Method::Grpc => Answer::Unready,
            _ => Answer::Alive,
        }
    }
}

fn own_addresses() -> Vec<IpAddr> {
    let sockets = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|link| link.address);
    let address = |socket: SockaddrStorage| match socket.as_sockaddr_in() {
        Some(v4) => Some(v4.ip().into()),
        None => Some(socket.as_sockaddr_in6()?.ip().into()),
    };
    sockets.filter_map(address).collect()
}

/// Asks a node agent one check of gRPC's health protocol, on a connection of its own.
pub async fn check_health(node_agent: SocketAddr, service: String) -> Result<ServingStatus, Code> {
    let endpoint = Endpoint::from_shared(format!("http://{node_agent}"));
    let endpoint = endpoint.map_err(|_| Code::InvalidArgument)?;
    let channel = endpoint.connect().await.map_err(|_| Code::Unavailable)?;
    let reply = HealthClient::new(channel).check(HealthCheckRequest { service }).await;
    Ok(reply.map_err(|status| status.code())?.into_inner().status())
}
