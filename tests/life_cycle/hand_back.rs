//! A Service is served on each node until ovnkube serves it there.

use std::net::TcpListener;

use crate::cluster::*;
use crate::support::*;

const POD: &str = "10.244.2.3:8080";
const NEW_POD: &str = "10.244.2.4:8080";

#[test]
fn a_node_whose_ovnkube_is_stalled_stays_served_and_current_through_a_restart() {
    let mut cluster = Cluster::new();
    cluster.kube.put_all([numbered(1), slice("s1", &["10.244.2.3 n2"])]);
    cluster.kube.cli("hand-over s1").ok();
    let mut command = cluster.spawn("hand-back s1");
    becomes(String::new(), || cluster.kube.services_with(HANDED_OVER));
    [1, 3].into_iter().for_each(|n| cluster.ovnkube_serves(n, 1, POD));
    says(&command, "held up by n2: ovnkube has no current rows yet");
    for kept in ["rows", "rules"] {
        let overdue = format!("overdue_hand_backs{{kept=\"{kept}\"}} 1");
        until(&overdue, || http(2, 9480, "/metrics").unwrap().contains(&overdue));
    }

    cluster.restart_agent(2);
    cluster.kube.put(slice("s1", &["10.244.2.4 n2"]));
    becomes(Some(NEW_POD.to_owned()), || cluster.nb(2).rows().pod("n2", "10.96.1.1:80"));
    until("the new pod in the rules", || cluster.rules(2).contains("10.244.2.4"));
    assert!(command.is_running());

    cluster.ovnkube_serves(2, 1, NEW_POD);
    assert!(command.exit_status().success());
    assert_eq!([1, 2, 3].map(|n| cluster.has_rows_and_rules(n, 1)), [(false, false); 3]);
    assert_eq!(cluster.kube.services_with(PHASE_LABEL), "");
}

#[test]
fn what_ovnkube_has_from_before_the_hand_over_is_not_taken_for_new() {
    let mut cluster = Cluster::start(1, Layout::Interconnect, "", "");
    for n in [1, 2] {
        cluster.kube.put_all([numbered(n), slice(&format!("s{n}"), &["10.244.2.3 n1"])]);
        cluster.ovnkube_serves(1, n, POD);
    }
    cluster.kube.cli("hand-over s1 s2").ok();
    cluster.kube.cli("hand-back s1 --timeout 1s").fails(1, &["n1: ovnkube has not caught up"]);
    assert_eq!(cluster.kube.services_with(HANDED_OVER), "s1 s2");

    // The label of s2 is removed by hand, when ovnkube's row leads to a pod that is gone.
    cluster.kube.put(slice("s2", &["10.244.2.4 n1"]));
    cluster.until_saved(1, "rules.json", "10.244.2.4");
    cluster.kube.kubectl(&format!("label service s2 {PROXY_LABEL}-"), "").ok();
    cluster.restart_agent(1);
    says(&cluster.agents[0], "default/s2: ovnkube has not served it");
    assert_eq!(cluster.has_rows_and_rules(1, 2), (true, true));

    // The cluster role finishes what the command began.
    [1, 2].into_iter().for_each(|n| cluster.ovnkube_lets_go(1, n));
    becomes(String::new(), || cluster.kube.services_with(HANDED_OVER));
    cluster.ovnkube_serves(1, 1, POD);
    cluster.ovnkube_serves(1, 2, NEW_POD);
    becomes([(false, false); 2], || [1, 2].map(|n| cluster.has_rows_and_rules(1, n)));
}

#[test]
fn a_dead_agent_does_not_keep_a_service_from_ovnkube_and_is_not_taken_for_done() {
    let mut cluster = Cluster::start(2, Layout::Interconnect, "", "");
    cluster.kube.put(numbered(1));
    cluster.kube.cli("hand-over s1").ok();
    cluster.agents[1].kill();
    cluster.kube.cli("hand-back s1 --timeout 1s").fails(1, &["held up by ", "n2: "]);
    let stages = [HANDED_OVER, PHASE_LABEL].map(|selector| cluster.kube.services_with(selector));
    assert_eq!(stages, ["", "s1"]);
}

#[test]
fn with_a_central_nb_the_rules_stay_until_ovnkube_has_rows_too() {
    let cluster = Cluster::start(1, Layout::Central, "", "");
    let _sidecar = cluster.start_sidecar();
    cluster.kube.put_all([numbered(1), slice("s1", &["10.244.2.3 n1"])]);
    cluster.kube.cli("hand-over s1").ok();
    let mut command = cluster.spawn("hand-back s1");
    becomes(String::new(), || cluster.kube.services_with(HANDED_OVER));
    // ovnkube-node has its rule, but the master's row leads to a pod that is gone.
    cluster.ovnkube_serves(1, 1, NEW_POD);
    says(&cluster.agents[0], "ovnkube has not served it");
    says(&command, "n1: ovnkube has no current rows yet");
    assert_eq!(cluster.has_rows_and_rules(1, 1), (true, true));
    cluster.kube.put(slice("s1", &["10.244.2.4 n1"]));
    assert!(command.exit_status().success());
    becomes((false, false), || cluster.has_rows_and_rules(1, 1));
}

/// A socket of the node's, on a port that must be free.
fn listen_on(cluster: &Cluster, n: usize, port: u16) -> TcpListener {
    let namespace = std::fs::File::open(format!("/proc/{}/ns/net", cluster.agents[n - 1].pid()));
    let listen = move || {
        nix::sched::setns(namespace.unwrap(), nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        TcpListener::bind(("0.0.0.0", port)).unwrap()
    };
    std::thread::spawn(listen).join().unwrap()
}

#[test]
fn health_checks_are_answered_while_ovnkube_holds_the_port_and_while_it_is_yet_to() {
    let cluster = Cluster::start(1, Layout::Interconnect, "", "");
    let service = numbered(1).ingress("198.51.100.1").set("spec.healthCheckNodePort", HEALTH_PORT);
    cluster.kube.put_all([service, slice("s1", &["10.244.2.3 n1"])]);
    let is_answered = || http(1, HEALTH_PORT, "/").is_some();
    // This never answers, as a stalled ovnkube would not.
    let ovnkubes = listen_on(&cluster, 1, HEALTH_PORT);
    cluster.kube.cli("hand-over s1").ok();
    assert!(is_answered());
    drop(ovnkubes);
    until("the detour to end", || {
        assert!(is_answered());
        !cluster.rules(1).contains(&format!("tcp . {HEALTH_PORT}"))
    });

    let mut command = cluster.spawn("hand-back s1");
    until("the label to go", || {
        assert!(is_answered());
        cluster.kube.services_with(HANDED_OVER).is_empty()
    });
    cluster.ovnkube_serves(1, 1, POD);
    says(&cluster.agents[0], "ovnkube has not served it");
    assert!(is_answered() && command.is_running());
    let _ovnkubes = listen_on(&cluster, 1, HEALTH_PORT);
    assert!(command.exit_status().success());
    assert!(!cluster.rules(1).contains(&format!("tcp . {HEALTH_PORT}")));
}
