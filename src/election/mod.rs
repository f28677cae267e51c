//! Elects the node that hosts an egress service or announces an address.
//!
//! Whatever shares an address shares a node, so both roles are filled together.

mod advertised;
mod announcer;
mod groups;
mod outcome;
pub mod reachability;
mod request;
mod standbys;

pub use self::advertised::Advertised;
pub use self::announcer::announcers_of;
pub use self::groups::elect;
pub use self::outcome::Rejected;
pub use self::request::{Rejection, Request, Role, unfit_to_announce};

#[cfg(test)]
mod tests;
