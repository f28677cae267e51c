//! Settles conflicting claims, so that one Service serves each address, port and protocol.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::chain;

use super::Warning;
use crate::base::Name;
use crate::base::settings::Settings;
use crate::k8s::{Claim, Frontend, FrontendKind, Port, Service, State};
use crate::topology::ForeignVips;

/// One Service's claims, with all that they compete against.
#[derive(Clone, Copy)]
pub struct Claimant<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    pub state: &'a State,
    pub settings: &'a Settings,
    pub foreign: &'a ForeignVips,
}

impl<'a> Claimant<'a> {
    /// The frontends that it gets. Why it does not get the others goes to `warnings`.
    pub fn granted(self, warnings: &mut Vec<Warning>) -> Vec<Frontend<'a>> {
        let mut refused = BTreeSet::new();
        for &address in &self.service.external_ips {
            if let Some(why) = self.prohibition(address).filter(|_| refused.insert(address)) {
                warnings.push(Warning::ExternalIpRefused { address, why });
            }
        }
        let (mut granted, mut ports) = (Vec::new(), BTreeSet::new());
        for frontend in self.service.frontends() {
            let is_refused = frontend.kind == FrontendKind::ExternalIp
                && frontend.address.is_some_and(|address| refused.contains(&address));
            let is_proxied = frontend.ingress.is_some_and(|ingress| ingress.proxied);
            if is_refused || is_proxied || self.overlapping(&frontend).any(|it| ports.contains(&it))
            {
                continue;
            }
            match self.winner(&frontend) {
                Some(winner) => {
                    warnings.push(Warning::Conflict { frontend: frontend.to_string(), winner })
                }
                None => {
                    ports.insert(frontend.claimed_port());
                    granted.push(frontend);
                }
            }
        }
        granted
    }

    /// Whether the address was allocated for this Service, and nothing else uses it.
    pub fn owns_address(self, frontend: &Frontend) -> bool {
        let is_allocated = frontend.kind == FrontendKind::ClusterIp
            || (frontend.kind == FrontendKind::IngressIp && self.service.is_assigned());
        frontend.address.filter(|_| is_allocated).is_some_and(|address| {
            self.state.services_at(address).all(|user| user == self.name)
                && self.state.node_at(address).is_none()
                && !self.foreign.has_other_owner(address)
        })
    }

    /// Tenants write external IPs, so one may not cover what belongs to the cluster.
    fn prohibition(self, address: IpAddr) -> Option<String> {
        if !self.settings.allows_external_ip(address) {
            return Some("it is outside --allowed-external-ips".into());
        }
        if let Some(holder) = self.state.with_cluster_ip(address).first() {
            return Some(format!("it is the cluster IP of {holder}"));
        }
        let own = self
            .state
            .networks
            .known(self.name)
            .into_iter()
            .flat_map(|it| it.subnets.iter().copied());
        let subnet = chain(self.state.pod_subnets(self.settings), own)
            .find(|subnet| subnet.contains(&address));
        subnet.map(|subnet| format!("it is in the pod subnet {subnet}"))
    }

    /// The ports that serve the same packets: its own, and on a node's address the NodePort.
    fn overlapping(self, frontend: &Frontend) -> impl Iterator<Item = Port> {
        let port = frontend.claimed_port();
        let is_on_node = port.address.is_some_and(|it| self.state.node_at(it).is_some());
        chain([port], is_on_node.then_some(Port { address: None, ..port }))
    }

    /// Who has this frontend, if it is someone else.
    fn winner(self, frontend: &Frontend) -> Option<String> {
        let is_external = frontend.kind == FrontendKind::ExternalIp;
        let own = Claim::new(self.name, self.service, frontend);
        let others = self.overlapping(frontend).flat_map(|port| self.state.claims.best(port));
        // Another proxy will not give way, so an external IP must.
        let better = others.filter(|(proxy, claim)| {
            claim.service != *self.name
                && (**claim < own || (is_external && !proxy.is_agent(self.settings.services)))
        });
        let better = better.map(|(_, claim)| claim.clone());
        if let Some(best) =
            chain(better, self.cluster_ip_claims(frontend).filter(|it| *it < own)).min()
        {
            return Some(format!("the {} of Service {}", best.kind, best.service));
        }
        let destination = frontend.destinations(&[]).next().filter(|_| is_external)?;
        Some(format!("the load balancer {:?} of another owner", self.foreign.row_at(destination)?))
    }

    /// The claims of other Services whose cluster IP this frontend is on.
    fn cluster_ip_claims(self, frontend: &Frontend) -> impl Iterator<Item = Claim> {
        let holders = frontend.address.map_or(&[][..], |it| self.state.with_cluster_ip(it));
        holders.iter().filter(move |&holder| holder != self.name).filter_map(move |holder| {
            let service = self.state.services.get(holder)?;
            let mut theirs = service.frontends_at(FrontendKind::ClusterIp, frontend.address?, None);
            let same = theirs.find(|it| it.claimed_port() == frontend.claimed_port())?;
            Some(Claim::new(holder, service, &same))
        })
    }
}

#[cfg(test)]
mod tests;
