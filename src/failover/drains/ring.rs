//! What the records of a drain mean for one address on one node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::cluster::{Service, State};
use crate::failover::election::announcers_of;
use crate::pools::api::{Haste, MAX_RING};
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
    pending_move: Option<Haste>,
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
            pending_move: None,
        };
        for record in holders.filter_map(Service::draining) {
            ring.members.extend(record.ring.keys().map(|node| node.as_str()));
            ring.joining.extend(record.joining.iter().map(|node| node.as_str()));
            ring.is_for_every_node |= record.is_for_every_node;
            if ring.pending_move != Some(Haste::Urgent) {
                ring.pending_move = record.pending_move.or(ring.pending_move);
            }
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

    /// Leads to the member that follows a node by name. Returns `None` if no other member lives on the node's link.
    pub fn next_hop(&self, node: &str) -> Option<NextHop> {
        let others = self.neighbours(node, &self.members);
        if others.is_empty() && self.succession.is_empty() {
            // A single advertiser needs a hop so that it reads conntrack before the routes change. Until they do, all
            // that arrives is its own.
            let &(_, address) = self.neighbours(node, &self.joining).first()?;
            return Some(NextHop { address, hops: 2 });
        }
        let &(_, address) = others.iter().find(|&&(name, _)| name > node).or(others.first())?;
        // A packet needs a hop for each other member, and one to come back. If several nodes join, it needs one for
        // each of those instead, because the next nodes may already count them as members.
        let joining = self.joining.iter().filter(|&&name| name != node).count();
        Some(NextHop { address, hops: MAX_RING.min(others.len() + joining.max(1)) })
    }

    /// Whether a node must write its rules without waiting for conntrack. Without rules, a node serves all that arrives.
    pub fn is_urgent_for(&self, node: &str) -> bool {
        // A joining node has no connections for conntrack to tell of.
        if self.joining.contains(node) {
            return true;
        }
        if let Some(haste) = self.pending_move {
            return haste == Haste::Urgent;
        }
        // In a ring of two, the announcer passes to the other node only what is that node's.
        let is_last_stop = self.members.len() <= 2
            && self.succession.first().is_some_and(|&announcer| announcer != node);
        !is_last_stop
    }

    /// Those of `names` that live on a node's link, each with its address there.
    fn neighbours(&self, node: &str, names: &BTreeSet<&'a str>) -> Vec<(&'a str, IpAddr)> {
        let Some(own) = self.state.node(node) else { return Vec::new() };
        let mut neighbours = Vec::new();
        for &name in names.iter().take(MAX_RING).filter(|&&name| name != node) {
            let is_ejected = self.state.liveness.ejected.contains_key(name);
            if !is_ejected
                && let Some(other) = self.state.node(name)
                && let Some(address) = own.neighbour_address(other, self.family)
            {
                neighbours.push((name, address));
            }
        }
        neighbours
    }
}
