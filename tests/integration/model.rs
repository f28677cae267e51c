//! Compares the rows with a naive model of Kubernetes' rules, written apart from the agent's.

use fastrand::Rng;
use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use crate::support::*;

const NODES: usize = 5;

#[derive(Debug)]
struct Endpoint {
    node: usize,
    /// None for a host-network endpoint.
    pod: Option<u8>,
    condition: &'static str,
    zone_hint: Option<&'static str>,
    node_hint: Option<usize>,
}

#[derive(Debug)]
struct Case {
    zones: Vec<&'static str>,
    endpoints: Vec<Endpoint>,
    internal_local: bool,
    external_local: bool,
    affinity: bool,
    proxied: bool,
    protocol: &'static str,
}

fn address(v6: bool, node: usize, pod: Option<u8>) -> String {
    match (v6, pod) {
        (false, Some(pod)) => format!("10.244.{node}.{pod}"),
        (true, Some(pod)) => format!("fd00:{node}::{pod}"),
        (false, None) => format!("172.18.0.{node}"),
        (true, None) => format!("fc00::{node}"),
    }
}

fn socket(address: &str, port: u16) -> String {
    std::net::SocketAddr::new(address.parse().unwrap(), port).to_string()
}

impl Case {
    fn random(random: &mut Rng) -> Self {
        let (zone_hints, node_hints) =
            (random.choice([0.0, 0.9, 1.0]).unwrap(), random.choice([0.0, 0.0, 0.9, 1.0]).unwrap());
        let endpoint = |pod| Endpoint {
            node: random.usize(1..=NODES),
            pod: (pod != 5).then_some(pod),
            condition: random.choice(["", "", "", "draining", "unready"]).unwrap(),
            zone_hint: random.choice(["a", "b", "x"]).filter(|_| random.f64() < zone_hints),
            node_hint: Some(random.usize(1..=NODES)).filter(|_| random.f64() < node_hints),
        };
        let mut endpoints = (3..9).map(endpoint).collect_vec();
        endpoints.truncate(random.usize(..7));
        Self {
            zones: (0..=NODES).map(|_| random.choice(["a", "a", "b", "c", ""]).unwrap()).collect(),
            endpoints,
            internal_local: random.bool(),
            external_local: random.bool(),
            affinity: random.u8(..4) == 0,
            proxied: random.u8(..4) == 0,
            protocol: random.choice(["TCP", "UDP", "SCTP"]).unwrap(),
        }
    }

    fn objects(&self) -> Vec<Value> {
        let policy = |local| if local { "Local" } else { "Cluster" };
        let mode = if self.proxied { "Proxy" } else { "VIP" };
        let web = (service("web", "10.96.0.10 fd96::10").load_balancer().node_port(30080))
            .set("spec.ports.0.protocol", self.protocol)
            .set("spec.externalIPs", json!(["203.0.113.1", "2001:db8:e::1"]))
            .set("spec.internalTrafficPolicy", policy(self.internal_local))
            .set("spec.externalTrafficPolicy", policy(self.external_local))
            .set("spec.sessionAffinity", if self.affinity { "ClientIP" } else { "None" })
            .set("status.loadBalancer.ingress", json!([{"ip": "198.51.100.1", "ipMode": mode}, {"ip": "2001:db8:f::1", "ipMode": mode}]));
        let slices = [false, true].map(|v6| {
            let text = |e: &Endpoint| {
                let hints = e
                    .zone_hint
                    .map(|zone| format!("zone={zone}"))
                    .into_iter()
                    .chain(e.node_hint.map(|n| format!("node=n{n}")));
                format!(
                    "{} n{} {} {}",
                    address(v6, e.node, e.pod),
                    e.node,
                    e.condition,
                    hints.format(" ")
                )
            };
            slice("web", &self.endpoints.iter().map(text).collect_vec())
                .set("ports.0.protocol", self.protocol)
        });
        (1..=NODES)
            .map(|n| node(n).label(ZONE_LABEL, self.zones[n]))
            .chain([web])
            .chain(slices)
            .map(Value::from)
            .collect()
    }

    fn chosen(&self, node: usize, local: bool) -> Vec<&Endpoint> {
        let having = |condition| {
            self.endpoints
                .iter()
                .filter(move |e| e.condition == condition && (!local || e.node == node))
        };
        let mut choices = Vec::new();
        if !local && having("").all(|e| e.node_hint.is_some()) {
            choices.push(having("").filter(|e| e.node_hint == Some(node)).collect_vec());
        }
        if !local && having("").all(|e| e.zone_hint.is_some()) {
            choices.push(having("").filter(|e| e.zone_hint == Some(self.zones[node])).collect());
        }
        choices.extend([having("").collect(), having("draining").collect()]);
        choices.into_iter().find(|choice| !choice.is_empty()).unwrap_or_default()
    }

    fn check(&self, rows: &Rows, node: usize, outside: bool, v6: bool) {
        let pick = |v4: &str, six: &str| socket(if v6 { six } else { v4 }, 80);
        let keeps_source = outside && self.external_local;
        for (kind, vip, local) in [
            ("cluster", pick("10.96.0.10", "fd96::10"), self.internal_local && !outside),
            ("ingress", pick("198.51.100.1", "2001:db8:f::1"), keeps_source),
            ("external", pick("203.0.113.1", "2001:db8:e::1"), keeps_source),
            ("node port", socket(&address(v6, node, None), 30080), keeps_source),
        ] {
            let datapath = format!("{}n{node}", if outside { "GR_" } else { "" });
            let found = rows.serving(&datapath, &format!("{vip}/{}", self.protocol.to_lowercase()));
            let (chosen, context) =
                (self.chosen(node, local), format!("{kind} {vip} on {datapath} in {self:#?}"));
            if (kind == "ingress" && self.proxied)
                || (kind == "node port" && local && chosen.is_empty())
            {
                assert!(found.is_empty(), "{context}");
                continue;
            }
            let [(row, backends)] = &found[..] else {
                panic!("{} rows serve {context}", found.len())
            };
            let is_own_host = |e: &&Endpoint| outside && e.pod.is_none() && e.node == node;
            // The node agent serves those beside pods, so that the router can keep the source.
            let keeps_source = local && kind != "cluster" && !chosen.iter().all(is_own_host);
            let chosen =
                chosen.into_iter().filter(|e| !(keeps_source && is_own_host(e))).collect_vec();
            let backend = |e: &&Endpoint| match is_own_host(e) {
                true => socket(if v6 { "fd69::2" } else { "169.254.169.2" }, 8080),
                false => socket(&address(v6, e.node, e.pod), 8080),
            };
            assert_eq!(
                backends.split_terminator(',').sorted().join(" "),
                chosen.iter().map(backend).sorted().join(" "),
                "{context}"
            );
            assert_eq!(row.option("reject"), Some("true"));
            assert!(
                chosen.is_empty() || row.option("affinity_timeout").is_some() == self.affinity,
                "{context}"
            );
            assert!(!self.affinity || row.option("template").is_none(), "{context}");
            let unmasked = chosen.is_empty() || keeps_source;
            assert!(!outside || row.option("skip_snat").is_some() == unmasked, "{context}");
        }
    }
}

#[test]
fn every_node_and_client_gets_the_backends_that_the_rules_give() {
    let (mut random, nb) = (Rng::with_seed(seed(1)), Nb::with_nodes(NODES));
    for _ in 0..setting("ROUNDS", 300) {
        let case = Case::random(&mut random);
        let rows = nb.apply(&case.objects());
        iproduct!(1..=NODES, [false, true], [false, true])
            .for_each(|(node, outside, v6)| case.check(&rows, node, outside, v6));
    }
}
