//! Joins the sources, the deciders and the sinks.

mod controller;
mod hand_back;
pub mod metrics;
pub mod once;
mod queue;
pub mod run;
mod said;
mod view;
mod writer;

pub use controller::probe;
pub use said::Said;
pub use view::{View, Work};
pub use writer::Remit;
