//! Joins the sources, the deciders and the sinks.

pub mod cleanup;
mod controller;
mod hand_back;
pub mod once;
mod queue;
pub mod run;
mod view;
mod writer;

pub use controller::probe;
pub use view::{View, Work};
pub use writer::Remit;
