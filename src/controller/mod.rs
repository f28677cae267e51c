//! The `cluster` role: what the one leading agent writes back to Kubernetes.
//!
//! Start with `decider.rs`, which turns the state into patches and Events with no I/O. `hosts.rs` holds its
//! elections, and `addresses.rs` its allocations. `term.rs` is the loop around it, and `patcher.rs` sends
//! the patches.

mod address_probe;
mod addresses;
mod annotations;
mod corrections;
mod decider;
mod decision;
mod drains;
mod fencing;
mod filters;
mod frr;
mod holds;
mod hosts;
mod idling;
pub mod last_good;
mod passing_checks;
mod patcher;
mod patches;
mod pool_status;
pub mod probe;
mod prober;
mod run;
pub mod statuses;
mod term;
mod traffic_controls;

pub use self::fencing::FENCE_ANNOTATION;
pub use self::pool_status::POOL_FINALIZER;
pub use self::run::{Options, run};
#[cfg(test)]
pub use self::{
    addresses::Addresses,
    decider::{Decider, service_warnings},
    decision::DecisionInputs,
    holds::Holds,
    patcher::{Patch, PendingPatches, Target, Verb},
};
