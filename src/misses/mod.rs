//! On-demand programming's side of the node agent: hears the packets that miss a Service's rows, holds them, and
//! sends them on once the rows are in place.
//!
//! Start with `run.rs`. `bridge.rs` and `openflow.rs` speak to Open vSwitch, `held.rs` decides what to do with each packet and
//! when, and `in_use.rs` reads which Services have connections. The writer decides the rows, in
//! `writer/rows/warmth.rs` and `writer/moves.rs`.

pub mod bridge;
mod budget;
mod frame;
mod held;
mod in_use;
mod openflow;
mod options;
mod run;

pub use self::options::Options;
pub use self::run::run;
