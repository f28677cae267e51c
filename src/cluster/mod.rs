//! What a process knows of the cluster, and how it learns of changes.
//!
//! Start with [`State`] in `state/query.rs`, the one snapshot that every decision reads. `watch.rs`
//! chooses the kinds to watch, `informer.rs` applies their events, and each loop then gets a [`Changed`]
//! that names what it must look at again.
//!
//! The core kinds each have a file here. A feature's own kinds and annotations are parsed in its `api`
//! module, and this module only stores them.

mod endpoint_slice;
mod events;
mod frontend;
mod informer;
mod namespace;
mod node;
mod pod;
mod service;
mod state;
mod watch;

pub use self::endpoint_slice::{Condition, Endpoint, EndpointSlice};
pub use self::frontend::{Claim, Frontend, FrontendKind, Port};
pub use self::informer::Informer;
pub use self::namespace::Namespace;
pub use self::node::{DRAINED_LABEL, EXCLUDE_LABEL, Node, SPREADING_LABEL, ZONE_LABEL};
pub use self::pod::Pod;
pub use self::service::{
    ALWAYS_PROGRAMMED_ANNOTATION, EJECTION_ANNOTATION, FAILOVER_ANNOTATION, Ingress, PROXY_LABEL,
    Proxy, Service, ServicePort, ServiceType, TrafficPolicy,
};
pub use self::state::{Changed, Completeness, State, UnknownNetwork, Update};
pub use self::watch::Watches;
