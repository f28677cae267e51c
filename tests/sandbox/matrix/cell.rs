//! The cells of the matrix, and what Kubernetes says of each.

use std::fmt;

use itertools::iproduct;
use serde_json::{Value, json};

use crate::lab::*;
use crate::support::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Policy {
    Cluster,
    ExternalLocal,
    InternalLocal,
    BothLocal,
}

/// The pods of a user-defined network stand in for those of the default network.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Network {
    Default,
    Red,
    Blue,
}

impl Network {
    pub fn namespace(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Its own place for one of the matrix's, and the other way round.
    pub fn swap_pod(self, text: &str) -> String {
        let own = ['p', 'r', 'b'][self as usize];
        match text.as_bytes() {
            [b'p', b'1'..=b'3', ..] => format!("{own}{}", &text[1..]),
            [first, b'1'..=b'3', ..] if *first == own as u8 => format!("p{}", &text[1..]),
            _ => text.into(),
        }
    }
}

/// A Service's one endpoint, which is on n1, or its several.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    Pod,
    Host,
    /// On the host network, at the address of the node's second interface.
    HostSecond,
    None,
    /// One pod on n1 and two on n2.
    Pods,
    PodsWithAffinity,
}

pub const SEVERAL_PODS: [&str; 3] = ["p1a", "p2a", "p2b"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Frontend {
    ClusterIp,
    IngressIp,
    ExternalIp,
    /// At the addresses of this interface.
    NodePort(&'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Service {
    pub network: Network,
    pub policy: Policy,
    pub backend: Backend,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell {
    pub service: Service,
    pub client: &'static str,
    pub frontend: Frontend,
    pub family: Family,
    /// As `peer` takes it.
    pub kind: &'static str,
}

/// A user-defined network has no backends on the host network.
pub fn services(network: Network) -> Vec<Service> {
    use {Backend::*, Policy::*};
    let usual = iproduct!([Cluster, ExternalLocal, InternalLocal], [Pod, Host, None]);
    let rare = [(BothLocal, Pod), (Cluster, HostSecond), (ExternalLocal, HostSecond)];
    let all = usual.chain(rare).map(|(policy, backend)| Service { network, policy, backend });
    all.filter(|service| network == Network::Default || matches!(service.backend, Pod | None))
        .collect()
}

/// A Service with an SCTP port or a UDP NodePort is never cold, so on demand the Services have neither.
pub fn is_on_demand() -> bool {
    form_has("PROGRAMMING=on-demand")
}

/// Only a guest's kernel has SCTP.
fn protocols() -> &'static [&'static str] {
    let has_sctp = form_has("DATAPATH=kernel") && !is_on_demand();
    if has_sctp { &["tcp", "udp", "sctp"] } else { &["tcp", "udp"] }
}

/// More than a narrow path takes at once, and fragments each way. The userspace datapath loses
/// most fragments under either proxy.
fn large_kinds() -> &'static [&'static str] {
    let all = &["tcp:20000:20000", "udp:4000:0", "udp:0:4000"];
    if form_has("DATAPATH=kernel") { all } else { &all[..1] }
}

/// Each client with the frontends that it has a route to. `far` is routed through n1.
pub fn paths() -> Vec<(&'static str, Frontend)> {
    use Frontend::*;
    let clients: [(_, &[_]); 10] = [
        ("p1a", &[ClusterIp, NodePort("n1"), NodePort("n2")]),
        ("p1b", &[ClusterIp, NodePort("n1"), NodePort("n2"), NodePort("second1")]),
        ("p2b", &[ClusterIp, NodePort("n1"), NodePort("n2")]),
        ("n1", &[ClusterIp, NodePort("n1"), NodePort("n2"), NodePort("second1")]),
        ("n2", &[ClusterIp, NodePort("n1"), NodePort("n2")]),
        ("via1", &[NodePort("n1")]),
        ("via2", &[NodePort("n2")]),
        ("side1", &[NodePort("second1")]),
        ("side2", &[NodePort("second2")]),
        ("far", &[NodePort("n1"), NodePort("n2")]),
    ];
    let with_addresses = |(client, frontends): (_, &'static [_])| {
        frontends.iter().chain(&[IngressIp, ExternalIp]).map(move |&frontend| (client, frontend))
    };
    clients.into_iter().flat_map(with_addresses).collect()
}

pub fn cells(network: Network) -> Vec<Cell> {
    all_cells(network).into_iter().filter(Cell::is_served).collect()
}

/// The cells, with those of the UDP NodePorts even on demand.
pub fn all_cells(network: Network) -> Vec<Cell> {
    let only_large = setting("ONLY_LARGE", false);
    let only_small = setting("ONLY_SMALL", false);
    let kinds = protocols().iter().chain(large_kinds());
    let all = iproduct!(services(network), paths(), FAMILIES, kinds).map(
        |(service, (client, frontend), family, &kind)| Cell {
            service,
            client,
            frontend,
            family,
            kind,
        },
    );
    // `far` is not in a guest, and a refusal has no size.
    all.filter(|cell| (cell.client, cell.kind) != ("far", "sctp"))
        .filter(|cell| !cell.is_large() || !cell.due().is_empty())
        .filter(|cell| if cell.is_large() { !only_small } else { !only_large })
        // A node is on the default network.
        .filter(|cell| {
            network == Network::Default
                || cell.frontend != Frontend::ClusterIp
                || cell.client.starts_with('p')
        })
        .collect()
}

/// The number of the node that a place is on or behind.
fn node_of(place: &str) -> char {
    place.chars().find(char::is_ascii_digit).unwrap_or('1')
}

impl Service {
    /// What its addresses and its NodePort end in.
    fn number(self) -> u16 {
        50 * self.network as u16 + 10 * (self.policy as u16 + 1) + self.backend as u16
    }

    fn addresses(self, frontend: Frontend) -> String {
        let n = self.number();
        match frontend {
            Frontend::ClusterIp => format!("10.96.0.{n} fd96::{n}"),
            Frontend::IngressIp => format!("198.51.100.{n} 2001:db8:f::{n}"),
            Frontend::ExternalIp => format!("203.0.113.{n} 2001:db8:e::{n}"),
            Frontend::NodePort(interface) => addresses(interface),
        }
    }

    pub fn node_port(self) -> u16 {
        30000 + self.number()
    }

    pub fn is_externally_local(self) -> bool {
        matches!(self.policy, Policy::ExternalLocal | Policy::BothLocal)
    }

    pub fn is_internally_local(self) -> bool {
        matches!(self.policy, Policy::InternalLocal | Policy::BothLocal)
    }

    pub fn object(self) -> Object {
        let port = |&protocol: &&str| {
            json!({"name": protocol, "protocol": protocol.to_uppercase(), "port": 80,
                "targetPort": 8080, "nodePort": self.node_port()})
        };
        let policy = |is_local| if is_local { "Local" } else { "Cluster" };
        let pod = match self.backend {
            Backend::Pod => "p1a",
            Backend::Host => "n1",
            Backend::HostSecond => "second1",
            Backend::None => "none",
            Backend::Pods | Backend::PodsWithAffinity => "several",
        };
        let affinity = if self.backend == Backend::PodsWithAffinity { "ClientIP" } else { "None" };
        let external = self.addresses(Frontend::ExternalIp);
        service(
            &format!("{}/{self}", self.network.namespace()),
            &self.addresses(Frontend::ClusterIp),
        )
        .ingress(&self.addresses(Frontend::IngressIp))
        .set("spec.allocateLoadBalancerNodePorts", true)
        .set("spec.externalIPs", external.split(' ').collect::<Value>())
        .set("spec.ports", protocols().iter().map(port).collect::<Value>())
        .set("spec.selector.pod", pod)
        .set("spec.sessionAffinity", affinity)
        .set("spec.externalTrafficPolicy", policy(self.is_externally_local()))
        .set("spec.internalTrafficPolicy", policy(self.is_internally_local()))
    }

    /// The Service as the agent gets it. ovnkube must not get this one, because without
    /// `allocateLoadBalancerNodePorts` its hosts serve no NodePort at all (`ServiceTypeHasNodePort`).
    pub fn handed_over(self) -> Object {
        let object = self.object().handed_over();
        if !is_on_demand() {
            return object;
        }
        let udp = protocols().iter().position(|&protocol| protocol == "udp").unwrap();
        object
            .set("spec.allocateLoadBalancerNodePorts", false)
            .set(&format!("spec.ports.{udp}.nodePort"), Value::Null)
    }
}

impl Cell {
    pub fn question(&self) -> String {
        let is_node_port = matches!(self.frontend, Frontend::NodePort(_));
        let port = if is_node_port { self.service.node_port() } else { 80 };
        format!("{} {}\n", self.kind, self.family.at(&self.service.addresses(self.frontend), port))
    }

    fn is_served(&self) -> bool {
        let is_node_port = matches!(self.frontend, Frontend::NodePort(_));
        !is_on_demand() || !is_node_port || self.kind.starts_with("tcp")
    }

    pub fn is_large(&self) -> bool {
        self.kind.contains(':')
    }

    /// The number of the node whose rules choose the backend.
    fn entry_node(&self) -> char {
        match self.frontend {
            Frontend::NodePort(interface) => node_of(interface),
            _ => node_of(self.client),
        }
    }

    /// At another node's address, a pod or a node is an outside client too.
    fn is_from_outside(&self) -> bool {
        !self.client.starts_with(['p', 'n']) || self.entry_node() != node_of(self.client)
    }

    pub fn is_local(&self) -> bool {
        match self.frontend {
            Frontend::ClusterIp => self.service.is_internally_local(),
            _ => self.service.is_externally_local() && self.is_from_outside(),
        }
    }

    /// In shared gateway mode, and from a user-defined network, a pod's replies cannot go back
    /// through a second interface untranslated.
    pub fn must_keep_source(&self) -> bool {
        let cannot = (form_has("GATEWAY=shared") || self.service.network != Network::Default)
            && self.client.starts_with("side")
            && !matches!(self.service.backend, Backend::Host | Backend::HostSecond);
        self.is_local() && self.frontend != Frontend::ClusterIp && !cannot
    }

    pub fn is_on_a_tenants_second_interface(&self) -> bool {
        self.is_local()
            && self.service.network != Network::Default
            && self.client.starts_with("side")
    }

    /// The address with which it reaches the entry node. A pod leaves its node as that node.
    pub fn client_address(&self) -> String {
        match self.client.starts_with('p') {
            true => self.family.of(&format!("n{}", node_of(self.client))),
            false => self.family.of(self.client),
        }
    }

    /// The servers that may answer. With none, the client must be refused.
    pub fn due(&self) -> Vec<&'static str> {
        let mut servers = match self.service.backend {
            Backend::Pod => vec!["p1a"],
            Backend::Host | Backend::HostSecond => vec!["n1"],
            Backend::None => Vec::new(),
            Backend::Pods | Backend::PodsWithAffinity => SEVERAL_PODS.into(),
        };
        let is_on_entry_node = |server: &&str| node_of(server) == self.entry_node();
        // Where the source cannot be kept, a node that has a pod serves as `Cluster`: see docs/services.md.
        let is_as_cluster = self.frontend != Frontend::ClusterIp
            && !self.must_keep_source()
            && servers.iter().any(is_on_entry_node);
        if self.is_local() && !is_as_cluster {
            servers.retain(is_on_entry_node);
        }
        servers
    }

    pub fn is_right(&self, answer: &str) -> bool {
        match server_in(answer) {
            Some(server) => self.due().contains(&server),
            None => answer == "refused" && self.due().is_empty(),
        }
    }

    /// All that tells it apart but the protocol and the size.
    pub fn path(&self) -> String {
        let Self { service, client, frontend, family, .. } = self;
        let frontend = format!("{frontend:?}").replace('"', "");
        format!("{service} {client} {frontend} {}", family.pick("IPv4 IPv6"))
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{:?}-{:?}", self.policy, self.backend).to_lowercase())
    }
}
