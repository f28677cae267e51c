//! The failover benchmark, which `make bench-failover` runs.

use std::time::{Duration, Instant};

use crate::egress::{leaks, leaves_as, watch_for_leaks};
use crate::lab::*;
use crate::pools::{FIRST, on_link};
use crate::support::*;

/// From just before the cut until the other node has carried egress and ingress in both families.
fn fail_over(lab: &Lab, with_the_leader: bool) -> Duration {
    leaves_as("p3a", FIRST);
    let old = lab.annotation("web", EGRESS_HOST);
    let is_leader = |agent: &&str| {
        try_in(agent, "curl -s 127.0.0.1:9480/metrics").out.contains("\novn_nb_agent_leader 1")
    };
    let leader = container(["agent", "agent2"].into_iter().find(is_leader).unwrap());
    let inbound = FAMILIES.map(|family| ("outside", family.at(FIRST, 80)));
    let outbound = FAMILIES.map(|family| ("p3a", family.at(&addresses("outside"), 8080)));
    // Each client starts to connect when told to, so nothing from before the cut is counted.
    let clients = [inbound, outbound].concat().into_iter().map(|(place, target)| {
        Background::start(place, &format!("echo set; read go; peer stream {target}"))
    });
    let mut clients: Vec<_> = clients.collect();
    clients.iter_mut().for_each(|client| assert_eq!(client.line(), "set"));

    let started = Instant::now();
    if with_the_leader {
        docker(&["pause", leader]);
    }
    lab.cut_off(&old);
    clients.iter_mut().for_each(Background::nudge);
    let works = |answer: &str| {
        answer.starts_with("p3a ")
            || FIRST.split(' ').any(|source| answer == format!("outside {source}"))
    };
    clients.iter_mut().for_each(|client| while !works(&client.line()) {});
    let took = started.elapsed();

    clients.iter_mut().for_each(Background::stop);
    clients.into_iter().for_each(|client| drop(client.finish()));
    assert_ne!(lab.annotation("web", EGRESS_HOST), old);
    if with_the_leader {
        docker(&["unpause", leader]);
    }
    lab.reconnect(&old);
    until("the old host to stand down", || {
        !sh(&old, "nft list map inet ovn_nb_agent snat4").contains(": 192")
    });
    lab.sync();
    took
}

#[test]
#[ignore = "a benchmark"]
fn benchmark() {
    let lab = Lab::new();
    watch_for_leaks();
    lab.apply(all![on_link(), web().in_pool("lan").egress(&["n1", "n2"]), pods(&["p3a"])]);
    for (with_the_leader, runs) in [(false, setting("RUNS", 20)), (true, setting("LEADER_RUNS", 5))]
    {
        let mut times: Vec<_> = (0..runs).map(|_| fail_over(&lab, with_the_leader)).collect();
        times.sort();
        println!(
            "leader lost too: {with_the_leader}; {runs} runs; least {:.2?}, median {:.2?}, most {:.2?}",
            times[0],
            times[runs / 2],
            times[runs - 1]
        );
    }
    assert!(!leaks());
}
