//! Renders the models as rows of NB, and compares those with the cache.

mod acls;
mod frozen;
mod groups;
mod legacy;
mod load_balancers;
mod networks;
mod policies;
pub mod routes;
mod shared;
mod view;
mod work;

pub use self::groups::Groups;
pub use self::networks::NetworkRows;
pub use self::shared::removal as shared_removal;
pub use self::view::{Derived, View};
pub use self::work::{Work, monitor_conditions, service_owner};

#[cfg(test)]
mod tests;
