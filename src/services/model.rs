//! A Service with every rule of Kubernetes applied.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use ipnet::IpNet;

use super::affinity;
use super::backends::{Endpoints, Omission, Rule, Selection, Traffic};
use super::claims::Claimant;
use super::frozen::{Frozen, frozen_reason};
use super::hand_over::hazard;
use super::source_ranges::{Restricted, allowed_sources};
use super::warning::{LONGEST_AFFINITY, Warning};
use crate::base::Name;
use crate::base::net::Family;
use crate::base::settings::{Served, Settings};
use crate::k8s::{Endpoint, Frontend, FrontendKind, GatewayMode, Network, Node, Service, State};
use crate::topology::ForeignVips;

const MOST_WARNINGS: usize = 32;

/// All that a Service's model depends on.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub state: &'a State,
    pub settings: &'a Settings,
    pub foreign: &'a ForeignVips,
}

pub enum Resolved<'a> {
    /// It has nothing in any output.
    Absent(Unserved),
    /// It keeps what it has in every output.
    Frozen(Frozen),
    Served(Model<'a>),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Unserved {
    NotFound,
    NoClusterIp,
    OtherProxy,
    /// With the warning that says why.
    UnknownNetwork(Warning),
}

pub struct Model<'a> {
    pub name: &'a Name,
    /// Nothing for the default network.
    pub network: Option<&'a Network>,
    pub frontends: Vec<ServedFrontend<'a>>,
    /// The timeout of `ClientIP` affinity, in seconds.
    pub affinity: Option<u32>,
    /// Present if gateway routers have no rows for it.
    pub only_on_switches: Option<HostRoute>,
    pub warnings: Vec<Warning>,
    service: &'a Service,
    endpoints: Endpoints<'a>,
}

/// How a host reaches a Service that is only on switches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum HostRoute {
    ViaSwitch,
    /// By itself, since the switch may send it back a packet for an endpoint that is no pod.
    Direct,
}

#[derive(Debug)]
pub struct ServedFrontend<'a> {
    pub frontend: Frontend<'a>,
    /// For a node's pods, and for the node itself.
    pub inside: Traffic<'a>,
    /// For those who come from outside the node.
    pub outside: Traffic<'a>,
    /// The only clients that may use it, or nothing if all may.
    pub allowed_sources: Option<Rc<[IpNet]>>,
    /// Whether the other ports of its address are the Service's too.
    pub owns_address: bool,
    /// Whether gateway routers must have no affinity for it, for the sake of a `Local` Service. Hosts then
    /// send its outside clients to the cluster IP, whose affinity holds them.
    pub avoids_router_affinity: bool,
    /// The same port on the Service's cluster IP.
    pub cluster_ip: SocketAddr,
}

pub fn resolve<'a>(name: &'a Name, inputs: Inputs<'a>) -> Resolved<'a> {
    let service = inputs.state.services.get(name).filter(|service| !service.cluster_ips.is_empty());
    if service.is_some_and(|service| !service.is_agents(inputs.settings.services)) {
        return Resolved::Absent(Unserved::OtherProxy);
    }
    resolve_as_ours(name, inputs)
}

/// Resolves a Service whichever proxy its label names.
pub fn resolve_as_ours<'a>(name: &'a Name, inputs: Inputs<'a>) -> Resolved<'a> {
    let Inputs { state, settings, foreign } = inputs;
    let service = state.services.get(name);
    let unserved = match service {
        Some(service) if service.cluster_ips.is_empty() => Some(Unserved::NoClusterIp),
        Some(_) if !state.awaits_network_of(name) => {
            (state.networks.of(name).and_then(Result::err))
                .map(|why| Unserved::UnknownNetwork(Warning::UnknownNetwork(why.clone())))
        }
        _ => None,
    };
    if let Some(why) = unserved {
        return Resolved::Absent(why);
    }
    match (frozen_reason(name, state), service) {
        (Some(why), _) => Resolved::Frozen(why),
        (None, None) => Resolved::Absent(Unserved::NotFound),
        (None, Some(service)) => {
            Resolved::Served(Model::of(Claimant { name, service, state, settings, foreign }))
        }
    }
}

impl Resolved<'_> {
    /// Why it has no model.
    pub fn obstacle(&self) -> Option<String> {
        match self {
            Self::Served(_) => None,
            Self::Frozen(why) => Some(why.to_string()),
            Self::Absent(Unserved::UnknownNetwork(why)) => Some(why.to_string()),
            Self::Absent(Unserved::NotFound) => Some("there is no such Service".into()),
            Self::Absent(Unserved::NoClusterIp) => Some("it has no cluster IP".into()),
            Self::Absent(Unserved::OtherProxy) => Some("it is another proxy's".into()),
        }
    }

    pub fn warnings(&self) -> &[Warning] {
        match self {
            Self::Absent(Unserved::UnknownNetwork(warning)) => std::slice::from_ref(warning),
            Self::Absent(_) | Self::Frozen(_) => &[],
            Self::Served(model) => &model.warnings,
        }
    }
}

impl<'a> Model<'a> {
    fn of(claimant: Claimant<'a>) -> Self {
        let Claimant { name, service, state, settings, .. } = claimant;
        let endpoints = Endpoints::new(name, service, state, settings.gates);
        let sources = Family::BOTH.map(|family| allowed_sources(service, family));
        let network = state.networks.known(name);
        let is_forwarded = service.is_exposed() || network.is_some();
        let (mut warnings, mut by_port) = (Vec::new(), BTreeMap::new());
        let rivals = affinity::local_rivals(name, service, state);
        let serve = |frontend: Frontend<'a>| {
            let Frontend { kind, family, service_port: port, .. } = frontend;
            let candidates = (by_port.entry((&port.name, port.protocol, family)))
                .or_insert_with(|| Box::new(endpoints.candidates(port, family)));
            let [inside, outside] = candidates.traffic(service, kind, is_forwarded);
            let cluster_ip = service.cluster_ips.iter().find(|&&address| family.has(address))?;
            Some(ServedFrontend {
                frontend,
                inside,
                outside,
                allowed_sources: sources[family as usize]
                    .clone()
                    .filter(|_| kind == FrontendKind::IngressIp),
                owns_address: claimant.owns_address(&frontend),
                avoids_router_affinity: (rivals.iter())
                    .any(|rival| affinity::shares_address(&frontend, rival, state)),
                cluster_ip: SocketAddr::new(*cluster_ip, port.port),
            })
        };
        let frontends = claimant.granted(&mut warnings).into_iter().filter_map(serve).collect();
        warnings.extend(by_port.values().find_map(|candidates| match candidates.fallback() {
            Rule::HintsIncomplete(_) => Some(Warning::HintsIncomplete),
            Rule::HintsOff => Some(Warning::HintsOff),
            _ => None,
        }));
        let affinity = service.affinity.map(|seconds| seconds.min(LONGEST_AFFINITY));
        let lacks_node_port = service.ports.iter().any(|it| it.node_port.is_none());
        let masquerades = |node: &Node| {
            node.gateway_mode() == Some(GatewayMode::Local) && (lacks_node_port || !node.has_own_nb)
        };
        let loses_source = network.is_some()
            && service.keeps_client_address()
            && state.nodes.iter().any(|(_, node)| masquerades(node));
        warnings.extend(loses_source.then_some(Warning::SourceNotKept));
        let only_on_switches =
            (settings.cluster_ips_on_switches && network.is_none() && !service.is_exposed())
                .then(|| host_route(name, state));
        let mut model = Self {
            name,
            network,
            frontends,
            affinity,
            only_on_switches,
            warnings,
            service,
            endpoints,
        };
        model.warn(settings);
        model
    }

    /// Whether its cluster IPs lead pods only to their own node's endpoints.
    pub fn is_internally_local(&self) -> bool {
        let first = self.frontends.first().filter(|it| it.frontend.kind == FrontendKind::ClusterIp);
        first.is_some_and(|cluster_ip| cluster_ip.inside.choice.is_local)
    }

    /// Its `healthCheckNodePort`, with the ready endpoints on a node.
    pub fn health_check(&self, node: &str) -> Option<(u16, usize)> {
        Some((self.service.health_check_node_port?, self.endpoints.ready_on(self.service, node)))
    }

    pub fn restricted(&self) -> impl Iterator<Item = Restricted<'a>> {
        self.frontends.iter().filter_map(|it| Some((it.frontend, it.allowed_sources.clone()?)))
    }

    pub fn off_network(&self) -> impl Iterator<Item = IpAddr> {
        self.endpoints.off_network()
    }

    /// The endpoints that a frontend's selection does not have, each with the reason.
    pub fn left_out(&self, frontend: &Frontend, selection: &Selection) -> Vec<(String, Omission)> {
        let Frontend { service_port, family, .. } = *frontend;
        let candidates =
            self.endpoints.candidates(service_port, family).left_out(selection).into_iter();
        let others = self.endpoints.unmatched(service_port, family).into_iter();
        (candidates.map(|(socket, why)| (socket.to_string(), why)))
            .chain(others.map(|(address, why)| (address.to_string(), why)))
            .collect()
    }

    /// Adds what is ignored to the warnings, and bounds them.
    fn warn(&mut self, settings: &Settings) {
        let Self { service, frontends, warnings, .. } = self;
        let strangers =
            service.exposed_addresses().filter(|&it| !service.has_family(Family::of(it)));
        warnings.extend(strangers.map(Warning::WrongFamily));
        let ranges = &service.source_ranges;
        warnings.extend(ranges.invalid.iter().cloned().map(Warning::InvalidSourceRange));
        let is_closed =
            |it: &&ServedFrontend| it.allowed_sources.as_ref().is_some_and(|it| it.is_empty());
        let closed = frontends.iter().find(is_closed).filter(|_| !ranges.valid.is_empty());
        warnings.extend(closed.map(|it| Warning::ClosedFamily(it.frontend.family)));
        warnings.extend(
            service.affinity.filter(|&it| it > LONGEST_AFFINITY).map(Warning::AffinityClamped),
        );
        warnings.extend(
            service.follows_ejections.is_none().then_some(Warning::InvalidEjectionAnnotation),
        );
        let hazard = hazard(self.name, service);
        if settings.services == Served::Labelled {
            warnings.extend(hazard.map(Warning::UnsafeHandOver));
        }
        if let Some(more @ 1..) = warnings.len().checked_sub(MOST_WARNINGS) {
            warnings.splice(MOST_WARNINGS.., [Warning::More(more)]);
        }
    }
}

fn host_route(service: &Name, state: &State) -> HostRoute {
    let is_pod = |endpoint: &Endpoint| {
        let node = endpoint.node.as_ref().and_then(|it| state.node(it));
        node.is_some_and(|node| node.pod_subnets.iter().any(|it| it.contains(&endpoint.address)))
    };
    let mut endpoints = state.slices_of(service).flat_map(|slice| &slice.endpoints);
    if endpoints.all(is_pod) { HostRoute::ViaSwitch } else { HostRoute::Direct }
}

#[cfg(test)]
mod tests;
