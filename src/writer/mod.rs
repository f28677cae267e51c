//! The `nb` role: keeps NB in step with the cluster.
//!
//! Start with `run.rs`. `tracker.rs` marks the reconcile keys that a change concerns, `queue.rs` orders
//! them, [`rows`] gives each key's operations, and `commit.rs` sends those in bounded transactions.

mod commit;
mod confirm;
mod hand_back;
pub mod inspection;
pub mod moves;
mod pace;
mod queue;
pub mod rows;
mod run;
mod tracker;

pub use self::commit::{Writer, WriterOptions};
pub use self::commit::{errors, schema_notes};
pub use self::hand_back::MAX_SERVICES_PER_QUERY;
pub use self::run::{ToNode, run};
#[cfg(test)]
pub use self::tracker::Tracker;
