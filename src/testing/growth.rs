//! A benchmark: how the deciders' time grows along each axis.

use std::hint::black_box;
use std::time::Instant;

use itertools::Itertools;
use serde_json::{Value, json};

use super::*;
use crate::egress::EgressServices;
use crate::failover::election::{Request, elect};
use crate::pools::bgp::{Bgp, configurations};

/// The objects for a size.
type Axis = fn(usize) -> Vec<Value>;

fn address(prefix: u8, n: usize) -> String {
    format!("{prefix}.{}.{}.{}", n >> 16, (n >> 8) & 255, n & 255)
}

fn numbered(n: usize) -> Object {
    service(&format!("s{n}"), &address(11, n))
}

fn many(count: usize, one: impl Fn(usize) -> Vec<Value>) -> Vec<Value> {
    (1..=count).flat_map(one).collect()
}

/// Applies the objects, renders every row, allocates and elects. Gives the least of three times.
fn seconds(objects: Vec<Value>) -> f64 {
    let once = |objects| {
        let start = Instant::now();
        let cluster = Cluster::with_metallb(objects);
        let Cluster { state, settings, .. } = &cluster;
        let egress = EgressServices::new(state, settings);
        black_box(Rendered::new(&cluster));
        black_box(crate::pools::allocator::allocate(state, Default::default(), settings));
        black_box(elect(Request::all(state, &egress, settings), state, &Default::default()));
        black_box(
            Bgp::new(state, settings, &egress, &Default::default(), |_| Vec::new())
                .map(|mut bgp| configurations(&mut bgp)),
        );
        start.elapsed().as_secs_f64()
    };
    [(); 3].map(|()| once(objects.clone())).into_iter().fold(f64::MAX, f64::min)
}

#[test]
#[ignore = "a benchmark"]
fn benchmark_growth() {
    fn ports(count: usize) -> Value {
        (1..=count).map(|n| json!({"name": format!("p{n}"), "port": n})).collect()
    }
    fn addresses(count: usize) -> Vec<String> {
        (1..=count).map(|n| address(12, n)).collect()
    }
    let axes: [(_, Axis); 15] = [
        ("ports", |n| {
            all![
                web().ingress("12.0.0.1").local().set("spec.ports", ports(n)),
                slice("web", &["10.244.1.3 n1"]).set("ports", ports(n))
            ]
        }),
        ("addresses", |n| {
            all![
                web().local().set("spec.externalIPs", addresses(n)),
                slice("web", &["10.244.1.3 n1"])
            ]
        }),
        ("endpoints", |n| {
            all![
                web().node_port(30080).local(),
                slice(
                    "web",
                    &addresses(n).iter().map(|address| format!("{address} n1")).collect_vec()
                )
            ]
        }),
        ("ranges of a pool, each with a user", |n| {
            let ranges =
                addresses(n).iter().map(|address| format!("{address}-{address}")).collect_vec();
            all![
                pool("p", &ranges.iter().map(String::as_str).collect_vec()),
                many(n, |n| all![numbered(n).in_pool("p")])
            ]
        }),
        ("pools, each with a user", |n| {
            many(n, |n| {
                let name = format!("p{n}");
                let range = format!("{0}-{0}", address(15, n));
                all![pool(&name, &[&range]), numbered(n).assigned(&address(15, n)).in_pool(&name)]
            })
        }),
        ("pools, each with a holder that names none", |n| {
            many(n, |n| {
                let range = format!("{0}-{0}", address(15, n));
                let holder = numbered(n)
                    .assigned(&address(15, n))
                    .set("metadata.annotations", json!({}))
                    .set("spec.loadBalancerClass", "ovn-nb-agent");
                all![pool(&format!("p{n}"), &[&range]), holder]
            })
        }),
        ("IPAddressPools, each with a user", |n| {
            let with_users = many(n, |n| {
                let range = format!("{}/32", address(15, n));
                all![
                    address_pool(&format!("p{n}"), &[&range]),
                    numbered(n).adopted(&address(15, n))
                ]
            });
            all![l2_advertisement("a"), with_users]
        }),
        ("pool users", |n| {
            many(n, |n| {
                all![numbered(n).assigned(&address(12, n)), numbered(n + 100_000).in_pool("p")]
            })
        }),
        ("users of an IPAddressPool, with BGP", |n| {
            let users = many(n, |n| {
                let served = slice(&format!("s{n}"), &["10.244.1.3 n1"]);
                all![
                    numbered(n).adopted(&address(15, n)),
                    served,
                    numbered(n + 100_000).load_balancer()
                ]
            });
            all![
                address_pool("p", &["15.0.0.0/8"]),
                bgp_advertisement("a"),
                bgp_peer("r", "192.0.2.1"),
                users
            ]
        }),
        ("those with one sharing key and one port", |n| {
            let users = many(n, |n| all![numbered(n).asking("allow-shared-ip", "key")]);
            all![address_pool("p", &["15.0.0.0/8"]), users]
        }),
        ("sharers of a pool address", |n| {
            many(n, |n| {
                all![numbered(n).assigned("12.0.0.1").sharing("12.0.0.1").port(n as u16).local()]
            })
        }),
        ("sharers of an external IP", |n| {
            many(n, |n| all![numbered(n).external("12.0.0.1").port(n as u16).local()])
        }),
        ("claims on one port", |n| many(n, |n| all![numbered(n).external("12.0.0.1")])),
        ("egress services in a namespace", |n| {
            many(n, |n| {
                let (name, pod_ip) = (format!("s{n}"), address(13, n));
                let pod = pod(&name, 1, 3).set("status", json!({"podIP": pod_ip}));
                all![
                    numbered(n).assigned(&address(12, n)).local().egress(&[]),
                    pod,
                    slice(&name, &[format!("{pod_ip} n1")])
                ]
            })
        }),
        ("nodes, each with an endpoint", |n| {
            let node =
                |n| node(1).named(&format!("n{n}")).addresses(&[&format!("{}/8", address(14, n))]);
            let endpoints = (1..=n).map(|n| format!("{} n{n}", address(13, n))).collect_vec();
            all![
                many(n, |n| all![node(n)]),
                web().assigned("12.0.0.1").local(),
                slice("web", &endpoints)
            ]
        }),
    ];
    for (axis, objects) in axes {
        let [small, large] =
            [500, 5000].map(|n| seconds(all![nodes(3), pool("p", &["12.0.0.0/8"]), objects(n)]));
        println!(
            "| {axis} | {:.1} ms | {:.0} ms | {:.1} |",
            small * 1e3,
            large * 1e3,
            large / small
        );
    }
}
