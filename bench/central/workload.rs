//! The seeded Services and endpoints.

use fastrand::Rng;
use serde_json::Value;

use crate::support::*;

/// One Service in this many has 1,000 endpoints.
const GIANT_EVERY: usize = 2500;
/// How many Services the changes go round.
pub const CHANGING: usize = 100;

/// 70% ClusterIP, 10% with zone hints, 10% NodePort, and 10% LoadBalancer with `Local`.
pub fn objects(services: usize, nodes: usize) -> Vec<Value> {
    let mut random = Rng::with_seed(seed(1));
    let pair = |s: usize| {
        let (name, address) = (format!("s{s}"), format!("{}.{}", 1 + s / 250, 1 + s % 250));
        let (plain, port) =
            (service(&name, &format!("10.96.{address}")), 20_000 + (s / 10 * 2 + s % 2) as u16);
        let service = match s % 10 {
            8 => plain.node_port(port),
            9 => plain
                .ingress(&format!("198.18.{address}"))
                .node_port(port)
                .local()
                .set("spec.healthCheckNodePort", port + 10_000),
            _ => plain,
        };
        let count = if s % GIANT_EVERY == 1 { 1000 } else { random.usize(1..=9) };
        let endpoint = |_| {
            let n = random.usize(1..=nodes);
            let hint = if s % 10 == 7 { ["zone=c", "zone=a", "zone=b"][n % 3] } else { "" };
            format!("10.244.{n}.{} n{n} {hint}", random.u8(3..255))
        };
        all![service, slice(&name, &(0..count).map(endpoint).collect::<Vec<_>>())]
    };
    (0..services).flat_map(pair).collect()
}

/// The change numbered `at`, to a plain Service, with the address that marks it.
pub fn change(at: usize) -> (Object, String) {
    let marker = format!("10.{}.{}.{}", 128 + at / 62_500, at / 250 % 250, 1 + at % 250);
    let endpoints = [&marker, "10.244.1.3", "10.244.1.4", "10.244.2.3", "10.244.2.4"];
    (slice(&format!("s{}", at % CHANGING * 10), &endpoints), marker)
}
