//! The counts that do not depend on the clock.

use itertools::Itertools;
use serde_json::Value;

use crate::support::*;

#[test]
fn five_thousand_services_make_five_thousand_rows_and_a_new_node_changes_none() {
    let nb = Nb::with_nodes(100);
    let pair = |n: usize| {
        let name = format!("s{n}");
        all![
            service(&name, &format!("10.96.{}.{}", n / 250, 1 + n % 250)),
            slice(&name, &["10.244.1.3", "10.244.2.3"])
        ]
    };
    let services: Vec<_> = (0..5000).flat_map(pair).collect();
    let before = nb.apply(&all![nodes(100), services]);
    assert_eq!(before.table("Load_Balancer").len(), 5000);

    nb.add_nodes([101]);
    let size = nb.size();
    let after = nb.apply(&all![nodes(101), services]);
    assert!(before.table("Load_Balancer") == after.table("Load_Balancer"));
    assert_eq!(after.pod("n101", "10.96.0.1:80").unwrap(), "10.244.1.3:8080,10.244.2.3:8080");
    assert!(nb.size() - size < 3000, "a new node wrote {} bytes", nb.size() - size);
}

#[test]
fn rows_and_references_stay_few_on_a_hundred_nodes() {
    let (nb, web) = (Nb::with_nodes(100), || service("web", "10.96.0.10"));
    let plain = slice("web", &["10.244.1.3 n1", "10.244.2.3 n2"]);
    for (case, objects, wanted) in [
        ("ClusterIP", all![web(), plain], (1, 2)),
        ("hints", all![web(), slice("web", &["10.244.1.3 zone=a", "10.244.2.3 zone=b"])], (3, 6)),
        ("NodePort", all![web().node_port(30080), plain], (2, 4)),
        (
            "Local LoadBalancer",
            all![web().ingress("198.51.100.1").node_port(30080).local(), plain],
            (5, 6),
        ),
        (
            "Local LoadBalancer with a pool address",
            all![web().assigned("198.51.100.1").node_port(30080).local(), plain],
            (6, 7),
        ),
    ] {
        let rows = nb.apply(&all![nodes(100), objects]);
        let parents = rows.parents();
        let references: usize = rows.of("web").iter().map(|row| parents[&row.uuid].len()).sum();
        assert_eq!((rows.of("web").len(), references), wanted, "{case}");
    }
}

#[test]
fn an_endpoint_change_is_one_small_operation() {
    let world = World::new(25);
    world.kube.put_all((1..=100).map(|n| service(&format!("s{n}"), &format!("10.96.1.{n}"))));
    world.kube.put(slice("s1", &["10.244.1.3"]));
    let agent = world.agent(&[]);
    agent.settle();
    let counts = || {
        ["transactions_total", "operations", "decisions", "transaction_bytes"]
            .map(|name| agent.metric(name))
    };
    let before = counts();
    world.kube.put(slice("s1", &["10.244.2.3"]));
    world.expect("n1", "10.96.1.1:80", "10.244.2.3:8080");
    agent.settle();
    let cost: Vec<_> = counts().iter().zip(before).map(|(after, before)| after - before).collect();
    assert_eq!(cost[..3], [1, 1, 2]);
    assert!(cost[3] < 400, "{} bytes", cost[3]);
}

#[test]
fn a_change_waits_only_for_the_batch_that_is_under_way() {
    let World { kube, nb } = &World::new(1);
    let address = |n: usize| format!("10.96.{}.{}", 1 + n / 250, 1 + n % 250);
    kube.put_all((100..700).map(|n| service(&format!("s{n}"), &address(n))));
    let (database, api) = (Relay::to(&nb.database.tcp), Relay::to(&format!("{}:6443", kube.host)));
    database.cause(Fault::HoldReply("default/s100"));
    let kubeconfig = kube.kubeconfig_through(&api.address, "admin");
    let agent = Agent::with_kubeconfig(&kubeconfig, &database.remote(), &["--role", "nb"]);
    database.wait_until_struck();

    let heard = api.bytes().1;
    kube.put(slice("s699", &["10.244.1.77"]));
    until("the change to be sent to the agent", || api.bytes().1 > heard + 500);
    // The agent has one thread, so each answer shows that it has looked at all its sockets.
    (0..3).for_each(|_| assert!(agent.get("/healthz").is_some()));
    database.take_requests();
    database.release();
    agent.settle();

    let requests = String::from_utf8(database.take_requests()).unwrap();
    let transactions = requests.split(r#""method":"transact""#).skip(1);
    let rows = transactions.map(|text| text.matches(r#""table":"Load_Balancer","#).count());
    assert_eq!(rows.collect::<Vec<_>>(), [1, 150, 150, 149]);
}

/// The test stands in for northd and ovn-controller, since those cannot be held between two steps.
#[test]
fn a_cold_start_waits_for_ovn_after_each_step_until_ovn_stops_answering() {
    let World { kube, nb } = &World::new(1);
    nb.ctl("init");
    kube.put(with_own_nb(node(1)));
    let address = |n: usize| format!("10.96.{}.{}", 1 + n / 250, 1 + n % 250);
    kube.put_all((0..1600).map(|n| service(&format!("s{n}"), &address(n))));
    let agent = Agent::with_kubeconfig(&kube.kubeconfig("admin"), &nb.remote(), &["--role", "nb"]);
    let sequence = || nb.ctl("get NB_Global . nb_cfg").trim().parse::<usize>().unwrap();
    let rows = || nb.ctl("--bare --columns=name list Load_Balancer").split_whitespace().count();
    for step in 1..=2 {
        becomes(step, sequence);
        assert_eq!(rows(), 300 * step);
        nb.ctl(&format!("set NB_Global . hv_cfg={step}"));
    }
    becomes(1600, rows);
    agent.settle();
    assert_eq!(sequence(), 3);
}

fn with_own_nb(node: Object) -> Object {
    node.annotate("k8s.ovn.org/node-transit-switch-port-ifaddr", r#"{"ipv4":"100.88.0.2/16"}"#)
}

#[test]
fn a_zone_of_one_node_moves_its_own_rows_into_groups_and_out_when_a_second_joins() {
    let (nb, vip) = (Nb::with_nodes(1), "10.96.0.10:80");
    let web =
        all![service("web", "10.96.0.10").internally_local(), slice("web", &["10.244.1.3 n1"])];
    let zoned = with_own_nb(node(1));
    let place = |objects: Vec<Value>| {
        let rows = nb.apply(&all![objects, web]);
        assert_eq!(rows.pod("n1", vip).unwrap(), "10.244.1.3:8080");
        let uuid = rows.named("default/web_tcp4_node:n1").unwrap().uuid.clone();
        (rows.parents()[&uuid].iter().sorted().join(" "), uuid)
    };
    let (direct, uuid) = place(nodes(1));
    assert_eq!(direct, "GR_n1 n1");
    assert_eq!(
        place(all![zoned]),
        ("ovn-nb-agent_routers ovn-nb-agent_switches".into(), uuid.clone())
    );
    nb.add_nodes([2]);
    assert_eq!(place(all![zoned, node(2)]), (direct, uuid));
    assert_eq!(nb.rows().pod("n2", vip).unwrap(), "");
}

#[test]
fn watching_the_labelled_reads_less_until_a_service_needs_the_others() {
    let world = World::new(1);
    let kube = &world.kube;
    let is_ours = |object: &Value| {
        workload::number_of(object["metadata"]["name"].as_str().unwrap())
            .unwrap()
            .is_multiple_of(101)
    };
    kube.put_all(workload::services(600, 3).map(|mut object| {
        if !is_ours(&object) {
            object["metadata"]["labels"].as_object_mut().unwrap().remove(PROXY_LABEL);
        }
        object
    }));
    let start = |which| {
        let relay = Relay::to(&format!("{}:6443", kube.host));
        let kubeconfig = kube.kubeconfig_through(&relay.address, "admin");
        let flags = ["--role", "nb", "--services", "labelled", "--watch", which];
        let agent = Agent::with_kubeconfig(&kubeconfig, &world.nb.remote(), &flags).ready();
        (relay.bytes().1, agent, relay)
    };
    let (all, ..) = start("all");
    let (labelled, agent, _relay) = start("labelled");
    // Uncompressed, each Service and its slice are over 2 kB.
    assert!(all < 600 * 500 && labelled < 33_000, "{labelled} of {all} bytes");
    assert_eq!(agent.metric("operations"), 0);

    let web = service("web", "10.96.0.10").handed_over().set("spec.selector.app", "web");
    kube.put_all([web, slice("web", &["10.244.1.3"]).handed_over()]);
    world.expect("n1", "10.96.0.10:80", "10.244.1.3:8080");
    assert_eq!(agent.said("watching all Services"), 0);

    // The first external IP is the cluster IP of a Service that it has not read.
    let greedy = service("greedy", "10.96.0.11")
        .handed_over()
        .set("spec.externalIPs", ["10.96.1.3", "192.0.2.9"]);
    kube.put(slice("greedy", &["10.244.1.4"]));
    kube.put(greedy);
    world.expect("n1", "192.0.2.9:80", "10.244.1.4:8080");
    assert_eq!(
        (world.nb.rows().pod("n1", "10.96.1.3:80"), agent.said("watching all Services")),
        (None, 1)
    );
}
