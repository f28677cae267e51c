//! Decides egress services: which pods leave through which node, and with which source.

mod exempt;
mod host;
mod label;
mod model;
mod pod_index;
mod request;
mod reroute;
mod resolver;

pub use self::exempt::Exempt;
pub use self::host::{Hosted, HostedPod};
pub use self::label::host_label;
pub use self::model::{EVERY_NODE, Frozen, Model};
pub use self::request::{LABEL_PREFIX, Request, unserved_reason};
pub use self::reroute::{Reroute, last_resort_hop, reroutes};
pub use self::resolver::{EgressServices, Resolved};

#[cfg(test)]
mod tests;
