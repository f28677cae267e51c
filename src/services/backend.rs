//! One place to which a frontend's connections can go.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use crate::cluster::Endpoint;

/// An endpoint, as one port of a Service uses it.
///
/// A property that rows or nftables must render is a field here, set in [`Backend::new`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Backend {
    pub address: IpAddr,
    /// The port that the endpoint's slice gives, which is the Service's resolved `targetPort`.
    pub port: u16,
}

impl Backend {
    pub fn new(endpoint: &Endpoint, port: u16) -> Self {
        Self { address: endpoint.address, port }
    }

    pub fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.socket().fmt(f)
    }
}
