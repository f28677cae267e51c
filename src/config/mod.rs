//! The cluster's settings.
//!
//! [`Config`] in `declaration.rs` declares each setting once, as a flag. `key.rs` reads those
//! declarations, and so gives the keys of `config.yaml` and the chart's schema. `layers.rs` lays a
//! command's own flags over that file.

mod declaration;
mod key;
mod layers;
pub mod values;

pub use self::declaration::{Config, DAEMON_HEADINGS, NODE_HEADING};
pub use self::layers::ConfigFile;
