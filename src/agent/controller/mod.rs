//! The `cluster` role: what the one leading agent writes back to Kubernetes.

mod addresses;
mod annotations;
mod frr;
mod hosts;
pub mod last_good;
mod patches;
pub mod probe;
mod prober;
mod run;
mod term;

pub use self::patches::{FENCE_ANNOTATION, POOL_FINALIZER};
pub use self::run::{Options, run};
