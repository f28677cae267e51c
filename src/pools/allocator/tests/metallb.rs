//! The rules that `make test-metallb` compares with the real controller, and the differences.

use serde_json::{Value, json};

use super::assignments;
use crate::testing::*;

fn balancer(name: &str) -> Object {
    let id = name.as_bytes()[name.len() - 1];
    service(name, &format!("10.96.0.{id}")).load_balancer().created(2000 + u32::from(id))
}

fn dual(policy: &str, cluster_ips: &str) -> Object {
    service("a", cluster_ips).load_balancer().set("spec.ipFamilyPolicy", policy)
}

fn reserved(name: &str, range: &str, allocation: Value) -> Object {
    address_pool(name, &[range]).set("spec.serviceAllocation", allocation)
}

/// An expected text that ends in `…` is only the start.
#[track_caller]
fn check(cases: Vec<(Vec<Value>, &str)>) {
    for (objects, expected) in cases {
        let usual = address_pool("p", &["192.0.2.10 - 192.0.2.19"]);
        let found = assignments(&Cluster::with_metallb(all![nodes(1), usual, objects]));
        match expected.strip_suffix('…') {
            Some(start) => assert!(found.starts_with(start), "{found} is not {expected}"),
            None => assert_eq!(found, expected),
        }
    }
}

#[test]
fn pools_are_chosen_by_priority_and_used_up_in_their_order() {
    let a = balancer("a");
    let b = balancer("b");
    let tier = json!([{"matchLabels": {"tier": "1"}}]);
    let ranges = |ranges: &[&str]| address_pool("p", ranges);
    let by_namespace = reserved("q", "192.0.2.20/32", json!({"namespaceSelectors": tier}));
    let by_service = reserved("q", "192.0.2.20/32", json!({"serviceSelectors": tier}));
    let manual = address_pool("q", &["192.0.2.20/32"]).set("spec.autoAssign", false);
    let ranked = [("q", 20, 0), ("r", 30, 9), ("s", 40, 5)].map(|(name, host, priority)| {
        reserved(name, &format!("192.0.2.{host}/32"), json!({"priority": priority})).0
    });
    check(vec![
        (all![ranges(&["192.0.2.9/32", "192.0.2.0/30"]), a, b], "a=.9, b=.0"),
        (all![ranges(&["192.0.2.0/30"]).set("spec.avoidBuggyIPs", true), a], "a=.1"),
        (all![ranked, a, b, balancer("c"), balancer("d")], "a=.40, b=.30, c=.20, d=.10"),
        (
            all![reserved("q", "192.0.2.20/32", json!({"namespaces": ["x"]})), a, balancer("x/b")],
            "a=.10, b=.20",
        ),
        (all![by_namespace, a, global("v1", "Namespace", "default").label("tier", "1")], "a=.20"),
        (all![by_namespace, a], "a=.10"),
        (all![by_service, a, b.clone().label("tier", "1")], "a=.10, b=.20"),
        (
            all![by_service, a.clone().asking("address-pool", "q")],
            "a=(pool metallb-system/q gives it no address: it is kept for other Services)",
        ),
        (all![manual, a, b.clone().asking("address-pool", "q")], "a=.10, b=.20"),
        (all![manual, a.clone().annotate("metallb.universe.tf/address-pool", "q")], "a=.20"),
        (
            all![
                manual,
                a.clone()
                    .annotate("metallb.universe.tf/address-pool", "q")
                    .asking("address-pool", "")
            ],
            "a=.10",
        ),
        (all![a.clone().asking("address-pool", "q")], "a=(there is no IPAddressPool q)"),
        (
            all![ranges(&["192.0.2.9/32"]), a, b],
            "a=.9, b=(pool metallb-system/p has no free IPv4 address)",
        ),
        (all![address_pool("b", &["192.0.2.x/24"]), a], "a=.10"),
        (all![a.clone().set("spec.loadBalancerClass", "other")], ""),
        (all![pool("p", &["192.0.2.64/28"]), a.clone().in_pool("p"), b], "a=.65, b=.10"),
    ]);
}

#[test]
fn a_services_addresses_are_from_one_pool() {
    let v4_first = "10.96.0.1 fd96::1";
    let v6_first = "fd96::1 10.96.0.1";
    let v6 = address_pool("q", &["fd11::/64"]);
    let both = address_pool("r", &["fd22::/64", "192.0.2.20/32"]);
    let listing = |ips| dual("RequireDualStack", v4_first).asking("loadBalancerIPs", ips);
    check(vec![
        (all![v6, both, dual("RequireDualStack", v6_first)], "a=.20 fd22::"),
        (all![v6, both, dual("PreferDualStack", v4_first)], "a=.20 fd22::"),
        (all![v6, dual("PreferDualStack", v4_first)], "a=.10"),
        (all![v6, dual("PreferDualStack", v6_first)], "a=fd11::"),
        (
            all![v6, dual("RequireDualStack", v4_first)],
            "a=(pool metallb-system/p has no IPv6 range)",
        ),
        (all![both, dual("PreferDualStack", v4_first).ingress("fd22::7")], "a=fd22::7 .20"),
        (all![both, listing("fd22::7, 192.0.2.20")], "a=fd22::7 .20"),
        (all![v6, listing("192.0.2.10,fd11::7")], "a=(fd11::7 is outside pool metallb-system/p)"),
        (all![listing("192.0.2.10")], "a=(it must ask for one address in each family…"),
        (
            all![listing("192.0.2.10").set("spec.loadBalancerIP", "192.0.2.10")],
            "a=(annotation metallb.io/loadBalancerIPs: spec.loadBalancerIP is set too)",
        ),
        (
            all![balancer("a").asking("loadBalancerIPs", "192.0.2.99")],
            "a=(it asks for 192.0.2.99, which is in no IPAddressPool)",
        ),
    ]);
}

#[test]
fn services_with_one_key_share_the_first_address_that_they_may() {
    let sharer = |name, port| balancer(name).asking("allow-shared-ip", "k").port(port);
    let local = |service: Object, app: &str| service.local().set("spec.selector.app", app);
    let a = sharer("a", 80);
    check(vec![
        (
            all![a, sharer("x/b", 81), sharer("c", 80), sharer("d", 81), sharer("e", 82)],
            "a=.10, b=.10, c=.11, d=.11, e=.10",
        ),
        (all![a.clone().ingress("192.0.2.15"), sharer("b", 81)], "a=.15, b=.10"),
        (
            all![a, sharer("b", 81).asking("allow-shared-ip", "other"), balancer("c").port(82)],
            "a=.10, b=.11, c=.12",
        ),
        (
            all![
                a,
                local(sharer("b", 81), "x"),
                local(sharer("c", 82), "x"),
                local(sharer("d", 83), "y")
            ],
            "a=.10, b=.11, c=.11, d=.12",
        ),
        (
            all![
                a.clone().ingress("192.0.2.15"),
                sharer("b", 81).asking("loadBalancerIPs", "192.0.2.15")
            ],
            "a=.15, b=.15",
        ),
        (
            all![
                a.clone().ingress("192.0.2.15"),
                sharer("b", 80).asking("loadBalancerIPs", "192.0.2.15")
            ],
            "a=.15, b=(192.0.2.15 is held by default/a and cannot be shared: both have port 80/TCP)",
        ),
    ]);
}

#[test]
fn only_a_request_that_can_be_met_moves_an_address() {
    let a = balancer("a").adopted("192.0.2.15");
    let q = address_pool("q", &["192.0.2.20/32"]);
    let swapped =
        all![address_pool("p", &["192.0.2.20/32"]), address_pool("q", &["192.0.2.15/32"])];
    check(vec![
        (all![balancer("a").ingress("192.0.2.15")], "a=.15"),
        (all![q, a.clone().asking("address-pool", "q")], "a=.20"),
        (all![a.clone().asking("loadBalancerIPs", "192.0.2.16")], "a=.16"),
        (all![a.clone().asking("address-pool", "q")], "a=.15 (there is no IPAddressPool q)"),
        (all![a.clone().asking("loadBalancerIPs", "x")], "a=.15 (annotation…"),
        (
            all![a, address_pool("p", &["192.0.2.20/32"])],
            "a=.15 (192.0.2.15 is outside pool metallb-system/p)",
        ),
        (all![swapped, a.clone().asking("address-pool", "p")], "a=.15 (192.0.2.15 is outside…"),
        (all![a, reserved("p", "192.0.2.0/24", json!({"namespaces": ["x"]}))], "a=.15"),
        (
            all![a, balancer("b").port(81).adopted("192.0.2.15")],
            "a=.15 (192.0.2.15 is held by default/b…",
        ),
        (
            all![balancer("a").ingress("203.0.113.1")],
            "a=(its address 203.0.113.1 is in no IPAddressPool…",
        ),
    ]);
}

#[test]
fn a_pool_counts_its_addresses_as_metallb_does() {
    for (ranges, expected) in [
        (&["10.0.0.0/23", "fd11::/120"][..], [508, 256]),
        (&["10.0.0.250-10.0.1.0", "10.0.2.1/32"], [6, 0]),
        (&["fd11::/48", "fd22::/64"], [0, i64::MAX]),
    ] {
        let state = state(all![address_pool("p", ranges).set("spec.avoidBuggyIPs", true)]);
        let status = state.pools.iter().next().unwrap().1.new_status([0, 0]).unwrap();
        assert_eq!([&status["availableIPv4"], &status["availableIPv6"]], expected, "{ranges:?}");
    }
}

#[test]
fn a_dual_stack_service_lets_go_for_a_swap_only_if_that_meets_its_whole_request() {
    let pool = address_pool("p", &["192.0.2.0/24", "fd11::/64"]);
    let holder = |name: &str, id: u32, asked: &str| {
        let service = service(name, &format!("10.96.0.{id} fd96::{id}")).created(2000 + id);
        service.asking("loadBalancerIPs", asked).adopted(&format!("192.0.2.{id} fd11::{id}"))
    };
    let b = holder("b", 2, "192.0.2.1,fd11::1");
    let c = holder("c", 3, "192.0.2.3,fd11::3");
    for (asked_by_a, expected) in
        [("192.0.2.2,fd11::2", "b=("), ("192.0.2.2,fd11::3", "b=.2 fd11::2 (")]
    {
        let objects = all![nodes(1), pool, holder("a", 1, asked_by_a), b, c];
        let found = assignments(&Cluster::with_metallb(objects));
        assert!(found.starts_with("a=.1 fd11::1 (") && found.contains(expected), "{found}");
    }
}
