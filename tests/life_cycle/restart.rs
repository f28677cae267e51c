//! A node agent restarts, or goes on, without the API server.

use std::fs;

use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use serde_json::json;

use crate::cluster::*;
use crate::support::*;

const ADDRESS: &str = "172.18.9.1";

/// The nodes that answer ARP for the address within a tenth of a second, with spaces between.
fn announcers() -> String {
    let peer = std::path::Path::new(PROGRAM).with_file_name("examples/peer");
    let lines = run(std::process::Command::new(peer).args(["arp", "lan", ADDRESS]), b"").ok();
    lines.lines().next().unwrap().into()
}

/// A cluster in which n1 announces the address of a Service that has a health port.
fn announcing() -> Cluster {
    let cluster = Cluster::new();
    let service =
        numbered(1).in_pool("p").handed_over().set("spec.healthCheckNodePort", HEALTH_PORT);
    let pool = pool("p", &[&format!("{ADDRESS}-{ADDRESS}")]);
    cluster.kube.put_all([pool, service, slice("s1", &["10.244.1.3 n1"])]);
    becomes("n1".to_owned(), announcers);
    cluster.until_saved(1, "addresses.json", "\"eth0\"");
    cluster.until_saved(1, "rules.json", ADDRESS);
    cluster
}

#[test]
fn it_announces_answers_health_checks_and_restores_its_rules() {
    let mut cluster = announcing();
    let rules = cluster.rules(1);
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        cluster.kube.server.lock().unwrap().signal(signal);
        cluster.agents[0].kill();
        cluster.hosts.on(1, "nft flush ruleset");
        assert_eq!(http(1, HEALTH_PORT, "/"), None);
        cluster.agents[0].restart();
        // Peers answer ARP in n1's name while its agent is away, so only n1 can say that it announces.
        until("n1 to announce by itself", || {
            http(1, 9480, "/metrics").is_some_and(|text| text.contains("announced_addresses 1"))
        });
        becomes(("n1".to_owned(), true), || (announcers(), http(1, HEALTH_PORT, "/").is_some()));
        assert_eq!(cluster.rules(1).len(), rules.len());
        assert_eq!(http(1, 9480, "/readyz"), None);
    }
    cluster.kube.restart();
    cluster.kube.delete(numbered(1));
    becomes((String::new(), None), || (announcers(), http(1, HEALTH_PORT, "/")));
}

#[test]
fn it_answers_arp_while_its_loops_are_busy_but_not_for_ever() {
    let mut cluster = announcing();
    // Peers would answer in n1's name.
    cluster.agents[1..].iter_mut().for_each(Daemon::kill);
    // A signal would stop every thread, and ptrace stops only that of the loops.
    let loops = Pid::from_raw(cluster.agents[0].pid() as i32);
    ptrace::seize(loops, ptrace::Options::empty()).unwrap();
    ptrace::interrupt(loops).unwrap();
    waitpid(loops, None).unwrap();
    becomes("n1".to_owned(), announcers);
    becomes(String::new(), announcers);
    ptrace::detach(loops, None).unwrap();
    becomes("n1".to_owned(), announcers);
}

#[test]
fn it_never_announces_an_address_that_its_peers_know_has_moved() {
    let mut cluster = announcing();
    cluster.agents[0].kill();
    cluster.kube.put(slice("s1", &["10.244.2.3 n2"]));
    becomes("n2".to_owned(), announcers);
    // A peer that restarts forgets what it was going to tell n1.
    [2, 3].into_iter().for_each(|n| cluster.restart_agent(n));
    becomes("n2".to_owned(), announcers);
    cluster.kube.server.lock().unwrap().kill();

    let unfenced = |cluster: &Cluster| cluster.agents[0].log().matches("may announce").count();
    let before = unfenced(&cluster);
    cluster.agents[0].restart();
    until("the end of n1's fence", || {
        assert!(!announcers().contains("n1"));
        unfenced(&cluster) > before
    });
    says(&cluster.agents[0], "the addresses are those of the saved state");
    assert!((0..15).all(|_| !announcers().contains("n1")));
    assert!(http(1, 9480, "/metrics").unwrap().contains("announced_addresses 0"));
}

#[test]
fn a_frozen_service_keeps_its_rules_and_a_torn_file_means_an_ordinary_start() {
    let mut cluster = announcing();
    // This passes the limit on frontends.
    let addresses: Vec<_> = (0..1001).map(|n| format!("198.18.{}.{}", n / 256, n % 256)).collect();
    let ports = (80..180).map(|port| json!({"name": format!("p{port}"), "port": port}));
    let mut ports: Vec<_> = ports.collect();
    ports[0]["nodePort"] = 30_001.into();
    cluster.kube.patch(numbered(1), json!({"spec": {"externalIPs": addresses, "ports": ports}}));
    cluster.kube.expect_event("s1", "LimitExceeded");
    cluster.restart_agent(1);
    assert_eq!(cluster.has_rows_and_rules(1, 1), (true, true));
    becomes(("n1".to_owned(), true), || (announcers(), http(1, HEALTH_PORT, "/").is_some()));

    cluster.agents[0].kill();
    for file in ["rules.json", "addresses.json"] {
        fs::write(cluster.state_dir(1).join(file), r#"{"format":1,"clu"#).unwrap();
    }
    cluster.kube.put(numbered(2).handed_over());
    cluster.restart_agent(1);
    assert_eq!(cluster.agents[0].log().matches("ignoring").count(), 2);
    assert_eq!(cluster.has_rows_and_rules(1, 2), (true, true));
}

#[test]
fn a_node_that_was_away_does_not_wait_for_its_stalled_watches() {
    let cluster = Cluster::start(1, Layout::Interconnect, "", "");
    let agent = &cluster.agents[0];
    says(agent, "this node may announce addresses");
    let sockets = cluster.hosts.on(1, &format!("ss -Htn state established dst {GATEWAY}"));
    let local_port =
        |socket: &str| socket.split_whitespace().nth(2)?.rsplit(':').next().map(String::from);
    let ports = sockets.lines().filter_map(local_port).collect::<Vec<_>>().join(", ");
    let stall = format!(
        "chain stall {{ type filter hook input priority 0; tcp dport {{ {ports} }} drop; }};"
    );
    cluster.hosts.on(1, &format!("nft 'add table ip stall {{ {stall} }}'"));
    cluster.kube.put_all([numbered(1).handed_over(), slice("s1", &["10.244.1.3 n1"])]);

    // A pause fences the node, as a cut does.
    agent.signal(Signal::SIGSTOP);
    until("the agent to be unreachable", || http(1, 9480, "/readyz").is_none());
    agent.signal(Signal::SIGCONT);
    becomes((true, true), || cluster.has_rows_and_rules(1, 1));
    assert!(!agent.log().contains("cannot watch"), "{}", agent.log());
}

#[test]
fn an_address_that_goes_to_a_node_without_the_api_server_is_answered_and_then_moves_on() {
    let mut cluster = announcing();
    let cut = "chain cut { type filter hook input priority 0; tcp sport 6443 drop; };";
    cluster.hosts.on(2, &format!("nft 'add table ip cut {{ {cut} }}'"));
    // The former announcer cannot tell n2, and there is no standby.
    cluster.agents[0].kill();
    cluster.kube.put(slice("s1", &["10.244.2.3 n2"]));
    becomes("n2".to_owned(), announcers);
    // The answers are its watcher's, because n2 knows nothing of the move.
    assert!(http(2, 9480, "/metrics").unwrap().contains("announced_addresses 0"));

    cluster.until_saved(2, "addresses.json", &format!(r#""missed":{{"{ADDRESS}""#));
    let unfenced = |cluster: &Cluster| cluster.agents[1].log().matches("may announce").count();
    let before = unfenced(&cluster);
    cluster.agents[1].kill();
    cluster.agents[1].restart();
    until("the end of n2's fence", || unfenced(&cluster) > before);
    let rounds: Vec<_> = (0..20).map(|_| announcers()).collect();
    assert!(!rounds.concat().contains("n1"), "{rounds:?}");
    assert!(rounds[10..].iter().any(|round| round == "n2"), "{rounds:?}");

    cluster.kube.put(slice("s1", &["10.244.2.3 n2", "10.244.3.3 n3"]));
    becomes("n3".to_owned(), announcers);
}

#[test]
fn an_egress_service_moves_on_from_a_new_host_that_has_no_api_server() {
    let cluster = Cluster::start(3, Layout::Interconnect, "--set egress.enabled=true", "");
    // The address is not from a pool, so nothing is announced.
    let hosted_among = |nodes| numbered(1).ingress("198.51.100.1").egress(nodes);
    let service = |nodes| hosted_among(nodes).set("spec.externalTrafficPolicy", "Cluster");
    let host = || {
        let annotations = cluster.kube.get(numbered(1))["metadata"]["annotations"].take();
        annotations[EGRESS_HOST].as_str().unwrap_or_default().to_owned()
    };
    let cut = "chain cut { type filter hook input priority 0; tcp sport 6443 drop; };";
    cluster.hosts.on(2, &format!("nft 'add table ip cut {{ {cut} }}'"));
    cluster.kube.put_all([service(&["n2"]), pod("p", 1, 3), slice("s1", &["10.244.1.3 n1"])]);
    becomes("n2".to_owned(), host);

    cluster.kube.put(service(&["n2", "n3"]));
    cluster.until_saved(2, "addresses.json", r#""missed":{"10.96.1.1""#);
    becomes("n3".to_owned(), host);
}
