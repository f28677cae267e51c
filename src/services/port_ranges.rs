//! Decides which ports a Service gets through `ovn-nb-agent/ports`, at each of its addresses.
//!
//! In OVN the ranges of an address are one VIP without a port. It lies beneath the VIPs that have one, so sharers
//! keep their ports. But it also means that only one Service can have ranges at an address.

use std::net::IpAddr;

use itertools::{Itertools, chain};

use crate::cluster::{Frontend, FrontendKind, Proxy, Service, State};
use crate::settings::Settings;
use crate::topology::ForeignVips;
use crate::util::Name;
use crate::util::net::{Family, Protocol};
use crate::util::ports::{PortRange, PortRanges};

/// The ranges that a Service has got at one address.
#[derive(Debug, PartialEq)]
pub struct GrantedRanges {
    /// The ports that the ranges serve. A port that has a frontend of its own is not among them.
    pub served: PortRanges,
    /// Those, and every port that has a frontend of its own at the address. All others must stay closed.
    pub open: PortRanges,
    /// Whether an egress service leaves with the address, so that its replies come to these ports too.
    pub is_egress_source: bool,
}

impl GrantedRanges {
    pub fn leaves_ports_closed(&self) -> bool {
        self.open != PortRanges::all()
    }
}

/// All that ranges compete against.
#[derive(Clone, Copy)]
pub(super) struct Rivals<'a> {
    pub state: &'a State,
    pub settings: &'a Settings,
    pub foreign: &'a ForeignVips,
}

/// The addresses at which a Service asks for ranges, each once and with its best kind.
pub(super) fn asked_at(service: &Service) -> impl Iterator<Item = (FrontendKind, IpAddr)> {
    let cluster_ips = service.cluster_ips.iter().map(|&address| (FrontendKind::ClusterIp, address));
    let is_proxied = |address| {
        service.ingress.iter().any(|ingress| ingress.proxied && ingress.address == address)
    };
    let ingress_ips = service.ingress_ips().map(|address| (FrontendKind::IngressIp, address));
    let external_ips =
        service.external_ips.iter().map(|&address| (FrontendKind::ExternalIp, address));
    chain!(cluster_ips, ingress_ips, external_ips)
        .filter(move |&(_, address)| {
            service.has_family(Family::of(address)) && !is_proxied(address)
        })
        .unique_by(|&(_, address)| address)
}

impl<'a> Rivals<'a> {
    /// Why a Service gets no ranges at an address.
    pub fn refusal(
        self,
        name: &Name,
        service: &Service,
        kind: FrontendKind,
        address: IpAddr,
    ) -> Option<String> {
        let Self { state, settings, foreign } = self;
        if let Some(node) = state.node_at(address) {
            return Some(format!("it is the address of node {node}"));
        }
        if kind.is_internal() {
            return None;
        }
        if let Some(holder) = state.with_cluster_ip(address).first() {
            return Some(format!("it is the cluster IP of {holder}"));
        }
        if foreign.has_other_owner(address) {
            return Some("another owner's load balancer has it".into());
        }
        for (other_name, other) in self.others_at(name, address) {
            let is_older = (other.created, other_name) < (service.created, name);
            let has_as_ingress = other.ingress_ips().contains(&address);
            let is_served = other.is_served_by_agent(settings.services);
            // Tenants choose external IPs freely, so ranges there give way to anyone who has a better right.
            if kind.is_chosen_by_tenant() && (has_as_ingress || is_older || !is_served) {
                return Some(format!("it is an address of Service {other_name}"));
            }
            if has_as_ingress && is_older && is_served && other.has_port_ranges() {
                return Some(format!(
                    "Service {other_name} has ranges there, and an address can have only one Service's"
                ));
            }
        }
        None
    }

    /// The ranges of a Service at an address for which there is no [`Self::refusal`].
    pub fn granted(self, name: &Name, service: &Service, address: IpAddr) -> GrantedRanges {
        let asked = &service.controls().port_ranges;
        let mut single_ports: Vec<(Protocol, u16)> =
            service.ports.iter().map(|port| (port.protocol, port.port)).collect();
        let mut without_vip = Vec::new();
        for (_, other) in self.others_at(name, address) {
            let ingress = other.ingress.iter().find(|ingress| ingress.address == address);
            let kind =
                if ingress.is_some() { FrontendKind::IngressIp } else { FrontendKind::ExternalIp };
            // A port that is open and has no VIP of its own would lead to the backends of the ranges.
            let is_refused = kind.is_chosen_by_tenant()
                && other.proxy.is_agent(self.settings.services)
                && !self.settings.allows_external_ip(address);
            let has_vip = other.proxy != Proxy::Other && !is_refused;
            let ports = if has_vip { &mut single_ports } else { &mut without_vip };
            for frontend in other.frontends_at(kind, address, ingress) {
                if !self.gives_way(other, &frontend, asked) {
                    ports.push((frontend.protocol(), frontend.port));
                }
            }
        }
        let singles =
            single_ports.iter().map(|&(protocol, port)| PortRange::single(protocol, port));
        GrantedRanges {
            open: chain(asked.without(without_vip.clone()).iter(), singles).collect(),
            served: asked.without([single_ports, without_vip].concat()),
            is_egress_source: self
                .state
                .exposed_at(address)
                .iter()
                .any(|user| self.state.is_egress_name(user)),
        }
    }

    /// The other Service whose ranges take this frontend's port.
    pub fn covering(self, name: &Name, service: &Service, frontend: &Frontend) -> Option<&'a Name> {
        let address = frontend.address?;
        self.state.with_ranges_at(address).iter().find(|&holder_name| {
            let Some(holder) = self.state.services.get(holder_name) else { return false };
            let is_granted = |(kind, asked): (FrontendKind, IpAddr)| {
                asked == address && self.refusal(holder_name, holder, kind, address).is_none()
            };
            holder_name != name
                && holder.is_served_by_agent(self.settings.services)
                && self.gives_way(service, frontend, &holder.controls().port_ranges)
                && asked_at(holder).any(is_granted)
        })
    }

    /// Whether a frontend gives way to another Service's ranges at its address. A sharer keeps the ports that it
    /// has got, so that editing one Service never disturbs the other. Another proxy would not give way.
    fn gives_way(self, service: &Service, frontend: &Frontend, ranges: &PortRanges) -> bool {
        let Frontend { kind, port, ingress, .. } = *frontend;
        let is_new_to_address = match kind {
            FrontendKind::ExternalIp => true,
            FrontendKind::IngressIp => {
                ingress.is_some_and(|ingress| ingress.lacks_port(frontend.protocol(), port))
            }
            FrontendKind::ClusterIp | FrontendKind::NodePort => false,
        };
        is_new_to_address
            && service.proxy.is_agent(self.settings.services)
            && ranges.contains(frontend.protocol(), port)
    }

    fn others_at(
        self,
        name: &Name,
        address: IpAddr,
    ) -> impl Iterator<Item = (&'a Name, &'a Service)> {
        let others = self.state.exposed_at(address).iter().filter(move |&other| other != name);
        others.filter_map(move |other| Some((other, self.state.services.get(other)?)))
    }
}

#[cfg(test)]
mod tests {
    use crate::cluster::PROXY_LABEL;
    use crate::testing::*;
    use crate::util::net::Protocol;

    #[test]
    fn another_services_port_is_open_only_if_it_gets_a_vip() {
        let other = || service("other", "10.96.0.11").port(22).external("198.51.100.1");
        for (case, other, allowed_external_ips, is_open) in [
            ("served", other(), None, true),
            ("not allowed", other(), Some(Vec::new()), false),
            ("a third proxy's", other().label(PROXY_LABEL, "third"), None, false),
        ] {
            let ranged =
                web().ingress("198.51.100.1").annotate("ovn-nb-agent/ports", "udp/10000-20000");
            let mut cluster = Cluster::new(all![ranged, other]);
            cluster.settings.allowed_external_ips = allowed_external_ips;
            let model = cluster.model("web");
            let ranges = model.frontends.last().unwrap().ranges.as_ref().unwrap();
            assert_eq!(ranges.open.contains(Protocol::Tcp, 22), is_open, "{case}");
        }
    }
}
