//! Direct server return: where it can be used, and which node gets each flow.
//!
//! A flow's hash picks one of [`SLOTS`] slots, and each slot has a ring of nodes. A new connection goes to the first.
//! An older one may have begun while the slot was another node's, so its packets go on round the ring. The rings come
//! from weighted rendezvous hashing, as in GitHub's GLB: the node that had a slot before a change ranks high after it.

use std::collections::HashSet;
use std::net::IpAddr;

use itertools::{Itertools, chain};
use sha2::{Digest, Sha256};

use super::claims::is_shared;
use super::warning::DirectObstacle;
use crate::cluster::{Node, Service, State};
use crate::pools::api::MAX_RING;
use crate::topology::ForeignVips;
use crate::util::net::Family;
use crate::util::{Name, Text};

pub const SLOTS: usize = 512;
const NODES_PER_SLOT: usize = 4;
// The rules count hops only so far, and a packet may enter outside its ring.
const _: () = assert!(NODES_PER_SLOT < MAX_RING);
/// Every node has rules for each slot of each address.
const MAX_ADDRESSES: usize = 16;

/// So few slots fall unevenly by chance. Each round corrects the nodes' weights by a part of their errors, and that
/// part shrinks so that the weights settle.
const BALANCING_ROUNDS: i32 = 60;
const CORRECTION_DECAY: f64 = 0.95;

/// What one node has of a Service's endpoints.
#[derive(Debug, Clone, PartialEq)]
pub struct Load {
    pub node: Text,
    /// The node's part of the new connections, from 0 to 1.
    pub part: f64,
    /// The number of its endpoints, in any condition. Each may have connections.
    pub endpoints: usize,
}

/// Why an ingress IP or an external IP of a Service cannot have direct server return.
pub fn obstacle(
    address: IpAddr,
    name: &Name,
    service: &Service,
    state: &State,
) -> Option<DirectObstacle> {
    if service.ingress.len() + service.external_ips.len() > MAX_ADDRESSES {
        return Some(DirectObstacle::TooManyAddresses(MAX_ADDRESSES));
    }
    // The rules cannot tell whose port an ICMP error is about, so all of an address's errors follow one Service.
    // Foreign rows do not count, because each NB has others and all nodes must agree.
    if is_shared(address, name, state, &ForeignVips::default()) {
        return Some(DirectObstacle::SharedAddress);
    }
    if state.networks.known(name).is_some() {
        return Some(DirectObstacle::UserNetwork);
    }
    if service.has_port_ranges() && state.is_egress_name(name) {
        return Some(DirectObstacle::RangesWithEgress);
    }
    let mut endpoints = state.slices_of(name).flat_map(|slice| &slice.endpoints);
    let off_nodes = endpoints.find(|endpoint| endpoint.node.is_none())?;
    Some(DirectObstacle::EndpointOffNodes(off_nodes.address))
}

/// The nodes that share a link with none of the nodes that take new connections, and so cannot pass packets on.
pub fn nodes_off_link<'a>(loads: &[Load], family: Family, state: &'a State) -> Vec<&'a str> {
    let serving =
        loads.iter().filter(|load| load.part > 0.0).filter_map(|load| state.node(&load.node));
    let links = serving.filter_map(|node| node.gateway_link(family)).unique().collect_vec();
    if links.is_empty() {
        return Vec::new();
    }
    let is_off_link =
        |node: &Node| node.gateway_link(family).is_some_and(|link| !links.contains(&link));
    let nodes = state.nodes.iter().filter(|(_, node)| is_off_link(node));
    nodes.map(|(name, _)| name.name.as_str()).collect()
}

/// Gives new connections only to those of the `shared` nodes that also take them on another port of the address, if
/// there is such a node. In a rollout, the old pods may lack a port.
pub fn keep_common_nodes(shared: &mut [Load], of_port: &[Load]) {
    let takers = of_port.iter().filter(|load| load.part > 0.0);
    let takers: HashSet<&Text> = takers.map(|load| &load.node).collect();
    if !shared.iter().any(|load| load.part > 0.0 && takers.contains(&load.node)) {
        return;
    }
    for load in shared.iter_mut().filter(|load| !takers.contains(&load.node)) {
        load.part = 0.0;
    }
}

/// Each slot's ring, as positions in `loads`, which is sorted by node. There are none if no node takes new connections.
pub fn rings(loads: &[Load]) -> Vec<Vec<usize>> {
    let total: f64 = loads.iter().map(|load| load.part).sum();
    if total == 0.0 {
        return Vec::new();
    }
    let draws = loads.iter().map(|load| draws(&load.node)).collect_vec();
    let quotas = loads.iter().map(|load| load.part / total * SLOTS as f64).collect_vec();
    let firsts = balanced_firsts(&draws, &quotas);

    let ring = |(slot, first): (usize, usize)| {
        let score = |&node: &usize| draws[node][slot] / loads[node].endpoints as f64;
        let others = (0..loads.len()).filter(|&node| node != first);
        let best = others.k_smallest_by(NODES_PER_SLOT - 1, |a, b| score(a).total_cmp(&score(b)));
        // Two nodes may not have seen the same changes yet. If they differed on the order, a packet could miss a node.
        let mut ring = chain([first], best).sorted().collect_vec();
        let place_of_first = ring.partition_point(|&node| node < first);
        ring.rotate_left(place_of_first);
        ring
    };
    firsts.into_iter().enumerate().map(ring).collect()
}

/// A node's draw for each slot. These are exponentially distributed, so the least quotient of draw and weight falls to
/// each node in proportion to its weight. All nodes and all releases must draw alike.
fn draws(node: &str) -> Vec<f64> {
    let mut draws = Vec::with_capacity(SLOTS);
    while draws.len() < SLOTS {
        let digest = Sha256::digest(format!("{node} {}", draws.len()));
        for &bytes in digest.as_chunks::<4>().0 {
            let uniform = (f64::from(u32::from_be_bytes(bytes)) + 0.5) / 2f64.powi(32);
            draws.push(-uniform.ln());
        }
    }
    draws
}

/// The first node of each slot, such that each node has about its quota of the slots.
fn balanced_firsts(draws: &[Vec<f64>], quotas: &[f64]) -> Vec<usize> {
    let takers = (0..quotas.len()).filter(|&node| quotas[node] > 0.0).collect_vec();
    let mut weights = quotas.to_vec();
    let mut firsts = Vec::new();
    for round in 0..BALANCING_ROUNDS {
        let winner = |slot: usize| {
            let score = |node: usize| draws[node][slot] / weights[node];
            takers.iter().copied().min_by(|&a, &b| score(a).total_cmp(&score(b)))
        };
        firsts = (0..SLOTS).filter_map(winner).collect();
        let mut counts = vec![0.0; quotas.len()];
        firsts.iter().for_each(|&node| counts[node] += 1.0);
        if takers.iter().all(|&node| (counts[node] - quotas[node]).abs() < 1.0) {
            break;
        }
        for &node in &takers {
            // The added slot keeps a node that has none from an endless weight.
            weights[node] *=
                ((quotas[node] + 1.0) / (counts[node] + 1.0)).powf(CORRECTION_DECAY.powi(round));
        }
    }
    firsts
}

#[cfg(test)]
mod tests;
