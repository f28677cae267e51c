//! Serves the commands that run once and end, such as `apply` and `plan`.
//!
//! Start with `once.rs`, which loads the cluster and NB and writes until they agree. [`manifest`] reads the
//! cluster from files instead.

pub mod manifest;
pub mod once;
