//! The counts that do not depend on the clock.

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
