//! The `cluster` role: what the one leading agent writes back to Kubernetes.

mod address_probe;
mod addresses;
mod annotations;
mod corrections;
mod decider;
mod decision;
mod fencing;
mod filters;
mod frr;
mod hosts;
pub mod last_good;
mod patches;
mod pool_status;
pub mod probe;
mod prober;
mod run;
mod term;

pub use self::fencing::FENCE_ANNOTATION;
pub use self::pool_status::POOL_FINALIZER;
pub use self::run::{Options, run};
#[cfg(test)]
pub use self::{
    addresses::Addresses,
    decider::{Decider, service_warnings},
    decision::DecisionInputs,
};
