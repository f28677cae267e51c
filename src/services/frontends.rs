//! The addresses and ports on which a Service is served.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use super::{Subject, Warning, claims};
use crate::cluster::{Service, ServicePort, TrafficPolicy};
use crate::nbdb::Cache;
use crate::net::Family;

/// In the order in which rival claims rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    ClusterIp,
    NodePort,
    IngressIp,
    ExternalIp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frontend<'a> {
    pub kind: Kind,
    pub family: Family,
    /// None for a NodePort, which is on every address of every node.
    pub address: Option<IpAddr>,
    pub port: u16,
    pub service_port: &'a ServicePort,
}

impl Frontend<'_> {
    pub fn socket(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address?, self.port))
    }

    /// The Service's policy for this frontend, before any short-circuit.
    pub fn policy(&self, service: &Service) -> TrafficPolicy {
        match self.kind {
            Kind::ClusterIp => service.internal_policy,
            _ => service.external_policy,
        }
    }

    /// The only clients that may use it, or nothing if all may.
    pub fn allowed_sources(&self, service: &Service) -> Option<Vec<ipnet::IpNet>> {
        service.source_ranges.allowed(self.family).filter(|_| self.kind == Kind::IngressIp)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::ClusterIp => "cluster IP",
            Self::NodePort => "NodePort",
            Self::IngressIp => "ingress IP",
            Self::ExternalIp => "external IP",
        })
    }
}

impl fmt::Display for Frontend<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { kind, family, port, service_port: ServicePort { protocol, .. }, .. } = self;
        match self.socket() {
            Some(socket) => write!(f, "{kind} {socket}/{protocol}"),
            None => write!(f, "{kind} {port}/{protocol} ({family})"),
        }
    }
}

/// What a Service gets of what it asks for.
#[derive(Debug, Default)]
pub struct Frontends<'a> {
    pub granted: Vec<Frontend<'a>>,
    pub warnings: Vec<Warning>,
}

impl<'a> Frontends<'a> {
    /// With a `cache`, external IPs also give way to others' load balancers in NB.
    pub fn of(subject: Subject<'a>, cache: Option<&Cache>) -> Self {
        let mut frontends = Self::default();
        for frontend in requested(subject.service) {
            let same = |other: &Frontend| claims::overlap(other, &frontend, subject.state);
            if frontends.granted.iter().any(same) {
                continue;
            }
            match claims::objection(subject, &frontend, cache) {
                None => frontends.granted.push(frontend),
                Some(warning) if frontends.warnings.contains(&warning) => {}
                Some(warning) => frontends.warnings.push(warning),
            }
        }
        frontends
    }
}

/// The frontends that a Service asks for in the families that it has, best claims first.
fn requested(service: &Service) -> impl Iterator<Item = Frontend<'_>> {
    let ingress =
        service.ingress.iter().filter(|ingress| !ingress.proxied).map(|ingress| ingress.address);
    let on = |kind| move |address| at(service, kind, address);
    (service.cluster_ips.iter().copied().flat_map(on(Kind::ClusterIp)))
        .chain(node_ports(service))
        .chain(ingress.flat_map(on(Kind::IngressIp)))
        .chain(service.external_ips.iter().copied().flat_map(on(Kind::ExternalIp)))
}

/// Each port of the Service on one address, if it has that family.
pub(super) fn at(
    service: &Service,
    kind: Kind,
    address: IpAddr,
) -> impl Iterator<Item = Frontend<'_>> {
    let family = Family::of(address);
    let ports = service.ports.iter().filter(move |_| service.has_family(family));
    ports.map(move |service_port| Frontend {
        kind,
        family,
        address: Some(address),
        port: service_port.port,
        service_port,
    })
}

pub(super) fn node_ports(service: &Service) -> impl Iterator<Item = Frontend<'_>> {
    service.cluster_ips.iter().flat_map(|&cluster_ip| {
        service.ports.iter().filter_map(move |service_port| {
            let (family, port) = (Family::of(cluster_ip), service_port.node_port?);
            Some(Frontend { kind: Kind::NodePort, family, address: None, port, service_port })
        })
    })
}
