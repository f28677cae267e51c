//! Decides which nodes go on serving their connections after an address has moved, and for how long.
//!
//! The leader records a [`Draining`] on the Service. Each node that it names then passes the packets of connections
//! that it does not have to the next, in a ring.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cluster::{Node, Service, State, TrafficPolicy};
use crate::ovnkube::GatewayMode;
use crate::pools::api::{Draining, MAX_RING};
use crate::settings::Settings;
use crate::util::net::Family;
use crate::util::{Name, Text};

/// A move is seen until it has been carried out. So that it is not recorded again and again meanwhile, an end is
/// renewed only once this part of the drain time has passed.
const RENEWAL_DIVISOR: u32 = 10;

/// The living nodes that draw a Service's traffic, by ARP, NDP or BGP.
pub struct Entries<'a> {
    pub present: BTreeSet<&'a str>,
    pub desired: BTreeSet<&'a str>,
}

impl Entries<'_> {
    /// Whether connections may now arrive at another node. A router that gains a path shuffles them too.
    pub fn are_moving(&self) -> bool {
        !self.present.is_empty() && self.present != self.desired
    }
}

/// What a node that a record names is doing.
#[derive(Clone, Copy, PartialEq)]
pub enum Member {
    Dead,
    /// The node stays in the ring for as long as it [outlasts the drain time](outlasts_drain_time).
    Held,
    Timed,
}

/// The record that follows `recorded`.
pub fn next_record(
    recorded: &Draining,
    entries: &Entries,
    member: impl Fn(&str) -> Member,
    now: Timestamp,
    drain_time: Duration,
) -> Draining {
    if drain_time.is_zero() {
        return Draining::default();
    }
    let after = |time: Duration| {
        let second = now.as_second().saturating_add_unsigned(time.as_secs());
        Timestamp::from_second(second).unwrap_or(Timestamp::MAX)
    };
    let full_end = after(drain_time);
    let mut ring = recorded.ring.clone();
    ring.retain(|node, _| member(node) != Member::Dead);
    // Tenants can write the record.
    ring.values_mut().for_each(|end| *end = full_end.min(*end));
    if entries.are_moving() {
        let earliest_end = after(drain_time - drain_time / RENEWAL_DIVISOR);
        for &node in chain(&entries.present, &entries.desired) {
            if ring.get(node).is_none_or(|&end| end < earliest_end) {
                ring.insert(node.into(), full_end);
            }
        }
    }

    let is_entry = |node: &str| entries.desired.contains(node);
    ring.retain(|node, end| *end > now || is_entry(node) || member(node) == Member::Held);
    let has_leaving_node = ring.keys().any(|node| !is_entry(node));
    let are_entries_shuffled = ring.values().filter(|&&end| end > now).count() > 1;
    if !has_leaving_node && !are_entries_shuffled {
        return Draining::default();
    }
    for &node in &entries.desired {
        ring.entry(node.into()).or_insert(after(Duration::ZERO));
    }
    if ring.len() <= MAX_RING {
        return Draining { ring, is_for_every_node: false };
    }

    let leaving = ring.into_iter().filter(|(node, _)| !is_entry(node));
    let latest = leaving.sorted_by_key(|&(_, end)| end).rev().take(MAX_RING).collect_vec();
    Draining { is_for_every_node: !latest.is_empty(), ring: latest.into_iter().collect() }
}

/// Why the TCP connections to a Service are reset if its addresses leave this node, or `None` if they are kept.
pub fn why_move_resets(
    service: &Service,
    node: &Node,
    settings: &Settings,
) -> Option<&'static str> {
    if settings.drain_time.is_zero() {
        return Some("drainTime is 0");
    }
    if !service.is_served_by_agent(settings.services)
        && node.gateway_mode() == Some(GatewayMode::Shared)
    {
        return Some("ovnkube serves the Service, so its packets bypass the host");
    }
    None
}

/// Whether something else says how long a node keeps its connections: the `drain` command's timeout, or the grace
/// period of a `Local` Service's pod.
pub fn outlasts_drain_time(node: &str, name: &Name, service: &Service, state: &State) -> bool {
    if state.node(node).is_some_and(|node| node.is_drained() || node.is_spreading()) {
        return true;
    }
    let mut endpoints = state.slices_of(name).flat_map(|slice| &slice.endpoints);
    service.external_policy == TrafficPolicy::Local
        && endpoints
            .any(|endpoint| endpoint.is_terminating && endpoint.node.as_deref() == Some(node))
}

/// Where one node sends the packets of connections that it does not have.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NextHop {
    pub address: IpAddr,
    /// The addresses of all nodes in the ring. A packet that enters at one of them comes back to it.
    pub ring: Vec<IpAddr>,
}

/// Returns `None` if the node passes no packet for this address on.
pub fn next_hop(node: &str, address: IpAddr, state: &State) -> Option<NextHop> {
    let holders = state.exposed_at(address).iter().filter_map(|name| state.services.get(name));
    let holders =
        holders.filter(|service| service.is_assigned() && service.ingress_ips().contains(&address));
    // Sharers' records are written one by one, so all count.
    let records = holders.filter_map(Service::draining).collect_vec();
    let named: BTreeSet<&Text> = records.iter().flat_map(|record| record.ring.keys()).collect();

    let own = state.node(node)?;
    let mut ring = Vec::new();
    for name in named.into_iter().take(MAX_RING) {
        let is_ejected = state.liveness.ejected.contains_key(name);
        if !is_ejected
            && let Some(other) = state.node(name)
            && let Some(neighbour) = own.neighbour_address(other, Family::of(address))
        {
            ring.push((name, neighbour));
        }
    }
    let next = match ring.iter().position(|&(name, _)| name == node) {
        Some(own_place) => (own_place + 1) % ring.len(),
        None if records.iter().any(|record| record.is_for_every_node) => 0,
        None => return None,
    };
    let &(name, address) = ring.get(next)?;
    if name == node {
        return None;
    }
    Some(NextHop { address, ring: ring.iter().map(|&(_, member)| member).collect() })
}

#[cfg(test)]
mod tests;
