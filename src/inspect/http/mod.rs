//! What a running agent tells those who ask it through the API server.

mod connections;
mod host;
mod listener;
mod server;

pub use self::connections::ThisNode;
pub use self::server::{Loops, serve};
