//! Decides which nodes go on serving their connections after an address has moved, and for how long.
//!
//! The leader records a [`Draining`] on the Service. Each node that it names then passes the packets of connections
//! that it does not have to the next, in a ring. `node/passing/ring.rs` reads the record as a node does.

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;

use crate::cluster::{Node, Service, State, TrafficPolicy};
use crate::ovnkube::GatewayMode;
use crate::pools::api::{Draining, MAX_RING};
use crate::services::{Endpoints, nodes_bypassing_ranges};
use crate::settings::Settings;
use crate::util::{Name, Text};

/// The leader appends a `resourceVersion` of the Services to this, to name a gRPC health check. A node agent answers
/// the check once its rules for passing follow that version.
pub const PASSING_CHECK: &str = "ovn-nb-agent/passing/";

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
        self.present != self.desired
    }
}

/// What a node that a record names is doing.
#[derive(Clone, Copy, PartialEq)]
pub enum Member {
    Dead,
    /// The node stays in the ring for as long as it [outlasts the drain time](outlasts_drain_time).
    Untimed,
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
    let has_joined = |node: &&Text| entries.present.contains(node.as_str());
    ring.extend(recorded.joining.iter().filter(has_joined).map(|node| (node.clone(), full_end)));
    let is_joining = |node: &&str| !entries.present.contains(node) && !ring.contains_key(*node);
    let joining: BTreeSet<_> = entries.desired.iter().copied().filter(is_joining).collect();
    if entries.are_moving() {
        let earliest_end = after(drain_time - drain_time / RENEWAL_DIVISOR);
        for &node in chain(&entries.present, entries.desired.difference(&joining)) {
            if ring.get(node).is_none_or(|&end| end < earliest_end) {
                ring.insert(node.into(), full_end);
            }
        }
    }

    let is_entry = |node: &str| entries.desired.contains(node);
    ring.retain(|node, end| *end > now || is_entry(node) || member(node) == Member::Untimed);
    let has_leaving_node = ring.keys().any(|node| !is_entry(node));
    let with_time_left = ring.values().filter(|&&end| end > now).count();
    let are_entries_shuffled = with_time_left > 0 && with_time_left + joining.len() > 1;
    if !has_leaving_node && !are_entries_shuffled {
        return Draining::default();
    }
    for &node in entries.desired.difference(&joining) {
        ring.entry(node.into()).or_insert(after(Duration::ZERO));
    }
    if ring.len() + joining.len() <= MAX_RING {
        let joining = joining.into_iter().map(Text::from).collect();
        return Draining { ring, joining, ..Draining::default() };
    }

    let leaving = ring.into_iter().filter(|(node, _)| !is_entry(node));
    let latest = leaving.sorted_by_key(|&(_, end)| end).rev().take(MAX_RING).collect_vec();
    Draining {
        is_for_every_node: !latest.is_empty(),
        ring: latest.into_iter().collect(),
        ..Draining::default()
    }
}

/// Whether these nodes serve a Service's new connections as they should, so that a move away from them can wait.
pub fn all_serve(
    nodes: &BTreeSet<&str>,
    name: &Name,
    service: &Service,
    state: &State,
    settings: &Settings,
) -> bool {
    let with_endpoints =
        Endpoints::as_served(name, service, state, settings).serving_nodes(service);
    let bypassing = nodes_bypassing_ranges(name, service, state, settings);
    nodes.iter().all(|node| {
        state.node(node).is_some_and(|node| node.ready && !node.network_unavailable)
            && with_endpoints.as_ref().is_none_or(|nodes| nodes.contains(node))
            && !bypassing.contains(node)
            && !state.is_split_from_endpoints(node, [name])
    })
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

#[cfg(test)]
mod tests;
