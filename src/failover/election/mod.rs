//! Elects the node that hosts an egress service or announces an address.
//!
//! Whatever shares an address shares a node, so both roles are filled together.

mod advertised;
mod announcer;
mod drawback;
mod eligibility;
mod groups;
mod outcome;
mod preference;
pub mod reachability;
mod request;
mod standbys;
mod verdict;

pub use self::advertised::Advertised;
pub use self::announcer::{announcers_of, is_announcer};
pub use self::eligibility::{Eligibility, Rejection};
pub use self::groups::elect;
pub use self::outcome::Rejected;
pub use self::request::{Request, Role};
pub use self::verdict::Verdict;

#[cfg(test)]
mod tests;
