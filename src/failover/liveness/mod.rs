//! Notices dead nodes with no leader and no API server.
//!
//! Each node probes a few others, and tells all when one is silent. That only makes them look: a
//! process ejects what it cannot itself reach.

mod agent;
mod detector;
mod keys;
mod members;
mod message;
mod neighbour_probe;
mod notices;
mod order_change;
mod peer;
mod run;
mod sides;
mod sockets;
mod ticks;
mod tie_breakers;

pub use self::agent::AgentStatus;
pub use self::members::Members;
pub use self::notices::{Notice, ResumedAddresses};
pub use self::order_change::OrderChange;
pub use self::run::{Options, Participant};

#[cfg(test)]
mod tests;
