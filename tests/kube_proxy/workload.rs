//! Seeded random Services, slices and nodes.

use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use crate::support::*;

pub const NODES: usize = 4;
const SERVICES: usize = 30;

/// The external IPs of a Service that every proxy must have rules for.
pub const MARKERS: [&str; 2] = ["203.0.113.254", "2001:db8:e::254"];
/// That Service's backends whose hints name no node's zone. kube-proxy uses them until it has learnt its own zone.
pub const IN_NO_ZONE: [&str; 2] = ["10.244.1.99:8080", "[fd00:1::99]:8080"];

const SOURCE_RANGES: [&str; 5] =
    ["192.0.2.0/25", "192.0.2.64/26", "192.0.2.200/32", "2001:db8:c::/64", "2001:db8:d::1/128"];
/// At the edges of those.
pub const CLIENTS: [&str; 8] = [
    "192.0.2.0",
    "192.0.2.127",
    "192.0.2.128",
    "192.0.2.200",
    "2001:db8:c::9",
    "2001:db8:c:1::",
    "2001:db8:d::1",
    "2001:db8:d::2",
];

#[derive(Clone, Copy)]
pub struct Frontend {
    pub target: SocketAddr,
    pub protocol: &'static str,
    pub cluster_ip: SocketAddr,
    /// Whether its Service has source ranges only in the other family, which kube-proxy takes for none.
    pub is_closed: bool,
}

#[derive(Default)]
pub struct Workload {
    pub objects: Vec<Value>,
    /// A NodePort's target has the unspecified address.
    frontends: Vec<Frontend>,
    zones: Vec<&'static str>,
}

pub fn node_address(node: usize, v6: bool) -> IpAddr {
    if v6 { format!("fc00::{node}") } else { format!("172.18.0.{node}") }.parse().unwrap()
}

impl Workload {
    pub fn random(random: &mut Rng) -> Self {
        let mut workload = Self::default();
        for n in 1..=NODES {
            // In local gateway mode the node agent's rules cover every outside client.
            let gateway =
                json!({"default": {"mode": "local", "interface-id": format!("breth0_n{n}")}});
            let mut node = node(n).annotate("k8s.ovn.org/l3-gateway-config", &gateway.to_string());
            let zone = random.choice(["a", "a", "b", "c", ""]).unwrap();
            node.0["metadata"]["labels"][ZONE_LABEL] = zone.into();
            workload.zones.push(zone);
            let addresses = [false, true]
                .map(|v6| json!({"type": "InternalIP", "address": node_address(n, v6)}));
            workload.objects.push(node.set("status.addresses", addresses.to_vec()).0);
        }
        (1..=SERVICES).for_each(|n| workload.add_service(n, random));
        let marker =
            service("marker", "10.96.9.9 fd96::909").set("spec.externalIPs", MARKERS.to_vec());
        workload.objects.push(marker.label("workload", "").0);
        for prefix in ["10.244.1.", "fd00:1::"] {
            let endpoints = ["96 zone=a", "97 zone=b", "98 zone=c", "99 zone=x"];
            let endpoints = endpoints.map(|endpoint| format!("{prefix}{endpoint}"));
            workload.objects.push(slice("marker", &endpoints).label("workload", "").0);
        }
        workload
    }

    /// The value of a node's zone label, which may be empty.
    pub fn zone(&self, node: usize) -> &'static str {
        self.zones[node - 1]
    }

    pub fn frontends(&self, node: usize) -> impl Iterator<Item = Frontend> {
        self.frontends.iter().copied().map(move |mut frontend| {
            if frontend.target.ip().is_unspecified() {
                frontend.target.set_ip(node_address(node, frontend.target.is_ipv6()));
            }
            frontend
        })
    }

    fn add_service(&mut self, n: usize, random: &mut Rng) {
        let (name, families) =
            (format!("s{n}"), random.choice([&[false][..], &[true], &[false, true]]).unwrap());
        let in_families = |v4: &str, v6: &str| {
            families.iter().map(|&is| format!("{}{n}", if is { v6 } else { v4 })).collect_vec()
        };
        let cluster_ips = in_families("10.96.1.", "fd96::1").join(" ");
        let (kind, has_external_ip) = (
            random.choice(["ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer"]).unwrap(),
            random.bool(),
        );
        let protocols = (0..random.usize(1..=2))
            .map(|_| random.choice(["tcp", "udp", "sctp"]).unwrap())
            .collect_vec();
        let node_port = |at: usize| (kind != "ClusterIP").then_some((30_000 + 2 * n + at) as u16);
        let port = |(at, protocol): (usize, &&str)| json!({"name": format!("p{at}"), "protocol": protocol.to_uppercase(), "port": 80 + at, "nodePort": node_port(at)});
        let policy = |random: &mut Rng| random.choice(["Cluster", "Local"]).unwrap();
        let mut service =
            (service(&name, &cluster_ips).label("workload", "").set("spec.type", kind))
                .set(
                    "spec.ipFamilies",
                    families.iter().map(|&v6| if v6 { "IPv6" } else { "IPv4" }).collect_vec(),
                )
                .set("spec.ports", protocols.iter().enumerate().map(port).collect_vec())
                .set("spec.internalTrafficPolicy", policy(random));
        if random.u8(..3) == 0 {
            service = service.affinity(random.choice([45, 600, 10_800]).unwrap());
        }
        let (mut addresses, mut closed) = (Vec::new(), Vec::new());
        if has_external_ip {
            addresses = in_families("203.0.113.", "2001:db8:e::");
            service = service.set("spec.externalIPs", addresses.clone());
        }
        if kind == "LoadBalancer" {
            let (ingress, mode) = (
                in_families("198.51.100.", "2001:db8:f::"),
                random.choice(["VIP", "VIP", "Proxy"]).unwrap(),
            );
            let entries = ingress.iter().map(|ip| json!({"ip": ip, "ipMode": mode})).collect_vec();
            service = service.set("status.loadBalancer.ingress", entries);
            let ranges = SOURCE_RANGES.into_iter().filter(|_| random.u8(..4) == 0).collect_vec();
            let lacks_range =
                |ip: &&String| !ranges.iter().any(|range| range.contains(':') == ip.contains(':'));
            if mode == "VIP" && !ranges.is_empty() {
                closed.extend(
                    ingress.iter().filter(lacks_range).map(|ip| ip.parse::<IpAddr>().unwrap()),
                );
            }
            service = service.set("spec.loadBalancerSourceRanges", ranges);
            addresses.extend(ingress);
        }
        if has_external_ip || kind != "ClusterIP" {
            service = service.set("spec.externalTrafficPolicy", policy(random));
        }
        // One that the server picks may be a later Service's NodePort.
        if kind == "LoadBalancer" && service.0["spec"]["externalTrafficPolicy"] == "Local" {
            service = service.set("spec.healthCheckNodePort", 31_000 + n);
        }
        self.objects.push(service.0);

        for (cluster_ip, (at, &protocol)) in
            iproduct!(cluster_ips.split(' '), protocols.iter().enumerate())
        {
            let cluster_ip = SocketAddr::new(cluster_ip.parse().unwrap(), 80 + at as u16);
            let others = addresses
                .iter()
                .map(|address| SocketAddr::new(address.parse().unwrap(), cluster_ip.port()));
            let anywhere: IpAddr =
                if cluster_ip.is_ipv6() { "::" } else { "0.0.0.0" }.parse().unwrap();
            let targets = others
                .filter(|address| address.is_ipv6() == cluster_ip.is_ipv6())
                .chain([cluster_ip]);
            let targets = targets.chain(node_port(at).map(|port| SocketAddr::new(anywhere, port)));
            self.frontends.extend(targets.map(|target| Frontend {
                target,
                protocol,
                cluster_ip,
                is_closed: closed.contains(&target.ip()),
            }));
        }
        let hints = [
            random.choice([0.0, 0.9, 1.0, 1.0]).unwrap(),
            random.choice([0.0, 0.0, 0.9, 1.0]).unwrap(),
        ];
        for (&v6, part) in iproduct!(families, 0..2) {
            let slice = random_slice(&name, v6, part, hints, random);
            let target = |(at, protocol): (usize, &&str)| json!({"name": format!("p{at}"), "protocol": protocol.to_uppercase(), "port": 8080 + 10 * part as usize + at});
            let ports = protocols
                .iter()
                .enumerate()
                .filter(|_| random.u8(..8) > 0)
                .map(target)
                .collect_vec();
            self.objects.push(slice.set("ports", ports).0);
        }
    }
}

/// `hints` are the chances that an endpoint has one for a zone, and for a node.
fn random_slice(service: &str, v6: bool, part: u8, hints: [f64; 2], random: &mut Rng) -> Object {
    let count = random.u8(..5);
    let endpoint = |at: u8| {
        let node = random.usize(1..=NODES);
        let (v4_subnet, v6_subnet) = subnet(node);
        let pod = format!("{}{}", if v6 { v6_subnet } else { v4_subnet }, 10 * (part + 1) + at);
        let mut condition = |odds: u8| {
            [Some(true), Some(false), None]
                .get(random.usize(..3 + usize::from(odds)))
                .copied()
                .unwrap_or(Some(true))
        };
        let conditions =
            json!({"ready": condition(2), "serving": condition(1), "terminating": condition(0)});
        let zone = random.choice(["a", "b", "x"]).filter(|_| random.f64() < hints[0]);
        let hinted =
            Some(format!("n{}", random.usize(1..=NODES))).filter(|_| random.f64() < hints[1]);
        json!({
            "addresses": [if at == 2 { node_address(node, v6).to_string() } else { pod }],
            "nodeName": (at == 2 || random.u8(..10) > 0).then(|| format!("n{node}")),
            "conditions": conditions,
            "hints": {"forZones": zone.map(|name| json!([{"name": name}])), "forNodes": hinted.map(|name| json!([{"name": name}]))},
        })
    };
    let family = if v6 { "IPv6" } else { "IPv4" };
    (slice(service, &[""; 0])
        .named(&format!("{service}-{}-{part}", family.to_lowercase()))
        .label("workload", ""))
    .set("addressType", family)
    .set("endpoints", (0..count).map(endpoint).collect_vec())
}
