//! Gives LoadBalancer Services addresses from pools. The Services themselves are the only store.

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
pub use self::holders::Unavailable;
pub use self::refusal::Refusal;

#[cfg(test)]
mod tests;
