//! Decides which node advertises which prefix to which peer, and renders that for frr-k8s.

mod frr;
mod routes;
mod sessions;

pub use self::frr::{advertised_to, advertisers, configurations, obsolete, secret_copies};
pub use self::routes::{Bgp, Route};

#[cfg(test)]
mod tests;
