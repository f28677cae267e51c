//! Decides which nodes are alive, and which of them announces an address or hosts an egress service.
//!
//! [`liveness`] runs on every node and needs no API server. Its findings enter the state as an
//! [`api::Liveness`]. [`election`] runs on the leader: start with `election/verdict.rs`, the one verdict
//! on each node, and then read `election/groups.rs`. [`drains`] keeps connections through a planned move.

pub mod api;
pub mod drains;
pub mod election;
pub mod liveness;
