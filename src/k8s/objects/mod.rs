//! One file for each kind of object: the fields that are read, and the small value that is kept.

mod egress;
mod namespace;
mod node;
mod pod;
mod pool;
mod service;
mod slice;

pub use egress::{EgressRequest, EgressService, HOST_ANNOTATION, LAST_GOOD_ANNOTATION, SourceIpBy};
pub use namespace::Namespace;
pub use node::{Gateway, GatewayMode, Node, ZONE_LABEL};
pub use pod::Pod;
pub use pool::{
    ANNOUNCER_ANNOTATION, ASSIGNED_CONDITION, Pool, PoolAnnotations, SHARE_ACROSS_ANNOTATION,
};
pub use service::{
    EJECTION_ANNOTATION, FAILOVER_ANNOTATION, Ingress, PROXY_LABEL, Proxy, Service, ServicePort,
    ServiceType, TrafficPolicy,
};
pub use slice::{Condition, Endpoint, EndpointSlice};
