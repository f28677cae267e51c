//! One file for each kind of object: the fields that are read, and the small value that is kept.

mod egress;
mod external_ip_pool;
pub mod frr;
mod grant;
mod hand_over;
pub mod metallb;
mod namespace;
mod network;
mod node;
mod password;
mod pod;
mod pool;
mod pool_request;
mod service;
mod slice;
mod speaker_nodes;

pub use egress::{
    EgressAnnotations, EgressRequest, EgressService, HOST_ANNOTATION, LAST_GOOD_ANNOTATION,
    SourceIpBy,
};
pub use external_ip_pool::{ExternalIpPool, SHARE_ACROSS_ANNOTATION};
pub use grant::{GRANTED_ANNOTATION, GrantRecord};
pub use hand_over::{
    Direction, HAND_OVER_ANNOTATION, MovingService, PHASE_LABEL, Phase, UninstallStep,
};
pub use namespace::Namespace;
pub use network::{MOST_NETWORKS, Network, NetworkAttachment};
pub use node::{EXCLUDE_LABEL, Gateway, GatewayMode, Node, ZONE_LABEL};
pub use password::{Password, PasswordSecret};
pub use pod::Pod;
pub use pool::{Pool, PoolApi};
pub use pool_request::{ANNOUNCER_ANNOTATION, FROM_POOL_ANNOTATION, PoolAnnotations, PoolRequest};
pub use service::{
    EJECTION_ANNOTATION, FAILOVER_ANNOTATION, Ingress, PROXY_LABEL, Proxy, Service, ServicePort,
    ServiceType, TrafficPolicy,
};
pub use slice::{Condition, Endpoint, EndpointSlice};
pub use speaker_nodes::{SPEAKER_NODES_ANNOTATION, SpeakerNodes};
