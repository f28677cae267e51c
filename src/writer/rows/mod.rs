//! Renders the models as rows of NB, and compares those with the cache.
//!
//! Start with `View::step` in `step.rs`. A Service goes through `placements.rs` and `load_balancers.rs`.
//! On demand, `warmth.rs` says whether it gets those rows or traps.

mod acls;
mod coexistence;
mod demand;
mod frozen;
mod groups;
mod keys;
mod load_balancers;
mod networks;
pub mod placements;
mod range_acls;
mod shared;
mod step;
mod trap_acls;
mod trap_sets;
mod view;
mod wake_acls;
mod warmth;

pub use self::coexistence::{refuse_double_serving, refuse_double_serving_among};
pub use self::demand::{Move, Throttle};
pub use self::groups::Groups;
pub use self::keys::{ReconcileKey, monitor_conditions};
pub use self::networks::NetworkRows;
pub use self::shared::removal as shared_removal;
pub use self::trap_sets::{Stage, cold_addresses, has_trap_sets, parse_member};
pub use self::view::{Derived, View};
pub use self::warmth::Warmth;

#[cfg(test)]
mod tests;
