//! What only a real ovnkube can show.

use itertools::Itertools;
use serde_json::json;

use crate::egress::leaves_as;
use crate::lab::*;
use crate::support::*;

/// The Service `theirs`, which ovnkube serves, on the NodePort after that of `web`.
fn theirs() -> Object {
    service("theirs", "10.96.0.11 fd96::11")
        .set("spec.ports.0.targetPort", 8080)
        .set("spec.selector.pod", "p2b")
        .node_port(30081)
}

#[test]
#[ignore = "needs ovnkube"]
fn a_network_policy_holds_under_each_traffic_policy() {
    let lab = Lab::new();
    let only = |pod| json!({"matchLabels": {"pod": pod}});
    let policy = namespaced("networking.k8s.io/v1", "NetworkPolicy", "p1a").set(
        "spec",
        json!({"podSelector": only("p1a"), "ingress": [{"from": [{"podSelector": only("p2b")}]}]}),
    );
    let exposed = web().ingress(INGRESS).node_port(30080);
    lab.route(INGRESS, "n1");
    let strangers = ["p1b", "p3b", "outside", "side1"];
    for service in [exposed.clone(), exposed.clone().local(), exposed.internally_local()] {
        let clients = strangers.into_iter().cartesian_product(FAMILIES).collect_vec();
        let all_get = |wanted: &str| {
            for_all(&clients, |(client, family)| {
                let question = format!("tcp {} 1", family.at(INGRESS, 80));
                until(&format!("{wanted} for {client}"), || {
                    answers(client, &question).iter().all(|answer| answer.starts_with(wanted))
                });
            });
        };
        lab.apply(all![service, pods(&["p1a"])]);
        all_get("p1a");
        lab.apply(all![policy]);
        all_get("timeout");
        for family in FAMILIES {
            expect("p2b", &family.at(INGRESS, 80), &from(&family.of("p2b"), &["p1a"]));
            expect("p1a", &family.at(CLUSTER_IPS, 80), &from(family.pick(HAIRPIN), &["p1a"]));
        }
        lab.kubectl("delete networkpolicy p1a");
    }
}

#[test]
#[ignore = "needs ovnkube with SANDBOX_EGRESS_IP=on"]
fn egress_ips_give_way_to_an_egress_service_and_are_otherwise_left_alone() {
    let lab = Lab::new();
    lab.kubectl("label --overwrite node n3 k8s.ovn.org/egress-assignable=");
    let egress_ip = |name, pods: &[&str], addresses: &str| {
        let pods = json!({"matchExpressions": [{"key": "pod", "operator": "In", "values": pods}]});
        let spec = json!({"egressIPs": addresses.split(' ').collect_vec(), "podSelector": pods, "namespaceSelector": {}});
        global("k8s.ovn.org/v1", "EgressIP", name).set("spec", spec)
    };
    // A node takes one address of each EgressIP, so these have one family.
    lab.apply(all![
        egress_ip("first", &["p1a", "p1b"], "192.0.2.50"),
        egress_ip("second", &["p2b"], "198.18.3.50")
    ]);
    let others_work = || {
        expect("p1b", "192.0.2.1:8080", &from("192.0.2.50", &["outside"]));
        expect("p2b", "198.18.3.2:8080", &from("198.18.3.50", &["side3"]));
    };
    expect("p1a", "192.0.2.1:8080", &from("192.0.2.50", &["outside"]));
    others_work();
    for host in ["n2", "n3"] {
        lab.route(INGRESS, host);
        lab.apply(all![web().ingress(INGRESS).egress(&[host]), pods(&["p1a"])]);
        leaves_as("p1a", INGRESS);
        others_work();
    }
    lab.kubectl("delete service web");
    expect("p1a", "192.0.2.1:8080", &from("192.0.2.50", &["outside"]));
    lab.kubectl("delete egressips --all");
}

#[test]
#[ignore = "needs ovnkube"]
fn restarts_fail_no_more_connections_than_under_ovnkube() {
    let lab = Lab::new();
    lab.apply(all![web().node_port(30080), theirs(), pods(&["p2a"])]);
    let paths = [
        ("via1", "192.0.2.11:30080 192.0.2.11:30081"),
        ("via1", "[2001:db8::11]:30080 [2001:db8::11]:30081"),
        ("p1b", "10.96.0.10:80 10.96.0.11:80"),
        ("n1", "10.96.0.10:80 10.96.0.11:80"),
    ];
    let all_work = || {
        for (client, targets) in paths {
            for target in targets.split(' ') {
                let question = format!("tcp {target} 10");
                until(target, || {
                    answers(client, &question).iter().all(|answer| answer.starts_with("p2"))
                });
            }
        }
    };
    let is_ready = |place, port| {
        until(place, || try_in(place, &format!("curl -sf 127.0.0.1:{port}/readyz")).code == Some(0))
    };
    let restart =
        |part: &str| control("n1", &format!("stop {part}; /sandbox/start.sh start {part}"));
    let restarts: [(&str, &dyn Fn()); 4] = [
        ("ovnkube", &|| control("n1", "stop ovnkube; /sandbox/start.sh start_network")),
        ("Open vSwitch", &|| control("n1", "restart_open_vswitch")),
        ("the node agent", &|| (restart("node_agent"), is_ready("n1", 9480)).1),
        ("the cluster role", &|| {
            docker(&["restart", container("agent"), container("agent2")]);
            is_ready("agent", 9480);
        }),
    ];
    all_work();
    for (part, restart) in restarts {
        let mut streams = paths
            .map(|(client, targets)| Background::start(client, &format!("peer stream {targets}")));
        streams.iter_mut().for_each(|stream| drop(stream.line()));
        restart();
        all_work();
        let rounds = streams.map(Background::finish).concat();
        let failed = |at| {
            rounds
                .iter()
                .filter(|round| !round.split(',').nth(at).unwrap().starts_with("p2"))
                .count()
        };
        let (ours, theirs) = (failed(0), failed(1));
        println!(
            "{part}: of {} connections each, {ours} of ours failed and {theirs} of ovnkube's",
            rounds.len()
        );
        assert!(ours <= theirs, "{part}");
    }
}

#[test]
#[ignore = "needs ovnkube"]
fn the_health_check_port_changes_hands_with_no_check_refused() {
    let lab = Lab::new();
    let service = theirs().ingress(INGRESS).local().set("spec.healthCheckNodePort", 30999);
    lab.apply(all![service.set("spec.selector.pod", "p1a")]);
    let is_answered_by = |node_agent: bool| {
        until("the health check", || {
            let answer = try_in("outside", "curl -sf 192.0.2.11:30999");
            answer.code == Some(0) && answer.out.contains("serviceProxyHealthy") == node_agent
        });
    };
    crate::doctor::register_agents(&lab);
    is_answered_by(false);
    let mut stream = Background::start("outside", "peer stream 192.0.2.11:30999");
    stream.line();
    for command in ["hand-over", "hand-back", "hand-over"] {
        crate::adoption::laptop(&format!("ovn-nb-agent {command} theirs"));
        is_answered_by(command == "hand-over");
    }
    let checks = stream.finish();
    let refused = checks.iter().filter(|answer| *answer == "refused").count();
    println!("{refused} of {} checks, 20 ms apart, were refused", checks.len());
    assert_eq!(refused, 0);
    assert!(!sh("n1", "cat /var/log/node_agent.log").contains("healthCheckNodePort"));
}
