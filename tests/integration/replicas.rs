//! One writer for each database, and a clustered database.

use std::time::Instant;

use crate::support::*;

#[test]
fn a_standby_takes_over_from_a_writer_that_is_killed_or_hangs() {
    let world = World::new(1);
    let [mut first, second, third] = [(); 3].map(|()| world.agent(&["--role", "nb"]));
    assert_eq!([&first, &second, &third].map(|agent| agent.metric("writer")), [1, 0, 0]);
    let serves = |id: u8, fault: &str| {
        let started = Instant::now();
        world.kube.put(service(&format!("s{id}"), &format!("10.96.0.{id}")));
        world.expect("n1", &format!("10.96.0.{id}:80"), "");
        println!("{:?} until a standby wrote, after the writer {fault}", started.elapsed());
    };
    first.process.kill();
    serves(10, "was killed");
    second.process.signal(Signal::SIGSTOP);
    serves(11, "hung");
    second.process.signal(Signal::SIGCONT);
    becomes([0, 1], || [&second, &third].map(|agent| agent.metric("writer")));
    assert_eq!(world.nb.rows().table("Load_Balancer").len(), 2);
    assert!(second.get("/healthz").is_some() && second.is_ready());
}

#[test]
fn a_later_standby_takes_over_when_the_lock_has_gone_to_one_that_hangs() {
    let world = World::new(1);
    let [mut first, second, third] = [(); 3].map(|()| world.agent(&["--role", "nb"]));
    second.process.signal(Signal::SIGSTOP);
    first.process.kill();
    world.kube.put(service("web", "10.96.0.10"));
    world.expect("n1", "10.96.0.10:80", "");
    second.process.signal(Signal::SIGCONT);
    until("it to read its old grant", || second.get("/healthz").is_some());
    becomes([0, 1], || [&second, &third].map(|agent| agent.metric("writer")));
}

#[test]
fn the_agent_follows_the_leader_and_resumes_even_with_a_keepalive_outstanding() {
    let (kube, raft) = (Kube::start(), Raft::start(1));
    kube.put(node(1));
    let agent = Agent::start(
        &kube,
        &raft.remotes(),
        &["--nb-probe-interval", "500ms", "--log-format", "json"],
    )
    .ready();
    let leader = &raft.members[raft.leader()];
    assert_eq!(agent.said(&format!("connected to {}", leader.remote())), 1);
    leader.server.signal(Signal::SIGSTOP);
    agent.says("the server was silent");
    kube.put(service("web", "10.96.0.10"));
    becomes(2, || agent.metric("nb_connections"));
    leader.server.signal(Signal::SIGCONT);
    becomes(Some(String::new()), || raft.rows().pod("n1", "10.96.0.10:80"));
    assert!(agent.said(r#""resumed":true"#) > 0);
    assert!(
        agent
            .process
            .log()
            .lines()
            .all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok())
    );
}
