//! The built program against real servers.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod bad_input;
mod churn;
mod convergence;
mod database;
mod drift;
mod events;
mod lifecycle;
mod manifests;
mod model;
mod one_shot;
mod scale;
mod services;
