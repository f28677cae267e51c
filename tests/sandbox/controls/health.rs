//! Active checks.

use std::net::IpAddr;
use std::time::UNIX_EPOCH;

use serde_json::json;

use super::*;
use crate::slow_command::SlowCommand;

const PAGE: &str = include_str!("../../../docs/health-checks.md");
const FAILING: &str = "ovn-nb-agent/failing-endpoints";

/// Has a place treat what comes to its port 8080 with a rule, until the result is dropped.
fn treat(place: &'static str, rule: &str) -> Undo {
    let chain = format!("{{ type filter hook input priority 0; tcp dport 8080 {rule}; }}");
    sh(place, &format!("nft 'add table inet treat; add chain inet treat in {chain}'"));
    Undo(place, "nft delete table inet treat".into())
}

fn failing(lab: &Lab, places: &[&str]) {
    let addresses =
        FAMILIES.into_iter().flat_map(|family| places.iter().map(move |place| family.of(place)));
    let addresses = addresses.map(|address| address.parse::<IpAddr>().unwrap()).sorted();
    becomes(addresses.format(",").to_string(), || lab.annotation("web", FAILING));
}

#[test]
fn a_ready_but_dead_backend_gets_no_connections_and_comes_back() {
    let lab = lab();
    lab.apply(all![without_selector(), slices("web", &["p1a", "p2a", "outside"], 8080)]);
    run_example(PAGE, "health-check=tcp");
    served_by("tcp", &three_ways(), &["outside", "p1a", "p2a"]);

    let silent_pod = treat("p1a", "drop");
    let closed_outside = treat("outside", "reject with tcp reset");
    failing(&lab, &["p1a", "outside"]);
    served_by("tcp", &three_ways(), &["p2a"]);
    let explanation = sh(&zones()[0], "ovn-nb-agent explain default/web");
    assert!(explanation.contains("Health check tcp: failing at"), "{explanation}");

    // Neither a new leader nor a restarted prober lets a dead backend in, or misses its return.
    let mut watch = Background::start(
        "outside",
        "kubectl get service web --watch -o name & read -r end || kill $!",
    );
    watch.line();
    docker(&["restart", container("agent"), container("agent2")]);
    restart_node_agent_with("n1", "");
    drop(closed_outside);
    failing(&lab, &["p1a"]);
    served_by("tcp", &three_ways(), &["outside", "p2a"]);
    // Each family's address has come back, in one patch or in two.
    assert!(watch.finish().len() <= FAMILIES.len());

    drop(silent_pod);
    failing(&lab, &[]);
    served_by("tcp", &three_ways(), &["outside", "p1a", "p2a"]);
}

/// How many connections each client makes in each family while a backend is dead.
const WAITING: usize = 12;

/// With a consistent hash, the host picks the backend in local gateway mode. So both conntrack tables get entries.
fn hashed() -> Object {
    without_selector().annotate("service.cilium.io/lb-algorithm", "maglev")
}

/// Starts clients on each way, and returns once each waits for an answer.
fn start_waiting_clients() -> [Background; 3] {
    let clients = three_ways().map(|way| {
        let questions =
            FAMILIES.map(|family| format!("tcp {}\n", way.target(family)).repeat(WAITING));
        Background::start(way.client, &format!("printf '{}' | peer batch 0 25", questions.concat()))
    });
    for way in three_ways() {
        let waiting = "ss -Htn state syn-sent dport = 80";
        until("a waiting connection", || !sh(way.client, waiting).is_empty());
    }
    clients
}

/// Conntrack remembers the backend of an unanswered SYN, for its retransmissions and for the next user of its port.
#[test]
fn a_connection_that_waits_for_a_dead_backend_gets_a_living_one() {
    let lab = lab();
    let service = hashed().annotate("ovn-nb-agent/health-check", "tcp");
    lab.apply(all![service, slices("web", &["p1a", "p2a"], 8080)]);
    served_by("tcp", &three_ways(), &["p1a", "p2a"]);
    // The pod's prober stands still until the clients wait.
    let (_dead, clients) =
        with_node_agent_paused("n1", || (treat("p1a", "drop"), start_waiting_clients()));
    for client in clients {
        assert_eq!(servers_in(&client.finish().join("\n")), ["p2a"; 2 * WAITING]);
    }
}

#[test]
fn a_connection_that_waits_for_a_departed_backend_gets_a_living_one() {
    let lab = lab();
    lab.apply(all![hashed(), slices("web", &["p1a", "p2a"], 8080)]);
    served_by("tcp", &three_ways(), &["p1a", "p2a"]);
    let _dead = treat("p1a", "drop");
    let clients = start_waiting_clients();
    lab.apply(slices("web", &["p2a"], 8080));
    for client in clients {
        assert_eq!(servers_in(&client.finish().join("\n")), ["p2a"; 2 * WAITING]);
    }
}

/// An overloaded pod turns unready, and answers late. The Service is `Local` because, on the userspace datapath, a
/// gateway router does not masquerade a repeated SYN, which resets the connection under any proxy.
#[test]
fn a_connection_that_is_answered_while_conntrack_is_read_is_kept() {
    let lab = lab();
    let on_n1 = |pods: &[&str]| {
        let endpoints = pods.iter().map(|pod| format!("{} n1", FAMILIES[0].of(pod))).collect_vec();
        let slice = slice("web", &endpoints).set("ports.0.port", 8080);
        slice.label("endpointslice.kubernetes.io/managed-by", "test")
    };
    lab.apply(all![without_selector().local(), on_n1(&["p1a", "p1b"])]);
    let target = Way::ingress_ip().target(FAMILIES[0]);
    expect("outside", &target, &from(&FAMILIES[0].of("outside"), &["p1a", "p1b"]));
    let overloaded = treat("p1a", "drop");
    let targets = vec![target; 2 * WAITING].join(" ");
    let mut client = Background::start("outside", &format!("TIMEOUT_MS=60000 peer hold {targets}"));
    let is_waiting = "ss -Htno state syn-sent dport = 80 | grep -v ',0)'";
    until("a repeated SYN", || try_in("outside", is_waiting).code == Some(0));

    let conntrack = SlowCommand::conntrack("n1", "-L -p tcp --state SYN_SENT -u UNREPLIED");
    lab.apply(all![on_n1(&["p1b"])]);
    conntrack.wait_for_runs(1);
    drop(overloaded);
    assert_eq!(client.line(), "open");
    conntrack.release();
    conntrack.wait_for_runs(2);
    let servers = servers_in(&client.finish().join("\n"));
    assert_eq!(servers.iter().sorted().dedup().collect_vec(), ["p1a", "p1b"]);
}

#[test]
fn only_its_own_node_probes_a_pod_and_if_all_fail_all_stay() {
    let lab = lab();
    let policy = namespaced("networking.k8s.io/v1", "NetworkPolicy", "closed")
        .set("spec", json!({"podSelector": {}}));
    let management = FAMILIES.map(|family| family.of("management1"));
    let strangers = format!(
        "ip saddr != {} counter; tcp dport 8080 ip6 saddr != {} counter",
        management[0], management[1]
    );
    let counting = treat("p1a", &strangers);
    lab.apply(all![web().ingress(INGRESS), pods(&["p1a", "p2a", "p3a"]), policy]);
    run_example(PAGE, "health-check=http");
    let dead = treat("p2a", "drop");
    failing(&lab, &["p2a"]);
    drop(dead);
    failing(&lab, &[]);
    assert_eq!(sh("p1a", "nft list table inet treat").matches("packets 0 ").count(), 2);
    drop(counting);

    // These pods lie to their probes alone, and go on serving clients.
    lab.kubectl("delete networkpolicy closed");
    let deaf = [("p1a", "management1"), ("p2a", "management2"), ("p3a", "management3")].map(
        |(pod, prober)| {
            let [v4, v6] = FAMILIES.map(|family| family.of(prober));
            treat(pod, &format!("ip saddr {v4} drop; tcp dport 8080 ip6 saddr {v6} drop"))
        },
    );
    failing(&lab, &["p1a", "p2a", "p3a"]);
    served_by("tcp", &three_ways(), &["p1a", "p2a", "p3a"]);
    drop(deaf);
}

/// How long after its death a backend still gets connections.
#[test]
#[ignore = "a benchmark"]
fn benchmark() {
    let lab = lab();
    let service = without_selector().annotate("ovn-nb-agent/health-check", "tcp");
    lab.apply(all![service, slices("web", &["p1a", "p2a", "outside"], 8080)]);
    for (place, rule) in [("p1a", "drop"), ("p1a", "reject with tcp reset"), ("outside", "drop")] {
        let mut milliseconds = Vec::new();
        for _ in 0..setting("ROUNDS", 5) {
            served_by("tcp", &three_ways(), &["outside", "p1a", "p2a"]);
            let streams = three_ways().map(|way| {
                let targets = FAMILIES.map(|family| way.target(family)).join(" ");
                Background::start(way.client, &format!("STAMP=1 peer stream {targets}"))
            });
            let death = UNIX_EPOCH.elapsed().unwrap().as_millis();
            let dead = treat(place, rule);
            failing(&lab, &[place]);
            lab.settle();
            let mut latest = 0;
            for (way, stream) in three_ways().iter().zip(streams) {
                for round in stream.finish() {
                    let start: u128 = round.split(',').next().unwrap().parse().unwrap();
                    if !round.contains("timeout") && !round.contains("refused") {
                        continue;
                    }
                    latest = latest.max(start.saturating_sub(death));
                    if start > death + 3000 {
                        println!("from {}, after {} ms: {round}", way.client, start - death);
                    }
                }
            }
            milliseconds.push(latest);
            drop(dead);
            failing(&lab, &[]);
        }
        println!("{place}, {rule}: the last lost connection began after {milliseconds:?} ms");
    }
}
