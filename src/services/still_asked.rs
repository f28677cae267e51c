//! What a frozen Service still asks for. It keeps only that, since Kubernetes and the pools may give the rest to
//! others: an address or a port to another Service, and a backend's address to another pod.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::rc::Rc;

use ipnet::IpNet;

use super::claims::Claimant;
use super::port_ranges::GrantedRanges;
use super::resolve::Inputs;
use super::source_ranges::allowed_sources;
use crate::cluster::{Service, State};
use crate::ovnkube::is_masquerade_address;
use crate::util::Name;
use crate::util::net::{Destination, Family, Protocol};
use crate::util::ports::ANY_PORT;

pub struct StillAsked<'a> {
    name: &'a Name,
    service: &'a Service,
    state: &'a State,
    addresses: HashSet<IpAddr>,
    ports: HashSet<(Protocol, u16)>,
    node_ports: HashSet<(Protocol, u16)>,
    /// The addresses of the endpoints, or `None` if some cannot be known.
    endpoints: Option<HashSet<IpAddr>>,
    /// This is `None` while the Service, or a sharer of its addresses, is not wholly known.
    pub restrictions: Option<Restrictions>,
}

/// The clients and the port ranges that a frozen Service's frontends admit.
pub struct Restrictions {
    ingress_ips: HashSet<IpAddr>,
    ports: HashSet<(Protocol, u16)>,
    sources: [Option<Rc<[IpNet]>>; 2],
    pub ranges: BTreeMap<IpAddr, GrantedRanges>,
}

impl<'a> StillAsked<'a> {
    /// Returns `None` if the Service itself is malformed, since what it asks for is unknown then.
    pub fn new(name: &'a Name, inputs: Inputs<'a>) -> Option<Self> {
        let Inputs { state, settings, foreign } = inputs;
        let service = state.services.get(name)?;
        let addresses = service.exposed_addresses().chain(service.cluster_ips.iter().copied());
        let node_ports =
            service.ports.iter().filter_map(|port| Some((port.protocol, port.node_port?)));
        let is_known = !state.awaits_network_of(name)
            && !state.awaits_unlabelled(name)
            && !state.in_unreadable_input.contains(name);
        let claimant = Claimant { name, service, state, settings, foreign };
        Some(Self {
            name,
            service,
            state,
            addresses: addresses.collect(),
            ports: ports_of(service),
            node_ports: node_ports.collect(),
            endpoints: if is_known { endpoint_addresses(name, state) } else { None },
            restrictions: if is_known { Some(Restrictions::new(claimant)) } else { None },
        })
    }

    pub fn address(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
    }

    pub fn port_ranges_at(&self, address: IpAddr) -> bool {
        match &self.restrictions {
            Some(restrictions) => restrictions.ranges.contains_key(&address),
            None => self.address(address) && self.service.has_port_ranges(),
        }
    }

    /// Whether the Service still asks for this frontend. An `address` of `None` stands for the nodes' addresses.
    pub fn frontend(&self, address: Option<IpAddr>, protocol: Protocol, port: u16) -> bool {
        let is_node_port = self.node_ports.contains(&(protocol, port));
        let Some(address) = address else { return is_node_port };
        if port == ANY_PORT {
            return self.port_ranges_at(address);
        }
        let is_listed = self.address(address);
        // A node that is not known may have any address that the Service does not list.
        let may_be_on_node = self.state.node_at(address).is_some() || !is_listed;
        (may_be_on_node && is_node_port) || (is_listed && self.ports.contains(&(protocol, port)))
    }

    /// Whether traffic may still be sent to this address. An endpoint that is only unready stays, because a frozen
    /// Service would not get it back.
    pub fn backend(&self, address: IpAddr, masquerade_subnets: &[IpNet]) -> bool {
        let Some(endpoints) = &self.endpoints else { return true };
        endpoints.contains(&address)
            || self.service.cluster_ips.contains(&address)
            || is_masquerade_address(masquerade_subnets, address)
    }

    /// The nodes that have endpoints, or `None` if some cannot be known.
    pub fn endpoint_nodes(&self) -> Option<HashSet<&'a str>> {
        self.endpoints.as_ref()?;
        let endpoints = self.state.slices_of(self.name).flat_map(|slice| &slice.endpoints);
        Some(endpoints.filter_map(|endpoint| endpoint.node.as_deref()).collect())
    }

    pub fn health_check_node_port(&self) -> Option<u16> {
        self.service.health_check_node_port
    }
}

impl Restrictions {
    fn new(claimant: Claimant) -> Self {
        let service = claimant.service;
        let mut ranges = BTreeMap::new();
        // The ranges cost the addresses times the ports, so past that limit they are given up.
        if service.frontend_count() <= Service::MAX_FRONTENDS {
            for (frontend, granted) in claimant.granted_ranges(&mut Vec::new()) {
                ranges.extend(frontend.address.map(|address| (address, granted)));
            }
        }
        Self {
            ingress_ips: service.ingress_ips().collect(),
            ports: ports_of(service),
            sources: Family::BOTH.map(|family| allowed_sources(service, family)),
            ranges,
        }
    }

    /// The only clients that may use the port ranges at an address, or `None` if all may.
    pub fn sources_at(&self, address: IpAddr) -> Option<&Rc<[IpNet]>> {
        if !self.ingress_ips.contains(&address) {
            return None;
        }
        self.sources[Family::of(address) as usize].as_ref()
    }

    /// The only clients that may use a frontend, or `None` if all may.
    pub fn sources_for(
        &self,
        Destination { socket, protocol }: Destination,
    ) -> Option<&Rc<[IpNet]>> {
        // An ingress IP may be a node's address, whose NodePorts have no source ranges.
        if socket.port() != ANY_PORT && !self.ports.contains(&(protocol, socket.port())) {
            return None;
        }
        self.sources_at(socket.ip())
    }
}

fn ports_of(service: &Service) -> HashSet<(Protocol, u16)> {
    service.ports.iter().map(|port| (port.protocol, port.port)).collect()
}

/// Returns `None` if a slice is malformed.
fn endpoint_addresses(name: &Name, state: &State) -> Option<HashSet<IpAddr>> {
    let mut slices = state.backing_services(name).flat_map(|backing| state.slice_objects(backing));
    if slices.any(|slice| slice.value.is_err()) {
        return None;
    }
    let endpoints = state.slices_of(name).flat_map(|slice| &slice.endpoints);
    Some(endpoints.map(|endpoint| endpoint.address).collect())
}
