//! What a node does with the packets for an address that is in a drain, or has direct server return.

use std::net::IpAddr;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::services::HashOf;
use crate::util::ports::PortRanges;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Passing {
    Drain(NextHop),
    Direct { ports: PortRanges, hash: HashOf, ring_length: usize, slots: Rc<[Slot]> },
}

/// Where one node sends the packets of connections that it does not have.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NextHop {
    pub address: IpAddr,
    /// How many hops a packet gets that enters at this node.
    pub hops: usize,
}

/// One slot of direct server return, as this node sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The node that gets the slot's new connections, or `None` if this one does.
    pub first: Option<IpAddr>,
    /// The node to try after this one, if there is another.
    pub next: Option<IpAddr>,
}
