//! An explanation as data.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::commands;
use super::hosts::{EgressAnswer, PoolAnswer};
use super::question::Question;
use crate::base::{Name, Text};
use crate::egress::unserved_reason;
use crate::k8s::Liveness;
use crate::report::effect::{Effects, EffectsByNetwork};
use crate::report::style::node_list;
use crate::rows::View;
use crate::rows::routes::{self, Route};
use crate::services::{Clients, Model, Resolved, Rule, Unserved};
use crate::topology::NodeSet;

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
    /// When the first of them did.
    pub(super) since: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct ServiceAnswer {
    pub(super) service: Name,
    /// Nothing for the default network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) network: Option<Text>,
    pub(super) notes: Vec<String>,
    pub(super) addresses: Vec<AddressAnswer>,
    pub(super) egress: Option<EgressAnswer>,
    pub(super) pool: Option<PoolAnswer>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct AddressAnswer {
    pub(super) address: String,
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
    pub(super) backends: Vec<SocketAddr>,
    pub(super) rule: Rule,
    pub(super) reason: String,
    /// Endpoints by the reason.
    pub(super) left_out: BTreeMap<String, Vec<String>>,
    /// How NB differs; nothing if it agrees.
    pub(super) differences: Vec<String>,
    pub(super) commands: Vec<String>,
}

impl Explanation {
    /// With `node`, only for that node.
    pub fn of(view: View, question: &Question, node: Option<usize>, is_verbose: bool) -> Self {
        let mut effects = EffectsByNetwork::default();
        let only = node.map(|node| &view.topology.nodes[node].name);
        let answer = |name: &Name| {
            let view = view.on_network_of(name);
            let nodes = match only {
                Some(node) => view.topology.position(node).map(NodeSet::only).unwrap_or_default(),
                None => view.topology.every_node(),
            };
            let resolved = view.resolve(name);
            let mut notes = notes(view, name, &resolved);
            notes.extend(resolved.warnings().iter().map(ToString::to_string));
            let mut addresses = Vec::new();
            if let Resolved::Served(model) = &resolved {
                let (routes, effects) = (routes::of(model, view.topology), effects.of(view));
                notes.extend(routes::warnings(&routes, view.topology).map(|it| it.to_string()));
                let by_frontend = routes.chunk_by(|a, b| a.served.frontend == b.served.frontend);
                let asked =
                    by_frontend.filter(|it| question.covers(&it[0].served.frontend, view.state));
                addresses.extend(asked.map(|routes| {
                    AddressAnswer {
                        address: routes[0].served.frontend.to_string(),
                        allowed_sources: routes[0].served.allowed_sources.as_deref().map(Vec::from),
                        groups: routes
                            .iter()
                            .filter_map(|it| GroupAnswer::of(view, effects, model, it, &nodes))
                            .collect(),
                    }
                }));
            }
            let (egress, pool) = (EgressAnswer::of(view, name), PoolAnswer::of(view, name));
            let network = view.state.networks.known(name).map(|it| it.name.clone());
            ServiceAnswer { service: name.clone(), network, notes, addresses, egress, pool }
        };
        let Liveness { observer, ejected, .. } = &view.state.liveness;
        let ejected = ejected.iter().map(|(node, &since)| {
            (node.clone(), EjectionAnswer { by: observer.iter().cloned().collect(), since })
        });
        Self {
            ejected: ejected.collect(),
            services: question.services(view.state).into_iter().map(answer).collect(),
            unanswered: BTreeMap::new(),
            is_verbose,
        }
    }
}

fn notes(
    View { state, settings, topology, .. }: View,
    name: &Name,
    resolved: &Resolved,
) -> Vec<String> {
    let mut notes = Vec::from_iter(match resolved {
        Resolved::Frozen(why) => Some(format!("its rows are left as they are, because {why}")),
        Resolved::Absent(Unserved::NoClusterIp) => {
            Some("it has no cluster IP, so it needs no load balancer".into())
        }
        Resolved::Absent(Unserved::OtherProxy) => Some(
            "the agent does not serve it, given its service-proxy-name label and --services".into(),
        ),
        Resolved::Served(_) if topology.nodes.is_empty() => Some(topology.why_empty().into()),
        _ => None,
    });
    let Some(service) = state.services.get(name) else { return notes };
    notes.extend(unserved_reason(name, state, settings).map(String::from));
    if service.egress.is_some() && settings.egress.is_none() {
        notes.push("it has egress annotations; add --egress to see what they do".into());
    }
    let proxied = service.ingress.iter().filter(|ingress| ingress.proxied);
    notes.extend(proxied.map(|ingress| {
        format!(
            "ingress IP {} has ipMode: Proxy, so its traffic goes to the real load balancer",
            ingress.address
        )
    }));
    notes
}

impl GroupAnswer {
    fn of(
        view: View,
        effects: &Effects,
        model: &Model,
        route: &Route,
        only: &NodeSet,
    ) -> Option<Self> {
        let topology = view.topology;
        let route = Route { on: route.on.of(only), ..route.clone() };
        let nodes: BTreeSet<_> = route.on.iter().map(|(node, _)| node).collect();
        let (node, side) = route.on.iter().next()?;
        let mut left_out = BTreeMap::<_, Vec<_>>::new();
        for (endpoint, why) in model.left_out(&route.served.frontend, &route.selection) {
            left_out.entry(why.to_string()).or_default().push(endpoint);
        }
        let differences = effects.differences(&route).into_iter().sorted();
        Some(Self {
            clients: route.clients,
            nodes: nodes.iter().map(|&node| topology.nodes[node].name.clone()).collect(),
            node_list: node_list(topology, &nodes),
            backends: route.selection.backends.clone(),
            rule: route.selection.rule,
            reason: route.selection.rule.to_string(),
            left_out,
            differences: differences
                .map(|(difference, nodes)| {
                    format!("on {}, {difference}", node_list(topology, &nodes))
                })
                .collect(),
            commands: commands::confirming(view, effects, &route, node, side),
        })
    }
}
