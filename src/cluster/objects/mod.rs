//! One file for each kind of object: the fields that are read, and the small value that is kept.

mod node;
mod service;
mod slice;

pub use node::{GatewayMode, Node, ZONE_LABEL};
pub use service::{Ingress, Proxy, Service, ServicePort, ServiceType, SourceRanges, TrafficPolicy};
pub use slice::{Condition, Endpoint, Slice};
