//! The two roles of `run`, and the same work done once.

pub mod controller;
pub mod inspection;
pub mod once;
pub mod writer;
