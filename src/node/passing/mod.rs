//! Passes packets on to the node that has, or should have, their connection: in a drain, and for direct server return.
//!
//! `plan.rs` says where each address's packets go, with `ring.rs` for a drain. `run.rs` is the loop that keeps that in
//! the kernel, and confirms it to the leader. An address is in `waiting.rs` until `tracking.rs` has read its
//! connections. The rules are in `nft/rules/passing.nft`.

mod plan;
mod ring;
mod run;
mod tracking;
mod waiting;

pub use self::run::run;
