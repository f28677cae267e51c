//! Everything known of the cluster, with the indexes that the deciders need.

mod changed;
mod claims;
mod index;
mod liveness;
mod metallb;
mod query;
mod update;

pub use self::changed::Changed;
pub use self::liveness::{Liveness, succession};
pub use self::query::{Completeness, State};
pub use self::update::Update;
