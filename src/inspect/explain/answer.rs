//! An explanation as data.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::commands;
use super::hosts::{EgressAnswer, PoolAnswer};
use super::question::Question;
use crate::cluster::Proxy;
use crate::egress::unserved_reason;
use crate::failover::api::Liveness;
use crate::inspect::effect::{Effects, EffectsByNetwork};
use crate::inspect::style::{MAX_NAMED_NODES, node_list};
use crate::pools::api::{Draining, MAX_RING};
use crate::services::{Clients, HashOf, Model, Resolved, Rule, Unserved, health, shares_in};
use crate::topology::NodeSet;
use crate::util::ports::PortRanges;
use crate::util::text::{percent, some_of};
use crate::util::{Name, Text};
use crate::writer::rows::placements::{self, Placement};
use crate::writer::rows::{Stage, View, Warmth};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Explanation {
    pub(super) services: Vec<ServiceAnswer>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) ejected: BTreeMap<Text, EjectionAnswer>,
    /// When the agents were asked, the nodes for which none answered, each with the cause.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) unanswered: BTreeMap<Text, String>,
    #[serde(skip)]
    pub(super) is_verbose: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct EjectionAnswer {
    /// The hosts of the agents that have ejected the node.
    pub(super) by: BTreeSet<Text>,
    /// The time of the earliest of those ejections.
    pub(super) since: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct ServiceAnswer {
    pub(super) service: Name,
    /// The Service's user-defined network, or `None` on the default network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) network: Option<Text>,
    pub(super) notes: Vec<String>,
    /// The nodes that program on demand, by what each has of the Service.
    #[serde(default, rename = "onDemand", skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) on_demand: BTreeMap<String, Vec<Text>>,
    #[serde(default, rename = "healthCheck", skip_serializing_if = "Option::is_none")]
    pub(super) health_check: Option<HealthAnswer>,
    pub(super) addresses: Vec<AddressAnswer>,
    pub(super) egress: Option<EgressAnswer>,
    pub(super) pool: Option<PoolAnswer>,
}

/// A Service's active check, and what the leader has recorded of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct HealthAnswer {
    pub(super) check: String,
    /// The endpoints that are checked, and are not recorded as failing.
    pub(super) not_failing: Vec<IpAddr>,
    pub(super) failing: Vec<IpAddr>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct AddressAnswer {
    pub(super) address: String,
    /// The ports of a frontend that is for ranges.
    #[serde(default, skip_serializing_if = "PortRanges::is_empty")]
    pub(super) port_ranges: PortRanges,
    pub(super) allowed_sources: Option<Vec<ipnet::IpNet>>,
    pub(super) groups: Vec<GroupAnswer>,
}

/// What one kind of client gets on some nodes.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct GroupAnswer {
    pub(super) clients: Clients,
    pub(super) nodes: Vec<Text>,
    #[serde(skip)]
    pub(super) node_list: String,
    pub(super) backends: Vec<String>,
    /// The part of the connections that each of the `backends` gets, from 0 to 1. An older agent's answer lacks this.
    #[serde(default)]
    pub(super) shares: Vec<f64>,
    pub(super) rule: Rule,
    pub(super) reason: String,
    /// Whether the frontend has direct server return.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_direct: bool,
    /// The endpoints that are not backends here, grouped by the reason.
    pub(super) left_out: BTreeMap<String, Vec<String>>,
    /// The ways in which NB differs. The list is empty if NB agrees.
    pub(super) differences: Vec<String>,
    pub(super) commands: Vec<String>,
}

impl Explanation {
    /// Answers a question for the clients on all nodes, or only for those on `node`.
    pub fn new(view: View, question: &Question, node: Option<usize>, is_verbose: bool) -> Self {
        let only_node = node.map(|node| &view.topology.nodes[node].name);
        let Liveness { observer, ejected, .. } = &view.state.liveness;
        let ejected = ejected.iter().map(|(node, &since)| {
            (node.clone(), EjectionAnswer { by: observer.iter().cloned().collect(), since })
        });
        let mut effects = EffectsByNetwork::default();
        let mut services = Vec::new();
        for name in question.services(view.state) {
            let view = view.on_network_of(name);
            let nodes = match only_node {
                Some(node) => view.topology.position(node).map(NodeSet::only).unwrap_or_default(),
                None => view.topology.every_node(),
            };
            services.push(ServiceAnswer::new(view, &mut effects, question, name, &nodes));
        }
        Self { services, ejected: ejected.collect(), unanswered: BTreeMap::new(), is_verbose }
    }
}

impl ServiceAnswer {
    /// `view` must be that of the Service's own network.
    fn new<'a>(
        view: View<'a>,
        effects: &mut EffectsByNetwork<'a>,
        question: &Question,
        name: &Name,
        nodes: &NodeSet,
    ) -> Self {
        let resolved = view.resolve(name);
        let mut notes = notes(view, name, &resolved);
        notes.extend(resolved.warnings().iter().map(ToString::to_string));
        let mut addresses = Vec::new();
        let mut on_demand = BTreeMap::new();
        let mut health_check = None;
        if let Resolved::Served(model) = &resolved {
            health_check = HealthAnswer::new(view, name, &mut notes);
            notes.extend(describe_hash(model).map(String::from));
            notes.extend(model.remembered_affinity().map(|seconds| format!("a client keeps its backend until it has been away for {seconds} s, by sessionAffinity")));
            notes.extend(describe_direct_return(model));
            let warmth = view.warmth(model);
            if let Some(text) = describe_warmth(&warmth) {
                let names = nodes.iter().map(|node| view.topology.nodes[node].name.clone());
                on_demand.insert(text, names.collect());
            }
            let placements = placements::place(model, view.topology);
            let effects = effects.for_network(view);
            let is_about_endpoint = question.is_about_endpoint(view.state);
            let warnings = placements::warnings(&placements, view.topology);
            notes.extend(warnings.map(|warning| warning.to_string()));
            for of_frontend in placements.chunk_by(|a, b| a.served.frontend == b.served.frontend) {
                let served = of_frontend[0].served;
                if !is_about_endpoint && !question.covers(served, view.state) {
                    continue;
                }
                let groups = of_frontend.iter().filter_map(|placement| {
                    GroupAnswer::new(view, effects, model, &warmth, placement, nodes)
                });
                addresses.push(AddressAnswer {
                    address: served.frontend.to_string(),
                    port_ranges: served
                        .ranges
                        .as_ref()
                        .map(|ranges| ranges.served.clone())
                        .unwrap_or_default(),
                    allowed_sources: served.allowed_sources.as_deref().map(Vec::from),
                    groups: groups.collect(),
                });
            }
        }
        let egress = EgressAnswer::new(view, name);
        let pool = PoolAnswer::new(view, name);
        let network = view.state.networks.known(name).map(|network| network.name.clone());
        Self {
            service: name.clone(),
            network,
            notes,
            on_demand,
            health_check,
            addresses,
            egress,
            pool,
        }
    }
}

impl HealthAnswer {
    /// Returns `None` if the Service has no check. If it asks for one in vain, the reason goes to `notes`.
    fn new(view: View, name: &Name, notes: &mut Vec<String>) -> Option<Self> {
        let controls = view.state.controls_of(name)?;
        let check = controls.health_check.as_ref()?.to_string();
        let all = health::all_targets(view.state, view.settings);
        let (_, targets) = all.into_iter().find(|&(checked, _)| checked == name)?;
        let targets = match targets {
            Ok(targets) => targets,
            Err(why) => {
                notes.push(why.message());
                return None;
            }
        };
        let addresses = targets.iter().map(|target| target.socket.ip()).dedup();
        let (failing, not_failing) = addresses.partition(|&address| controls.is_failing(address));
        Some(Self { check, not_failing, failing })
    }
}

fn describe_hash(model: &Model) -> Option<&'static str> {
    Some(match model.consistent_hash? {
        HashOf::Flow => "a consistent hash of the client's address and port picks the backend",
        HashOf::Client => "a consistent hash of the client's address picks the backend",
    })
}

fn describe_direct_return(model: &Model) -> Option<String> {
    let loads = model.frontends.iter().find_map(|served| served.direct.as_ref())?;
    let serving = loads.iter().filter(|load| load.part > 0.0);
    let parts = some_of(
        serving.map(|load| format!("{} ({})", load.node, percent(load.part))),
        MAX_NAMED_NODES,
    );
    if parts.is_empty() {
        return None;
    }
    Some(format!("with direct server return, every node passes outside clients to {parts}"))
}

/// Direct server return uses the Local set whatever the Service's policy is.
fn reason(rule: Rule, is_direct: bool) -> String {
    match rule {
        Rule::LocalReady if is_direct => {
            "direct server return, so this node's own ready endpoints".into()
        }
        Rule::LocalDraining if is_direct => {
            "direct server return, and this node has only terminating endpoints".into()
        }
        _ => rule.to_string(),
    }
}

fn describe_warmth(warmth: &Warmth) -> Option<String> {
    let text = match warmth {
        Warmth::NotOnDemand => return None,
        Warmth::Always(reason) => return Some(format!("always programmed, because {reason}")),
        Warmth::Warm => "warm, so it has its rows",
        Warmth::Trapped(Stage::Idle, _) => "idle, so its rows go unless a packet comes",
        Warmth::Trapped(Stage::Cold, _) => "cold, so its first packet brings its rows",
    };
    Some(text.into())
}

/// The reasons why the agent does less for a Service than its owner may expect.
fn notes(view: View, name: &Name, resolved: &Resolved) -> Vec<String> {
    let View { state, settings, topology, .. } = view;
    let mut notes = Vec::<String>::new();
    match resolved {
        Resolved::Frozen(why) if view.is_cold(name) => {
            notes.push(format!("it is not served on the nodes where it was cold, because {why}"))
        }
        Resolved::Frozen(why) => notes.push(format!("it is frozen, because {why}")),
        Resolved::Absent(Unserved::NoClusterIp) => {
            notes.push("it has no cluster IP, so it needs no load balancer".into());
        }
        Resolved::Absent(Unserved::OtherProxy) => {
            let has_label =
                state.services.get(name).is_some_and(|service| service.proxy != Proxy::Default);
            notes.push(if has_label {
                "its service-proxy-name label gives it to another proxy".into()
            } else {
                "ovnkube serves it, because it has not been handed over".into()
            });
        }
        Resolved::Served(_) if topology.nodes.is_empty() => notes.push(topology.why_empty().into()),
        _ => {}
    }
    let Some(service) = state.services.get(name) else { return notes };
    let has_slices = state.slice_objects(name).next().is_some();
    if state.networks.known(name).is_some()
        && has_slices
        && state.own_slices_of(name).next().is_none()
    {
        notes.push(
            "ovnkube has not mirrored its EndpointSlices for its network, so it has no endpoints"
                .into(),
        );
    }
    if let Some(why) = unserved_reason(name, state, settings) {
        notes.push(why.into());
    }
    if service.egress.is_some() && settings.egress.is_none() {
        notes.push("it has egress annotations; add --egress to see what they do".into());
    }
    if let Some(Draining { ring, pending_move, .. }) = service.draining() {
        let nodes = some_of(ring.keys(), MAX_RING);
        let moved = if pending_move.is_some() { "are about to move" } else { "have moved" };
        notes.push(format!(
            "its addresses {moved}, and {nodes} still serve the connections that they have"
        ));
    }
    for ingress in service.ingress.iter().filter(|ingress| ingress.proxied) {
        notes.push(format!(
            "ingress IP {} has ipMode: Proxy, so its traffic goes to the real load balancer",
            ingress.address
        ));
    }
    notes
}

impl GroupAnswer {
    /// Returns `None` if the placement is on none of the nodes in `only`.
    fn new(
        view: View,
        effects: &Effects,
        model: &Model,
        warmth: &Warmth,
        placement: &Placement,
        only: &NodeSet,
    ) -> Option<Self> {
        let topology = view.topology;
        let placement = Placement { on: placement.on.on_nodes(only), ..placement.clone() };
        let nodes: BTreeSet<_> = placement.on.iter().map(|(node, _)| node).collect();
        let (node, side) = placement.on.iter().next()?;
        let mut left_out = BTreeMap::<_, Vec<_>>::new();
        for (endpoint, why) in model.left_out(&placement.served.frontend, &placement.selection) {
            left_out.entry(why.to_string()).or_default().push(endpoint);
        }
        let mut differences = Vec::new();
        if !warmth.is_cold() {
            for (difference, nodes) in effects.differences(&placement).into_iter().sorted() {
                differences.push(format!("on {}, {difference}", node_list(topology, &nodes)));
            }
        } else if !view.trap_changes(model.name, warmth).is_empty() {
            let nodes = node_list(topology, &nodes);
            differences.push(format!("on {nodes}, it has neither its rows nor all of its traps"));
        }
        let backends = &placement.selection.backends;
        let is_direct = placement.served.direct.is_some();
        let shares = shares_in(placement.selection.slots());
        Some(Self {
            clients: placement.clients,
            nodes: nodes.iter().map(|&node| topology.nodes[node].name.clone()).collect(),
            node_list: node_list(topology, &nodes),
            backends: backends.iter().map(ToString::to_string).collect(),
            shares: backends
                .iter()
                .map(|backend| shares.get(backend).copied().unwrap_or(0.0))
                .collect(),
            rule: placement.selection.rule,
            reason: reason(placement.selection.rule, is_direct),
            is_direct,
            left_out,
            differences,
            commands: commands::confirming(view, effects, &placement, node, side),
        })
    }
}
