//! Who belongs, as the Node list has it.

use std::net::{IpAddr, SocketAddr};

use itertools::chain;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::base::Text;
use crate::base::net::Family;
use crate::k8s::State;

const KUBELET_PORT: u16 = 10_250;

/// A process's name in messages, and its place on the ring in which nodes watch each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(pub u64);

impl Id {
    pub const GATEWAY: Self = Self(0);
    pub const API_SERVER: Self = Self(1);

    pub fn of(node: &str) -> Self {
        Self(u64::from_be_bytes(Sha256::digest(node).as_chunks().0[0]))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: Text,
    /// Where its helper takes messages.
    pub socket: SocketAddr,
    /// Its address on the pod network.
    pub management: Option<IpAddr>,
    pub is_ready: bool,
    #[serde(default)]
    pub is_control_plane: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Members {
    pub nodes: Vec<Member>,
    pub gateway: Option<SocketAddr>,
}

impl Member {
    /// A host that is no node.
    pub fn outside(socket: SocketAddr) -> Self {
        Self { name: "".into(), socket, management: None, is_ready: true, is_control_plane: false }
    }

    /// Where to probe it, so that neither a blocked port nor a host's firewall looks like death.
    /// Nothing listens for TCP on the first, so a hung helper cannot keep the kernel from answering.
    pub fn targets(&self) -> Vec<SocketAddr> {
        let overlay = self.management.map(|address| SocketAddr::new(address, self.socket.port()));
        chain([self.socket, SocketAddr::new(self.socket.ip(), KUBELET_PORT)], overlay).collect()
    }
}

impl Members {
    /// The gateway is that of the node `own`, or of any node if there is no such.
    pub fn of(state: &State, own: &str, port: u16) -> Self {
        let nodes = state.nodes.iter().filter_map(|(name, node)| {
            let address = *node.addresses.first()?;
            Some(Member {
                name: name.name.clone(),
                socket: SocketAddr::new(address, port),
                management: node.management_address(Family::of(address)),
                is_ready: node.ready,
                is_control_plane: node.is_control_plane(),
            })
        });
        let node = state.node(own).or_else(|| Some(state.nodes.iter().next()?.1));
        let next_hop = node.and_then(|node| node.next_hops().next());
        Self { nodes: nodes.collect(), gateway: next_hop.map(|it| SocketAddr::new(it, port)) }
    }
}
