//! What OVN has for each node, and what others have put into NB.

mod datapaths;
mod discover;
mod foreign;
mod node;
pub mod ovnkube;
mod recover;
pub mod stored;

pub use self::datapaths::{Datapaths, NodeSet, Side};
pub use self::discover::Topology;
pub use self::foreign::ForeignVips;
pub use self::node::NodeTopology;
