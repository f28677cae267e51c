//! Wakes the Services that `oc idle` has scaled to zero.
//!
//! ```text
//! a client's SYN ──> an ACL drops and logs it ──> the node agent records the Event NeedPods
//!                                                  └─> OpenShift scales the workload up
//! the client's next SYN, once a pod is ready ──> the load balancer
//! ```
//!
//! [`api`] says which Services are idled. `writer/rows/wake_acls.rs` renders their ACLs, and `wake.rs` hears those
//! on a node. `controller/idling.rs` keeps the clients waiting between the scale-up and the first ready pod.

pub mod api;
mod wake;

pub use self::wake::run;
