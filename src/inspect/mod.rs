//! What the read-only commands tell a person, as data that can also be printed as JSON.
//!
//! Start with `explain/answer.rs`. [`plan`] shows the operations that the writer would send, and [`check`]
//! also judges what the rows in NB do to traffic (`effect.rs`). [`http`] is how a running agent gives
//! those answers, [`doctor`] checks an install, and [`drain`] says what would leave a node.
//! [`connectivity`] and [`top`] look at real packets. [`bundle`] saves what the others need, for use with no cluster.

mod announcement;
pub mod bundle;
pub mod check;
pub mod connectivity;
pub mod doctor;
pub mod drain;
mod effect;
pub mod explain;
pub mod http;
pub mod installed;
pub mod migration;
pub mod plan;
pub mod silence;
pub mod style;
pub mod top;
