//! Direct server return.

use serde_json::{Value, json};

use super::*;
use crate::controls::{run_example, serve};
use crate::doctor::register_agents;

const PAGE: &str = include_str!("../../../docs/direct-server-return.md");
const MODE: &str = "service.cilium.io/forwarding-mode";
const SERVERS: [&str; 6] = ["p1a", "p2a", "p3a", "p3a:8081", "p3b", "p3b:8081"];

/// The Service `web`, with one TCP port and no selector.
pub fn without_selector() -> Object {
    service("web", CLUSTER_IPS).handed_over()
}

/// The slices of [`SERVERS`], which are placed 1, 1 and 4. Two of them run until the second result is dropped.
pub fn uneven_backends() -> (Vec<Value>, [Undo; 2]) {
    let on_port = |(family, (port, places)): (Family, (u16, &[&str]))| {
        let endpoints =
            places.iter().map(|place| format!("{} n{}", family.of(place), &place[1..2]));
        let slice = slice("web", &endpoints.collect_vec())
            .named(&format!("web-{port}-{}", family.pick("4 6")));
        slice.set("ports.0.port", port).label("endpointslice.kubernetes.io/managed-by", "test").0
    };
    let ports = [(8080, &["p1a", "p2a", "p3a", "p3b"][..]), (8081, &["p3a", "p3b"])];
    (
        iproduct!(FAMILIES, ports).map(on_port).collect(),
        ["p3a", "p3b"].map(|place| serve(place, 8081)),
    )
}

/// Turns direct server return on, and requires that every backend sees the client and has an even part.
pub fn assert_even_and_direct(both: &str) {
    run_example(PAGE, "forwarding-mode");
    let count = setting("CONNECTIONS", if form_has("NETWORK=ovnkube") { 9000 } else { 600 });
    for_all(&FAMILIES, |&family| {
        let (target, wanted) = (family.at(both, 80), from(&family.of("outside"), &SERVERS));
        becomes(wanted.clone(), || {
            answers("outside", &format!("tcp {target} 60")).into_iter().collect_vec()
        });
        let output = sh("outside", &format!("peer ask tcp {target} {count}"));
        let counts: BTreeMap<_, _> = output.lines().counts().into_iter().collect();
        println!("{counts:?}");
        assert_eq!(counts.keys().copied().collect_vec(), wanted);
        let even = count as f64 / SERVERS.len() as f64;
        // A short run cannot show a tenth.
        let tolerance = (even / 10.0).max(3.8 * even.sqrt());
        assert!(
            counts.values().all(|&found| (found as f64 - even).abs() <= tolerance),
            "{counts:?}"
        );
    });
}

/// Kills n1, and requires that only its own backend's connections are lost.
pub fn assert_only_n1s_are_lost(lab: &Lab, both: &str, wait_for_failover: impl Fn()) {
    let held = Held::to(both);
    let on_n1 = sh("p1a", "ss -Htn state established sport = 8080").lines().count();
    lab.cut_off("n1");
    wait_for_failover();
    let survivors = held.finish();
    println!("{on_n1} were on n1, and afterwards: {survivors:?}");
    assert!(on_n1 > 0 && survivors["lost"] == on_n1);
    lab.restore_nodes();
    // The lost connections' servers never hear of their end.
    sh("p1a", "ss -K state established sport = 8080");
}

#[test]
fn every_backend_sees_the_client_and_only_a_dead_nodes_connections_are_lost() {
    let lab = lab();
    let (slices, _servers) = uneven_backends();
    assert_eq!(announce(&lab, without_selector(), slices), "n1");
    let masqueraded = Held::to(FIRST);
    assert_even_and_direct(FIRST);
    assert_eq!(masqueraded.lost(), 0);
    assert_only_n1s_are_lost(&lab, FIRST, || drop(moved_from(&["n1"])));
}

#[test]
fn connections_outlast_new_endpoints_another_entry_a_restart_and_a_flush() {
    let lab = lab();
    let client = |family: Family, pods: &[&str]| from(&family.of("outside"), pods);
    let expect_pods = |pods: &[&str]| {
        for_all(&FAMILIES, |&family| {
            expect("outside", &family.at(INGRESS, 80), &client(family, pods))
        })
    };
    lab.route(INGRESS, "n1");
    let external =
        web().annotate(MODE, "dsr").set("spec.externalIPs", INGRESS.split(' ').collect_vec());
    lab.apply(all![external, pods(&["p2a"])]);
    expect_pods(&["p2a"]);
    let on_p2a = Held::to(INGRESS);

    lab.apply(pods(&["p1a", "p3a"]));
    expect_pods(&["p1a", "p2a", "p3a"]);
    let on_all = Held::to(INGRESS);
    lab.route(INGRESS, "n3");
    restart_node_agent_with("n3", "");
    // This node forgets which connections it has, but gets no packet while it is without its rules.
    let _held_back = Undo("outside", "nft delete table inet hold".into());
    let drops = "ip daddr 198.51.100.1 drop; ip6 daddr 2001:db8:f::1 drop";
    sh(
        "outside",
        &format!(
            "nft 'add table inet hold; add chain inet hold out {{ type filter hook output priority 0; {drops}; }}'"
        ),
    );
    sh("n2", "nft delete table netdev ovn-nb-agent-passing");
    until("n2's connections", || {
        try_in("n2", "nft list set netdev ovn-nb-agent-passing tracked4").out.contains("elements")
    });
    drop(_held_back);

    crate::upstream::terminate(&lab, "p2a");
    expect_pods(&["p1a", "p3a"]);
    assert_eq!(on_p2a.finish(), [("p2a".to_owned(), 100)].into());
    assert_eq!(on_all.finish().keys().collect_vec(), ["p1a", "p2a", "p3a"]);
}

#[test]
fn large_messages_affinity_and_source_ranges_work_and_a_sharer_ends_it() {
    let lab = lab();
    register_agents(&lab);
    lab.route(INGRESS, "n1");
    let direct = || web().ingress(INGRESS).annotate(MODE, "dsr");
    lab.apply(all![direct(), pods(&["p2a", "p3a"])]);
    let mut cases = FAMILIES.map(|family| (family, "outside", "udp")).to_vec();
    cases.extend(families_with_path_mtu().iter().map(|&family| (family, "far", "tcp:0:20000")));
    // The userspace datapath loses most fragments.
    if form_has("DATAPATH=kernel") {
        cases.extend(FAMILIES.map(|family| (family, "outside", "udp:4000:4000")));
    }
    for (family, client, kind) in cases {
        let target = family.at(INGRESS, 80);
        expect(client, &target, &from(&family.of(client), &["p2a", "p3a"]));
        lab.forget_connections();
        // A client's first large datagram only tells it the pods' MTU.
        if kind.starts_with("udp") {
            answers(client, &format!("{kind} {target} 2"));
        }
        let found = answers(client, &format!("{kind} {target} 24")).into_iter().collect_vec();
        assert_eq!(found, from(&family.of(client), &["p2a", "p3a"]), "{kind}");
    }
    // The host's own nft may be older, and must be able to list the table.
    sh("n2", "old-nft list table netdev ovn-nb-agent-passing");
    assert!(try_in("outside", "ovn-nb-agent doctor").out.contains("no port security"));

    let ranges = json!(["192.0.2.1/32", "2001:db8::1/128"]);
    lab.apply(all![direct().affinity(600).set("spec.loadBalancerSourceRanges", ranges)]);
    for family in FAMILIES {
        let target = family.at(INGRESS, 80);
        becomes(["timeout".to_owned()].into(), || answers("far", &format!("tcp {target} 1")));
        let through = |node| {
            lab.route(INGRESS, node);
            answers("outside", &format!("tcp {target} 12"))
        };
        until("one backend", || {
            ["n1", "n2", "n3"].into_iter().flat_map(through).unique().count() == 1
        });
        assert!(through("n1").iter().all(|answer| answer.ends_with(&family.of("outside"))));
    }

    lab.apply(all![service("sharer", "10.96.0.11").handed_over().port(81).ingress("198.51.100.1")]);
    until("the Event", || {
        lab.kubectl("get events --field-selector reason=NoDirectServerReturn")
            .contains("198.51.100.1")
    });
    until("the fallback", || {
        answers("outside", "tcp 198.51.100.1:80 8")
            .iter()
            .all(|answer| server_in(answer).is_some() && !answer.ends_with("192.0.2.1"))
    });
}
