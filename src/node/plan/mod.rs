//! What one node's kernel must do, as plain values that can be saved and compared.

mod freed_ports;
mod frontends;
mod keyed;
mod node_plan;
mod passing;

pub use self::frontends::{Forwarding, HostFrontend, NetworkId, SHARES};
pub use self::keyed::Before;
pub use self::node_plan::{Changes, NodePlan, Subnets};
pub use self::passing::{NextHop, Passing, Slot};
