//! What `top` shows: every Service with its rates, or one Service by port, node and backend.
//!
//! `rates.rs` works rates out from two readings of each node, `report.rs` joins them with the cluster's objects, and
//! `text.rs` lays them out.

mod rates;
mod report;
mod text;

pub use self::rates::ClusterRates;
pub use self::report::Cluster;

#[cfg(test)]
mod tests;
