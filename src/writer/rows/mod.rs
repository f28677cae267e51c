//! Renders the models as rows of NB, and compares those with the cache.
//!
//! Start with `View::step` in `view.rs`. A Service goes through `placements.rs` and `load_balancers.rs`.

mod acls;
mod coexistence;
mod frozen;
mod groups;
mod keys;
mod load_balancers;
mod networks;
pub mod placements;
mod shared;
mod view;

pub use self::coexistence::{refuse_double_serving, refuse_double_serving_among};
pub use self::groups::Groups;
pub use self::keys::{ReconcileKey, monitor_conditions};
pub use self::networks::NetworkRows;
pub use self::shared::removal as shared_removal;
pub use self::view::{Derived, View};

#[cfg(test)]
mod tests;
