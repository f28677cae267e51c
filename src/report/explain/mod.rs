//! Where a Service's traffic goes, from where, and why. Every reason is a decider's own.

mod commands;
mod duties;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::str::FromStr;

use itertools::Itertools;
use serde::Serialize;

use self::duties::{EgressAnswer, PoolAnswer};
use super::effect::Effects;
use super::node_list;
use crate::agent::View;
use crate::cluster::{Name, State};
use crate::nbdb::{Text, Vip};
use crate::net::Protocol;
use crate::services::Subject;
use crate::services::backends::{Candidates, Rule};
use crate::services::frontends::Frontend;
use crate::services::routes::{Clients, Route};

/// A Service by its name, or by an address.
#[derive(Debug, Clone)]
pub enum Question {
    Name(Name),
    Address(Vip),
}

impl FromStr for Question {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (Vip::parse(text).map(Self::Address).or_else(|| text.parse().ok().map(Self::Name)))
            .ok_or("write NAMESPACE/NAME, IP or IP:PORT")
    }
}

impl Question {
    pub fn services<'a>(&'a self, state: &'a State) -> BTreeSet<&'a Name> {
        match *self {
            Self::Name(ref name) => state.services.object(name).map(|_| name).into_iter().collect(),
            Self::Address(Vip { address, port }) => {
                let has_port = |service: &crate::cluster::Service| {
                    port.is_none_or(|port| service.ports.iter().any(|own| own.port == port))
                };
                let node_port = port.filter(|_| state.node_at(address).is_some());
                let on_node = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
                    .into_iter()
                    .cartesian_product(node_port);
                let on_node = on_node
                    .flat_map(|(protocol, port)| state.services_on_node_port(protocol, port));
                state
                    .services_at(address)
                    .filter(|(_, service)| has_port(service))
                    .chain(on_node)
                    .map(|(name, _)| name)
                    .collect()
            }
        }
    }

    fn covers(&self, frontend: &Frontend, state: &State) -> bool {
        let &Self::Address(Vip { address, port }) = self else { return true };
        let on_node = || state.node_at(address).is_some() && frontend.family.has(address);
        frontend.address.map_or_else(on_node, |own| own == address)
            && port.is_none_or(|port| port == frontend.port)
    }
}

#[derive(Debug, Serialize)]
pub struct Explanation {
    services: Vec<ServiceAnswer>,
}

#[derive(Debug, Serialize)]
struct ServiceAnswer {
    service: Name,
    notes: Vec<String>,
    addresses: Vec<AddressAnswer>,
    egress: Option<EgressAnswer>,
    pool: Option<PoolAnswer>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct AddressAnswer {
    address: String,
    allowed_sources: Option<Vec<ipnet::IpNet>>,
    groups: Vec<GroupAnswer>,
}

/// What one kind of client gets on some nodes.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct GroupAnswer {
    clients: Clients,
    nodes: Vec<Text>,
    #[serde(skip)]
    node_list: String,
    backends: Vec<SocketAddr>,
    rule: Rule,
    reason: String,
    /// Endpoints by the reason.
    left_out: BTreeMap<String, Vec<String>>,
    /// How NB differs; nothing if it agrees.
    differences: Vec<String>,
    commands: Vec<String>,
}

impl Explanation {
    /// With `site`, only for that node.
    pub fn of(view: View, question: &Question, site: Option<usize>) -> Self {
        let effects = Effects::of(view);
        let answer = |name: &Name| {
            let subject = Subject::served(name, view.state, view.settings);
            let decision = subject.map(|subject| subject.decide(view.topology, view.cache));
            let routes = decision
                .iter()
                .flat_map(|decision| &decision.routes)
                .filter(|route| question.covers(&route.frontend, view.state));
            let by_frontend = routes.chunk_by(|route| route.frontend);
            let addresses = by_frontend.into_iter().filter_map(|(frontend, routes)| {
                let subject = subject?;
                let groups = routes
                    .filter_map(|route| GroupAnswer::of(view, &effects, subject, route, site))
                    .collect();
                Some(AddressAnswer {
                    address: frontend.to_string(),
                    allowed_sources: frontend.allowed_sources(subject.service),
                    groups,
                })
            });
            let warnings = decision.as_ref().map_or_else(
                || Subject::warnings_of(name, view.state, view.settings),
                |decision| decision.warnings.clone(),
            );
            ServiceAnswer {
                service: name.clone(),
                notes: notes(view, name)
                    .into_iter()
                    .chain(warnings.iter().map(ToString::to_string))
                    .collect(),
                addresses: addresses.collect(),
                egress: EgressAnswer::of(view, name),
                pool: PoolAnswer::of(view, name),
            }
        };
        Self { services: question.services(view.state).into_iter().map(answer).collect() }
    }
}

fn notes(View { state, settings, topology, .. }: View, name: &Name) -> Vec<String> {
    let mut notes = Vec::from_iter(
        state.doubt(name).map(|why| format!("its rows are left as they are, because {why}")),
    );
    let Some(service) = state.services.get(name) else { return notes };
    if service.cluster_ips.is_empty() {
        notes.push("it has no cluster IP, so it needs no load balancer".into());
    } else if !settings.serves(service) {
        notes.push(
            "the agent does not serve it, given its service-proxy-name label and --services".into(),
        );
    } else if topology.sites.is_empty() {
        notes.push(
            "NB has no node's switch or router; check --switch-name and --gateway-router-name"
                .into(),
        );
    }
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
        subject: Subject,
        route: &Route,
        only: Option<usize>,
    ) -> Option<Self> {
        let topology = view.topology;
        let route = Route {
            on: route.on.of(&only.map_or(topology.every_site(), crate::topology::Sites::only)),
            ..route.clone()
        };
        let sites: BTreeSet<_> = route.on.iter().map(|(site, _)| site).collect();
        let (site, side) = route.on.iter().next()?;
        let Frontend { service_port, family, .. } = route.frontend;
        let mut left_out = BTreeMap::<_, Vec<_>>::new();
        for (backend, why) in
            Candidates::of(subject, service_port, family).left_out(&route.selection)
        {
            left_out.entry(why.to_string()).or_default().push(backend.to_string());
        }
        for (address, why) in Candidates::unmatched(subject, service_port, family) {
            left_out.entry(why.to_string()).or_default().push(address.to_string());
        }
        let differences = effects.differences(&route).into_iter().sorted();
        Some(Self {
            clients: route.clients,
            nodes: sites.iter().map(|&site| topology.sites[site].name.clone()).collect(),
            node_list: node_list(topology, &sites),
            backends: route.selection.backends.clone(),
            rule: route.selection.rule,
            reason: route.selection.rule.to_string(),
            left_out,
            differences: differences
                .map(|(difference, sites)| {
                    format!("on {}, {difference}", node_list(topology, &sites))
                })
                .collect(),
            commands: commands::confirming(view, effects, subject.service, &route, site, side),
        })
    }
}
