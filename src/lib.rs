//! Programs Kubernetes Services into OVN's northbound database.
//!
//! [`main`] is the whole program, and [`nbdb`] its client for the database.
//! `docs/architecture.md` says what each module is for, and where to start reading.

#[cfg(test)]
#[macro_use]
mod testing;

mod active_checks;
mod cli;
mod cluster;
mod config;
mod controller;
mod egress;
mod failover;
mod handover;
mod idling;
mod inspect;
mod install;
mod kube;
mod misses;
pub mod nbdb;
mod node;
mod offline;
mod ovnkube;
mod pools;
mod rpc;
mod services;
mod settings;
mod topology;
mod util;
mod writer;

pub use cli::main;
