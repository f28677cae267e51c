//! Hand-overs beside a real ovnkube, while things go wrong.

use std::time::Duration;

use itertools::Itertools;

use crate::adoption::laptop;
use crate::doctor::register_agents;
use crate::lab::*;
use crate::support::*;

const SERVICES: usize = 200;
/// A client's connections in each round to the Service that stays.
const CONTROLS: usize = 4;
/// How long the faults last.
const FAULT: Duration = Duration::from_secs(60);

/// NodePort Services with two backends each.
fn add_services(lab: &Lab, count: usize) {
    let objects = (1..=count).flat_map(|n| {
        let name = format!("s{n}");
        let service = service(&name, &format!("10.96.1.{n}")).node_port(30_000 + n as u16);
        all![service.label("moves", "true"), slice(&name, &["10.244.2.3 n2", "10.244.2.4 n2"])]
    });
    lab.apply(objects.collect());
    register_agents(lab);
}

/// Where a pod or a node, or else an outside client, reaches Service `n`.
fn target(client: &str, n: usize) -> String {
    match client.strip_prefix("via") {
        Some(node) => format!("192.0.2.1{node}:{}", 30_000 + n),
        None => format!("10.96.1.{n}:80"),
    }
}

fn until_served(client: &str, targets: &[String]) {
    let questions = targets.iter().map(|target| format!("peer ask tcp {target} 1")).join("; ");
    until(client, || sh(client, &questions).lines().all(|answer| answer.starts_with("p2")));
}

fn handed_over(lab: &Lab) -> usize {
    lab.kubectl(&format!("get services -l {PROXY_LABEL}=ovn-nb-agent -o name")).lines().count()
}

/// Returns the number of DNAT rules that each node is left with. ovnkube-node leaks a few.
fn until_ovnkube_has_caught_up(lab: &Lab, serves: bool) -> Vec<String> {
    let rows =
        "ovn-nbctl --bare --columns name list Load_Balancer | grep -c ^Service_default/s1_ || true";
    until("ovnkube's rows", || in_zones(rows).iter().all(|count| (count != "0") == serves));
    // ovnkube-node takes Services in order, so it has caught up when it has a rule for a newer one.
    let n = 250 + u16::from(serves);
    lab.apply(all![service(&format!("marker{n}"), &format!("10.96.2.{n}")).node_port(31_000 + n)]);
    let count = |address: &str| {
        on_nodes(&format!("iptables -t nat -S OVN-KUBE-NODEPORT | grep -cF {address} || true"))
    };
    until("ovnkube's rules", || count(&format!("10.96.2.{n}")).iter().all(|count| count != "0"));
    count("10.96.1.")
}

#[test]
#[ignore = "needs ovnkube"]
fn no_connection_fails_while_agents_are_stopped_and_killed_and_ovnkube_stalls() {
    let lab = Lab::new();
    add_services(&lab, SERVICES + 1);
    lab.kubectl(&format!("label service s{} moves-", SERVICES + 1));
    // Between them, the clients ask every Service. Each also asks the one that stays with ovnkube,
    // which shows what the sandbox itself loses.
    let clients = ["p1b", "via1", "p2b", "via2", "p3b", "via3"].into_iter().enumerate();
    let clients = clients
        .map(|(at, client)| {
            let numbers = (at + 1..=SERVICES).step_by(6).chain([SERVICES + 1; CONTROLS]);
            (client, numbers.map(|n| target(client, n)).collect_vec())
        })
        .collect_vec();
    let all_served = || for_all(&clients, |(client, targets)| until_served(client, targets));
    all_served();
    let mut failures = Vec::new();
    for (command, wanted, laggard) in [("hand-over", SERVICES, "n1"), ("hand-back", 0, "n3")] {
        let mut streams = for_all(&clients, |(client, targets)| {
            let stream = format!("PACE_MS=3000 nice -n -10 peer stream {}", targets.join(" "));
            Background::start(client, &stream)
        });
        streams.iter_mut().for_each(|stream| drop(stream.line()));
        let before = handed_over(&lab);
        let said = std::thread::scope(|scope| {
            let command =
                scope.spawn(|| laptop(&format!("ovn-nb-agent {command} -l moves=true 2>&1")));
            until("the first batch", || handed_over(&lab).abs_diff(before) >= 10);
            sh("n3", "kill -STOP $(cat /run/ovnkube.pid)");
            with_node_agent_paused("n1", || {
                sh("n2", "kill -KILL $(cat /run/node_agent.pid)");
                std::thread::sleep(FAULT / 4);
                control("n2", "start node_agent");
                std::thread::sleep(FAULT * 3 / 4);
            });
            // ovnkube stays stalled until it alone is late.
            std::thread::sleep(FAULT / 2);
            assert!(wanted == SERVICES || !command.is_finished());
            sh("n3", "kill -CONT $(cat /run/ovnkube.pid)");
            command.join().unwrap()
        });
        println!("{said}");
        assert!(said.contains(&format!("held up by {laggard}")));
        assert_eq!(handed_over(&lab), wanted);
        let rules = until_ovnkube_has_caught_up(&lab, wanted == 0);
        println!("ovnkube-node has {rules:?} DNAT rules");
        lab.sync();
        all_served();
        let (mut moved, mut stayed) = (Vec::new(), Vec::new());
        for ((client, targets), stream) in clients.iter().zip(streams) {
            for (round, line) in stream.finish().iter().enumerate() {
                for (to, answer) in targets.iter().zip(line.split(',')) {
                    let has_failed = !answer.starts_with("p2");
                    let all =
                        if *to == target(client, SERVICES + 1) { &mut stayed } else { &mut moved };
                    all.push(
                        has_failed.then(|| format!("{command} {client} {round} {to} {answer}")),
                    );
                }
            }
        }
        for (all, whose) in [(&moved, "the Services that moved"), (&stayed, "ovnkube's Service")] {
            let failed = all.iter().flatten().count();
            println!("{command}: {failed} of {} new connections to {whose} failed", all.len());
        }
        failures.extend(moved.into_iter().flatten());
    }
    assert_eq!(failures, [""; 0]);
}

/// Those to a Service that stays where it is must all last. The others are counted for the manual.
#[test]
#[ignore = "needs ovnkube"]
fn open_connections_are_counted() {
    const MOVED: usize = 5;
    const EACH: usize = 4;
    let lab = Lab::new();
    add_services(&lab, MOVED + 1);
    lab.kubectl(&format!("label service s{} moves-", MOVED + 1));
    let clients = ["p1b", "n1", "via1"].map(|client| {
        let targets = (1..=MOVED + 1).flat_map(|n| vec![target(client, n); EACH]);
        (client, targets.collect_vec())
    });
    for command in ["hand-over", "hand-back"] {
        for_all(&clients, |(client, targets)| until_served(client, targets));
        let mut held = for_all(&clients, |(client, targets)| {
            Background::start(client, &format!("peer hold {}", targets.join(" ")))
        });
        held.iter_mut().for_each(|held| assert_eq!(held.line(), "open"));
        laptop(&format!("ovn-nb-agent {command} -l moves=true"));
        until_ovnkube_has_caught_up(&lab, command == "hand-back");
        lab.sync();
        for ((client, _), held) in clients.iter().zip(held) {
            let lasted = held.finish().iter().map(|answer| answer.starts_with("p2")).collect_vec();
            let (moved, stayed) = lasted.split_at(MOVED * EACH);
            let lost = moved.iter().filter(|&&has_lasted| !has_lasted).count();
            println!(
                "{command}, from {client}: {lost} of {} open connections were lost",
                moved.len()
            );
            assert_eq!(stayed, [true; EACH]);
        }
    }
}
