//! Gives LoadBalancer Services addresses from pools. Service status is the only store.

mod allocator;
mod antrea;
mod holders;
mod metallb;
mod pools;
mod refusal;
mod sharing;
mod swap;
mod user;

pub use self::allocator::{Allocation, Assignment, allocate};
pub use self::refusal::Refusal;

#[cfg(test)]
mod tests;
