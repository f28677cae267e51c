//! Programs Kubernetes Services into OVN's northbound database.
//!
//! [`main`] is the whole program, and [`nbdb`] its client for the database.

mod agent;
mod cli;
mod cluster;
mod egress;
mod election;
mod ipam;
mod listen;
mod metrics;
pub mod nbdb;
mod net;
mod node;
mod ovnkube;
mod report;
mod said;
mod services;
mod settings;
mod text;
mod timing;
mod topology;

pub use cli::main;

/// What the agent calls itself in labels, Events and row names.
const NAME: &str = "ovn-nb-agent";
