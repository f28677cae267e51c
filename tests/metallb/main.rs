//! The real MetalLB and the agent get the same seeded steps, each on an API server of its own.
//! `make test-metallb` runs this in a network namespace, since the speakers send ARP.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod allocating;
mod announcing;
mod chart;
mod pair;
