//! Address pools, case by case.

use serde_json::{Value, json};

use crate::support::*;

const FLAGS: &[&str] = &["--lease-duration", "1s"];

fn world_with(pools: impl IntoIterator<Item = Object>) -> World {
    let world = World::new(2);
    world.kube.install_crds();
    world.kube.put_all(pools);
    world
}

fn asking(name: &str, id: u8, pool: &str) -> Object {
    service(name, &format!("10.96.0.{id}")).in_pool(pool)
}

#[track_caller]
fn expect(kube: &Kube, service: &Object, wanted: &str) {
    becomes(wanted.to_owned(), || ingress_ips(&kube.get(service)));
}

#[test]
fn addresses_are_given_kept_and_freed() {
    let small = pool("p", &["192.0.2.8/30"]);
    let world = world_with([small.clone()]);
    let (kube, [old, a, b]) = (
        &world.kube,
        [("old", 10, "missing"), ("a", 11, "p"), ("b", 12, "p")]
            .map(|(name, id, pool)| asking(name, id, pool)),
    );
    let agent = world.agent(FLAGS);
    kube.put(&old);
    kube.expect_event("old", "there is no ExternalIPPool missing");
    for (service, address) in [(&a, "192.0.2.9"), (&b, "192.0.2.10")] {
        kube.put(service);
        expect(kube, service, address);
    }
    world.expect("GR_n1", "192.0.2.9:80", "");
    becomes(json!({"total": 2, "used": 2}), || kube.get(&small)["status"]["usage"].clone());
    assert_eq!(
        (
            agent.metric("pool_used_addresses"),
            &kube.get(&a)["status"]["loadBalancer"]["ingress"][0]["ipMode"]
        ),
        (2, &json!("VIP"))
    );

    drop(agent);
    kube.patch(
        &old,
        json!({"metadata": {"annotations": {"service.antrea.io/external-ip-pool": "p"}}}),
    );
    let _agent = world.agent(FLAGS);
    kube.expect_event("old", "pool p has no free IPv4 address");
    kube.delete(&a);
    expect(kube, &old, "192.0.2.9");

    kube.patch(
        &small,
        json!({"spec": pool("p", &["192.0.2.1-192.0.2.2", "192.0.2.8/30"]).0["spec"]}),
    );
    kube.put(&a);
    expect(kube, &a, "192.0.2.1");
    assert_eq!(
        [&old, &b].map(|service| ingress_ips(&kube.get(service))),
        ["192.0.2.9", "192.0.2.10"]
    );

    kube.patch(&small, json!({"spec": pool("p", &["192.0.2.2-192.0.2.1"]).0["spec"]}));
    kube.expect_event("p", "192.0.2.2-192.0.2.1 is reversed");
    kube.patch(&small, json!({"spec": pool("p", &["192.0.2.0/24"]).0["spec"]}));
    kube.delete(&small);
    kube.patch(
        &a,
        json!({"metadata": {"annotations": {"service.antrea.io/external-ip-pool": null}}}),
    );
    expect(kube, &a, "");
    assert_eq!(ingress_ips(&kube.get(&b)), "192.0.2.10", "an address outlasts its pool");
    kube.patch(&b, json!({"spec": {"type": "ClusterIP"}}));
    kube.delete(&old);
    becomes((Value::Null, Value::Null), || {
        (kube.get(&small), kube.get(&b)["status"]["conditions"].clone())
    });
}

#[test]
fn sharing_is_checked_and_an_edit_never_disturbs_the_other_sharer() {
    const SHARED: &str = "192.0.2.5";
    let world = world_with([pool("p", &["192.0.2.0/24"])]);
    let (kube, _agent) = (&world.kube, world.agent(FLAGS));
    let sharer =
        |name, id, port: u16| asking(name, id, "p").sharing(SHARED).set("spec.ports.0.port", port);
    let (first, second) =
        (sharer("first", 10, 80).local().set("spec.selector.app", "a"), sharer("second", 11, 81));
    for service in [&first, &second] {
        kube.put(service);
        expect(kube, service, SHARED);
    }
    let clash = sharer("clash", 12, 81);
    kube.put(&clash);
    kube.expect_event(
        "clash",
        "held by default/second and cannot be shared: both have port 81/TCP",
    );
    assert_eq!(ingress_ips(&kube.get(&clash)), "");
    kube.delete(&clash);

    kube.put(slice("second", &["10.244.1.3"]));
    kube.patch(&first, json!({"spec": {"ports": [{"port": 81}]}, "metadata": {"annotations": {"service.antrea.io/allow-shared-load-balancer-ip": null}}}));
    kube.expect_event(
        "first",
        "port 81/TCP on 192.0.2.5 is not served, because default/second had it first",
    );
    world.expect("n1", "192.0.2.5:81", "10.244.1.3:8080");
    let is_refused = kube.events("second").iter().any(|event| event.contains("Refused"));
    assert_eq!((ingress_ips(&kube.get(&first)), is_refused), (SHARED.into(), false));
}

#[test]
fn an_address_moves_although_its_service_has_no_room_to_record_the_drain() {
    const ANNOTATIONS_LIMIT: usize = 256 * 1024;
    let world = world_with([pool("p", &["192.0.2.0/24"])]);
    let (kube, _agent) = (&world.kube, world.agent(FLAGS));
    let web = asking("web", 11, "p");
    kube.put(&web);
    let annotations = || kube.get(&web)["metadata"]["annotations"].clone();
    becomes(json!("n1"), || annotations()[ANNOUNCER].clone());
    let present = annotations();
    let pairs = present.as_object().unwrap().iter();
    let used: usize = pairs.map(|(key, value)| key.len() + value.as_str().unwrap().len()).sum();
    let filler = "x".repeat(ANNOTATIONS_LIMIT - used - "filler".len());
    kube.patch(&web, json!({"metadata": {"annotations": {"filler": filler}}}));

    kube.patch(node(1), json!({"spec": {"unschedulable": true}}));
    becomes(json!("n2"), || annotations()[ANNOUNCER].clone());
    assert_eq!(annotations()["ovn-nb-agent/draining"], Value::Null);
}

#[test]
fn two_services_swap_addresses_and_each_move_gets_an_event_with_its_cause() {
    let world = world_with([pool("p", &["192.0.2.0/24"])]);
    let (kube, _agent) = (&world.kube, world.agent(FLAGS));
    let [a, b] = [("a", 11), ("b", 12)].map(|(name, id)| asking(name, id, "p"));
    for (service, address) in [(&a, "192.0.2.1"), (&b, "192.0.2.2")] {
        kube.put(service);
        expect(kube, service, address);
    }
    kube.expect_event(
        "a",
        "AddressAssigned: it has 192.0.2.1 from pool p, the lowest that is free",
    );
    kube.expect_event("a", "AnnouncerElected: its announcer is now n1, since it had none");
    kube.patch(node(1), json!({"spec": {"unschedulable": true}}));
    kube.expect_event("a", "its announcer is now n2, in place of n1: cordoned");

    let exchanged = [(&a, "192.0.2.2"), (&b, "192.0.2.1")];
    exchanged
        .iter()
        .for_each(|(service, to)| kube.patch(*service, json!({"spec": {"loadBalancerIP": to}})));
    exchanged.iter().for_each(|(service, to)| expect(kube, service, to));
    kube.expect_event("b", "it has 192.0.2.1 from pool p, as it asks");
    assert_eq!(
        kube.kubectl("get events --field-selector reason=AddressAssigned,type!=Normal", "").ok(),
        ""
    );
}

#[test]
fn a_hung_database_holds_up_no_failover() {
    let World { kube, nb } = &world_with([pool("p", &["192.0.2.0/24"])]);
    let (relay, web) = (Relay::to(&nb.database.tcp), asking("web", 10, "p"));
    let _agent = Agent::start(kube, &relay.remote(), &["--nb-probe-interval", "1000s"]).ready();
    relay.cause(Fault::HoldReply("default/web"));
    kube.put(&web);
    relay.wait_until_struck();
    for announcer in ["n1", "n2"] {
        becomes(json!(announcer), || kube.get(&web)["metadata"]["annotations"][ANNOUNCER].clone());
        kube.put(node(1).ready(false));
    }
}

#[test]
fn families_classes_and_kept_pools() {
    let auto = pool("auto", &["198.51.100.0/24", "fd11::/64"])
        .annotate("ovn-nb-agent/auto-assign", "true");
    let world = world_with([
        auto.clone(),
        pool("four", &["192.0.2.0/24"]),
        pool("kept", &["203.0.113.0/24"]).annotate("ovn-nb-agent/namespaces", "a, b"),
    ]);
    let (kube, agent) = (&world.kube, world.agent(FLAGS));
    let classless = service("classless", "10.96.0.10").load_balancer();
    let foreign = service("foreign", "10.96.0.11")
        .ingress("198.51.100.1")
        .set("spec.loadBalancerClass", "example.com/other");
    kube.put_all([&classless, &foreign]);
    let untouched = [&classless, &foreign].map(|service| kube.get(service));
    for (service, wanted) in [
        (
            service("ours", "10.96.0.12 fd96::12")
                .load_balancer()
                .set("spec.loadBalancerClass", "ovn-nb-agent"),
            "198.51.100.2 fd11::1",
        ),
        (service("single", "10.96.0.13").in_pool("auto"), "198.51.100.3"),
        (
            service("prefers", "10.96.0.14 fd96::14")
                .in_pool("four")
                .set("spec.ipFamilyPolicy", "PreferDualStack"),
            "192.0.2.1",
        ),
        (
            service("picks", "10.96.0.15 fd96::15")
                .in_pool("auto")
                .annotate("ovn-nb-agent/load-balancer-ips", "198.51.100.9,fd11::9"),
            "198.51.100.9 fd11::9",
        ),
    ] {
        kube.put(&service);
        expect(kube, &service, wanted);
    }
    kube.put_all([
        service("requires", "10.96.0.16 fd96::16").in_pool("four"),
        asking("barred", 17, "kept"),
        pool("late", &["192.0.2.128/25"]),
    ]);
    kube.expect_event("requires", "pool four has no IPv6 range");
    kube.expect_event("barred", "kept for other namespaces");
    kube.expect_event("late", "of the older pool four");
    assert_eq!(
        (
            kube.get(&auto)["status"]["usage"]["total"].as_i64(),
            [&classless, &foreign].map(|service| kube.get(service))
        ),
        (Some(i64::MAX), untouched)
    );

    drop(agent);
    let _agent = world.agent(&[FLAGS, &["--claim-classless"]].concat());
    expect(kube, &classless, "198.51.100.4");

    kube.patch(&auto, json!({"spec": pool("auto", &["198.51.100.128/25"]).0["spec"]}));
    kube.expect_event("classless", "198.51.100.4 is outside pool auto");
    assert_eq!(ingress_ips(&kube.get(&classless)), "198.51.100.4");
    kube.put_all([
        pool("nodes", &["172.18.0.0/24"]),
        asking("thief", 18, "nodes").set("spec.loadBalancerIP", "172.18.0.1"),
    ]);
    kube.expect_event("thief", "172.18.0.1 is an address of node n1");
}

#[test]
fn sharers_that_are_egress_services_have_one_host_which_also_announces() {
    let world = world_with([pool("p", &["192.0.2.0/24"])]);
    let sharers = [("a", 11, &[][..]), ("b", 12, &["n2"][..])].map(|(name, id, nodes)| {
        world.kube.put_all(crate::egress::served(name, id, &[1]).1);
        asking(name, id, "p").sharing("192.0.2.5").set("spec.ports.0.port", id).egress(nodes)
    });
    world.kube.put_all(&sharers);
    let _agent = world.agent(&["--egress"]);
    let hosts = |service| {
        [EGRESS_HOST, ANNOUNCER]
            .map(|key| world.kube.get(service)["metadata"]["annotations"][key].clone())
    };
    becomes(json!([["n2", "n2"], ["n2", "n2"]]), || json!(sharers.each_ref().map(hosts)));
}

#[test]
fn no_address_moves_while_the_kind_is_missing_a_pool_is_renamed_or_another_writes_the_status() {
    let lan = pool("p", &["192.0.2.0/24"]);
    let world = world_with([lan.clone()]);
    let (kube, agent) = (&world.kube, world.agent(FLAGS));
    let services = [("c", 13), ("b", 12), ("a", 11)].map(|(name, id)| asking(name, id, "p"));
    for (service, host) in services.iter().zip(1..) {
        kube.put(service);
        expect(kube, service, &format!("192.0.2.{host}"));
        until("an announcer", || {
            kube.get(service)["metadata"]["annotations"][ANNOUNCER].is_string()
        });
    }
    // A fresh allocation would give the others lower addresses.
    kube.delete(&services[0]);
    let versions = || {
        services[1..]
            .iter()
            .map(|object| kube.get(object)["metadata"]["resourceVersion"].clone())
            .collect::<Value>()
    };
    agent.settle();
    let before = versions();

    kube.set_served("externalippools.crd.antrea.io", false);
    until("a 404", || kube.metric("apiserver_longrunning_requests", &["externalippools"]) == 0);
    let newcomer = asking("new", 20, "p");
    kube.put(&newcomer);
    world.expect("n1", "10.96.0.20:80", "");
    kube.set_served("externalippools.crd.antrea.io", true);
    expect(kube, &newcomer, "192.0.2.1");

    kube.delete(&lan);
    kube.expect_event("a", "there is no ExternalIPPool p");
    let latecomer = asking("late", 21, "q");
    kube.put_all([&lan.named("q"), &latecomer]);
    expect(kube, &latecomer, "192.0.2.4");
    assert_eq!(versions(), before);

    let path = format!("{}/status", paths(&services[1].0).1);
    let nodes = json!({"ingress": [{"ip": "172.18.0.1"}, {"ip": "172.18.0.2"}]});
    kube.request("PATCH", &path, &json!({"status": {"loadBalancer": nodes}})).unwrap();
    expect(kube, &services[1], "192.0.2.2");
}

#[test]
fn a_pool_on_no_nodes_link_gets_an_event_and_a_long_annotation_is_cut_short() {
    let world = world_with([pool("far", &["192.0.2.0/24"]), pool("near", &["172.18.9.0/24"])]);
    let (kube, agent) = (&world.kube, world.agent(FLAGS));
    kube.put(asking("web", 10, &"x".repeat(200_000)));
    kube.expect_event("web", "bytes left out");
    kube.expect_event("far", "PoolOffLink");
    assert!(kube.events("near").is_empty() && agent.process.log().len() < 10_000);
}
