//! Probes endpoints by TCP or HTTP, for the Services that ask for it with `ovn-nb-agent/health-check`.
//!
//! `services::health` says which endpoints, and who probes each. Start with [`Monitor`] in `monitor.rs`.
//!
//! ```text
//! node agent: probes its own pods ──gRPC health──> leader ──annotation on the Service──> every agent
//! leader: probes the endpoints that are on no node ──┘
//! ```

mod monitor;
mod probe;
mod relay;

pub use self::monitor::{Monitor, Observer, Verdict};
