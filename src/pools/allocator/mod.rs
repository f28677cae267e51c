//! Gives LoadBalancer Services addresses from pools. The Services themselves are the only store.

mod allocate;
mod antrea;
mod holders;
mod metallb;
mod pools;
mod refusal;
mod sharing;
mod swap;
mod user;

pub use self::allocate::{Allocation, Assignment, allocate};
pub use self::holders::Unavailable;
pub use self::pools::invalid_pools;
pub use self::refusal::Refusal;

#[cfg(test)]
mod tests;
