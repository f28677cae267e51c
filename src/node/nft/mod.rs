//! Renders a node's plan for nftables.
//!
//! The rules in `rules/*.nft` are the same for any number of Services, so read those first. A Service only adds
//! elements to their sets and maps (`ruleset.rs`), and `tables.rs` sends the difference to the kernel.

mod dnat;
mod fixed_rules;
mod ranges;
mod ruleset;
mod script;
mod tables;

#[cfg(test)]
pub use self::dnat::priority_id;
pub use self::fixed_rules::Layout;
#[cfg(test)]
pub use self::ruleset::Ruleset;
pub use self::tables::{Nftables, remove_tables};
