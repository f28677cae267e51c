//! Real packets, in the sandbox that `make test-sandbox` starts.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod egress;
mod failover;
mod lab;
mod pools;
mod services;
mod steering;
