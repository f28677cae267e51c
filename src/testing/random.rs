//! Seeded random changes to a few Services, which compete for the same addresses and pods.

use fastrand::Rng;
use itertools::Itertools;
use serde_json::{Value, json};

use super::cluster::malformed_slice;
use super::objects::*;

pub const NODES: usize = 3;

/// The seeds to try: `ROUNDS` of them, from `SEED`.
pub fn seeds() -> std::ops::Range<u64> {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    setting("SEED", 1)..setting("SEED", 1) + setting("ROUNDS", 20)
}

/// An object, with whether it exists now.
pub fn random_change(random: &mut Rng, may_freeze: bool) -> (Value, bool) {
    let (id, node) = (random.u8(1..=5), random.usize(1..=NODES));
    let name = format!("s{id}");
    let object = match random.u8(..10) {
        0..5 => random_service(random, &name, id),
        5 => pod(&format!("p{node}-{}", id % 2), node, 3 + id % 2),
        6 if may_freeze => malformed_slice(&name),
        7 => slice(&name, &[random_endpoint(random)])
            .named(&format!("{name}-weighted"))
            .annotate("ovn-nb-agent/weight", random.choice(["0", "50", "x"]).unwrap()),
        _ => slice(&name, &(0..random.u8(..5)).map(|_| random_endpoint(random)).collect_vec()),
    };
    (object.0, random.u8(..6) > 0)
}

fn random_service(random: &mut Rng, name: &str, id: u8) -> Object {
    let mut service = service(name, &format!("10.96.0.{id}")).created(random.u32(2020..2023));
    let address = |random: &mut Rng| {
        random.choice(["192.0.2.1", "192.0.2.2", "172.18.0.1", "10.96.0.1"]).unwrap()
    };
    let node = |random: &mut Rng| format!("n{}", random.usize(1..=NODES));
    for _ in 0..random.u8(..7) {
        service = match random.u8(..16) {
            0 => service.port(random.choice([81, 30_080]).unwrap()),
            1 => service.node_port(random.u16(30_080..30_082)),
            2 => service.external(address(random)),
            3 => service.ingress(address(random)),
            4 => service.assigned(address(random)).annotate(ANNOUNCER, &node(random)),
            5 | 6 => service.local().set("spec.healthCheckNodePort", 31_000 + u16::from(id)),
            7 => service.internally_local(),
            8 => {
                service.affinity(60).set("spec.loadBalancerSourceRanges", json!(["203.0.113.0/24"]))
            }
            9 => service.label(PROXY_LABEL, random.choice(["other", "ovn-nb-agent"]).unwrap()),
            10 => service.annotate(
                "ovn-nb-agent/backends",
                random.choice(["s1=3,s2=1", "s3=1,s4=0", "x"]).unwrap(),
            ),
            11 => service.annotate("ovn-nb-agent/lb-algorithm", "maglev"),
            12 | 13 => service.annotate(
                "ovn-nb-agent/ports",
                random.choice(["all", "tcp/70-90", "udp/1-9"]).unwrap(),
            ),
            _ => service
                .ingress(&format!("198.51.100.{id}"))
                .egress(&[])
                .annotate(EGRESS_HOST, &node(random)),
        };
    }
    service
}

fn random_endpoint(random: &mut Rng) -> String {
    let node = random.usize(1..=NODES);
    let address = match random.u8(3..6) {
        5 => format!("172.18.0.{node}"),
        host => format!("10.244.{node}.{host}"),
    };
    let extra =
        random.choice(["", "", "draining", "unready", "zone=a", "zone=b", "node=n1"]).unwrap();
    format!("{address} n{node} {extra}")
}
