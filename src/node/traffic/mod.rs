//! Counts each Service's traffic on this node, from the counters that Open vSwitch and nftables keep anyway.
//!
//! A connection is counted by whatever picks its backend: the node's switch, its gateway router, or its host.
//!
//! | Who serves | Connections | Packets and bytes |
//! |---|---|---|
//! | The switch | The VIP's flow in `ls_in_lb` | Its flow in `ls_in_pre_stateful` |
//! | The gateway router | The VIP's flow in `lr_in_dnat` | `nft/rules/traffic.nft` and `count_steered.nft` |
//! | The host | `nft/rules/traffic.nft` | The same |
//!
//! Start with `run.rs`, the loop. `flows.rs` and `bridge.rs` read Open vSwitch, and `nft/counters.rs` the host. Those
//! counters start again whenever a flow is replaced, so `readings.rs` turns them into increments. `ledger.rs` gives each
//! increment to a Service, `totals.rs` adds them up, and `metrics.rs` prints the sums.

mod bridge;
mod flows;
mod ledger;
mod metrics;
mod readings;
mod run;
mod totals;
mod watches;

pub use self::run::{Asker, TrafficReport, TrafficRequest, run, stay_off};

#[cfg(test)]
mod tests;
