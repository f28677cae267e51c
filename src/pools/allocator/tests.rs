use itertools::Itertools;
use serde_json::{Value, json};

use super::*;
use crate::testing::*;

mod metallb;

fn asking(name: &str) -> Object {
    let id = name.as_bytes()[name.len() - 1];
    service(name, &format!("10.96.0.{id}")).in_pool("p").created(2000 + u32::from(id))
}

fn wanting(name: &str, host: u8) -> Object {
    asking(name).set("spec.loadBalancerIP", format!("192.0.2.{host}"))
}

fn sharer(name: &str, port: u16) -> Object {
    asking(name).sharing("192.0.2.15").port(port)
}

fn cluster(objects: Vec<Value>) -> Cluster {
    Cluster::new(all![nodes(1), pool("p", &["192.0.2.10-192.0.2.19"]), objects])
}

/// Describes each Service with its addresses and refusals.
fn assignments(cluster: &Cluster) -> String {
    let describe = |Assignment { name, ingress, refusals, .. }: Assignment| {
        let addresses =
            ingress.iter().flatten().map(|entry| entry.address.to_string().replace("192.0.2", ""));
        format!(
            "{}={}",
            name.name,
            addresses.chain(refusals.iter().map(|why| format!("({why})"))).join(" ")
        )
    };
    allocate(&cluster.state, Default::default(), &cluster.settings)
        .assignments
        .into_iter()
        .map(describe)
        .sorted()
        .join(", ")
}

#[test]
fn a_pool_gives_the_lowest_address_that_the_cluster_does_not_use() {
    let reported =
        node(1).set("status.addresses", json!([{"type": "ExternalIP", "address": "192.0.2.10"}]));
    let with_unknown_protocol = web()
        .ingress("192.0.2.10")
        .set("status.loadBalancer.ingress.0.ports", json!([{"port": 80, "protocol": "HTTP"}]));
    for (objects, expected) in [
        (all![asking("b"), asking("a")], "a=.10, b=.11"),
        (all![asking("a"), wanting("b", 10)], "a=.11, b=.10"),
        (all![asking("a"), web().external("192.0.2.10")], "a=.11"),
        (all![asking("a"), web().ingress("192.0.2.10")], "a=.11"),
        (all![asking("a"), with_unknown_protocol], "a=.11"),
        (all![asking("a"), service("web", "192.0.2.10")], "a=.11"),
        (all![asking("a"), reported], "a=.11"),
        (all![asking("a"), asking("b").assigned("192.0.2.10"), malformed_slice("b")], "a=.11"),
        (
            all![wanting("a", 10), web().external("192.0.2.10")],
            "a=(192.0.2.10 is the external IP of Service default/web)",
        ),
        (all![wanting("a", 10), web().external("192.0.2.10").port(81)], "a=.10"),
        (all![wanting("a", 1)], "a=(192.0.2.1 is outside pool p)"),
        (all![wanting("a", 1).assigned("192.0.2.12")], "a=.12 (192.0.2.1 is outside pool p)"),
        (all![asking("a").assigned("192.0.2.99")], "a=.99 (192.0.2.99 is outside pool p)"),
        (all![asking("a").in_pool("q")], "a=(there is no ExternalIPPool q)"),
    ] {
        assert_eq!(assignments(&cluster(objects)), expected);
    }
}

#[test]
fn an_external_ip_that_is_not_allowed_takes_nothing_from_a_pool() {
    for service in [asking("a"), wanting("a", 10)] {
        let mut cluster = cluster(all![service, web().external("192.0.2.10")]);
        cluster.settings.allowed_external_ips = Some(Vec::new());
        assert_eq!(assignments(&cluster), "a=.10");
    }
}

#[test]
fn families_classes_and_closed_pools() {
    let dual = |policy: &str| {
        service("a", "10.96.0.1 fd96::1").in_pool("p").set("spec.ipFamilyPolicy", policy)
    };
    let ranges = |ranges: &[&str]| pool("p", ranges).created(2020);
    let auto =
        || ranges(&["192.0.2.0/24", "fd11::/64"]).annotate("ovn-nb-agent/auto-assign", "true");
    let class = |class: &str| web().load_balancer().set("spec.loadBalancerClass", class);
    let many = (0..=10_000).map(|n| format!("fd11::{n:x}:0/112")).collect_vec();
    let two = ["192.0.2.7-192.0.2.7", "192.0.2.1-192.0.2.1"];
    let a = asking("a");
    for (objects, expected) in [
        (all![auto(), dual("RequireDualStack")], "a=.1 fd11::1"),
        (all![dual("PreferDualStack")], "a=.10"),
        (all![dual("RequireDualStack")], "a=(pool p has no IPv6 range)"),
        (
            all![
                dual("RequireDualStack")
                    .assigned("192.0.2.12")
                    .set("spec.loadBalancerIP", "192.0.2.13")
            ],
            "a=.12 (pool p has no IPv6 range)",
        ),
        (
            all![auto(), dual("").annotate("ovn-nb-agent/load-balancer-ips", "192.0.2.9,fd11::9")],
            "a=.9 fd11::9",
        ),
        (all![auto(), class("ovn-nb-agent")], "web=.1"),
        (all![auto(), class("example.com/other")], ""),
        (all![auto(), web().load_balancer()], ""),
        (all![class("ovn-nb-agent")], "web=(it names no pool"),
        (
            all![ranges(&two), a, asking("b"), asking("c")],
            "a=.1, b=.7, c=(pool p has no free IPv4 address)",
        ),
        (
            all![auto().annotate("ovn-nb-agent/namespaces", "x, y"), a],
            "a=(pool p gives it no address: it is kept for other",
        ),
        (
            all![auto(), pool("q", &["192.0.2.128/25"]).created(2010), a],
            "a=(pool p gives it no address: its range",
        ),
        (
            all![ranges(&many.iter().map(String::as_str).collect_vec()), a],
            "a=(pool p gives it no address: spec.ipRanges: 10001 entries",
        ),
        (
            all![ranges(&["172.18.0.0/24"]), a.clone().set("spec.loadBalancerIP", "172.18.0.1")],
            "a=(172.18.0.1 is an address of node n1)",
        ),
    ] {
        let found = assignments(&cluster(objects));
        assert!(found.starts_with(expected) && found.is_empty() == expected.is_empty(), "{found}");
    }
}

#[test]
fn a_newcomer_shares_only_if_every_holder_allows_it() {
    let local = |service: Object, app: &str| service.local().set("spec.selector.app", app);
    let holders = all![sharer("a", 80), local(sharer("b", 81), "one"), sharer("c", 82)];
    let across =
        pool("p", &["192.0.2.0/24"]).annotate("ovn-nb-agent/share-across-namespaces", "true");
    let unwilling = wanting("c", 15).port(82).assigned("192.0.2.15");
    for (objects, expected) in [
        (all![sharer("z", 83)], ".15"),
        (all![local(sharer("z", 83), "one")], ".15"),
        (all![sharer("z", 82)], "held by default/c and cannot be shared: both have port 82/TCP)"),
        (all![wanting("z", 15).port(83)], "default/z does not allow sharing)"),
        (all![sharer("z", 83), unwilling], "default/c does not allow sharing)"),
        (all![local(sharer("z", 83), "two")], "so one node could not serve both)"),
        (all![sharer("x/z", 83)], "needs ovn-nb-agent/share-across-namespaces on the pool)"),
        (all![sharer("x/z", 83), across], ".15"),
        (
            all![sharer("z", 82).assigned("192.0.2.15"), sharer("c", 82).assigned("192.0.2.15")],
            "because default/c had it first)",
        ),
    ] {
        let found = assignments(&cluster(all![holders, objects]));
        assert!(found.ends_with(expected), "{found}");
    }
}

#[test]
fn services_that_wait_for_each_other_swap_and_no_address_ever_has_two_holders() {
    for (wants, expected) in [
        (&[11, 10][..], "a=.11, b=.10, z=.12"),
        (&[11, 12, 10], "a=.11, b=.12, c=.10, z=.13"),
        (
            &[12, 12, 11],
            "a=.10 (192.0.2.12 is held by default/b and cannot be shared: default/a does not allow sharing), b=.12, c=.11, z=.13",
        ),
        (&[11, 15], "a=.11, b=.15, z=.12"),
    ] {
        let services = ["a", "b", "c"].into_iter().zip(wants).map(|(name, &to)| wanting(name, to));
        let services = services.chain([asking("z").created(1990)]).collect_vec();
        let holding = (10..)
            .zip(&services[..wants.len()])
            .map(|(host, service)| service.clone().assigned(&format!("192.0.2.{host}")).0);
        let mut cluster = cluster(all![services.last().unwrap(), holding.clone().collect_vec()]);
        for _round in 0..5 {
            let allocation = allocate(&cluster.state, Default::default(), &cluster.settings);
            let written = allocation.assignments.iter().map(|assignment| {
                let service = services
                    .iter()
                    .find(|object| object.0["metadata"]["name"] == *assignment.name.name)
                    .unwrap()
                    .clone();
                let Some(ingress) = assignment.ingress.iter().flatten().next() else {
                    return service.0;
                };
                assert!(
                    cluster
                        .state
                        .exposed_at(ingress.address)
                        .iter()
                        .all(|holder| holder == assignment.name)
                );
                service.assigned(&ingress.address.to_string()).0
            });
            cluster.put(written.collect());
        }
        assert_eq!(assignments(&cluster), expected);
    }
}

/// Gives a Service these addresses with a record that lists them, as from the pool `p`.
fn granted(service: Object, addresses: &str) -> Object {
    let message = format!("The ingress IPs {addresses} are from the ExternalIPPool p");
    service.assigned(addresses).set("status.conditions.0.message", message)
}

#[test]
fn an_address_stays_with_its_holder_whatever_becomes_of_its_pool() {
    let holder = granted(asking("a"), "192.0.2.15");
    let newcomer = asking("b").in_pool("q");
    for (case, pools, expected) in [
        (
            "deleted",
            all![],
            "a=.15 (there is no ExternalIPPool p), b=(there is no ExternalIPPool q)",
        ),
        (
            "renamed",
            all![pool("q", &["192.0.2.15-192.0.2.19"])],
            "a=.15 (there is no ExternalIPPool p), b=.16",
        ),
        (
            "split",
            all![pool("p", &["192.0.2.10-192.0.2.14"]), pool("q", &["192.0.2.15-192.0.2.19"])],
            "a=.15 (192.0.2.15 is outside pool p), b=.16",
        ),
        (
            "merged into another",
            all![pool("q", &["192.0.2.15-192.0.2.19", "192.0.2.30-192.0.2.39"])],
            "a=.15 (there is no ExternalIPPool p), b=.16",
        ),
    ] {
        assert_eq!(
            assignments(&Cluster::new(all![nodes(1), pools, holder, newcomer])),
            expected,
            "{case}"
        );
    }
}

#[test]
fn another_controllers_write_takes_no_address_away_and_adds_none() {
    let announced = || asking("a").annotate(ANNOUNCER, "n1");
    let holder = granted(announced(), "192.0.2.15");
    let written = |addresses| holder.clone().ingress(addresses);
    let wiped = announced().annotate("ovn-nb-agent/granted-addresses", "192.0.2.15");
    for (case, service) in [
        ("a node's address", written("172.18.0.1")),
        ("one more", written("192.0.2.16 192.0.2.15")),
        ("none", holder.clone().set("status.loadBalancer", ())),
        ("a whole new status", wiped.clone()),
        ("one with a node's address", wiped.ingress("172.18.0.1")),
    ] {
        let cluster = cluster(all![service, wanting("b", 16)]);
        assert_eq!(assignments(&cluster), "a=.15, b=.16", "{case}");
        let is_announced = |address| {
            crate::failover::election::announcers_of(ip(address), &cluster.state).is_some()
        };
        let has_record = cluster.state.services.get(&name("a")).unwrap().is_assigned();
        let found = ["192.0.2.15", "192.0.2.16", "172.18.0.1"].map(is_announced);
        assert_eq!(found, [has_record, false, false], "{case}");
    }
}

#[test]
fn antreas_sharers_all_keep_their_address_whichever_is_recorded_first() {
    let recorded = granted(sharer("a", 80), "192.0.2.15");
    let unrecorded = sharer("other/b", 81).ingress("192.0.2.15");
    let found = assignments(&cluster(all![recorded, unrecorded]));
    assert!(found.starts_with("a=.15") && found.contains("b=.15"), "{found}");
}

#[test]
fn the_gateway_and_what_something_else_answers_for_are_skipped() {
    let gateway = r#"{"default":{"mode":"shared","next-hops":["192.0.2.10"]}}"#;
    let node = node(1).annotate("k8s.ovn.org/l3-gateway-config", gateway);
    let Cluster { state, settings, .. } =
        &cluster(all![node, asking("a"), wanting("b", 10), wanting("c", 11)]);
    let unavailable = Unavailable { answered: [ip("192.0.2.11")].into(), ..Unavailable::default() };
    let describe = |assignment: &Assignment| {
        format!("{}{}", assignment.addresses().join(""), assignment.refusals.iter().join(""))
    };
    assert_eq!(
        allocate(state, unavailable, settings).assignments.iter().map(describe).collect_vec(),
        [
            "192.0.2.10 is the nodes' gateway",
            "something on the nodes' network answers ARP or NDP for 192.0.2.11",
            "192.0.2.12"
        ]
    );
}
