//! Plumbing that knows no feature: names, addresses, text, timing, metrics and child processes.
//!
//! `name.rs` and `net.rs` have the types that every other module uses.

pub mod command;
pub mod connections;
pub mod conntrack;
mod deduper;
pub mod frames;
pub mod links;
pub mod listen;
pub mod metrics;
mod name;
pub mod net;
pub mod netfilter;
pub mod openflow;
pub mod ovs;
pub mod pairs;
pub mod ports;
mod ranges_id;
pub mod rtnetlink;
pub mod text;
pub mod timing;
pub mod tls;

pub use self::deduper::Deduper;
pub use self::name::{AGENT, Name, is_name};
pub use self::ranges_id::RangesId;
pub use self::text::{Text, parse_bool};
