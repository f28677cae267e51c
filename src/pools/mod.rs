//! LoadBalancer addresses: giving them out, and drawing their traffic to a node.
//!
//! [`api`] parses Antrea's and MetalLB's resources into one kind of pool. Start with
//! `allocator/allocate.rs`, which decides each Service's addresses. [`l2`] announces those by ARP and
//! NDP, and [`bgp`] has frr-k8s advertise them.

pub mod allocator;
pub mod api;
pub mod bgp;
pub mod l2;
mod resource_warnings;
pub mod statuses;

pub use self::resource_warnings::resource_warnings;
