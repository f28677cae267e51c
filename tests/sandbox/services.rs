//! Service semantics, by which backend answers and which source it sees.

use itertools::Itertools;

use crate::lab::*;
use crate::support::*;

const EXTERNAL: &str = "203.0.113.1 2001:db8:e::1";
const JOIN_1: &str = "100.64.0.2 fd98::2";
const BOTH: [&str; 2] = ["p1a", "p2a"];

fn exposed() -> Object {
    web()
        .ingress(INGRESS)
        .node_port(30080)
        .set("spec.externalIPs", EXTERNAL.split(' ').collect::<Vec<_>>())
}

/// The ingress IP, the external IP and a node's NodePort.
fn entrances(family: Family, node: &str) -> [String; 3] {
    [family.at(INGRESS, 80), family.at(EXTERNAL, 80), family.at(&addresses(node), 30080)]
}

#[test]
fn a_cluster_ip_follows_the_internal_policy() {
    let lab = Lab::new();
    lab.apply(all![web(), pods(&BOTH)]);
    FAMILIES.into_iter().for_each(|family| {
        expect("p3b", &family.at(CLUSTER_IPS, 80), &from(&family.of("p3b"), &BOTH))
    });
    lab.apply(all![web().internally_local()]);
    for family in FAMILIES {
        expect("p1b", &family.at(CLUSTER_IPS, 80), &from(&family.of("p1b"), &["p1a"]));
        expect("p3b", &family.at(CLUSTER_IPS, 80), &["refused".into()]);
    }
}

#[test]
fn external_policy_cluster_masquerades_outside_clients_only() {
    let lab = Lab::new();
    lab.apply(all![exposed(), pods(&BOTH)]);
    [INGRESS, EXTERNAL].into_iter().for_each(|both| lab.route(both, "n1"));
    for family in FAMILIES {
        entrances(family, "n1")
            .into_iter()
            .for_each(|target| expect("outside", &target, &from(family.pick(JOIN_1), &BOTH)));
        entrances(family, "n3")
            .into_iter()
            .for_each(|target| expect("p3b", &target, &from(&family.of("p3b"), &BOTH)));
    }
}

#[test]
fn external_policy_local_keeps_the_source_and_short_circuits_pods_and_nodes() {
    let lab = Lab::new();
    lab.apply(all![
        exposed().local().internally_local().set("spec.healthCheckNodePort", 30999),
        pods(&BOTH)
    ]);
    [INGRESS, EXTERNAL].into_iter().for_each(|both| lab.route(both, "n1"));
    for family in FAMILIES {
        entrances(family, "n1")
            .into_iter()
            .for_each(|target| expect("outside", &target, &from(&family.of("outside"), &["p1a"])));
        for target in entrances(family, "n3") {
            expect("p3b", &target, &from(&family.of("p3b"), &BOTH));
            expect("n3", &target, &from(&family.of("join3"), &BOTH));
        }
        expect("p3b", &family.at(&addresses("n1"), 30080), &from(&family.of("n3"), &["p1a"]));
    }
    [INGRESS, EXTERNAL].into_iter().for_each(|both| lab.route(both, "n3"));
    FAMILIES.into_iter().for_each(|family| {
        entrances(family, "n3")
            .into_iter()
            .for_each(|target| expect("outside", &target, &["refused".into()]))
    });

    let health = |node| sh("outside", &format!("curl -si {}:30999", Family(false).of(node)));
    let (with, without) = (health("n1"), health("n3"));
    assert!(
        with.contains("200 OK")
            && with.contains("weight: 1")
            && with.contains(r#""localEndpoints":1"#),
        "{with}"
    );
    assert!(without.contains(" 503 "), "{without}");
}

#[test]
fn a_pod_and_a_host_network_endpoint_on_one_node_both_see_the_client() {
    let lab = Lab::new();
    lab.apply(all![
        web().node_port(30080).local(),
        pods(&["p1a"]),
        host_pod("n1").label("app", "web")
    ]);
    for family in FAMILIES {
        let clients = (0..16)
            .map(|n| format!("{}{}", family.pick("192.0.2. 2001:db8::"), 200 + n))
            .collect_vec();
        let configure = |verb| {
            clients.iter().map(|client| format!("ip address {verb} {client} dev lan")).join("; ")
        };
        sh("outside", &configure("replace"));
        let ask = |client: &String| {
            format!(
                "peer ask tcp {} 1 {}",
                family.at(&addresses("n1"), 30080),
                family.at(&format!("{client} {client}"), 0)
            )
        };
        becomes((vec!["n1".to_owned(), "p1a".into()], clients.clone()), || {
            let answers = sh("outside", &clients.iter().map(ask).join("; "));
            let (servers, seen): (Vec<_>, Vec<_>) = answers
                .lines()
                .map(|answer| answer.split_once(' ').unwrap_or((answer, "")))
                .unzip();
            (
                servers.into_iter().sorted().dedup().map(String::from).collect(),
                seen.into_iter().map(String::from).collect(),
            )
        });
        sh("outside", &configure("del"));
    }
}

#[test]
fn local_with_fallback_masquerades_only_on_the_nodes_without_an_endpoint() {
    let lab = Lab::new();
    let fallback = "traffic-policy.network.alpha.openshift.io/local-with-fallback";
    lab.apply(all![exposed().local().annotate(fallback, ""), pods(&["p2a"])]);
    [INGRESS, EXTERNAL].into_iter().for_each(|both| lab.route(both, "n1"));
    let through_n1 = |sources: &str, pod| {
        for family in FAMILIES {
            for target in entrances(family, "n1") {
                expect("outside", &target, &from(family.pick(sources), &[pod]));
            }
        }
    };
    through_n1(JOIN_1, "p2a");
    let mut held = Background::start("outside", "peer hold 198.51.100.1:80");
    assert_eq!(held.line(), "open");
    lab.apply(pods(&["p1a"]));
    through_n1(&addresses("outside"), "p1a");
    assert_eq!(held.finish(), ["p2a 100.64.0.2"]);
    lab.kubectl("delete pod web-p1a --grace-period 0 --force");
    through_n1(JOIN_1, "p2a");
    lab.kubectl(&format!("annotate service web {fallback}-"));
    expect("outside", "198.51.100.1:80", &["refused".into()]);
}

#[test]
fn a_local_service_leaves_the_other_ports_of_its_external_ip_alone() {
    let (lab, outside) = (Lab::new(), addresses("outside"));
    lab.apply(all![
        web().set("spec.externalIPs", outside.split(' ').collect_vec()).local(),
        pods(&["p1a"])
    ]);
    for family in FAMILIES {
        expect("p3b", &family.at(&outside, 80), &from(&family.of("p3b"), &["p1a"]));
        lab.sync();
        expect("p3b", &family.at(&outside, 8080), &from(&family.of("n3"), &["outside"]));
    }
}

#[test]
fn a_zone_prefers_its_own_endpoints_and_falls_back_to_all() {
    let lab = Lab::new();
    lab.apply(all![
        web().set("spec.trafficDistribution", "PreferClose"),
        pods(&["p1a", "p2a", "p3a"])
    ]);
    for family in FAMILIES {
        expect("p1b", &family.at(CLUSTER_IPS, 80), &from(&family.of("p1b"), &BOTH));
        expect("p3b", &family.at(CLUSTER_IPS, 80), &from(&family.of("p3b"), &["p3a"]));
    }
    lab.kubectl("delete pod web-p3a --grace-period 0 --force");
    FAMILIES.into_iter().for_each(|family| {
        expect("p3b", &family.at(CLUSTER_IPS, 80), &from(&family.of("p3b"), &BOTH))
    });
}

#[test]
fn a_proxy_address_really_goes_out() {
    let (lab, outside) = (Lab::new(), addresses("outside"));
    let with_mode = |mode| {
        let service = web().set("spec.ports.0.port", 8080).ingress(&outside);
        service
            .set("status.loadBalancer.ingress.0.ipMode", mode)
            .set("status.loadBalancer.ingress.1.ipMode", mode)
    };
    lab.apply(all![with_mode("VIP"), pods(&["p1a"])]);
    FAMILIES.into_iter().for_each(|family| {
        expect("p3b", &family.at(&outside, 8080), &from(&family.of("p3b"), &["p1a"]))
    });
    lab.apply(all![with_mode("Proxy")]);
    FAMILIES.into_iter().for_each(|family| {
        expect("p3b", &family.at(&outside, 8080), &from(&family.of("n3"), &["outside"]))
    });
}

#[test]
fn affinity_keeps_a_client_on_one_backend() {
    let lab = Lab::new();
    lab.apply(all![web(), pods(&BOTH)]);
    FAMILIES.into_iter().for_each(|family| {
        expect("p3b", &family.at(CLUSTER_IPS, 80), &from(&family.of("p3b"), &BOTH))
    });
    lab.apply(all![web().affinity(600)]);
    for family in FAMILIES {
        let seen = || answers("p3b", &format!("tcp {} 30", family.at(CLUSTER_IPS, 80)));
        until("one backend", || seen().len() == 1);
        assert!(
            BOTH.iter().any(|pod| seen() == from(&family.of("p3b"), &[pod]).into_iter().collect())
        );
    }
}

#[test]
fn source_ranges_let_in_only_the_listed_clients() {
    let lab = Lab::new();
    let ranges = vec!["192.0.2.1/32", "2001:db8::1/128", "10.244.3.4/32", "fd00:3::4/128"];
    lab.apply(all![exposed().set("spec.loadBalancerSourceRanges", ranges), pods(&["p2a"])]);
    lab.route(INGRESS, "n1");
    for family in FAMILIES {
        let (target, second) = (family.at(INGRESS, 80), family.at("192.0.2.2 2001:db8::2", 0));
        expect("outside", &target, &from(family.pick(JOIN_1), &["p2a"]));
        expect("p3b", &target, &from(&family.of("p3b"), &["p2a"]));
        for (place, source) in [("outside", &*second), ("p3a", ""), ("n3", "")] {
            assert_eq!(
                answers(place, &format!("tcp {target} 1 {source}")),
                ["timeout".into()].into(),
                "{place}"
            );
        }
        let node_port = format!("tcp {} 1 {second}", family.at(&addresses("n1"), 30080));
        assert_eq!(
            Vec::from_iter(answers("outside", &node_port)),
            from(family.pick(JOIN_1), &["p2a"])
        );
    }
}

#[test]
fn no_backend_means_a_refusal_and_a_pod_can_reach_itself() {
    let lab = Lab::new();
    lab.apply(all![exposed()]);
    lab.route(INGRESS, "n1");
    for family in FAMILIES {
        expect("p1a", &family.at(CLUSTER_IPS, 80), &["refused".into()]);
        expect("outside", &family.at(INGRESS, 80), &["refused".into()]);
        expect("outside", &family.at(&addresses("n2"), 30080), &["refused".into()]);
        assert_eq!(
            answers("p1a", &format!("udp {} 1", family.at(CLUSTER_IPS, 80))),
            ["refused".into()].into()
        );
    }
    lab.apply(pods(&["p1a"]));
    FAMILIES.into_iter().for_each(|family| {
        expect("p1a", &family.at(CLUSTER_IPS, 80), &from(family.pick(HAIRPIN), &["p1a"]))
    });
}

#[test]
fn a_udp_client_that_keeps_its_port_follows_a_backend_swap() {
    let lab = Lab::new();
    let reaches = |pod| {
        for family in FAMILIES {
            expect_from_one_socket("p3b", family, &family.at(CLUSTER_IPS, 80), pod);
        }
    };
    lab.apply(all![web(), pods(&["p1a"])]);
    reaches("p1a");
    lab.apply(pods(&["p2a"]));
    lab.kubectl("delete pod web-p1a --grace-period 0 --force");
    reaches("p2a");
}

#[test]
fn a_rolling_replacement_fails_no_connection_and_spares_an_open_one() {
    let (lab, targets) = (Lab::new(), FAMILIES.map(|family| family.at(CLUSTER_IPS, 80)));
    let are_served = |pods: [&str; 2]| {
        for (family, target) in FAMILIES.into_iter().zip(&targets) {
            expect("p3b", target, &from(&family.of("p3b"), &pods));
        }
    };
    lab.apply(all![web(), pods(&BOTH)]);
    are_served(BOTH);
    let mut held =
        targets.each_ref().map(|target| Background::start("p3b", &format!("peer hold {target}")));
    let stream = Background::start("p3b", &format!("peer stream {}", targets.join(" ")));
    held.iter_mut().for_each(|held| assert_eq!(held.line(), "open"));
    for (new, old, serving) in [("p1b", "p1a", ["p1b", "p2a"]), ("p2b", "p2a", ["p1b", "p2b"])] {
        lab.apply(pods(&[new]));
        // With no kubelet, the Pod stays terminating and ready.
        lab.kubectl(&format!("delete pod web-{old} --wait=false"));
        are_served(serving);
    }
    for (family, held) in FAMILIES.into_iter().zip(held) {
        assert!(from(&family.of("p3b"), &BOTH).contains(&held.finish()[0]));
    }
    lab.kubectl("delete pod web-p1a web-p2a --grace-period 0 --force");
    lab.sync();
    let rounds = stream.finish();
    assert!(rounds.len() > 20, "{rounds:?}");
    for round in &rounds {
        for (family, answer) in FAMILIES.into_iter().zip_eq(round.split(',')) {
            let right = from(&family.of("p3b"), &["p1a", "p1b", "p2a", "p2b"]);
            assert!(right.iter().any(|allowed| allowed == answer), "{answer}");
        }
    }
}
