//! What the read-only commands tell a person, as data that can also be printed as JSON.

mod announcement;
pub mod check;
mod effect;
pub mod explain;
pub mod migration;
pub mod plan;
pub mod style;
