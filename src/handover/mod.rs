//! Moves Services between ovnkube and the agent so that one of the two always serves them.
//!
//! Start with `machine.rs`, the state machine, and `gate.rs`, which decides what may move.
//! `driver.rs` asks the nodes and writes the labels. It serves the commands (`campaign.rs`), the
//! `cluster` role (`controller.rs`) and `uninstall.rs` alike.

pub mod api;
pub mod campaign;
pub mod cleanup;
mod confirmations;
pub mod controller;
pub mod driver;
pub mod gate;
mod leftovers;
pub mod machine;
pub mod plan;
pub mod uninstall;
