//! Programs Kubernetes Services into OVN's northbound database.
//!
//! [`main`] is the whole program, and [`nbdb`] its client for the database.

#[cfg(test)]
#[macro_use]
mod testing;

mod agent;
mod api;
mod base;
mod bgp;
mod cli;
mod config;
mod doctor;
mod egress;
mod election;
mod handover;
mod install;
mod ipam;
mod k8s;
mod liveness;
pub mod nbdb;
mod node;
mod report;
mod rows;
mod rpc;
mod services;
mod topology;

pub use cli::main;
