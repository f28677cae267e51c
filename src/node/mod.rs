//! The node agent: all that a node's own kernel must do for Services, egress and pool addresses.
//!
//! Start with `run.rs`, which has its loops. `rules.rs` keeps a [`plan`] up to date, and `host.rs` puts
//! that into nftables ([`nft`]) and the rest of the kernel ([`routing`]). `announcing.rs` answers ARP and NDP,
//! `endpoint_checks.rs` probes the node's own endpoints, `unanswered.rs` moves waiting connections off dead
//! and departed backends, [`passing`] passes packets on to other nodes, and [`traffic`] counts them.

mod announcing;
mod departures;
mod egress_hosts;
mod endpoint_checks;
mod hand_back;
mod health;
mod host;
mod netlink;
mod nft;
mod passing;
mod plan;
mod probe;
mod routing;
mod rules;
mod run;
mod state_file;
mod status;
mod traffic;
mod unanswered;
mod withheld;

pub use self::host::{Host, HostOptions};
pub use self::rules::FromNb;
pub use self::run::{Options, Questions, run};
pub use self::state_file::{StateDir, remove_state};
pub use self::traffic::{Asker, TrafficReport, TrafficRequest};

#[cfg(test)]
pub mod simulated;
#[cfg(test)]
mod tests;
