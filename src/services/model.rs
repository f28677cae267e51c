//! A Service with every rule of Kubernetes applied.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use ipnet::IpNet;
use itertools::chain;

use super::affinity;
use super::api::Share;
use super::backend::Backend;
use super::backends::{Omission, Rule, Selection, Traffic};
use super::claims::Claimant;
use super::direct::{self, Load};
use super::endpoints::Endpoints;
use super::hand_over::hazard;
use super::port_ranges::GrantedRanges;
use super::slots::{self, HashOf};
use super::source_ranges::{MAX_SOURCE_RANGES, Restricted, allowed_sources};
use super::warning::{MAX_AFFINITY, Warning};
use crate::cluster::{Condition, Endpoint, Frontend, FrontendKind, Service, State, TrafficPolicy};
use crate::ovnkube::Network;
use crate::settings::{Served, Settings};
use crate::util::Name;
use crate::util::net::{Destination, Family};
use crate::util::ports::PortRanges;
use crate::util::text::some_of;

/// Kubernetes' longest affinity, which ovnkube takes to mean "for ever" (`getSessionAffinityTimeOut`).
const AFFINITY_FOR_EVER: u32 = 86_400;
const MAX_NODES_NAMED: usize = 5;

pub struct Model<'a> {
    pub name: &'a Name,
    /// The Service's user-defined network, or `None` on the default network.
    pub network: Option<&'a Network>,
    pub frontends: Vec<ServedFrontend<'a>>,
    /// The timeout of `ClientIP` affinity, in seconds.
    pub affinity: Option<u32>,
    /// What picks the backend, if every node must pick the same one with no state.
    pub consistent_hash: Option<HashOf>,
    /// Whether the Service has shares, or a slice with a weight.
    pub is_weighted: bool,
    /// Whether the choice of a backend depends on the client, and a host can reach every backend by itself.
    pub(super) host_may_pick: bool,
    /// How hosts reach the Service if gateway routers have no rows for it, and otherwise `None`.
    pub only_on_switches: Option<HostRoute>,
    pub warnings: Vec<Warning>,
    pub(super) service: &'a Service,
    endpoints: Endpoints<'a>,
}

/// How a host reaches a Service that is only on switches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum HostRoute {
    ViaSwitch,
    /// The host translates by itself, since the switch may send a packet back to it for an endpoint that is no pod.
    Direct,
}

#[derive(Debug)]
pub struct ServedFrontend<'a> {
    pub frontend: Frontend<'a>,
    /// The ports of a frontend that [is for ranges](Frontend::is_for_ranges).
    pub ranges: Option<Box<GrantedRanges>>,
    /// What a node's pods get, and the node itself.
    pub inside: Traffic<'a>,
    /// What the clients from outside the node get.
    pub outside: Traffic<'a>,
    /// What those clients get instead on a node where `outside` has no backend.
    pub fallback: Option<Traffic<'a>>,
    /// The nodes among which direct server return divides the outside clients, if the frontend has that.
    pub direct: Option<Rc<[Load]>>,
    /// Whether the Service is idled and this port has no backend, so that a new connection waits and wakes it.
    pub wakes: bool,
    /// The only clients that may use the frontend, or `None` if all may.
    pub allowed_sources: Option<Rc<[IpNet]>>,
    /// Whether the other ports of the frontend's address are the Service's too.
    pub owns_address: bool,
    /// Whether gateway routers must have no affinity for this frontend, for the sake of a `Local` Service (see
    /// `affinity.rs`). Hosts then send its outside clients to the cluster IP, whose affinity holds them.
    pub avoids_router_affinity: bool,
    /// The same port on the Service's cluster IP.
    pub cluster_ip: SocketAddr,
}

impl ServedFrontend<'_> {
    /// Whether the frontend's load balancer alone would serve clients or ports that it must not.
    pub fn needs_acls(&self) -> bool {
        self.allowed_sources.is_some()
            || self.ranges.as_ref().is_some_and(|ranges| ranges.leaves_ports_closed())
    }
}

impl<'a> Model<'a> {
    pub(super) fn new(claimant: Claimant<'a>) -> Self {
        let Claimant { name, service, state, settings, .. } = claimant;
        let endpoints = Endpoints::new(name, service, state, settings.gates);
        let sources = Family::BOTH.map(|family| allowed_sources(service, family));
        let network = state.networks.known(name);
        let is_forwarded = service.is_exposed() || network.is_some();
        let rivals = affinity::local_rivals(name, service, state);

        let mut warnings = Vec::new();
        let mut frontends = Vec::new();
        // The frontends of one port and family share their candidates, so each backend set is chosen once.
        let mut candidates_by_port = BTreeMap::new();
        let single_ports =
            claimant.granted(&mut warnings).into_iter().map(|frontend| (frontend, None));
        let ranges = claimant
            .granted_ranges(&mut warnings)
            .into_iter()
            .map(|(frontend, ranges)| (frontend, Some(Box::new(ranges))));
        for (frontend, ranges) in chain(single_ports, ranges) {
            let Frontend { kind, family, service_port: port, .. } = frontend;
            let candidates = candidates_by_port
                .entry((&port.name, port.protocol, port.port, family))
                .or_insert_with(|| Box::new(endpoints.candidates(port, family)));
            let is_direct = has_direct_return(&frontend, claimant, &mut warnings);
            let [inside, outside] = candidates.traffic(service, kind, is_forwarded, is_direct);
            let cluster_ip = service.cluster_ips.iter().find(|&&address| family.has(address));
            let Some(&cluster_ip) = cluster_ip else { continue };
            let allowed_sources = match kind {
                FrontendKind::IngressIp => sources[family as usize].clone(),
                FrontendKind::ClusterIp | FrontendKind::NodePort | FrontendKind::ExternalIp => None,
            };
            let avoids_router_affinity =
                rivals.iter().any(|rival| affinity::shares_address(&frontend, rival, state));
            frontends.push(ServedFrontend {
                frontend,
                ranges,
                fallback: candidates.local_fallback(service, &outside),
                direct: if is_direct { Some(candidates.loads(state)) } else { None },
                wakes: candidates.wakes,
                inside,
                outside,
                allowed_sources,
                owns_address: claimant.owns_address(&frontend),
                avoids_router_affinity,
                cluster_ip: SocketAddr::new(cluster_ip, port.port),
            });
        }
        let ignored_hints =
            candidates_by_port.values().find_map(|candidates| match candidates.fallback() {
                Rule::HintsIncomplete(_) => Some(Warning::HintsIncomplete),
                // This gate leaves the choice to the Service's annotation.
                Rule::HintsOff if settings.gates.topology_aware_hints => {
                    Some(Warning::HintsNotAskedFor)
                }
                Rule::HintsOff => Some(Warning::HintsOff),
                _ => None,
            });
        if let Some(warning) = ignored_hints {
            warnings.push(warning);
        }

        let affinity = service.affinity.map(|seconds| seconds.min(MAX_AFFINITY));
        let is_only_on_switches =
            settings.cluster_ips_on_switches && network.is_none() && !service.is_exposed();
        let only_on_switches =
            if is_only_on_switches { Some(host_route(name, state)) } else { None };
        let consistent_hash = slots::consistent_hash(service);
        let is_weighted = slots::is_weighted(name, state);
        let depends_on_client = consistent_hash.is_some() || (affinity.is_some() && is_weighted);
        let host_may_pick =
            depends_on_client && network.is_none() && has_only_pods(name, state, settings);
        let mut model = Self {
            name,
            network,
            frontends,
            affinity,
            consistent_hash,
            is_weighted,
            host_may_pick,
            only_on_switches,
            warnings,
            service,
            endpoints,
        };
        model.warn(settings);
        model.warn_of_controls(state);
        model
    }

    /// Whether a client's address picks its backend, so that the choice outlasts OVN's longest timeout.
    pub fn hashes_clients(&self) -> bool {
        self.service.affinity.is_some_and(|seconds| seconds > MAX_AFFINITY)
    }

    /// The port ranges that the Service asks for.
    pub fn port_ranges(&self) -> &'a PortRanges {
        &self.service.controls().port_ranges
    }

    /// The timeout of the affinity that a datapath must remember. A consistent hash needs no memory.
    pub fn remembered_affinity(&self) -> Option<u32> {
        if self.consistent_hash.is_some() { None } else { self.affinity }
    }

    /// Whether the Service's cluster IPs lead pods only to their own node's endpoints.
    pub fn is_internally_local(&self) -> bool {
        self.service.internal_policy == TrafficPolicy::Local
    }

    /// The Service's `healthCheckNodePort`, and the addresses of its ready endpoints on a node.
    pub fn health_check(&self, node: &str) -> Option<(u16, BTreeSet<IpAddr>)> {
        let port = self.service.health_check_node_port?;
        Some((port, self.endpoints.ready_on(self.service, node)))
    }

    /// The single ports that have source ranges.
    pub fn restricted(&self) -> impl Iterator<Item = Restricted> {
        self.frontends.iter().filter(|served| served.ranges.is_none()).filter_map(|served| {
            let socket = served.frontend.socket()?;
            let destination = Destination { socket, protocol: served.frontend.protocol() };
            Some((destination, served.allowed_sources.clone()?))
        })
    }

    pub fn off_network(&self) -> impl Iterator<Item = IpAddr> {
        self.endpoints.off_network()
    }

    /// The backends of a frontend that are ready and pass any check, on whichever nodes they are used.
    pub fn ready_backends(&self, frontend: &Frontend) -> Vec<(Backend, &'a Endpoint)> {
        let candidates = self.endpoints.candidates(frontend.service_port, frontend.family).all;
        let ready = candidates
            .iter()
            .filter(|candidate| candidate.condition() == Condition::Ready && !candidate.is_ejected);
        ready.map(|candidate| (candidate.weighted.backend, candidate.endpoint)).collect()
    }

    /// A frontend's endpoints that fail their check, or whose node is ejected.
    pub fn dead_backends(&self, frontend: &Frontend) -> BTreeSet<Backend> {
        let candidates = self.endpoints.candidates(frontend.service_port, frontend.family).all;
        let dead =
            candidates.iter().filter(|candidate| candidate.is_failing || candidate.is_ejected);
        dead.map(|candidate| candidate.weighted.backend).collect()
    }

    /// The endpoints that a frontend's selection does not have, each with the reason.
    pub fn left_out(&self, frontend: &Frontend, selection: &Selection) -> Vec<(String, Omission)> {
        let Frontend { service_port, family, .. } = *frontend;
        let mut omissions = Vec::new();
        for (backend, why) in self.endpoints.candidates(service_port, family).left_out(selection) {
            omissions.push((backend.to_string(), why));
        }
        for (address, why) in self.endpoints.unmatched(service_port, family) {
            omissions.push((address.to_string(), why));
        }
        omissions
    }

    /// Adds a warning for each part of the Service that is ignored.
    fn warn(&mut self, settings: &Settings) {
        let Self { service, frontends, warnings, .. } = self;
        for address in service.exposed_addresses() {
            if !service.has_family(Family::of(address)) {
                warnings.push(Warning::WrongFamily(address));
            }
        }
        let ranges = &service.source_ranges;
        warnings.extend(ranges.invalid.iter().cloned().map(Warning::InvalidSourceRange));
        if ranges.valid.len() > MAX_SOURCE_RANGES {
            warnings.push(Warning::TooManySourceRanges(ranges.valid.len()));
        }
        let is_closed = |served: &&ServedFrontend| {
            served.allowed_sources.as_ref().is_some_and(|sources| sources.is_empty())
        };
        if !ranges.valid.is_empty()
            && let Some(closed) = frontends.iter().find(is_closed)
        {
            warnings.push(Warning::ClosedFamily(closed.frontend.family));
        }
        if let Some(seconds) = service.affinity
            && self.consistent_hash.is_none()
            && (MAX_AFFINITY + 1..AFFINITY_FOR_EVER).contains(&seconds)
        {
            warnings.push(Warning::AffinityClamped(seconds));
        }
        if service.follows_ejections.is_none() {
            warnings.push(Warning::InvalidEjectionAnnotation);
        }
        if service.is_always_programmed.is_none() {
            warnings.push(Warning::InvalidProgrammingAnnotation);
        }
        if settings.services == Served::Labelled
            && let Some(why) = hazard(self.name)
        {
            warnings.push(Warning::UnsafeHandOver(why));
        }
    }

    /// Adds a warning for each of the Service's traffic controls that is not followed as written.
    fn warn_of_controls(&mut self, state: &State) {
        let controls = self.service.controls();
        self.warnings.extend(controls.errors.iter().cloned().map(Warning::InvalidControl));
        self.warnings.extend(self.endpoints.invalid_weights());
        for Share { service, .. } in &controls.shares {
            let named = Name::new(&self.name.namespace, service);
            if let Some(why) = share_obstacle(self.service, &named, state) {
                self.warnings.push(Warning::ShareUnused { service: service.clone(), why });
            }
        }
        for family in Family::BOTH {
            let mut frontends =
                self.frontends.iter().filter(|served| served.frontend.family == family);
            let Some(loads) = frontends.find_map(|served| served.direct.as_ref()) else { continue };
            let off_link = direct::nodes_off_link(loads, family, state);
            let warning = Warning::OffLink(some_of(&off_link, MAX_NODES_NAMED));
            if !off_link.is_empty() && !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
        let selections =
            self.frontends.iter().flat_map(|served| served.inside.backend_set.selections());
        if self.consistent_hash.is_some() || self.is_weighted {
            let without_slot =
                selections.map(|selection| selection.without_slot()).max().unwrap_or(0);
            if without_slot > 0 {
                self.warnings.push(Warning::TooFewSlots(without_slot));
            }
        }
    }
}

/// Whether a frontend gets direct server return. If the Service asks for that in vain, the reason goes to `warnings`.
fn has_direct_return(frontend: &Frontend, claimant: Claimant, warnings: &mut Vec<Warning>) -> bool {
    let Claimant { name, service, state, .. } = claimant;
    let Some(address) = frontend.address else { return false };
    if !service.asks_for_direct_return() || frontend.kind.is_internal() {
        return false;
    }
    let Some(why) = direct::obstacle(address, name, service, state) else { return true };
    let warning = Warning::NoDirectReturn { address, why };
    if warnings.last() != Some(&warning) {
        warnings.push(warning);
    }
    false
}

/// Why the `named` Service could not serve its share, even if it had pods.
fn share_obstacle(giver: &Service, named: &Name, state: &State) -> Option<String> {
    let Some(object) = state.services.object(named) else {
        return Some("there is no such Service".into());
    };
    let service = object.value.as_ref().ok()?;
    if service.cluster_ips.is_empty() {
        return Some("that Service has no cluster IP".into());
    }
    let mut families = giver.cluster_ips.iter().map(|&address| Family::of(address));
    if let Some(family) = families.find(|&family| !service.has_family(family)) {
        return Some(format!("that Service lacks {family}"));
    }
    let numbers: HashSet<_> = service.ports.iter().map(|port| (port.protocol, port.port)).collect();
    let names: HashSet<_> = service.ports.iter().map(|port| (port.protocol, &port.name)).collect();
    let missing = giver.ports.iter().find(|port| {
        !numbers.contains(&(port.protocol, port.port))
            && !names.contains(&(port.protocol, &port.name))
    })?;
    Some(format!("that Service lacks port {}/{}", missing.port, missing.protocol))
}

fn host_route(service: &Name, state: &State) -> HostRoute {
    let mut endpoints = state.slices_of(service).flat_map(|slice| &slice.endpoints);
    let are_pods = endpoints.all(|endpoint| is_pod_of_its_node(endpoint, state));
    if are_pods { HostRoute::ViaSwitch } else { HostRoute::Direct }
}

/// Whether all endpoints of a Service are pods. A slice that was written by hand may not name their nodes.
fn has_only_pods(service: &Name, state: &State, settings: &Settings) -> bool {
    let mut endpoints = state.slices_of(service).flat_map(|slice| &slice.endpoints);
    endpoints.all(|endpoint| {
        is_pod_of_its_node(endpoint, state)
            || state.pod_subnets(settings).any(|subnet| subnet.contains(&endpoint.address))
    })
}

fn is_pod_of_its_node(endpoint: &Endpoint, state: &State) -> bool {
    let node = endpoint.node.as_ref().and_then(|name| state.node(name));
    node.is_some_and(|node| {
        node.pod_subnets.iter().any(|subnet| subnet.contains(&endpoint.address))
    })
}

#[cfg(test)]
mod tests;
