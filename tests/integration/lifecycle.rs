//! Changes in Kubernetes reach NB.

use serde_json::json;

use crate::support::*;

const VIP: &str = "10.96.0.10:80";

#[test]
fn services_slices_and_nodes_are_created_changed_and_deleted() {
    let world = World::new(2);
    let (World { kube, nb }, mut agent) = (&world, world.agent(&[]));
    let web = service("web", "10.96.0.10").node_port(30080);
    kube.put(&web);
    world.expect("n1", VIP, "");
    kube.put(slice("web", &["10.244.1.3"]));
    world.expect("n1", VIP, "10.244.1.3:8080");
    let uuid = nb.rows().of("web")[0].uuid.clone();
    kube.put(slice("web", &["10.244.2.3"]));
    world.expect("n2", VIP, "10.244.2.3:8080");
    assert_eq!(nb.rows().of("web")[0].uuid, uuid, "an endpoint change updates the row in place");
    kube.put(web.clone().set("spec.ports.0.port", 81));
    world.expect("n2", "10.96.0.10:81", "10.244.2.3:8080");
    assert_eq!(nb.rows().pod("n2", VIP), None);

    kube.put(node(3));
    nb.add_nodes([3]);
    world.expect("GR_n3", "172.18.0.3:30080", "10.244.2.3:8080");
    kube.put(node(3).addresses(&["172.18.0.33/16"]));
    world.expect("GR_n3", "172.18.0.33:30080", "10.244.2.3:8080");
    kube.delete(node(3));
    becomes(None, || nb.rows().pod("n3", "10.96.0.10:81"));

    kube.delete(slice("web", &["10.244.2.3"]));
    world.expect("n1", "10.96.0.10:81", "");
    agent.settle();
    let before = nb.rows().ours();
    agent.process.signal(Signal::SIGTERM);
    assert!(agent.process.exit_status().success());
    assert_eq!(nb.rows().ours(), before, "the rows outlive the agent");

    let _agent = world.agent(&[]);
    kube.delete(&web);
    becomes(0, || nb.rows().of("web").len());
}

#[test]
fn ovn_sends_a_pods_packet_to_a_backend() {
    let world = World::new(2);
    let ((sb, _northd), _agent) = (world.nb.northd(SB_SCHEMA), world.agent(&[]));
    world.kube.put_all(all![service("web", "10.96.0.10"), slice("web", &["10.244.2.3"])]);
    world.expect("n1", VIP, "10.244.2.3:8080");
    world.nb.ctl("--wait=sb sync");
    let packet = "inport==\"pod-n1\" && eth.src==0a:00:00:00:00:03 && eth.dst==0a:00:00:00:00:01 \
                  && ip4.src==10.244.1.3 && ip4.dst==10.96.0.10 && ip.ttl==64 && tcp.dst==80";
    let trace =
        run(command("ovn-trace --ct new --db").args([&sb.remote(), "n1", packet]), b"").ok();
    assert!(
        trace.contains("backends=10.244.2.3:8080") && trace.contains("output to \"pod-n2\""),
        "{trace}"
    );
}

#[test]
fn a_node_that_is_added_again_gets_all_its_rows_again() {
    let world = World::new(2);
    world.kube.put_all(all![
        service("web", "10.96.0.10").internally_local(),
        slice("web", &["10.244.2.3 n2"])
    ]);
    let _agent = world.agent(&[]);
    let before = world.nb.rows().ours();
    world.nb.remove_node(2);
    becomes(1, || world.nb.rows().of("web").len());
    world.nb.add_nodes([2]);
    becomes(before, || world.nb.rows().ours());
}

#[test]
fn heartbeats_recompute_nothing() {
    let world = World::new(2);
    world.kube.put_all((1..=20).map(|n| service(&format!("s{n}"), &format!("10.96.1.{n}"))));
    let agent = world.agent(&[]);
    agent.settle();
    let before = agent.metric("decisions");
    for second in 10..20 {
        world.kube.put(
            node(1).set(
                "status.conditions.0.lastHeartbeatTime",
                format!("2030-01-01T00:00:{second}Z"),
            ),
        );
    }
    // Watches keep their order, so the heartbeats have been seen once this has.
    world.kube.put(
        node(2)
            .annotate("k8s.ovn.org/host-cidrs", r#"["172.18.0.2/16","fc00::2/64"]"#)
            .set("spec.unschedulable", true),
    );
    until("the shared rows to be looked at", || agent.metric("decisions") > before);
    agent.settle();
    assert_eq!(agent.metric("decisions") - before, 5, "one for each kind of shared rows");
}

#[test]
fn only_labelled_services_are_served_in_the_sidecars_mode() {
    let world = World::new(1);
    let labelled = |name, ip, proxy| service(name, ip).label(PROXY_LABEL, proxy);
    world.kube.put_all([
        service("plain", "10.96.0.10"),
        labelled("ours", "10.96.0.11", "ovn-nb-agent"),
        labelled("theirs", "10.96.0.12", "other"),
    ]);
    for (mode, served) in [("labelled", [0, 1, 0]), ("all", [1, 1, 0])] {
        let _agent = world.agent(&["--services", mode]);
        assert_eq!(["plain", "ours", "theirs"].map(|name| world.nb.rows().of(name).len()), served);
    }
}

#[test]
fn a_service_recreated_while_the_watch_is_down_is_new() {
    let world = World::new(1);
    world.kube.put(service("web", "10.96.0.10").node_port(30080));
    let relay = Relay::to(&format!("{}:6443", world.kube.host));
    let _agent = Agent::with_kubeconfig(
        &world.kube.kubeconfig_through(&relay.address, "admin"),
        &world.nb.remote(),
        &[],
    )
    .ready();
    relay.cause(Fault::Down);
    world.kube.delete(service("web", "10.96.0.10"));
    world.kube.put(
        service("web", "10.96.0.20").set("spec.ports", json!([{"port": 53, "protocol": "UDP"}])),
    );
    // A restart empties the server's history, so the watch cannot resume.
    world.kube.restart();
    relay.release();
    world.expect("n1", "10.96.0.20:53/udp", "");
    assert_eq!(world.nb.rows().ours(), world.fresh_sync([1], &[]));
}

#[test]
fn nothing_is_written_until_every_list_is_in_and_nothing_at_all_if_nothing_changed() {
    let world = World::new(2);
    world.kube.put_all(all![
        service("web", "10.96.0.10").node_port(30080),
        slice("web", &["10.244.1.3"])
    ]);
    world.agent(&[]).settle();
    let size = world.nb.size();

    let grant = |name, resources| {
        world
            .kube
            .kubectl(
                &format!("create clusterrole {name} --verb list,watch --resource {resources}"),
                "",
            )
            .ok();
        world
            .kube
            .kubectl(
                &format!("create clusterrolebinding {name} --clusterrole {name} --user nobody"),
                "",
            )
            .ok();
    };
    grant("first", "services,nodes,namespaces");
    let agent = Agent::with_kubeconfig(
        &world.kube.kubeconfig("nobody"),
        &world.nb.remote(),
        &["--role", "nb"],
    );
    agent.says("refused to list endpointslices");
    agent.says("now the writer");
    assert!(!agent.is_ready());
    grant("second", "endpointslices");
    let agent = agent.ready();
    agent.settle();
    assert_eq!((world.nb.size(), agent.metric("operations")), (size, 0));
    assert_eq!(agent.said("refused to list endpointslices"), 1);
}
