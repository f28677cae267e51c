//! Checks what an install depends on, and says how to fix each failure.

mod addresses;
mod causes;
mod checks;
mod direct;
mod facts;
mod metallb;
mod openshift;
mod savings;

pub use self::checks::Diagnosis;
pub use self::facts::Facts;
