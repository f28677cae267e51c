//! User-defined networks.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

const FLAGS: &[&str] = &["--services", "labelled", "--egress", "--lease-duration", "1s"];

fn recorded(file: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(format!(
        "{}/tests/integration/networks/{file}",
        env!("CARGO_MANIFEST_DIR")
    ));
    text.unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn world() -> World {
    let world = World::new(1);
    world.kube.install_network_crd();
    world
}

fn put_in_order(kube: &Kube, objects: Vec<Value>) {
    let (namespaces, rest): (Vec<_>, Vec<_>) =
        objects.into_iter().partition(|object| object["kind"] == "Namespace");
    kube.put_all(namespaces);
    kube.put_all(rest);
}

/// The recording is of n1's NB in the sandbox, beside ovnkube v1.3.0.
#[test]
fn our_rows_give_the_backends_that_ovnkubes_were_recorded_to_give() {
    let nb = Nb { database: Database::start(NB_SCHEMA) };
    let transaction: Value =
        [json!("OVN_Northbound")].into_iter().chain(recorded("nb.jsonl")).collect();
    run(command("ovsdb-client transact").arg(nb.remote()).arg(transaction.to_string()), b"").ok();
    let (objects, before) = (recorded("cluster.jsonl"), nb.rows());
    let theirs = before.tenants_traffic("n1", &objects);
    assert!(theirs.len() > 40, "{theirs:?}");

    nb.ctl("--all destroy Load_Balancer");
    let handed_over =
        objects.iter().map(|object| Object(object.clone()).handed_over().0).collect_vec();
    nb.cli("apply --services labelled", &handed_over).ok();
    let rows = nb.rows();
    assert_eq!(rows.tenants_traffic("n1", &objects), theirs);
    let parents = rows.parents();
    for row in rows.table("Load_Balancer") {
        let prefix = if row.text("name").starts_with("red/") {
            "red_tenant.net_"
        } else {
            "cluster_udn_blue_"
        };
        assert!(
            parents[&row.uuid].iter().all(|parent| parent.contains(prefix)),
            "{:?}",
            parents[&row.uuid]
        );
    }
    nb.cli("check --services labelled", &handed_over).ok();
    let explained = nb.cli("explain blue/internal --services labelled", &handed_over).ok();
    assert!(
        explained.contains("on the network cluster_udn_blue") && explained.contains("NB agrees"),
        "{explained}"
    );
}

#[test]
fn a_service_follows_its_network_as_that_is_built_and_deleted() {
    let world = world();
    let (World { kube, nb }, vip) = (&world, "10.96.0.10:80");
    let web = (service("red/web", "10.96.0.10").handed_over().ingress("198.51.100.1").egress(&[]))
        .set("spec.loadBalancerSourceRanges", ["192.0.2.0/24"]);
    let [namespace, network] = tenant("red", "layer3", 1).try_into().unwrap();
    put_in_order(
        kube,
        all![[namespace], web, slice("red/web", &["10.244.1.3 n1"]), tenant("blue", "layer2", 2)],
    );
    nb.add_networks(&["blue_net_".into()], "layer2");
    let agent = world.agent(FLAGS);
    kube.expect_event("web", "it has no primary NetworkAttachmentDefinition");
    kube.expect_event("web", "EgressNotServed");
    kube.put(network.clone());
    nb.add_networks(&["red_net_".into()], "layer3");
    world.expect("red_net_n1", vip, "");
    kube.put(mirror("red/web", &["10.128.0.3 n1"]));
    world.expect("GR_red_net_n1", "198.51.100.1:80", "10.128.0.3:8080");

    let rows = nb.rows();
    let parents = rows.parents();
    for other in ["n1", "GR_n1", "blue_net_ovn_layer2_switch", "GR_blue_net_n1"] {
        assert_eq!(rows.pod(other, vip), None, "{other}");
    }
    let [group] =
        &rows.table("ACL").iter().flat_map(|acl| &parents[&acl.uuid]).dedup().collect_vec()[..]
    else {
        panic!()
    };
    let members = rows
        .table("Logical_Switch_Port")
        .into_iter()
        .filter(|row| parents[&row.uuid].contains(group));
    assert_eq!(
        members.map(|row| row.text("name")).collect_vec(),
        ["etor-GR_red_net_n1", "k8s-red_net_n1"]
    );
    assert_eq!(
        parents[&rows.named("ovn-nb-agent-door_red_net_n1").unwrap().uuid],
        ["ext_red_net_n1"]
    );

    drop(agent);
    let agent = world.agent(FLAGS);
    kube.put(mirror("red/web", &["10.128.0.4 n1"]));
    world.expect("red_net_n1", vip, "10.128.0.4:8080");
    let uuids = |rows: &Rows| {
        ["Load_Balancer", "Port_Group"]
            .iter()
            .flat_map(|table| rows.table(table))
            .map(|row| row.uuid.clone())
            .collect_vec()
    };
    assert_eq!(uuids(&nb.rows()), uuids(&rows));

    let group = &rows.named("red_net_clusterLBGroup").unwrap().uuid;
    nb.ctl(&format!("ls-del red_net_n1 -- ls-del ext_red_net_n1 -- lr-del GR_red_net_n1 -- destroy Load_Balancer_Group {group}"));
    kube.delete(network);
    becomes(Vec::<String>::new(), || {
        nb.rows().ours().into_iter().filter(|line| line.contains("red")).collect()
    });

    drop(agent);
    cli(&["cleanup", "--force", "--nb", &nb.remote()], "").ok();
    assert_eq!(nb.rows().ours(), [""; 0]);
}

#[test]
fn in_local_gateway_mode_the_distributed_router_translates_for_outside_clients() {
    for (topology, router) in
        [("layer3", "red_net_ovn_cluster_router"), ("layer2", "red_net_transit_router")]
    {
        let nb = Nb::with_nodes(1);
        nb.add_networks(&["red_net_".into()], topology);
        nb.ctl(&format!("lr-add {router}"));
        let transit = r#"{"ipv4":"100.88.0.2/16"}"#;
        let node = (node(1).annotate("k8s.ovn.org/node-transit-switch-port-ifaddr", transit))
            .annotate("k8s.ovn.org/node-masquerade-subnet", r#"{"ipv4":"169.254.0.0/17"}"#)
            .annotate("k8s.ovn.org/l3-gateway-config", r#"{"default":{"mode":"local"}}"#);
        let objects = all![
            node,
            tenant("red", topology, 1),
            service("red/web", "10.96.0.10").node_port(30080).local(),
            mirror("red/web", &["10.128.0.3 n1"])
        ];
        let rows = nb.apply(&objects);
        let row = rows.named("red/web_tcp4_node:n1_outside_management").unwrap();
        assert_eq!(rows.parents()[&row.uuid], [router]);
        assert_eq!(row.option("skip_snat"), None);

        let lacks_row = || {
            let explained = nb.cli("explain red/web", &objects).out;
            assert!(explained.contains("10.128.0.3"), "{explained}");
            explained.contains("the clients whom the host sends to")
        };
        assert!(!lacks_row());
        nb.ctl(&format!("lr-lb-del {router}"));
        assert!(lacks_row());
    }
}

#[test]
fn a_layer_2_switch_with_several_nodes_is_left_alone() {
    let nb = Nb::with_nodes(2);
    nb.add_networks(&["red_net_".into()], "layer2");
    nb.ctl("lr-add GR_red_net_n2");
    let objects = all![nodes(2), tenant("red", "layer2", 1), service("red/web", "10.96.0.10")];
    let applied = nb.cli("apply", &objects);
    assert!(
        applied.err.contains("has several nodes in this NB")
            && nb.rows().table("Load_Balancer").is_empty()
    );
}

/// The transactions, operations, decisions and bytes of an endpoint change, and its mean CPU time.
fn cost_of_a_change(networks: usize, services: usize, changes: usize) -> (Vec<u64>, f64) {
    let world = world();
    let namespaces = (0..networks).map(|n| format!("t{n:03}")).collect_vec();
    world.nb.add_networks(
        &namespaces.iter().map(|namespace| format!("{namespace}_net_")).collect_vec(),
        "layer3",
    );
    let of_network = |(n, namespace): (usize, &String)| {
        let one = |at| {
            let name = format!("{namespace}/s{at}");
            all![
                service(&name, &format!("10.96.{}.{}", n + 1, at + 1)).handed_over(),
                mirror(&name, &["10.128.0.3 n1"])
            ]
        };
        all![tenant(namespace, "layer3", n + 1), (0..services).flat_map(one).collect_vec()]
    };
    put_in_order(&world.kube, namespaces.iter().enumerate().flat_map(of_network).collect());
    let agent = world.agent(&["--services", "labelled", "--role", "nb"]);
    until("every row", || agent.metric("operations") >= (2 * networks * services) as u64);
    agent.settle();
    let counts = || {
        ["transactions_total", "operations", "decisions", "transaction_bytes"]
            .map(|name| agent.metric(name))
    };
    let (before, cpu) = (counts(), agent.process.cpu_seconds());
    for change in 1..=changes {
        world.kube.put(mirror("t000/s0", &[&format!("10.128.{}.4 n1", change % 2)]));
        until("the change", || agent.metric("transactions_total") == before[0] + change as u64);
        agent.settle();
    }
    let each = counts()
        .iter()
        .zip(before)
        .map(|(after, before)| (after - before) / changes as u64)
        .collect();
    (each, (agent.process.cpu_seconds() - cpu) / changes as f64)
}

#[test]
fn a_change_costs_the_same_with_many_networks_and_a_cluster_with_none_watches_none() {
    let [one, many] = [1, 40].map(|networks| cost_of_a_change(networks, 2, 1).0);
    assert!(
        one[..3] == [1, 1, 2] && many[..3] == one[..3] && many[3].abs_diff(one[3]) < 4,
        "{one:?} {many:?}"
    );
    let world = world();
    assert!(!world.agent(FLAGS).get("/metrics").unwrap().contains("NetworkAttachmentDefinition"));
}

#[test]
#[ignore = "a benchmark"]
fn benchmark_a_change_among_networks() {
    for networks in [1, 200] {
        let (counts, cpu) = cost_of_a_change(networks, 50, 200);
        println!(
            "{networks} networks: {counts:?} transactions, operations, decisions and bytes; {:.2} ms of CPU",
            cpu * 1e3
        );
    }
}
