//! Asks running agents through the API server. `protocol` has the questions, and `api` answers them.

mod client;
pub mod protocol;

pub use self::client::{Agents, Answers};
#[cfg(test)]
pub use self::protocol::Answer;
pub use self::protocol::Status;
