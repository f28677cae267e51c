//! Answers ARP and NDP for pool addresses.
//!
//! `announced.rs` decides what a node does for each address, `responder.rs` which frames that takes, and
//! `announcer.rs` sends them.

mod announced;
mod announcer;
mod interfaces;
mod responder;

pub use self::announced::Announced;
pub use self::announcer::Announcer;
pub use self::interfaces::Interfaces;
pub use self::responder::{Duties, Duty};
