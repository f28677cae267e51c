//! Decides which nodes are alive, and which of them announces an address or hosts an egress service.
//!
//! [`liveness`] runs on every node and needs no API server. Its findings enter the state as an
//! [`api::Liveness`]. [`election`] runs on the leader: start with `election/verdict.rs`, the one verdict
//! on each node, and then read `election/groups.rs`.

pub mod api;
pub mod election;
pub mod liveness;
