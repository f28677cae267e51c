//! The addresses and ports that a Service asks for, and how its claims on them rank.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use itertools::{chain, iproduct};
use serde::Serialize;

use super::{Ingress, Service, ServicePort};
use crate::base::Name;
use crate::base::net::{Destination, Family, Protocol};

/// In the order in which conflicting claims rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    IngressIp,
    ExternalIp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frontend<'a> {
    pub kind: FrontendKind,
    pub family: Family,
    /// None for a NodePort, which is on every address of every node.
    pub address: Option<IpAddr>,
    pub port: u16,
    pub service_port: &'a ServicePort,
    /// The entry of the status that an ingress IP comes from.
    pub ingress: Option<&'a Ingress>,
}

/// What two Services cannot both have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Port {
    pub protocol: Protocol,
    pub number: u16,
    pub family: Family,
    /// None for a NodePort.
    pub address: Option<IpAddr>,
}

/// A Service's claim on a [`Port`]. The least wins.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub kind: FrontendKind,
    /// Of two sharers of an ingress IP, the one whose status accepts the port keeps it, so that
    /// editing one never disturbs the other.
    is_unaccepted: bool,
    created: i64,
    pub service: Name,
}

impl Claim {
    pub fn new(name: &Name, service: &Service, frontend: &Frontend) -> Self {
        let port = (frontend.protocol(), frontend.port);
        let status = frontend.ingress.and_then(|ingress| ingress.ports.get(&port));
        Self {
            kind: frontend.kind,
            is_unaccepted: status != Some(&true),
            created: service.created,
            service: name.clone(),
        }
    }

    /// Ranks above every real claim.
    pub(super) fn least() -> Self {
        let kind = FrontendKind::ClusterIp;
        Self { kind, is_unaccepted: false, created: i64::MIN, service: Name::default() }
    }
}

impl Frontend<'_> {
    pub fn protocol(&self) -> Protocol {
        self.service_port.protocol
    }

    pub fn socket(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address?, self.port))
    }

    pub fn claimed_port(&self) -> Port {
        let Self { family, address, port: number, .. } = *self;
        Port { protocol: self.protocol(), number, family, address }
    }

    /// Where it is reached on a node that serves NodePorts on these addresses.
    pub fn destinations(self, node_addresses: &[IpAddr]) -> impl Iterator<Item = Destination> {
        let (family, port, protocol) = (self.family, self.port, self.protocol());
        let on_nodes = if self.address.is_none() { node_addresses } else { &[] };
        let addresses =
            chain(self.address, on_nodes.iter().copied()).filter(move |&it| family.has(it));
        addresses
            .map(move |address| Destination { socket: SocketAddr::new(address, port), protocol })
    }
}

impl Service {
    /// The most addresses times ports that a Service may have. A NodePort counts once a family.
    /// So many fit the memory that the node's pod requests. The largest Services in use have RTP's
    /// usual 10,001 ports at four addresses.
    pub const MOST_FRONTENDS: usize = 41_000;

    /// At least as many as [`Self::frontends`] gives, without going through them.
    pub fn frontend_count(&self) -> usize {
        let node_ports = self.ports.iter().filter(|port| port.node_port.is_some()).count();
        let addresses = self.cluster_ips.len() + self.ingress.len() + self.external_ips.len();
        addresses * self.ports.len() + node_ports * self.cluster_ips.len()
    }

    /// What it asks for in the families that it has, best claims first. An `ipMode: Proxy` address
    /// is among them, since it is claimed though not served.
    pub fn frontends(&self) -> impl Iterator<Item = Frontend<'_>> {
        use FrontendKind::*;
        let node_ports =
            iproduct!(&self.cluster_ips, &self.ports).filter_map(|(&ip, service_port)| {
                let (family, port) = (Family::of(ip), service_port.node_port?);
                Some(Frontend {
                    kind: NodePort,
                    family,
                    address: None,
                    port,
                    service_port,
                    ingress: None,
                })
            });
        chain!(
            self.cluster_ips.iter().flat_map(|&ip| self.frontends_at(ClusterIp, ip, None)),
            node_ports,
            self.ingress.iter().flat_map(|it| self.frontends_at(IngressIp, it.address, Some(it))),
            self.external_ips.iter().flat_map(|&ip| self.frontends_at(ExternalIp, ip, None)),
        )
    }

    /// Each of its ports on one address, if it has that family.
    pub fn frontends_at<'a>(
        &'a self,
        kind: FrontendKind,
        address: IpAddr,
        ingress: Option<&'a Ingress>,
    ) -> impl Iterator<Item = Frontend<'a>> {
        let family = Family::of(address);
        let ports = if self.has_family(family) { &*self.ports } else { &[] };
        ports.iter().map(move |service_port| {
            let (address, port) = (Some(address), service_port.port);
            Frontend { kind, family, address, port, service_port, ingress }
        })
    }
}

impl fmt::Display for FrontendKind {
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
        let (Self { kind, family, port, .. }, protocol) = (self, self.protocol());
        match self.socket() {
            Some(socket) => write!(f, "{kind} {socket}/{protocol}"),
            None => write!(f, "{kind} {port}/{protocol} ({family})"),
        }
    }
}
