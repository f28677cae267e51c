//! Settles conflicting claims, so that one Service serves each address, port and protocol.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::chain;

use super::Warning;
use super::port_ranges::{self, GrantedRanges, Rivals};
use crate::cluster::{Claim, Completeness, Frontend, FrontendKind, Port, Service, State};
use crate::settings::Settings;
use crate::topology::ForeignVips;
use crate::util::Name;

/// One Service's claims, with all that they compete against.
#[derive(Clone, Copy)]
pub struct Claimant<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    pub state: &'a State,
    pub settings: &'a Settings,
    pub foreign: &'a ForeignVips,
}

/// Whether anything but this Service uses the address: another Service, a node, or another owner's load balancer.
pub fn is_shared(address: IpAddr, service: &Name, state: &State, foreign: &ForeignVips) -> bool {
    state.services_at(address).any(|user| user != service)
        || state.node_at(address).is_some()
        || foreign.has_other_owner(address)
}

impl<'a> Claimant<'a> {
    /// The frontends that the Service gets. The reasons why it does not get the others go to `warnings`.
    pub fn granted(self, warnings: &mut Vec<Warning>) -> Vec<Frontend<'a>> {
        let mut refused = BTreeSet::new();
        for &address in &self.service.external_ips {
            if let Some(why) = self.prohibition(address)
                && refused.insert(address)
            {
                warnings.push(Warning::ExternalIpRefused { address, why });
            }
        }
        let mut granted = Vec::new();
        let mut granted_ports = BTreeSet::new();
        for frontend in self.service.frontends() {
            let is_refused = frontend.kind.is_chosen_by_tenant()
                && frontend.address.is_some_and(|address| refused.contains(&address));
            let is_proxied = frontend.ingress.is_some_and(|ingress| ingress.proxied);
            if is_refused || is_proxied {
                continue;
            }
            let is_duplicate =
                self.overlapping(&frontend).any(|port| granted_ports.contains(&port));
            if is_duplicate {
                continue;
            }
            match self.winner(&frontend) {
                Some(winner) => {
                    warnings.push(Warning::Conflict { frontend: frontend.to_string(), winner })
                }
                None => {
                    granted_ports.insert(frontend.claimed_port());
                    granted.push(frontend);
                }
            }
        }
        granted
    }

    /// A frontend for each address at which the Service gets port ranges, with those ranges.
    pub fn granted_ranges(self, warnings: &mut Vec<Warning>) -> Vec<(Frontend<'a>, GrantedRanges)> {
        let Self { name, service, state, .. } = self;
        let Some(first) = service.controls().port_ranges.iter().next() else { return Vec::new() };
        let mut granted = Vec::new();
        for (kind, address) in port_ranges::asked_at(service) {
            // `granted` has warned of a prohibited address.
            if kind.is_chosen_by_tenant() && self.prohibition(address).is_some() {
                continue;
            }
            if let Some(why) = self.rivals().refusal(name, service, kind, address) {
                warnings.push(Warning::RangesRefused { address, why });
                continue;
            }
            let mut sharers = state.exposed_at(address).iter().filter(|&sharer| sharer != name);
            if service.is_externally_local()
                && let Some(sharer) = sharers.find(|sharer| state.is_egress_name(sharer))
            {
                warnings.push(Warning::RangesMasqueraded { address, sharer: sharer.clone() });
            }
            let ranges = self.rivals().granted(name, service, address);
            if !ranges.served.is_empty() {
                granted.push((Frontend::for_ranges(kind, address, first.protocol), ranges));
            }
        }
        granted
    }

    fn rivals(self) -> Rivals<'a> {
        Rivals { state: self.state, settings: self.settings, foreign: self.foreign }
    }

    /// Whether the address was allocated for this Service, and nothing else uses its other ports.
    pub fn owns_address(self, frontend: &Frontend) -> bool {
        let is_allocated = match frontend.kind {
            FrontendKind::ClusterIp => true,
            FrontendKind::IngressIp => self.service.is_assigned(),
            FrontendKind::NodePort | FrontendKind::ExternalIp => false,
        };
        let Some(address) = frontend.address else { return false };
        is_allocated
            && !self.service.has_port_ranges()
            && !is_shared(address, self.name, self.state, self.foreign)
    }

    /// Why an external IP is not allowed. Tenants write those, so one may not cover what belongs to the cluster.
    fn prohibition(self, address: IpAddr) -> Option<String> {
        if !self.settings.allows_external_ip(address) {
            return Some("it is outside --allowed-external-ips".into());
        }
        if let Some(holder) = self.state.with_cluster_ip(address).first() {
            return Some(format!("it is the cluster IP of {holder}"));
        }
        let network = self.state.networks.known(self.name);
        let network_subnets =
            network.into_iter().flat_map(|network| network.subnets.iter().copied());
        let mut pod_subnets = chain(self.state.pod_subnets(self.settings), network_subnets);
        let subnet = pod_subnets.find(|subnet| subnet.contains(&address))?;
        Some(format!("it is in the pod subnet {subnet}"))
    }

    /// The ports that serve the same packets: the frontend's own, and on a node's address the NodePort.
    fn overlapping(self, frontend: &Frontend) -> impl Iterator<Item = Port> {
        let port = frontend.claimed_port();
        let is_on_node = port.address.is_some_and(|address| self.state.node_at(address).is_some());
        let node_port = if is_on_node { Some(Port { address: None, ..port }) } else { None };
        chain([port], node_port)
    }

    /// Describes the Service or the foreign row that gets this frontend instead. The least claim wins.
    fn winner(self, frontend: &Frontend) -> Option<String> {
        let is_external = frontend.kind.is_chosen_by_tenant();
        let own = Claim::new(self.name, self.service, frontend);
        let others = self.overlapping(frontend).flat_map(|port| self.state.claims.best(port));
        // Another proxy will not give way, so an external IP must.
        let better = others.filter(|(proxy, claim)| {
            claim.service != *self.name
                && (**claim < own || (is_external && !proxy.is_agent(self.settings.services)))
        });
        let better = better.map(|(_, claim)| claim.clone());
        let better_cluster_ips = self.cluster_ip_claims(frontend).filter(|claim| *claim < own);
        if let Some(best) = chain(better, better_cluster_ips).min() {
            return Some(format!("the {} of Service {}", best.kind, best.service));
        }
        if let Some(holder) = self.rivals().covering(self.name, self.service, frontend) {
            return Some(format!("the port ranges of Service {holder}"));
        }
        let destination = frontend.destinations(&[]).next()?;
        // No API server has kept the Services of two runs of `apply` from having one address.
        if self.state.completeness == Completeness::Partial
            && let Some(row) = self.foreign.of_unknown_service(destination)
        {
            return Some(format!("the load balancer {row:?} of a Service that is not given"));
        }
        if !is_external {
            return None;
        }
        let row = self.foreign.row_at(destination)?;
        Some(format!("the load balancer {row:?} of another owner"))
    }

    /// The claims of other Services whose cluster IP this frontend is on.
    fn cluster_ip_claims(self, frontend: &Frontend) -> impl Iterator<Item = Claim> {
        let holders: &[Name] = match frontend.address {
            Some(address) => self.state.with_cluster_ip(address),
            None => &[],
        };
        holders.iter().filter(move |&holder| holder != self.name).filter_map(move |holder| {
            let service = self.state.services.get(holder)?;
            let mut theirs = service.frontends_at(FrontendKind::ClusterIp, frontend.address?, None);
            let same = theirs.find(|other| other.claimed_port() == frontend.claimed_port())?;
            Some(Claim::new(holder, service, &same))
        })
    }
}

#[cfg(test)]
mod tests;
