//! The helper on each node: source NAT, steering of outside traffic, announcing, and health.

mod announced;
mod announcer;
mod announcing;
mod chains;
mod conntrack;
mod dnat;
mod frames;
mod freed_ports;
mod frontends;
mod hand_back;
mod health;
mod host;
mod interfaces;
mod ip_rules;
mod keyed;
mod netlink;
mod nftables;
mod plan;
mod ranges;
mod responder;
mod rules;
mod ruleset;
mod run;
mod script;
mod state_file;
mod status;
mod steering_port;
mod withheld;
mod xfrm;

pub use self::host::{Host, HostOptions};
pub use self::rules::FromNb;
pub use self::run::{Options, run};
pub use self::state_file::{StateDir, remove_state};

#[cfg(test)]
pub mod simulated;
#[cfg(test)]
mod tests;
