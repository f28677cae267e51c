//! What a running agent tells those who ask it through the API server.

mod listener;
mod server;

pub use self::server::{Loops, serve};
