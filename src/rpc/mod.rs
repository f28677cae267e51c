//! Asks running agents through the API server's proxy to their pods.
//!
//! `installation.rs` finds the pods, `protocol.rs` and `traffic.rs` have the questions, and `client.rs` asks them. The other
//! end is `inspect::http`.

mod client;
mod installation;
pub mod protocol;
pub mod traffic;

pub use self::client::{Agents, Answers};
pub use self::installation::{AgentPod, Installation, Part};
pub use self::protocol::{Access, Answer, Status};
