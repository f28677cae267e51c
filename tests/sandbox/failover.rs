//! The failover benchmarks, which `make bench-failover` runs.

use itertools::Itertools;
use serde_json::json;

use crate::egress::leaks;
use crate::lab::*;
use crate::liveness::{CLIENTS, host_on_n1, served_by, spread};
use crate::pools::FIRST;
use crate::support::*;

/// For each client, the milliseconds from cutting a node off until the start of its last connection
/// that failed. One that needs a second SYN counts as failed. The clients go on for `seconds`.
pub fn outages(
    lab: &Lab,
    node: &str,
    clients: &[(&str, String)],
    seconds: u64,
    works: fn(&str) -> bool,
) -> Vec<u64> {
    let start = |(place, target): &(&str, String)| {
        Background::start(place, &format!("STAMP=1 TIMEOUT_MS=900 PACE_MS=40 peer stream {target}"))
    };
    let parse = |line: String| {
        let (stamp, answer) = line.split_once(',').unwrap();
        (stamp.parse::<u64>().unwrap(), works(answer))
    };
    let mut streams = clients.iter().map(start).collect_vec();
    streams.iter_mut().for_each(|stream| while !parse(stream.line()).1 {});
    let cut = unix_milliseconds();
    lab.cut_off(node);
    let end = cut + seconds * 1000;
    let outage = |mut stream: Background| {
        let lines = std::iter::repeat_with(|| parse(stream.line()));
        let mut seen = lines.take_while_inclusive(|(stamp, _)| *stamp < end).collect_vec();
        seen.extend(stream.finish().into_iter().map(parse));
        let last = seen.into_iter().filter(|(_, worked)| !worked).map(|(stamp, _)| stamp).max();
        last.expect("no connection failed").saturating_sub(cut)
    };
    std::thread::scope(|scope| {
        let threads =
            streams.into_iter().map(|stream| scope.spawn(move || outage(stream))).collect_vec();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn unix_milliseconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

pub fn report(what: &str, times: impl Iterator<Item = u64>) {
    let times = times.sorted().collect_vec();
    let [least, median, most] = [0, times.len() / 2, times.len() - 1].map(|at| times[at]);
    println!("{what}: {} runs; least {least}, median {median}, most {most} ms", times.len());
}

/// Each run has ports of its own. An unanswered SYN of an earlier run leaves a conntrack entry that
/// leads to the dead node, which a connection from the same source port would follow.
fn outages_of_a_dead_backend(lab: &Lab, run: u16, seconds: u64) -> Vec<u64> {
    served_by("p2a p3a");
    let clients = CLIENTS.map(|(place, target)| {
        let (address, port) = target.split_once(':').unwrap();
        (place, format!("{address}:{}", port.parse::<u16>().unwrap() + run))
    });
    outages(lab, "n3", &clients, seconds, |answer| answer.starts_with('p'))
}

fn report_by_client(runs: &[Vec<u64>]) {
    for (at, (client, _)) in CLIENTS.iter().enumerate() {
        report(&format!("from {client}"), runs.iter().map(|run| run[at]));
    }
}

#[test]
#[ignore = "a benchmark"]
fn benchmark_ejection() {
    let (lab, runs) = (Lab::new(), 0..setting("RUNS", 20));
    let port = |n| json!({"name": format!("p{n}"), "port": 80 + n, "nodePort": 30080 + n, "targetPort": 8080});
    let service = web().node_port(30080).set("spec.ports", runs.clone().map(port).collect_vec());
    lab.apply(all![service, pods(&["p2a", "p3a"])]);
    let run = |n| {
        lab.restore_nodes();
        outages_of_a_dead_backend(&lab, n, 3)
    };
    report_by_client(&runs.map(run).collect_vec());
}

#[test]
#[ignore = "a benchmark"]
fn benchmark_standby() {
    let inbound = FAMILIES.map(|family| ("outside", family.at(FIRST, 80)));
    let outbound = FAMILIES.map(|family| ("p3a", family.at(&addresses("outside"), 8080)));
    let works = |answer: &str| {
        answer.starts_with("p3a ")
            || FIRST.split(' ').any(|address| answer == format!("outside {address}"))
    };
    let clients = [inbound, outbound].concat();
    let lab = Lab::new();
    for paused in [&[][..], &["agent", "agent2"], &["apiserver"]] {
        let run = |_| {
            lab.restore_nodes();
            host_on_n1(&lab, "p3a");
            let _paused = Paused::all(paused);
            let outage = outages(&lab, "n1", &clients, 3, works).into_iter().max().unwrap();
            assert!(!leaks());
            outage
        };
        report(&format!("with {paused:?} paused"), (0..setting("STANDBY_RUNS", 5)).map(run));
    }
}

/// It leaves n3's pods unready, so it comes last.
#[test]
#[ignore = "a benchmark that needs ovnkube"]
fn benchmark_under_ovnkube() {
    let lab = Lab::new();
    lab.apply(spread());
    lab.kubectl(&format!("label service web {PROXY_LABEL}-"));
    for_all(&node_names(), |node| control(node, "start heartbeat"));
    control("outside", "start node_lifecycle");
    until("the node lifecycle controller", || {
        sh("outside", "cat /var/log/node_lifecycle.log").contains("zone is now in new state")
    });
    report_by_client(&[outages_of_a_dead_backend(&lab, 0, 70)]);
    control("outside", "stop node_lifecycle");
    for_all(&node_names(), |node| control(node, "stop heartbeat"));
}
