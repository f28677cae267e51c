//! Wrong addresses and malformed objects get one clear message, and nothing is lost.

use crate::support::*;

#[test]
fn a_database_that_is_not_there_or_not_nb_is_named() {
    let (sb, trimmed) = (
        Database::start(SB_SCHEMA),
        edited_schema(|schema| {
            schema["tables"]["Load_Balancer"]["columns"]["vips"]["type"] = "string".into()
        }),
    );
    let old = Database::start(trimmed.path().to_str().unwrap());
    for (remote, cause) in [
        ("unix:/nowhere/nb.sock".to_owned(), "check the address"),
        (format!("tcp:{}:1", loopback()), "refused"),
        (sb.remote(), "OVN_Southbound"),
        (old.remote(), "Load_Balancer.vips has another type"),
    ] {
        let ran = cli(&["apply", "--nb", &remote, "-f", "-"], "").fails(2, &[&remote, cause]);
        assert_eq!(ran.err.lines().count(), 1, "{ran:?}");
    }
    cli(&["plan", "--nb", "127.0.0.1:6641"], "").fails(2, &["tcp:IP:PORT"]);
}

#[test]
fn a_refused_request_or_a_wrong_database_is_told_once() {
    let world = World::new(1);
    let plan =
        |config: &str| cli(&["plan", "--nb", &world.nb.remote(), "--kubeconfig", config], "");
    plan(&world.kube.kubeconfig("nobody")).fails(2, &["refused to list", "RBAC"]);
    plan(&world.kube.kubeconfig("stranger")).fails(2, &["check the credentials"]);
    plan("/nowhere/config").fails(2, &["/nowhere/config"]);
    let closed = format!("{}:1", loopback());
    plan(&world.kube.kubeconfig_through(&closed, "admin")).fails(2, &[&closed, "refused"]);

    let sb = Database::start(SB_SCHEMA);
    let mut agent = Agent::start(&world.kube, &sb.remote(), &[]);
    assert_eq!((agent.process.exit_status().code(), agent.said("no OVN_Northbound")), (Some(2), 1));
}

#[test]
fn a_malformed_object_keeps_its_rows_and_stops_no_other() {
    let (web, endpoints) = (
        || service("web", "10.96.0.10").node_port(30080),
        || slice("web", &["10.244.1.3 zone=a", "10.244.2.3 zone=b"]),
    );
    for (bad, complaint) in [
        (
            web().set("spec.ports.0.port", "http"),
            "Service default/web is skipped: spec.ports[0].port",
        ),
        (web().set("spec.ports.0.port", 70_000), "70000 is not between 1 and 65535"),
        (web().set("spec.type", "Nodeport"), "spec.type"),
        (web().set("spec", serde_json::json!({})), "spec.clusterIP: missing"),
        (
            slice("web", &["10.244.1"]),
            "EndpointSlice default/web-ipv4 is skipped: endpoints.addresses",
        ),
        (
            node(2).annotate("k8s.ovn.org/host-cidrs", "[oops"),
            "Node n2 is skipped: annotation k8s.ovn.org/host-cidrs",
        ),
    ] {
        let nb = Nb::with_nodes(2);
        let before = nb.apply(&all![nodes(2), web(), endpoints()]).ours();
        nb.cli(
            "apply --prune",
            &all![nodes(2), web(), endpoints(), bad, service("db", "10.96.0.11")],
        )
        .fails(1, &["stdin:10", complaint]);
        let (added, kept): (Vec<_>, Vec<_>) =
            nb.rows().ours().into_iter().partition(|row| row.contains("default/db"));
        assert_eq!((added.len(), kept), (1, before), "{complaint}");
    }
}

#[test]
fn a_frozen_service_lets_go_of_what_it_no_longer_asks_for() {
    let (nb, web) = (Nb::with_nodes(1), service("web", "10.96.0.10"));
    let exposed = web
        .clone()
        .ingress("198.51.100.1")
        .node_port(30080)
        .set("spec.loadBalancerSourceRanges", vec!["10.0.0.0/8"]);
    let endpoints = slice("web", &["10.244.1.3"]);
    let before = nb.apply(&all![nodes(1), exposed, endpoints]).ours();
    let malformed = endpoints.set("ports.0.port", 70_000);
    nb.cli("apply", &all![nodes(1), exposed, malformed]).fails(1, &["70000"]);
    assert_eq!(nb.rows().ours(), before);
    nb.cli("apply", &all![nodes(1), web, malformed]).fails(1, &["70000"]);
    let rows = nb.rows();
    let found =
        ["10.96.0.10:80", "198.51.100.1:80", "172.18.0.1:30080"].map(|vip| rows.pod("n1", vip));
    assert_eq!((found, rows.table("ACL").len()), ([Some("10.244.1.3:8080".into()), None, None], 0));
}

#[test]
fn a_node_that_turns_malformed_keeps_its_rows_across_a_restart() {
    let world = World::new(2);
    world.kube.put_all(all![
        service("web", "10.96.0.10").node_port(30080),
        slice("web", &["10.244.1.3 zone=a", "10.244.2.3 zone=b"])
    ]);
    let agent = world.agent(&[]);
    agent.settle();
    let size = world.nb.size();
    world.kube.put(node(2).annotate("k8s.ovn.org/node-subnets", "{"));
    agent.says("Node n2 is skipped");
    drop(agent);
    world.agent(&[]).settle();
    assert_eq!(world.nb.size(), size);
}
