//! Which Service gets which address.
//!
//! The steps leave out the differences in docs/metallb.md, and MetalLB's own ties: there is one
//! pool that is reserved for nobody, priorities differ, and one Service at most waits.

use std::collections::BTreeMap;

use fastrand::Rng;
use itertools::Itertools;
use serde_json::json;

use crate::pair::Pair;
use crate::support::*;

const NAMESPACES: [&str; 3] = ["default", "red", "blue"];
const POOLS: usize = 5;

fn random_pool(n: usize, random: &mut Rng) -> Object {
    let mut ranges = vec![
        format!("198.18.{n}.0/30"),
        format!("198.18.{n}.253 - 198.18.{n}.255"),
        format!("2001:db8:{n}::/126"),
    ];
    random.shuffle(&mut ranges);
    ranges.truncate(random.usize(1..=3).max(if n == 0 { 2 } else { 1 }));
    let pool = (address_pool(&format!("p{n}"), &ranges.iter().map(String::as_str).collect_vec()))
        .set("spec.autoAssign", n == 0 || random.u8(..5) > 0)
        .set("spec.avoidBuggyIPs", random.bool());
    let mut allocation = match random.u8(..5) {
        0 => json!({"namespaces": [random.choice(NAMESPACES)]}),
        1 => {
            json!({"namespaceSelectors": [{"matchLabels": {"colour": "red"}}], "namespaces": ["blue"]})
        }
        2 => json!({"serviceSelectors": [{"matchLabels": {"tier": "1"}}]}),
        3 => json!({"serviceSelectors": [{"matchLabels": {"tier": "1"}}], "namespaces": ["red"]}),
        _ => json!({}),
    };
    allocation["priority"] = json!([0, 0, 30, 10, 20][n]);
    if n == 0 { pool } else { pool.set("spec.serviceAllocation", allocation) }
}

fn random_service(pair: &mut Pair, random: &mut Rng) -> Object {
    let policy = random
        .choice(["SingleStack", "SingleStack", "PreferDualStack", "RequireDualStack"])
        .unwrap();
    let mut service =
        (pair.service(random.choice(NAMESPACES).unwrap(), policy, random.u8(..4) == 0))
            .port(random.u16(80..85))
            .label("tier", random.choice(["1", "2"]).unwrap())
            .set("spec.selector.app", random.choice(["x", "y"]).unwrap());
    let prefix = random.choice(["metallb.io", "metallb.universe.tf"]).unwrap();
    let n = random.usize(..POOLS);
    let v4 = format!("198.18.{n}.{}", random.choice([0, 1, 2, 254]).unwrap());
    let listed =
        if policy == "SingleStack" { v4.clone() } else { format!("{v4}, 2001:db8:{n}::1") };
    for (chance, key, value) in [
        (0.75, "allow-shared-ip", random.choice(["a", "a", "b"]).unwrap().into()),
        (0.25, "address-pool", format!("p{}", random.choice([n, n, 0]).unwrap())),
        (0.15, "loadBalancerIPs", listed),
        // As on a Service that was restored from a backup.
        (0.3, "ip-allocated-from-pool", "gone".into()),
    ] {
        if random.f32() < chance {
            service = service.annotate(&format!("{prefix}/{key}"), &value);
        }
    }
    match random.u8(..20) {
        0..3 => service.local(),
        3 | 4 => service.set("spec.loadBalancerIP", v4),
        5 => service.set("spec.type", "ClusterIP").set("spec.allocateLoadBalancerNodePorts", ()),
        6 => service.set("spec.loadBalancerClass", "example.com/other"),
        _ => service,
    }
}

#[test]
fn metallb_and_the_agent_give_the_same_addresses_and_refusals() {
    let mut pair = Pair::start();
    let (first_seed, mut outcomes) = (setting("SEED", 1), Vec::new());
    for seed in first_seed..first_seed + setting("ROUNDS", 8) {
        let (random, mut services, mut pools) =
            (&mut Rng::with_seed(seed), Vec::<Object>::new(), Vec::new());
        for step in 0..50 {
            // A Service that lacks an address, or one of two, waits through this step at most.
            let waiting = services.extract_if(.., |service| {
                let stored = pair.sides[0].get(&*service);
                ingress_ips(&stored).split_whitespace().count()
                    < stored["spec"]["clusterIPs"].as_array().unwrap().len()
            });
            let waiting = waiting.collect_vec();
            let object = if pools.len() < POOLS && (pools.len() < 2 || step % 6 == 0) {
                pools.push(random_pool(pools.len(), random));
                pair.put(&pools[pools.len() - 1]);
                pools[pools.len() - 1].clone()
            } else if !services.is_empty() && random.u8(..4) == 0 {
                let gone = services.swap_remove(random.usize(..services.len()));
                pair.delete(&gone);
                gone
            } else {
                services.push(random_service(&mut pair, random));
                pair.put(&services[services.len() - 1]);
                services[services.len() - 1].clone()
            };
            let agreed = pair.agree(&format!("seed {seed}, step {step}: {}", object.0));
            let name = object.0["metadata"]["name"].as_str().unwrap();
            outcomes.push(match agreed.get(name).map(|(addresses, _)| addresses) {
                _ if object.0["kind"] != "Service" => "new pool",
                None => "deleted",
                Some(it) if it.is_empty() => "refused",
                Some(it) if agreed.values().filter(|(other, _)| other == it).count() > 1 => {
                    "shared"
                }
                Some(_) => "assigned",
            });
            waiting.iter().for_each(|service| pair.delete(service));
        }
        services.iter().chain(&pools).for_each(|object| pair.delete(object));
        pair.agree("the end");
    }
    let counts = BTreeMap::from_iter(outcomes.into_iter().counts());
    println!("the same after every step: {counts:?}");
    assert_eq!(counts.len(), 5, "the steps did not have every outcome");
}
