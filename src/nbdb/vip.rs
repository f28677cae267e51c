//! The keys of a load balancer's `vips`.

use std::net::{IpAddr, SocketAddr};

/// A literal VIP. One without a port covers every port that no other VIP serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Vip {
    pub address: IpAddr,
    pub port: Option<u16>,
}

impl Vip {
    /// Reads a key; a template gives nothing.
    pub fn parse(key: &str) -> Option<Self> {
        match key.parse::<SocketAddr>() {
            Ok(socket) => Some(Self { address: socket.ip(), port: Some(socket.port()) }),
            Err(_) => {
                Some(Self { address: key.trim_matches(['[', ']']).parse().ok()?, port: None })
            }
        }
    }
}
