//! What a running agent tells those who ask it through the API server.

mod client;
mod protocol;
mod server;

pub use self::client::{Agents, Answers};
pub use self::protocol::Status;
pub use self::server::routes;
