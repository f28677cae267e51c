//! What the records of a drain mean for one address on one node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::Itertools;

use crate::cluster::{Service, State};
use crate::failover::election::announcers_of;
use crate::node::plan::NextHop;
use crate::pools::api::{Haste, MAX_RING};
use crate::util::net::Family;

/// The records of all Services that hold an address, taken together, because sharers' records are written one by one.
pub struct Ring<'a> {
    state: &'a State,
    family: Family,
    members: BTreeSet<&'a str>,
    joining: BTreeSet<&'a str>,
    /// The announcer and then its standbys. An address that only BGP advertises has none.
    succession: Vec<&'a str>,
    is_for_every_node: bool,
    pub pending_move: Option<Haste>,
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
            ring.pending_move = ring.pending_move.max(record.pending_move);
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
            if !self.state.liveness.is_down(name)
                && let Some(other) = self.state.node(name)
                && let Some(address) = own.neighbour_address(other, self.family)
            {
                neighbours.push((name, address));
            }
        }
        neighbours
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::FAILOVER_ANNOTATION;
    use crate::pools::api::DRAINING_ANNOTATION;
    use crate::testing::*;

    const ADDRESS: &str = "198.51.100.1";

    /// Five nodes on one link and n6 on another. In `entries`, a bare name stands for a member. The `succession` is the
    /// announcer and then its standbys.
    fn draining(entries: &str, succession: &[&str]) -> Cluster {
        let with_end = |entry: &str| {
            let is_member = entry.starts_with('n') && !entry.contains('=');
            if is_member { format!("{entry}=2030-01-01T00:00:00Z") } else { entry.to_owned() }
        };
        let record = entries.split(',').map(with_end).join(",");
        let mut service = web().assigned(ADDRESS).annotate(DRAINING_ANNOTATION, &record);
        if let Some(announcer) = succession.first() {
            service = service.annotate(ANNOUNCER, announcer);
            service = service.annotate(FAILOVER_ANNOTATION, &succession.join(","));
        }
        let cluster = Cluster::new(all![nodes(5), node(6).addresses(&["203.0.113.6/24"]), service]);
        let parsed = cluster.state.services.get(&name("web")).unwrap().draining().unwrap();
        assert_eq!(parsed.to_string(), record);
        cluster
    }

    #[test]
    fn each_node_that_packets_may_reach_passes_to_the_next_member_that_lives_on_its_link() {
        for (case, entries, succession, ejected, expected) in [
            ("two", "n1,n3", &[][..], &[][..], "n1>n3/2 n3>n1/2"),
            ("three", "n1,n2,n3", &[], &[], "n1>n2/3 n2>n3/3 n3>n1/3"),
            ("one is dead", "n1,n2,n3", &[], &["n2"], "n1>n3/2 n3>n1/2"),
            ("one is alone", "n1,n9", &[], &[], ""),
            ("one is on another link", "n1,n2,n6", &[], &[], "n1>n2/2 n2>n1/2"),
            ("every node takes part", "n3,*", &[], &[], "n1>n3/2 n2>n3/2 n4>n3/2 n5>n3/2"),
            ("the first move", "n1,n2=joining,can-wait", &["n1"], &[], "n2>n1/2"),
            ("of a route", "n1,n2=joining,can-wait", &[], &[], "n1>n2/2 n2>n1/2"),
            ("one joins", "n1,n3,n2=joining", &[], &[], "n1>n3/2 n2>n3/3 n3>n1/2"),
            (
                "two join",
                "n1,n4,n2=joining,n3=joining",
                &[],
                &[],
                "n1>n4/3 n2>n4/3 n3>n4/3 n4>n1/3",
            ),
            ("a standby", "n1,n2", &["n2", "n4"], &[], "n1>n2/2 n2>n1/2 n4>n1/3"),
            ("that takes over", "n1,n2", &["n2", "n4"], &["n2"], "n4>n1/2"),
        ] {
            let mut cluster = draining(entries, succession);
            cluster.set_liveness(ejecting(ejected));
            let state = &cluster.state;
            let ring = Ring::for_address(ip(ADDRESS), state);
            let living = state.linux_nodes().filter(|node| !ejected.contains(node));
            let hops = living.filter(|node| ring.includes(node)).filter_map(|node| {
                let hop = ring.next_hop(node)?;
                Some(format!("{node}>{}/{}", state.node_at(hop.address)?, hop.hops))
            });
            assert_eq!(hops.format(" ").to_string(), expected, "{case}");
        }
    }

    #[test]
    fn an_ejected_member_that_answers_again_gets_its_packets() {
        let mut cluster = draining("n1,n2", &["n2"]);
        cluster.set_liveness(returning("n1"));
        let hop = Ring::for_address(ip(ADDRESS), &cluster.state).next_hop("n2").unwrap();
        assert_eq!(cluster.state.node_at(hop.address), Some("n1"));
    }

    #[test]
    fn a_node_waits_for_conntrack_unless_other_nodes_packets_are_about_to_come() {
        for (case, entries, succession, expected) in [
            ("a move that can wait", "n1,n2,n3=joining,can-wait", &["n2"][..], "n3"),
            ("one that cannot", "n1,n2,n3=joining,urgent", &["n2"], "n1 n2 n3"),
            ("such a move back", "n1,n2,urgent", &["n2"], "n1 n2"),
            ("the first move is made", "n1,n2", &["n2"], "n2"),
            ("the second is", "n1,n2,n3", &["n3"], "n1 n2 n3"),
            ("a route is about to go", "n1,n2,can-wait", &[], ""),
            ("or has gone", "n1,n2", &[], "n1 n2"),
        ] {
            let cluster = draining(entries, succession);
            let ring = Ring::for_address(ip(ADDRESS), &cluster.state);
            let nodes = cluster.state.linux_nodes();
            let mut urgent = nodes.filter(|node| ring.includes(node) && ring.is_urgent_for(node));
            assert_eq!(urgent.join(" "), expected, "{case}");
        }
    }
}
