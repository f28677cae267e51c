//! Decides where each Service's traffic goes. [`resolve`] gives the model that every output renders.

mod affinity;
mod backends;
mod claims;
mod frozen;
pub mod hand_over;
mod model;
mod source_ranges;
mod warning;

pub use self::backends::{Choice, Clients, Endpoints, Rule, Selection};
pub use self::frozen::{Frozen, StillAsked, frozen_reason, is_frozen_for_addresses};
pub use self::model::{
    HostRoute, Inputs, Model, Resolved, ServedFrontend, Unserved, resolve, resolve_as_ours,
};
pub use self::source_ranges::{
    Restricted, allowed_sources, nodes_bypassing_ranges, restricted_for_other_proxy,
};
pub use self::warning::Warning;
