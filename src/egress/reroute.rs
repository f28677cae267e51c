//! Where the cluster router of one database sends an egress service's pods.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::model::{EVERY_NODE, Model};
use crate::base::Name;
use crate::base::net::Family;
use crate::k8s::{Completeness, State};
use crate::topology::Topology;

#[derive(Debug, PartialEq)]
pub struct Reroute {
    pub family: Family,
    pub pods: Vec<IpAddr>,
    /// Nothing, if their traffic is to be dropped.
    pub next_hop: Option<IpAddr>,
    pub except: Vec<IpNet>,
}

/// Gives nothing while the host's Node is malformed or was not given.
pub fn reroutes(model: &Model, state: &State, topology: &Topology) -> Option<Vec<Reroute>> {
    if model.host.as_deref().is_some_and(|host| is_unknown(host, state, topology)) {
        return None;
    }
    let families = Family::BOTH.into_iter().filter(|_| !model.leaves_from_every_node());
    Some(families.filter_map(|family| reroute(model, family, state, topology)).collect())
}

fn is_unknown(host: &str, state: &State, topology: &Topology) -> bool {
    let may_exist =
        state.completeness == Completeness::Partial || topology.position(host).is_some();
    state.nodes.is_malformed(&Name::global(host))
        || (may_exist && state.node(host).is_none() && !["", EVERY_NODE].contains(&host))
}

fn reroute(model: &Model, family: Family, state: &State, topology: &Topology) -> Option<Reroute> {
    let is_here = |node: Option<&str>| node.is_some_and(|node| topology.has_switch_of(node));
    let has_source = model.sources.iter().any(|&source| family.has(source));
    let host = model.host.as_deref().filter(|_| has_source);
    let next_hop = host.and_then(|name| state.node(name)).and_then(|node| match is_here(host) {
        true => node.management_address(family),
        false => node.transit.iter().map(IpNet::addr).find(|&address| family.has(address)),
    });
    // The host's zone also reroutes what arrives from the other zones. To fail closed, so must a
    // zone that has not heard yet that it is the host's: ovnkube's EgressIP gives it a route that
    // would let such traffic out with the node's address.
    let takes_all = model.spec.fail_closed || (next_hop.is_some() && is_here(host));
    let pods = (model.pods.iter())
        .filter(|(pod, node)| family.has(**pod) && (takes_all || is_here(node.as_deref())));
    let pods = pods.map(|(&pod, _)| pod).collect_vec();
    let except = model.spec.except.iter().filter(|it| family.has(it.addr())).map(IpNet::trunc);
    (!pods.is_empty() && (next_hop.is_some() || model.spec.fail_closed)).then(|| Reroute {
        family,
        pods,
        next_hop,
        except: except.collect(),
    })
}

/// A router drops a packet that has no route before it looks at policies, and with interconnect it
/// has none for another zone's pod that is bound for the outside. This is where to send those.
pub fn last_resort_hop(family: Family, state: &State, topology: &Topology) -> Option<IpAddr> {
    let here = topology.all.switches.iter().filter_map(|at| state.node(&topology.nodes[at].name));
    here.filter(|node| !node.transit.is_empty()).find_map(|node| node.management_address(family))
}
