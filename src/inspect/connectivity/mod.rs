//! Real connections from every node to a Service and to each of its backends.
//!
//! In `probes.rs` a node agent picks its targets and connects to them. `causes.rs` compares what all nodes have found,
//! `policies.rs` tells it which backends a NetworkPolicy closes, and `report.rs` prints the result.

mod causes;
mod policies;
mod probes;
mod report;

pub use self::policies::Policies;
pub use self::probes::NodeReport;
pub use self::report::Report;
