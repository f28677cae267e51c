//! The behaviours that the e2e suites of Kubernetes and ovn-kubernetes check. Beside a real ovnkube each test runs
//! under ovnkube first, so what it expects is not only the agent's opinion.

mod affinity;
mod changes;
mod connections;
mod endpoints;

use itertools::{Itertools, iproduct};
use serde_json::json;

use crate::lab::*;
use crate::support::*;

pub const NODE_PORT: u16 = 30080;
const TCP_PORT: u16 = 80;
/// The UDP ports are this much higher. If two protocols share a port of an ingress IP, ovnkube v1.3.0 has bridge
/// flows for only one of them.
const UDP_OFFSET: u16 = 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Proxy {
    Ovnkube,
    Agent,
}

impl Proxy {
    /// [`web`], served by this proxy.
    pub fn web(self) -> Object {
        let service = web().set("spec.ports.1.port", TCP_PORT + UDP_OFFSET);
        match self {
            Self::Ovnkube => service.set("metadata.labels", json!({})),
            Self::Agent => service,
        }
    }

    /// The same with ingress IPs, and with NodePorts.
    pub fn exposed(self) -> Object {
        let service = self.web().ingress(INGRESS).set("spec.allocateLoadBalancerNodePorts", true);
        service.node_port(NODE_PORT).set("spec.ports.1.nodePort", NODE_PORT + UDP_OFFSET)
    }
}

pub fn under_each_proxy(test: impl Fn(&Lab, Proxy)) {
    if form_has("NETWORK=ovnkube") {
        under(Proxy::Ovnkube, &test);
    }
    under(Proxy::Agent, &test);
}

/// The ingress IPs are routed to n1.
pub fn under(proxy: Proxy, test: impl Fn(&Lab, Proxy)) {
    print!("under {proxy:?}, ");
    let lab = Lab::new();
    lab.route(INGRESS, "n1");
    test(&lab, proxy);
}

/// A client, and the frontend that it asks in both families.
#[derive(Debug, Clone)]
pub struct Way {
    pub client: &'static str,
    pub addresses: String,
    pub port: u16,
}

impl Way {
    pub fn cluster_ip(client: &'static str) -> Self {
        Self { client, addresses: CLUSTER_IPS.into(), port: TCP_PORT }
    }

    pub fn ingress_ip() -> Self {
        Self { client: "outside", addresses: INGRESS.into(), port: TCP_PORT }
    }

    pub fn node_port(node: &str) -> Self {
        Self { client: "outside", addresses: addresses(node), port: NODE_PORT }
    }

    pub fn at_port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// The way to the Service's other port if `kind` is `udp`.
    pub fn in_protocol(&self, kind: &str) -> Self {
        let port = if kind == "udp" { self.port + UDP_OFFSET } else { self.port };
        self.clone().at_port(port)
    }

    pub fn target(&self, family: Family) -> String {
        family.at(&self.addresses, self.port)
    }

    /// The servers that answer some connections, or what happens instead.
    pub fn servers(&self, kind: &str, family: Family, count: usize) -> Vec<String> {
        let target = self.in_protocol(kind).target(family);
        let answers = answers(self.client, &format!("{kind} {target} {count}"));
        let servers = answers.iter().map(|answer| server_in(answer).unwrap_or(answer));
        servers.map(String::from).sorted().dedup().collect()
    }
}

/// One way of each kind: from a pod, from a host, and from outside through n1.
pub fn usual_ways() -> Vec<Way> {
    vec![Way::cluster_ip("p3b"), Way::cluster_ip("n1"), Way::ingress_ip(), Way::node_port("n1")]
}

pub fn for_each_way(ways: &[Way], act: impl Fn(&Way, Family) + Sync) {
    for_all(&iproduct!(ways, FAMILIES).collect_vec(), |&(way, family)| act(way, family));
}

/// Waits until exactly these servers, in the order of their names, answer on each way.
pub fn served_by(kind: &str, ways: &[Way], servers: &[&str]) {
    let count = if servers.len() > 1 { 40 } else { 8 };
    let wanted = servers.iter().map(|&server| server.to_owned()).collect_vec();
    for_each_way(ways, |way, family| {
        becomes((way.client, way.target(family), wanted.clone()), || {
            // A run of timeouts would take long.
            let mut found = way.servers(kind, family, 1);
            if wanted.contains(&found[0]) {
                found = way.servers(kind, family, count);
            }
            (way.client, way.target(family), found)
        });
    });
}

/// Waits until nothing answers on these ways, whether the client is refused or gets no reply.
pub fn unserved(ways: &[Way]) {
    for_each_way(ways, |way, family| {
        let question = format!("tcp {} 1", way.target(family));
        until(&format!("no server for {way:?}"), || {
            answers(way.client, &question).iter().all(|answer| server_in(answer).is_none())
        });
    });
}

/// With no kubelet, the Pod stays terminating and goes on serving.
pub fn terminate(lab: &Lab, pod: &str) {
    lab.kubectl(&format!("delete pod web-{pod} --wait=false"));
}

pub fn remove(lab: &Lab, pod: &str) {
    lab.kubectl(&format!("delete pod web-{pod} --grace-period 0 --force"));
}
