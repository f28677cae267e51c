//! A cluster in memory, for tests that need no server.

#[allow(dead_code, reason = "the integration tests use the rest")]
#[macro_use]
#[path = "../../tests/support/objects.rs"]
mod objects;

mod cluster;
mod growth;
mod random;
mod rendered;
mod scenarios;

pub use self::cluster::*;
pub use self::objects::*;
pub use self::random::*;
pub use self::rendered::*;
