//! What every layer uses: names, addresses, settings, timing and metrics.

pub mod command;
pub mod connections;
mod deduper;
pub mod links;
pub mod listen;
pub mod metrics;
mod name;
pub mod net;
pub mod settings;
pub mod text;
pub mod timing;
pub mod tls;

pub use self::deduper::Deduper;
pub use self::name::{AGENT, Name, is_name};
pub use self::text::{Text, parse_bool};
