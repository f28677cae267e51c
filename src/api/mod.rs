//! What a running agent tells those who ask it through the API server.

mod client;
mod listener;
mod protocol;
mod server;

pub use self::client::{Agents, Answers};
#[cfg(test)]
pub use self::protocol::Answer;
pub use self::protocol::Status;
pub use self::server::{Loops, serve};
