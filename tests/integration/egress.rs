//! Egress services: elections, and the policies that follow.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

const FLAGS: &[&str] = &["--egress", "--egress-networks", "blue=100"];

/// An egress service with a pod on each of these nodes, which has the host number `id`.
pub fn served(name: &str, id: u8, on: &[usize]) -> (Object, Vec<Value>) {
    let (namespace, short) = name.split_once('/').unwrap_or(("default", name));
    let service =
        service(name, &format!("10.96.0.{id}")).ingress(&format!("198.51.100.{id}")).egress(&[]);
    let pods = on.iter().map(|&n| pod(&format!("{namespace}/{short}-{n}"), n, id).0);
    let endpoints = on.iter().map(|n| format!("10.244.{n}.{id} n{n} unready")).collect_vec();
    (service, pods.chain(slice(name, &endpoints)).collect())
}

/// The priority-101 policies, each with its set's members in place of its match.
pub fn reroutes(rows: &Rows) -> Vec<String> {
    let describe = |row: &Row| {
        let members = row
            .text("match")
            .split_once('$')
            .and_then(|(_, set)| rows.named(set))
            .map(|set| set.text("addresses"));
        format!(
            "{} {} {}",
            members.unwrap_or(row.text("match")),
            row.text("action"),
            row.text("nexthops")
        )
        .trim()
        .to_owned()
    };
    rows.table("Logical_Router_Policy")
        .into_iter()
        .filter(|row| row.text("priority") == "101")
        .map(describe)
        .sorted()
        .collect()
}

#[track_caller]
fn expect(nb: &Nb, wanted: &[&str]) {
    becomes(wanted.iter().map(ToString::to_string).collect(), || reroutes(&nb.rows()));
}

fn labels(kube: &Kube, n: usize) -> Vec<String> {
    let labels = kube.get(node(n))["metadata"]["labels"].as_object().unwrap().clone();
    labels
        .keys()
        .filter_map(|key| key.strip_prefix("egress-service.k8s.ovn.org/"))
        .map(String::from)
        .collect()
}

#[test]
fn hosts_are_balanced_sticky_restored_and_replaced_in_one_row() {
    let world = World::new(3);
    let (World { kube, nb }, (a, a_pods), (b, b_pods)) =
        (&world, served("a", 11, &[3]), served("b", 12, &[3]));
    kube.put_all(all![a, a_pods, b, b_pods]);
    let flags = [FLAGS, &["--lease-duration", "1s"]].concat();
    let agent = world.agent(&flags);
    expect(nb, &["10.244.3.11 reroute 10.244.1.2", "10.244.3.12 reroute 10.244.2.2"]);
    becomes(vec!["default-a".to_owned()], || labels(kube, 1));
    assert_eq!(kube.get(&a)["metadata"]["annotations"][EGRESS_HOST], "n1");
    let uuids = || {
        nb.rows().table("Logical_Router_Policy").iter().map(|row| row.uuid.clone()).collect_vec()
    };
    let before = uuids();

    kube.put(node(1).ready(false));
    expect(nb, &["10.244.3.11 reroute 10.244.3.2", "10.244.3.12 reroute 10.244.2.2"]);
    kube.put_all(served("a", 11, &[2, 3]).1);
    expect(nb, &["10.244.2.11,10.244.3.11 reroute 10.244.3.2", "10.244.3.12 reroute 10.244.2.2"]);
    assert_eq!(uuids(), before);

    drop(agent);
    kube.put(node(1));
    let drained = json!({"labels": {"ovn-nb-agent/drained": ""}});
    kube.patch(node(2), json!({"metadata": drained, "spec": {"unschedulable": true}}));
    let agent = world.agent(&flags);
    expect(nb, &["10.244.2.11,10.244.3.11 reroute 10.244.3.2", "10.244.3.12 reroute 10.244.1.2"]);

    drop(agent);
    [a, b].into_iter().for_each(|service| kube.delete(service));
    let _agent = world.agent(&flags);
    expect(nb, &[]);
    becomes(0, || (1..=3).flat_map(|n| labels(kube, n)).count());
    assert!(nb.rows().table("Address_Set").iter().all(|set| set.owner() == Some("egress")));
}

#[test]
fn a_bad_request_gets_an_event_keeps_its_last_good_state_and_stops_no_other() {
    let world = World::new(3);
    let (World { kube, nb }, (a, a_pods), (b, b_pods)) =
        (&world, served("a", 11, &[3]), served("b", 12, &[3]));
    kube.put_all(all![
        a.clone().egress(&["n2", "n3"]),
        a_pods,
        b.clone().annotate(EGRESS, ""),
        b_pods
    ]);
    let flags = [FLAGS, &["--lease-duration", "1s"]].concat();
    let agent = world.agent(&flags);
    expect(nb, &["10.244.3.11 reroute 10.244.2.2"]);
    kube.expect_event("b", "annotation k8s.ovn.org/egress-service: not JSON");
    let annotate =
        |key: &str, value: &str| kube.patch(&a, json!({"metadata": {"annotations": {key: value}}}));
    annotate("ovn-nb-agent/egress-except", "10.0.0.0/33");
    kube.expect_event("a", "annotation ovn-nb-agent/egress-except: \"10.0.0.0/33\" is not a CIDR");
    annotate("ovn-nb-agent/egress-except", "");
    annotate(
        EGRESS,
        r#"{"nodeSelector":{"matchLabels":{"egress-service.k8s.ovn.org/default-a":""}}}"#,
    );
    kube.expect_event("a", "is set by the election itself");
    annotate(EGRESS, r#"{"nodeSelector":{"matchExpressions":[{"key":"a","operator":"Near"}]}}"#);
    kube.expect_event("a", "nodeSelector.matchExpressions[0].operator");

    drop(agent);
    kube.put(node(2).ready(false));
    let _agent = world.agent(&flags);
    expect(nb, &["10.244.3.11 reroute 10.244.3.2"]);
    annotate(EGRESS_HOST, "n1");
    becomes(json!("n3"), || kube.get(&a)["metadata"]["annotations"][EGRESS_HOST].clone());
    kube.put(node(3).annotate("k8s.ovn.org/node-subnets", r#"{"default":"fd00:3::/64"}"#));
    kube.expect_event("a", "no node can be its egress host: n2: not Ready; n1: not matched by the node selector; n3: no IPv4 management address");
    expect(nb, &[]);

    for _ in 0..20 {
        kube.patch(&a, json!({"metadata": {"annotations": {EGRESS_HOST: "n1"}}}));
        let contested =
            || kube.events("a").iter().any(|event| event.contains("--enable-egress-service"));
        until("a correction or a complaint", || {
            kube.get(&a)["metadata"]["annotations"][EGRESS_HOST].is_null() || contested()
        });
    }
    kube.expect_event("a", "EgressHostContested");
}

#[test]
fn the_resource_wins_even_if_its_crd_comes_late_and_awkward_names_work() {
    let world = World::new(3);
    let (World { kube, nb }, agent) = (&world, world.agent(FLAGS));
    let long = format!("a/{}", "x".repeat(62));
    kube.put_all(["a", "a-b"].map(|name| global("v1", "Namespace", name)));
    for (name, id) in [("a-b/c", 11), ("a/b-c", 12), (&long, 13)] {
        let (service, pods) = served(name, id, &[3]);
        kube.put_all(all![service.egress(&["n1"]), pods]);
    }
    becomes(3, || labels(kube, 1).len());

    kube.install_crds();
    let resource = namespaced("k8s.ovn.org/v1", "EgressService", "a-b/c");
    kube.put(
        resource
            .clone()
            .set("spec.nodeSelector.matchLabels", json!({"kubernetes.io/hostname": "n2"})),
    );
    expect(
        nb,
        &[
            "10.244.3.11 reroute 10.244.2.2",
            "10.244.3.12 reroute 10.244.1.2",
            "10.244.3.13 reroute 10.244.1.2",
        ],
    );
    kube.patch(&resource, json!({"spec": {"network": "main"}}));
    agent.says("spec.network: \"main\" is not in --egress-networks");
    kube.patch(&resource, json!({"spec": {"network": "blue", "sourceIPBy": "Network"}}));
    becomes(json!("ALL"), || kube.get(&resource)["status"]["host"].clone());
    expect(nb, &["10.244.3.12 reroute 10.244.1.2", "10.244.3.13 reroute 10.244.1.2"]);
}

#[test]
fn the_policies_exempt_every_address_of_a_node() {
    let (nb, (web, pods)) = (Nb::with_nodes(2), served("web", 11, &[1]));
    let web = web.annotate(EGRESS_HOST, "n2");
    nb.cli(
        "apply --egress",
        &all![node(1), node(2).addresses(&["172.18.0.2/16", "172.19.0.2/16"]), pods, web],
    )
    .ok();
    assert!(
        nb.rows()
            .named("ovn_nb_agent_nodes_v4")
            .unwrap()
            .set("addresses")
            .contains(&"172.19.0.2".into())
    );
    insta::assert_snapshot!(
        nb.ctl("lr-policy-list ovn_cluster_router")
            .lines()
            .map(|line| line.split_whitespace().join(" "))
            .join("\n")
    );
}

#[test]
fn each_interconnect_zone_gets_its_own_policies() {
    let (kube, (web, pods)) = (Kube::start(), served("web", 11, &[1, 2]));
    let transit = |n| {
        node(n).annotate(
            "k8s.ovn.org/node-transit-switch-port-ifaddr",
            &format!(r#"{{"ipv4":"100.88.0.{n}/16","ipv6":"fd97::{n}/64"}}"#),
        )
    };
    let dual = web
        .egress(&["n2"])
        .set("spec.clusterIPs", vec!["10.96.0.11", "fd96::11"])
        .set("spec.ipFamilyPolicy", "RequireDualStack");
    kube.put_all(all![
        [1, 2, 3].map(|n| transit(n).0),
        dual.ingress("198.51.100.1 2001:db8:f::1"),
        pods,
        slice("web", &["fd00:1::11"])
    ]);
    let _leader = Agent::start(&kube, "unix:/unused", &["--egress", "--role", "cluster"]);
    for (n, wanted) in [
        (1, &["10.244.1.11 reroute 100.88.0.2", "fd00:1::11 reroute fd97::2"][..]),
        (2, &["10.244.1.11,10.244.2.11 reroute 10.244.2.2", "fd00:1::11 reroute fd00:2::2"]),
        (3, &[]),
    ] {
        let zone = Nb::with_nodes(0);
        zone.add_nodes([n]);
        let agent = Agent::start(&kube, &zone.remote(), &["--egress", "--role", "nb"]).ready();
        expect(&zone, wanted);
        let routes = zone.ctl("lr-route-list ovn_cluster_router").split_whitespace().join(" ");
        assert!(routes.contains(&format!("0.0.0.0/0 10.244.{n}.2 src-ip")), "{routes}");
        assert!(routes.contains(&format!("::/0 fd00:{n}::2 src-ip")), "{routes}");
        assert_eq!(
            zone.rows().named("ovn_nb_agent_routers_v4").unwrap().text("addresses"),
            "100.64.0.0/16,100.88.0.0/16"
        );
        drop(agent);
        cli(&["cleanup", "--force", "--nb", &zone.remote()], "").ok();
        assert_eq!(zone.ctl("lr-route-list ovn_cluster_router").trim(), "");
    }

    kube.kubectl("annotate service web ovn-nb-agent/egress-fail-closed=true", "").ok();
    let zone = Nb::with_nodes(0);
    zone.add_nodes([3]);
    let _agent = Agent::start(&kube, &zone.remote(), &["--egress", "--role", "nb"]).ready();
    expect(
        &zone,
        &["10.244.1.11,10.244.2.11 reroute 100.88.0.2", "fd00:1::11,fd00:2::11 reroute fd97::2"],
    );
}

#[test]
fn ovnkubes_policies_are_left_alone_until_they_are_adopted_in_one_transaction() {
    let (nb, (web, pods)) = (Nb::with_nodes(2), served("web", 11, &[1]));
    let add = "-- add Logical_Router ovn_cluster_router policies @p";
    nb.ctl(&format!("--id=@p create Logical_Router_Policy priority=101 match=\"ip4.src~==~10.244.1.11\" action=reroute nexthops=10.244.2.2 external_ids:EgressSVC=default/web {add}"));
    nb.ctl("lr-policy-add ovn_cluster_router 101 ip4.src~==~10.244.0.0/16~&&~ip4.dst~==~100.64.0.0/16 allow");
    nb.ctl("lr-policy-add ovn_cluster_router 101 ip4.src~==~10.244.0.0/16~&&~ip4.dst~==~203.0.113.0/24 allow");
    let (theirs, objects) =
        (reroutes(&nb.rows()), all![nodes(2), web.annotate(EGRESS_HOST, "n2"), pods]);
    nb.cli("apply --egress", &objects).fails(0, &["ovnkube reroutes it", "--adopt"]);
    assert_eq!(reroutes(&nb.rows()), theirs);

    let transactions = || {
        std::fs::read_to_string(nb.database.file())
            .unwrap()
            .lines()
            .filter(|line| line.contains("\"Logical_Router_Policy\""))
            .count()
    };
    let before = transactions();
    nb.cli("apply --egress --adopt", &objects).ok();
    assert_eq!(
        reroutes(&nb.rows()),
        [
            "10.244.1.11 reroute 10.244.2.2",
            "ip4.src == 10.244.0.0/16 && ip4.dst == 203.0.113.0/24 allow"
        ]
    );
    assert_eq!(transactions() - before, 1);
}

#[test]
fn adopting_needs_egress_to_be_on_and_not_just_set() {
    for command in ["run", "plan", "apply -f -"] {
        let mut program = program();
        program.args(command.split(' ')).arg("--adopt").env("OVN_NB_AGENT_EGRESS", "false");
        run(&mut program, b"").fails(2, &["--adopt needs --egress"]);
    }
}

#[test]
fn a_steered_pods_replies_for_its_other_local_services_are_not_rerouted() {
    let (world, (mail, pods)) = (World::new(2), served("mail", 11, &[1]));
    let (kube, admin) = (&world.kube, service("admin", "10.96.0.12").node_port(30090));
    let on_9090 = |address: &str| slice("admin", &[address]).set("ports.0.port", 9090);
    let exempt = |ports: &str| {
        becomes(Some(format!("(tcp.src == {{{ports}}})")), || {
            let rows = world.nb.rows();
            let policies = rows.table("Logical_Router_Policy");
            let mut tests = policies.iter().map(|row| row.text("match"));
            tests.find_map(|test| Some(test[test.find("(tcp.src")?..].to_owned()))
        });
    };
    kube.put_all(all![mail, pods, admin, on_9090("10.244.1.11")]);
    let _agent = world.agent(FLAGS);
    exempt("8080");
    kube.put(admin.local());
    exempt("8080, 9090");
    kube.put(on_9090("10.244.2.3"));
    exempt("8080");
}

#[test]
fn a_local_egress_service_is_announced_while_no_pod_is_ready() {
    let (world, pods) = (World::new(2), served("mail", 11, &[2]).1);
    let mail = service("mail", "10.96.0.11").in_pool("p").local().egress(&[]);
    world.kube.install_crds();
    world.kube.put_all(all![pool("p", &["192.0.2.8/30"]), mail, pods]);
    let _agent = world.agent(FLAGS);
    becomes([json!("n2"), json!("n2")], || {
        let annotations = &world.kube.get(&mail)["metadata"]["annotations"];
        [EGRESS_HOST, "ovn-nb-agent/announcer"].map(|key| annotations[key].clone())
    });
}

#[test]
fn what_could_not_be_compared_is_not_said_to_agree() {
    let (nb, (web, _)) = (Nb::with_nodes(1), served("web", 11, &[]));
    let objects = all![nodes(1), web.annotate(EGRESS, "{")];
    nb.apply(&objects);
    let explained = nb.cli("explain default/web --egress", &objects).ok();
    assert!(explained.contains("NB is not compared"), "{explained}");
    let checked = nb.cli("check --egress", &objects).err;
    assert!(checked.contains("default/web: it is frozen"), "{checked}");
}
