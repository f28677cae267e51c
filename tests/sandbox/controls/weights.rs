//! Shares of Services, and weights of slices.

use serde_json::json;

use super::*;

const PAGE: &str = include_str!("../../../docs/weights.md");
const STABLE: [&str; 3] = ["p1a", "p2a", "p3a"];
const CANARY: [&str; 2] = ["p1b", "p2b"];

/// A Service that ovnkube serves, with these pods.
fn release(name: &str, cluster_ips: &str, places: &[&str]) -> Vec<Value> {
    let service =
        service(name, cluster_ips).set("spec.ports", json!([{"port": 80, "targetPort": 8080}]));
    let pods = pods(places).into_iter().map(|pod| Object(pod).label("app", name).0);
    all![service.set("spec.selector.app", name), pods]
}

fn releases() -> Vec<Value> {
    all![
        release("stable", "10.96.0.21 fd96::21", &STABLE),
        release("canary", "10.96.0.22 fd96::22", &CANARY)
    ]
}

fn set_shares(lab: &Lab, canary: u32) {
    let shares = format!("stable={},canary={canary}", 100 - canary);
    lab.kubectl(&format!("annotate --overwrite service web ovn-nb-agent/backends={shares}"));
    lab.settle();
}

/// Requires that no connection fails, and that `places` get their part within a point or within sampling error.
fn assert_share(places: &[&str], percent: f64, count: usize) {
    for_all(&three_ways(), |way| {
        let ask =
            |family| sh(way.client, &format!("peer ask tcp {} {}", way.target(family), count / 2));
        let counts = servers_in(&FAMILIES.map(ask).join("\n")).into_iter().counts();
        assert!(counts.keys().all(|server| server.starts_with('p')), "{way:?}: {counts:?}");
        let hits: usize = places.iter().filter_map(|&place| counts.get(place)).sum();
        let found = 100.0 * hits as f64 / count as f64;
        let sampling_error = 4.0 * (percent * (100.0 - percent) / count as f64).sqrt();
        println!("{percent}% from {}: {found:.2}% of {count}", way.client);
        assert!((found - percent).abs() <= sampling_error.max(1.0), "{way:?}: {counts:?}");
    });
}

fn connections() -> usize {
    setting("CONNECTIONS", if form_has("NETWORK=ovnkube") { 10_000 } else { 600 })
}

#[test]
fn a_canary_gets_its_share_whatever_its_number_of_pods() {
    let lab = lab();
    lab.apply(all![without_selector(), releases()]);
    set_shares(&lab, 50);
    served_by("tcp", &three_ways(), &["p1a", "p1b", "p2a", "p2b", "p3a"]);
    assert_share(&CANARY, 50.0, connections());
    run_example(PAGE, "canary=10");
    lab.settle();
    assert_share(&CANARY, 10.0, connections());
    set_shares(&lab, 1);
    assert_share(&CANARY, 1.0, connections());
    set_shares(&lab, 99);
    CANARY.iter().for_each(|pod| remove(&lab, pod));
    served_by("tcp", &three_ways(), &STABLE);
}

#[test]
fn changing_a_weight_fails_no_connection_whether_new_or_open() {
    let lab = lab();
    lab.apply(all![without_selector(), releases()]);
    set_shares(&lab, 0);
    served_by("tcp", &three_ways(), &STABLE);
    let start = |command: &str| {
        three_ways().map(|way| {
            Background::start(
                way.client,
                &format!("peer {command} {}", FAMILIES.map(|family| way.target(family)).join(" ")),
            )
        })
    };
    let mut held = start("hold");
    held.iter_mut().for_each(|client| assert_eq!(client.line(), "open"));
    let streams = start("stream");
    for canary in [1, 10, 50, 0, 37, 100] {
        set_shares(&lab, canary);
    }
    served_by("tcp", &three_ways(), &CANARY);

    let rounds = streams.into_iter().flat_map(Background::finish).join(",");
    let counts = servers_in(&rounds.replace(',', "\n")).into_iter().counts();
    println!("{} connections", counts.values().sum::<usize>());
    assert_eq!(counts.keys().sorted().join(" "), "p1a p1b p2a p2b p3a", "{counts:?}");
    let servers = servers_in(&held.into_iter().flat_map(Background::finish).join("\n"));
    assert!(
        servers.len() == 6 && servers.iter().all(|server| STABLE.contains(&&**server)),
        "{servers:?}"
    );
}

#[test]
fn a_slices_weight_counts_and_outlasts_a_typo_and_check_notices_a_wrong_one() {
    let lab = lab();
    lab.apply(all![
        without_selector(),
        slices("web-large", &["p1a"], 8080),
        slices("web-small", &["p2a"], 8080)
    ]);
    served_by("tcp", &three_ways(), &["p1a", "p2a"]);
    run_example(PAGE, "service.cilium.io/weight");
    lab.settle();
    assert_share(&["p2a"], 25.0, 600);

    until("the record", || {
        lab.annotation("web", "ovn-nb-agent/last-valid").matches("300").count() == 2
    });
    lab.kubectl(
        "annotate --overwrite endpointslice web-large-4 web-large-6 service.cilium.io/weight=3OO",
    );
    until("the Event", || {
        lab.kubectl("get events").contains("of EndpointSlice web-large-4: \"3OO\" is not a weight")
    });
    restart_node_agents_with("");
    lab.settle();
    assert_share(&["p2a"], 25.0, 600);

    if !form_has("NETWORK=central") {
        with_node_agent_paused("n1", || {
            let even = r#"'vips:"10.96.0.10:80"="10.244.1.3:8080,10.244.2.3:8080"'"#;
            sh("n1", &format!("ovn-nbctl set Load_Balancer default/web_tcp46_cluster {even}"));
            let findings = try_in("n1", "ovn-nb-agent check").out;
            assert!(
                findings.contains(
                    "10.244.1.3:8080 gets 50% of the connections of pods, and should get 75%"
                ),
                "{findings}"
            );
        });
    }
    lab.kubectl(
        "annotate --overwrite endpointslice web-large-4 web-large-6 service.cilium.io/weight=0",
    );
    served_by("tcp", &three_ways(), &["p2a"]);
}
