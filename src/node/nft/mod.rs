//! Renders a node's plan for nftables.
//!
//! The rules in `rules/*.nft` are the same for any number of Services, so read those first. A Service only adds
//! elements to their sets and maps (`ruleset.rs`), and `tables.rs` sends the difference to the kernel.
//! `passing.rs` keeps a table of its own, for [`super::passing`], and `counters.rs` one for [`super::traffic`].

pub mod counters;
mod dnat;
mod elements;
mod fixed_rules;
mod monitor;
mod passing;
mod ranges;
mod ruleset;
mod script;
mod tables;

#[cfg(test)]
pub use self::dnat::priority_id;
pub use self::fixed_rules::{CLOSED_PORT, Layout};
pub use self::passing::{Connections, MAX_CONNECTIONS, PassingTable};
#[cfg(test)]
pub use self::ruleset::Ruleset;
pub use self::tables::{Nftables, remove_tables};
