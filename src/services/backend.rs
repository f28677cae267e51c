//! One place to which a frontend's connections can go.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use crate::util::ports::ANY_PORT;

/// An endpoint, as one port of a Service uses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Backend {
    pub address: IpAddr,
    /// The port that the endpoint's slice gives, which is the Service's resolved `targetPort`. For port ranges it is
    /// [`ANY_PORT`].
    pub port: u16,
}

impl Backend {
    pub fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}

/// The part of the connections that each backend gets from these slots, from 0 to 1.
pub fn shares_in(slots: &[Backend]) -> BTreeMap<Backend, f64> {
    let mut counts = BTreeMap::<Backend, usize>::new();
    for &backend in slots {
        *counts.entry(backend).or_default() += 1;
    }
    counts
        .into_iter()
        .map(|(backend, count)| (backend, count as f64 / slots.len() as f64))
        .collect()
}

/// Spells the backend as OVN does.
impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.port == ANY_PORT { self.address.fmt(f) } else { self.socket().fmt(f) }
    }
}
