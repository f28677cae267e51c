//! Finds the Service and the frontend behind an address and port that a node's datapath reports.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;

use super::model::{Model, ServedFrontend};
use super::resolve::{Inputs, Resolved, resolve};
use crate::cluster::{Node, Port, Service, ServicePort};
use crate::util::Name;
use crate::util::net::{Destination, Family, Protocol};
use crate::util::ports::ANY_PORT;

/// The port of a Service that a destination belongs to.
pub struct PortAt<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    /// This is `None` for the port ranges, and for a VIP without a port.
    pub port: Option<&'a ServicePort>,
    /// This is `None` while the Service is frozen, since it has no model then.
    pub served: Option<&'a ServedFrontend<'a>>,
}

/// Calls `visit` for each item whose destination the agent serves on `node`. Each Service is resolved once.
pub fn for_each_served<T>(
    items: impl IntoIterator<Item = (Destination, T)>,
    node: &Node,
    inputs: Inputs,
    mut visit: impl FnMut(&Model, &ServedFrontend, T),
) {
    for (name, items) in by_service(items, node, inputs) {
        let Resolved::Served(model) = resolve(name, inputs) else { continue };
        let frontends = Frontends::new(&model, node);
        for (destination, item) in items {
            if let Some(served) = frontends.at(destination) {
                visit(&model, served, item);
            }
        }
    }
}

/// Does what [`for_each_served`] does, and also visits the items of frozen Services.
pub fn for_each_port<T>(
    items: impl IntoIterator<Item = (Destination, T)>,
    node: &Node,
    inputs: Inputs,
    mut visit: impl FnMut(PortAt, T),
) {
    for (name, items) in by_service(items, node, inputs) {
        let Some(service) = inputs.state.services.get(name) else { continue };
        let model = match resolve(name, inputs) {
            Resolved::Absent(_) => continue,
            Resolved::Served(model) => Some(model),
            Resolved::Frozen(_) => None,
        };
        let frontends = model.as_ref().map(|model| Frontends::new(model, node));
        let ports = Ports::new(service);
        for (destination, item) in items {
            let served = frontends.as_ref().and_then(|frontends| frontends.at(destination));
            let port = ports.at(destination, node);
            let is_whole_address =
                service.has_port_ranges() || destination.socket.port() == ANY_PORT;
            let is_of_frozen = model.is_none() && (port.is_some() || is_whole_address);
            if served.is_some() || is_of_frozen {
                visit(PortAt { name, service, port, served }, item);
            }
        }
    }
}

fn by_service<'a, T>(
    items: impl IntoIterator<Item = (Destination, T)>,
    node: &Node,
    inputs: Inputs<'a>,
) -> BTreeMap<&'a Name, Vec<(Destination, T)>> {
    let mut by_service = BTreeMap::<&Name, Vec<_>>::new();
    for (destination, item) in items {
        if let Some(name) = service_at(destination, node, inputs) {
            by_service.entry(name).or_default().push((destination, item));
        }
    }
    by_service
}

/// A model's frontends, by where they are reached on one node.
struct Frontends<'a>(HashMap<Destination, &'a ServedFrontend<'a>>);

impl<'a> Frontends<'a> {
    fn new(model: &'a Model<'a>, node: &Node) -> Self {
        let mut frontends = HashMap::new();
        for served in &model.frontends {
            for destination in served.frontend.destinations(node.node_port_addresses()) {
                let is_for_ranges = served.frontend.is_for_ranges();
                let key = if is_for_ranges { without_port(destination) } else { destination };
                frontends.insert(key, served);
                // A VIP without a port may reject at such an address (see `Rejecter::RowForAddress`).
                if served.owns_address {
                    frontends.entry(without_port(destination)).or_insert(served);
                }
            }
        }
        Self(frontends)
    }

    fn at(&self, destination: Destination) -> Option<&'a ServedFrontend<'a>> {
        if let Some(served) = self.0.get(&destination) {
            return Some(served);
        }
        let at_address = self.0.get(&without_port(destination));
        at_address.copied().filter(|served| served.frontend.is_for_ranges())
    }
}

/// A Service's ports, by their own numbers and by their NodePorts.
struct Ports<'a> {
    by_number: HashMap<(Protocol, u16), &'a ServicePort>,
    by_node_port: HashMap<(Protocol, u16), &'a ServicePort>,
}

impl<'a> Ports<'a> {
    fn new(service: &'a Service) -> Self {
        let mut ports = Self { by_number: HashMap::new(), by_node_port: HashMap::new() };
        for port in service.ports.iter() {
            ports.by_number.insert((port.protocol, port.port), port);
            ports.by_node_port.extend(port.node_port.map(|number| ((port.protocol, number), port)));
        }
        ports
    }

    fn at(&self, destination: Destination, node: &Node) -> Option<&'a ServicePort> {
        let key = (destination.protocol, destination.socket.port());
        if node.node_port_addresses().contains(&destination.socket.ip())
            && let Some(port) = self.by_node_port.get(&key)
        {
            return Some(port);
        }
        self.by_number.get(&key).copied()
    }
}

/// The Service with the best claim on a destination, of those that the agent serves.
fn service_at<'a>(destination: Destination, node: &Node, inputs: Inputs<'a>) -> Option<&'a Name> {
    let Inputs { state, settings, .. } = inputs;
    let Destination { socket, protocol } = destination;
    let address = socket.ip();
    let is_served = |name: &&Name| state.is_served_by_agent(name, settings.services);
    let claimant = |address| {
        let port =
            Port { protocol, number: socket.port(), family: Family::of(socket.ip()), address };
        state.claims.on(port).filter(|claim| is_served(&&claim.service)).min()
    };
    if let Some(holder) = state.with_cluster_ip(address).first() {
        return Some(holder).filter(is_served);
    }
    if node.node_port_addresses().contains(&address)
        && let Some(claim) = claimant(None)
    {
        return Some(&claim.service);
    }
    if let Some(claim) = claimant(Some(address)) {
        return Some(&claim.service);
    }
    let with_ranges = state.with_ranges_at(address).iter().find(is_served);
    if with_ranges.is_none() && socket.port() == ANY_PORT {
        return state.exposed_at(address).iter().find(is_served);
    }
    with_ranges
}

/// All that a Service may have a VIP for on a node, whether or not it has got it.
pub fn destinations_of(service: &Service, node: &Node) -> BTreeSet<Destination> {
    let frontends = service.frontends().take(Service::MAX_FRONTENDS);
    let with_ports =
        frontends.flat_map(|frontend| frontend.destinations(node.node_port_addresses()));
    with_ports.flat_map(|destination| [destination, without_port(destination)]).collect()
}

/// The key of the one frontend that stands for the port ranges at an address, in all protocols.
fn without_port(destination: Destination) -> Destination {
    let socket = SocketAddr::new(destination.socket.ip(), ANY_PORT);
    Destination { socket, protocol: Protocol::Tcp }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn a_destination_leads_to_the_frontend_that_serves_it() {
        let cluster = Cluster::new(all![
            nodes(2),
            web().ingress("192.0.2.1").node_port(30080),
            service("late", "10.96.0.11").external("192.0.2.1"),
            service("media", "10.96.0.12").annotate("ovn-nb-agent/ports", "udp/10000-20000"),
            service("other", "10.96.0.13").label("service.kubernetes.io/service-proxy-name", "x")
        ]);
        for (socket, protocol, expected) in [
            ("10.96.0.10:80", Protocol::Tcp, "default/web cluster IP 10.96.0.10:80/TCP"),
            ("10.96.0.10:80", Protocol::Udp, ""),
            ("10.96.0.10:0", Protocol::Tcp, "default/web cluster IP 10.96.0.10:80/TCP"),
            ("10.96.0.10:81", Protocol::Tcp, ""),
            ("192.0.2.1:80", Protocol::Tcp, "default/web ingress IP 192.0.2.1:80/TCP"),
            ("172.18.0.1:30080", Protocol::Tcp, "default/web NodePort 30080/TCP (IPv4)"),
            ("172.18.0.2:30080", Protocol::Tcp, ""),
            ("10.96.0.12:80", Protocol::Tcp, "default/media cluster IP 10.96.0.12:80/TCP"),
            (
                "10.96.0.12:10001",
                Protocol::Udp,
                "default/media cluster IP 10.96.0.12 (port ranges)",
            ),
            ("10.96.0.13:80", Protocol::Tcp, ""),
        ] {
            let destination = Destination { socket: socket.parse().unwrap(), protocol };
            let node = cluster.state.node("n1").unwrap();
            let mut found = String::new();
            for_each_served([(destination, ())], node, cluster.inputs(), |model, served, ()| {
                found = format!("{} {}", model.name, served.frontend);
            });
            assert_eq!(found, expected, "{socket}/{protocol}");
        }
    }
}
