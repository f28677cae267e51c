//! The addresses and ports that a Service asks for, and how its claims on them rank.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use itertools::{chain, iproduct};
use serde::Serialize;

use super::{Ingress, Service, ServicePort};
use crate::util::net::{Destination, Family, Protocol};
use crate::util::ports::ANY_PORT;
use crate::util::{Name, Text};

/// Where a frontend's address comes from. The variants are in the order in which conflicting claims rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    IngressIp,
    ExternalIp,
}

// Match on a kind exhaustively, as these do, so that the compiler lists every place that a new kind must decide.
impl FrontendKind {
    /// Whether `internalTrafficPolicy` governs the frontend. Such an address is Kubernetes' own, and unique.
    pub fn is_internal(self) -> bool {
        match self {
            Self::ClusterIp => true,
            Self::NodePort | Self::IngressIp | Self::ExternalIp => false,
        }
    }

    /// Whether whoever can edit the Service chooses the address freely, with no allocator in between.
    pub fn is_chosen_by_tenant(self) -> bool {
        match self {
            Self::ExternalIp => true,
            Self::ClusterIp | Self::NodePort | Self::IngressIp => false,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frontend<'a> {
    pub kind: FrontendKind,
    pub family: Family,
    /// A NodePort has no address, because it is on every address of every node.
    pub address: Option<IpAddr>,
    /// The port is [`ANY_PORT`] for the one frontend that stands for all port ranges at an address.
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
    /// A NodePort has no address.
    pub address: Option<IpAddr>,
}

/// A Service's claim on a [`Port`]. The claim that sorts first wins, so the order of the fields matters.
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
        let accepted = frontend.ingress.and_then(|ingress| ingress.ports.get(&port));
        let is_accepted = accepted.copied().unwrap_or(false);
        Self {
            kind: frontend.kind,
            is_unaccepted: !is_accepted,
            created: service.created,
            service: name.clone(),
        }
    }

    /// A claim that sorts before every real one, to start a range with.
    pub(super) fn least() -> Self {
        let kind = FrontendKind::ClusterIp;
        Self { kind, is_unaccepted: false, created: i64::MIN, service: Name::default() }
    }
}

impl Frontend<'_> {
    /// The frontend for the port ranges at an address. `protocol` is the one whose ports OVN hashes.
    pub fn for_ranges(kind: FrontendKind, address: IpAddr, protocol: Protocol) -> Self {
        const fn any_port(protocol: Protocol) -> ServicePort {
            ServicePort { name: Text::const_new(""), protocol, port: ANY_PORT, node_port: None }
        }
        static TCP: ServicePort = any_port(Protocol::Tcp);
        static UDP: ServicePort = any_port(Protocol::Udp);
        static SCTP: ServicePort = any_port(Protocol::Sctp);
        let service_port = match protocol {
            Protocol::Tcp => &TCP,
            Protocol::Udp => &UDP,
            Protocol::Sctp => &SCTP,
        };
        let family = Family::of(address);
        Self { kind, family, address: Some(address), port: ANY_PORT, service_port, ingress: None }
    }

    pub fn is_for_ranges(&self) -> bool {
        self.port == ANY_PORT
    }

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

    /// Where the frontend is reached on a node that serves NodePorts on these addresses.
    pub fn destinations(self, node_addresses: &[IpAddr]) -> impl Iterator<Item = Destination> {
        let Self { family, port, .. } = self;
        let protocol = self.protocol();
        let on_nodes = if self.address.is_none() { node_addresses } else { &[] };
        let addresses = chain(self.address, on_nodes.iter().copied())
            .filter(move |&address| family.has(address));
        addresses
            .map(move |address| Destination { socket: SocketAddr::new(address, port), protocol })
    }
}

impl Service {
    /// The most addresses times ports that a Service may have. A NodePort counts once a family.
    /// So many fit the memory that the node's pod requests. The largest Services in use have RTP's
    /// usual 10,001 ports at four addresses.
    pub const MAX_FRONTENDS: usize = 41_000;

    /// An upper bound on the number of [`Self::frontends`], found without going through them.
    pub fn frontend_count(&self) -> usize {
        let node_ports = self.ports.iter().filter(|port| port.node_port.is_some()).count();
        let addresses = self.cluster_ips.len() + self.ingress.len() + self.external_ips.len();
        let ports = self.ports.len() + usize::from(self.has_port_ranges());
        addresses * ports + node_ports * self.cluster_ips.len()
    }

    /// The frontends that the Service asks for in the families that it has, best claims first. An `ipMode: Proxy`
    /// address is among them, since it is claimed though not served.
    pub fn frontends(&self) -> impl Iterator<Item = Frontend<'_>> {
        use FrontendKind::*;
        let node_ports =
            iproduct!(&self.cluster_ips, &self.ports).filter_map(|(&ip, service_port)| {
                let port = service_port.node_port?;
                let family = Family::of(ip);
                Some(Frontend {
                    kind: NodePort,
                    family,
                    address: None,
                    port,
                    service_port,
                    ingress: None,
                })
            });
        let cluster_ips =
            self.cluster_ips.iter().flat_map(|&ip| self.frontends_at(ClusterIp, ip, None));
        let ingress_ips = self
            .ingress
            .iter()
            .flat_map(|entry| self.frontends_at(IngressIp, entry.address, Some(entry)));
        let external_ips =
            self.external_ips.iter().flat_map(|&ip| self.frontends_at(ExternalIp, ip, None));
        chain!(cluster_ips, node_ports, ingress_ips, external_ips)
    }

    /// A frontend for each of the Service's ports on one address, or none if the Service lacks that family.
    pub fn frontends_at<'a>(
        &'a self,
        kind: FrontendKind,
        address: IpAddr,
        ingress: Option<&'a Ingress>,
    ) -> impl Iterator<Item = Frontend<'a>> {
        let family = Family::of(address);
        let ports = if self.has_family(family) { &*self.ports } else { &[] };
        ports.iter().map(move |service_port| Frontend {
            kind,
            family,
            address: Some(address),
            port: service_port.port,
            service_port,
            ingress,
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
        let Self { kind, family, port, .. } = self;
        let protocol = self.protocol();
        match self.socket() {
            Some(socket) if self.is_for_ranges() => {
                write!(f, "{kind} {} (port ranges)", socket.ip())
            }
            Some(socket) => write!(f, "{kind} {socket}/{protocol}"),
            None => write!(f, "{kind} {port}/{protocol} ({family})"),
        }
    }
}
