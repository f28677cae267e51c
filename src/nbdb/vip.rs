//! The keys of a load balancer's `vips`.

use std::net::{IpAddr, SocketAddr};

/// A literal VIP. A VIP without a port covers every port that no other VIP serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Vip {
    pub address: IpAddr,
    pub port: Option<u16>,
}

impl Vip {
    /// Parses a key. A key that names a template variable is not a literal VIP, and gives `None`.
    pub fn parse(key: &str) -> Option<Self> {
        if let Ok(socket) = key.parse::<SocketAddr>() {
            return Some(Self { address: socket.ip(), port: Some(socket.port()) });
        }
        let address = key.trim_matches(['[', ']']).parse().ok()?;
        Some(Self { address, port: None })
    }
}
