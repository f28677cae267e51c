//! What the records of a drain mean for one address on one node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::cluster::{Service, State};
use crate::failover::election::announcers_of;
use crate::pools::api::MAX_RING;
use crate::util::net::Family;

/// Where one node sends the packets of connections that it does not have.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NextHop {
    pub address: IpAddr,
    /// How many hops a packet gets that enters at this node.
    pub hops: usize,
}

/// The records of all Services that hold an address, taken together, because sharers' records are written one by one.
pub struct Ring<'a> {
    state: &'a State,
    family: Family,
    members: BTreeSet<&'a str>,
    joining: BTreeSet<&'a str>,
    /// The announcer and then its standbys. An address that only BGP advertises has none.
    succession: Vec<&'a str>,
    is_for_every_node: bool,
    can_wait: bool,
}

impl<'a> Ring<'a> {
    pub fn for_address(address: IpAddr, state: &'a State) -> Self {
        let exposed = state.exposed_at(address).iter().filter_map(|name| state.services.get(name));
        let holders = exposed
            .filter(|service| service.is_assigned() && service.ingress_ips().contains(&address));
        let mut ring = Self {
            state,
            family: Family::of(address),
            members: BTreeSet::new(),
            joining: BTreeSet::new(),
            succession: announcers_of(address, state).map(|(nodes, _)| nodes).unwrap_or_default(),
            is_for_every_node: false,
            can_wait: false,
        };
        for record in holders.filter_map(Service::draining) {
            ring.members.extend(record.ring.keys().map(|node| node.as_str()));
            ring.joining.extend(record.joining.iter().map(|node| node.as_str()));
            ring.is_for_every_node |= record.is_for_every_node;
            ring.can_wait |= record.can_wait;
        }
        ring.joining.retain(|node| !ring.members.contains(node));
        ring
    }

    /// Whether the address's packets may arrive at a node. A standby takes over with no time to write rules.
    pub fn includes(&self, node: &str) -> bool {
        self.is_for_every_node
            || self.members.contains(node)
            || self.joining.contains(node)
            || self.succession.contains(&node)
    }

    /// The member that follows a node by name, or `None` if no other member lives on the node's link.
    pub fn next_hop(&self, node: &str) -> Option<NextHop> {
        let own = self.state.node(node)?;
        let mut others = Vec::new();
        for &name in self.members.iter().take(MAX_RING).filter(|&&name| name != node) {
            let is_ejected = self.state.liveness.ejected.contains_key(name);
            if !is_ejected
                && let Some(other) = self.state.node(name)
                && let Some(address) = own.neighbour_address(other, self.family)
            {
                others.push((name, address));
            }
        }
        let &(_, address) = others.iter().find(|&&(name, _)| name > node).or(others.first())?;
        // The last hop only brings a packet back. Other nodes may already count the joining ones as members, and
        // that hop is spare for one of them.
        let joining = self.joining.iter().filter(|&&name| name != node).count();
        Some(NextHop { address, hops: MAX_RING.min(others.len() + joining.max(1)) })
    }

    /// Whether a node must write its rules without waiting for conntrack. Without rules, a node serves all that arrives.
    pub fn is_urgent_for(&self, node: &str) -> bool {
        // A joining node has no connections for conntrack to tell of.
        if self.joining.contains(node) {
            return true;
        }
        if self.can_wait {
            return false;
        }
        // In a ring of two, the announcer passes to the other node only what is that node's.
        let is_last_stop = self.members.len() <= 2
            && self.succession.first().is_some_and(|&announcer| announcer != node);
        !is_last_stop
    }
}
