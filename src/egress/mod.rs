//! Egress services: which pods leave through which node, and with which source.
//!
//! [`api`] parses the two ways of asking for one. Start with `model.rs`, which gives a request its pods
//! and sources. `reroute.rs` and [`policies`] make NB send those pods to the host, and `host.rs` says what
//! that node must translate.

pub mod adoption;
pub mod api;
mod exempt;
mod host;
mod label;
mod model;
mod pod_index;
pub mod policies;
mod request;
mod reroute;
mod resolver;

pub use self::exempt::Exempt;
pub use self::host::{Hosted, HostedPod};
pub use self::label::{host_label, is_agents_label, label_to_set};
pub use self::model::{EVERY_NODE, Frozen, Model, has_departed};
pub use self::request::{Request, ovnkubes_host, unserved_reason};
pub use self::reroute::{Reroute, has_host, last_resort_hop, reroutes};
pub use self::resolver::{EgressServices, Resolved};

#[cfg(test)]
mod tests;
