//! A large cluster's seeded Nodes, Services and endpoints, with the fields that real ones have.

use fastrand::Rng;
use itertools::{Itertools, chain};
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::{Object, ZONE_LABEL, command, global, run, service, slice};

/// One Service in this many has 1,000 endpoints.
const GIANT_EVERY: usize = 2500;
/// What etcd takes in one transaction.
const MAX_OPERATIONS: usize = 128;
const PORTS: [(&str, &str, u16); 3] =
    [("http", "TCP", 80), ("tls", "TCP", 443), ("quic", "UDP", 443)];

fn zone(n: usize) -> &'static str {
    ["c", "a", "b"][n % 3]
}

/// The starts of node `n`'s pod addresses.
fn subnets(n: usize) -> [String; 2] {
    [format!("10.{}.{}.", 244 + n / 256, n % 256), format!("fd00:{n}::")]
}

/// A node of another zone of the interconnect, which has the annotations of `like` that are the
/// same for all.
pub fn remote_node(n: usize, like: &Value) -> Object {
    let ([v4, v6], id, name) = (subnets(n), n + 1, format!("n{n}"));
    let addresses = [format!("172.18.{}.{}/16", n / 256, n % 256), format!("fc00::{n}/64")];
    let ips = addresses.each_ref().map(|address| address.split('/').next().unwrap());
    let gateway = json!({"default": {
        "mode": "shared", "bridge-id": "breth0", "interface-id": format!("breth0_{name}"),
        "mac-address": format!("02:42:ac:12:{:02x}:{:02x}", n / 256, n % 256), "node-port-enable": "true",
        "ip-addresses": addresses, "next-hops": ["172.18.255.254", "fc00::fffe"],
    }});
    let transit = json!({"ipv4": format!("100.88.{}.{}/16", id / 256, id % 256), "ipv6": format!("fd97::{id:x}/64")});
    let annotations = [
        ("node-id", id.to_string()),
        ("zone-name", name.clone()),
        ("node-chassis-id", format!("00000000-0000-4000-8000-{n:012}")),
        ("node-subnets", json!({"default": [format!("{v4}0/24"), format!("{v6}/64")]}).to_string()),
        ("node-primary-ifaddr", json!({"ipv4": addresses[0], "ipv6": addresses[1]}).to_string()),
        ("node-transit-switch-port-ifaddr", transit.to_string()),
        ("node-encap-ips", json!([ips[0]]).to_string()),
        ("host-cidrs", json!(addresses).to_string()),
        ("l3-gateway-config", gateway.to_string()),
    ];
    let node = global("v1", "Node", &name)
        .set("metadata.annotations", like["metadata"]["annotations"].clone())
        .label(ZONE_LABEL, zone(n))
        .set(
            "status.addresses",
            ips.map(|ip| json!({"type": "InternalIP", "address": ip})).to_vec(),
        )
        .ready(true);
    annotations
        .iter()
        .fold(node, |it, (key, value)| it.annotate(&format!("k8s.ovn.org/{key}"), value))
}

/// The number of the Service that has this name, or this slice.
pub fn number_of(name: &str) -> Option<usize> {
    name.strip_prefix('s')?.split('-').next()?.parse().ok()
}

/// Services that are handed over, each followed by its slices. 70% are ClusterIP, 10% have zone
/// hints, 10% are NodePorts and 10% `Local` LoadBalancers. Of each kind a fifth is dual-stack, a
/// fifth has a second TCP port, and a tenth has that and a UDP port.
pub fn services(count: usize, nodes: usize) -> impl Iterator<Item = Value> {
    let (mut random, mut node_ports) = (Rng::with_seed(1), 20_000_u32..);
    (0..count).flat_map(move |s| {
        let (name, families) = (format!("s{s}"), if random.u8(..5) == 0 { 2 } else { 1 });
        let ports = &PORTS[..[1, 1, 1, 1, 1, 1, 1, 2, 2, 3][random.usize(..10)]];
        let (high, low) = (s / 50_000, format!("{}.{}", 1 + s / 250 % 200, 1 + s % 250));
        let cluster_ips = [format!("10.{}.{low}", 96 + high), format!("fd96::{high}:{:x}", 4096 + s % 50_000)];
        let port = |&(name, protocol, port): &(&str, &str, u16)| {
            let node_port = if s % 10 >= 8 { node_ports.next() } else { None };
            json!({"name": name, "protocol": protocol, "port": port, "targetPort": 8000 + port, "nodePort": node_port})
        };
        let plain = service(&name, &cluster_ips[..families].join(" "))
            .set("spec.ports", ports.iter().map(port).collect_vec())
            .set("spec.selector.app", &*name);
        let service = match s % 10 {
            8 => plain.set("spec.type", "NodePort"),
            9 => (plain.ingress(&format!("100.{}.{low}", 100 + high)).local())
                .set("spec.healthCheckNodePort", node_ports.next()),
            _ => plain,
        };
        let pods = if s % GIANT_EVERY == 1 { 1000 } else { random.usize(1..=9) };
        let pods = (0..pods).map(|_| (random.usize(1..=nodes), random.u8(5..255), random.u128(..)));
        let pods = pods.unique_by(|&(n, host, _)| (n, host)).collect_vec();
        let ports = ports.iter().map(|(name, protocol, port)| json!({"name": name, "protocol": protocol, "port": 8000 + port}));
        let slices = (0..families).map(|family| {
            let endpoints = pods.iter().map(|&pod| endpoint(&name, family, pod, s % 10 == 7));
            slice(&name, &[["10.0.0.1"], ["::1"]][family])
                .set("ports", ports.clone().collect_vec())
                .set("endpoints", endpoints.collect_vec())
        });
        chain([service], slices).map(|object| object.handed_over().0).collect_vec()
    })
}

fn endpoint(
    service: &str,
    family: usize,
    (n, host, id): (usize, u8, u128),
    is_hinted: bool,
) -> Value {
    json!({
        "addresses": [format!("{}{host}", subnets(n)[family])],
        "conditions": {"ready": true, "serving": true, "terminating": false},
        "nodeName": format!("n{n}"),
        "zone": zone(n),
        "hints": is_hinted.then(|| json!({"forZones": [{"name": zone(n)}]})),
        "targetRef": {"kind": "Pod", "namespace": "default", "name": format!("{service}-{:010x}", id as u32),
            "uid": uuid::Uuid::from_u128(id)},
    })
}

/// Writes straight into etcd, since the API server would take an hour to admit so many.
pub fn store(etcd: &str, objects: impl Iterator<Item = Value>) {
    let put = |object: Value| {
        let text = |key| object["metadata"][key].as_str().unwrap();
        let key = match object["kind"].as_str().unwrap() {
            "Node" => format!("/registry/minions/{}", text("name")),
            "Service" => format!("/registry/services/specs/default/{}", text("name")),
            _ => format!("/registry/endpointslices/default/{}", text("name")),
        };
        let [key, value] = [key, object.to_string()].map(|text| ByteString(text.into()));
        json!({"requestPut": {"key": key, "value": value}})
    };
    for puts in &objects.map(put).chunks(MAX_OPERATIONS) {
        let line = format!("curl -sf --data-binary @- http://{etcd}:2379/v3/kv/txn");
        run(&mut command(&line), json!({"success": puts.collect_vec()}).to_string().as_bytes())
            .ok();
    }
}
