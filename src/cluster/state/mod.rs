//! Everything known of the cluster, with the indexes that the deciders need.

mod changed;
mod claims;
mod index;
mod labelled;
mod networks;
mod pools;
mod query;
mod update;

pub use self::changed::Changed;
pub use self::networks::UnknownNetwork;
pub use self::query::{Completeness, State};
pub use self::update::Update;
