//! Where the cluster router of one database sends an egress service's pods.

use std::net::IpAddr;

use ipnet::IpNet;

use super::model::{EVERY_NODE, Model};
use crate::cluster::{Completeness, State};
use crate::topology::Topology;
use crate::util::Name;
use crate::util::net::Family;

/// Where one family of an egress service's pods is sent.
#[derive(Debug, PartialEq)]
pub struct Reroute {
    pub family: Family,
    pub pods: Vec<IpAddr>,
    /// The next hop is `None` if the pods' traffic is to be dropped.
    pub next_hop: Option<IpAddr>,
    pub except: Vec<IpNet>,
}

/// Returns `None` while the host's Node is malformed or was not given, since the next hop is then unknown.
pub fn reroutes(model: &Model, state: &State, topology: &Topology) -> Option<Vec<Reroute>> {
    if model.host.as_deref().is_some_and(|host| is_unknown(host, state, topology)) {
        return None;
    }
    if model.leaves_from_every_node() {
        return Some(Vec::new());
    }
    let families = Family::BOTH.into_iter();
    Some(families.filter_map(|family| reroute(model, family, state, topology)).collect())
}

/// Whether the pods have a host to leave through. Tenants can record any name as the host, but a Node
/// that is malformed or was not given counts, because its reroutes stay.
pub fn has_host(model: &Model, state: &State, topology: &Topology) -> bool {
    let Some(host) = model.host.as_deref() else { return false };
    state.node(host).is_some() || is_unknown(host, state, topology)
}

fn is_unknown(host: &str, state: &State, topology: &Topology) -> bool {
    if state.nodes.is_malformed(&Name::global(host)) {
        return true;
    }
    let names_a_node = !host.is_empty() && host != EVERY_NODE;
    let may_exist =
        state.completeness == Completeness::Partial || topology.position(host).is_some();
    names_a_node && may_exist && state.node(host).is_none()
}

fn reroute(model: &Model, family: Family, state: &State, topology: &Topology) -> Option<Reroute> {
    let is_here = |node: Option<&str>| node.is_some_and(|node| topology.has_switch_of(node));
    let host = if model.source_in(family).is_some() { model.host.as_deref() } else { None };
    let next_hop = match host.and_then(|name| state.node(name)) {
        Some(node) if is_here(host) => node.management_address(family),
        Some(node) => node.transit.iter().map(IpNet::addr).find(|&address| family.has(address)),
        None => None,
    };
    if next_hop.is_none() && !model.spec.fail_closed {
        return None;
    }
    // The host's zone also reroutes what arrives from the other zones. To fail closed, so must a
    // zone that has not heard yet that it is the host's: ovnkube's EgressIP gives it a route that
    // would let such traffic out with the node's address.
    let takes_all = model.spec.fail_closed || (next_hop.is_some() && is_here(host));
    let mut pods = Vec::new();
    for (&pod, node) in &model.pods {
        if family.has(pod) && (takes_all || is_here(node.as_deref())) {
            pods.push(pod);
        }
    }
    if pods.is_empty() {
        return None;
    }
    let except = model.spec.left_alone().into_iter().filter(|subnet| family.has(subnet.addr()));
    Some(Reroute { family, pods, next_hop, except: except.map(|subnet| subnet.trunc()).collect() })
}

/// A router drops a packet that has no route before it looks at policies, and with interconnect it
/// has none for another zone's pod that is bound for the outside. This is where to send those.
pub fn last_resort_hop(family: Family, state: &State, topology: &Topology) -> Option<IpAddr> {
    let here = topology.all.switches.iter().filter_map(|at| state.node(&topology.nodes[at].name));
    here.filter(|node| !node.transit.is_empty()).find_map(|node| node.management_address(family))
}
