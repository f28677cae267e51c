//! Joins the cluster's nodes with the switches and routers that they have in NB.
//!
//! Start with [`Topology`] in `discover.rs`. `foreign.rs` finds the VIPs that others have put into NB, and
//! [`stored`] has the names and owners under which the agent's own rows are kept.

mod datapaths;
mod discover;
mod foreign;
mod node;
mod recover;
pub mod stored;

pub use self::datapaths::{Datapaths, NodeSet, Side};
pub use self::discover::Topology;
pub use self::foreign::ForeignVips;
pub use self::node::NodeTopology;
