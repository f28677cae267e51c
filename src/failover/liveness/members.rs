//! Who belongs, as the Node list has it.

use std::net::{IpAddr, SocketAddr};

use itertools::chain;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::cluster::State;
use crate::util::Text;
use crate::util::net::Family;

const KUBELET_PORT: u16 = 10_250;

/// A process's name in messages, and its place on the ring in which nodes watch each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(pub u64);

impl Id {
    pub const GATEWAY: Self = Self(0);
    pub const API_SERVER: Self = Self(1);

    /// A node's id is the first eight bytes of the SHA-256 of its name.
    pub fn from_name(node: &str) -> Self {
        let digest = Sha256::digest(node);
        let (words, _) = digest.as_chunks::<8>();
        Self(u64::from_be_bytes(words[0]))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: Text,
    /// Where the node's agent takes messages.
    pub socket: SocketAddr,
    /// The node's address on the pod network.
    pub management: Option<IpAddr>,
    pub is_ready: bool,
    #[serde(default)]
    pub is_control_plane: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Members {
    pub nodes: Vec<Member>,
    pub gateway: Option<SocketAddr>,
    /// The gateway bridge of the own node, if this process is on one.
    #[serde(default)]
    pub gateway_interface: Option<Text>,
}

impl Member {
    /// A host that is no node.
    pub fn outside(socket: SocketAddr) -> Self {
        Self { name: "".into(), socket, management: None, is_ready: true, is_control_plane: false }
    }

    /// The sockets at which to probe the node. There are several, so that neither a blocked port nor a host's
    /// firewall looks like death. Nothing listens for TCP on the first, so a hung node agent cannot keep the
    /// kernel from answering.
    pub fn targets(&self) -> Vec<SocketAddr> {
        let kubelet = SocketAddr::new(self.socket.ip(), KUBELET_PORT);
        let overlay = self.management.map(|address| SocketAddr::new(address, self.socket.port()));
        chain([self.socket, kubelet], overlay).collect()
    }
}

impl Members {
    /// Lists the nodes that have an address. The gateway is that of the node `own`, or that of the first node
    /// if `own` is no node.
    pub fn from_state(state: &State, own: &str, port: u16) -> Self {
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
        let first_node = || state.nodes.iter().next().map(|(_, node)| node);
        let node = state.node(own).or_else(first_node);
        let next_hop = node.and_then(|node| node.next_hops().next());
        let gateway = next_hop.map(|address| SocketAddr::new(address, port));
        let gateway_interface = state.node(own).map(|node| node.gateway_bridge().into());
        Self { nodes: nodes.collect(), gateway, gateway_interface }
    }
}
