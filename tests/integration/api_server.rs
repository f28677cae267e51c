//! An API server that is slow, restored from a snapshot, or asked by every node at once.

use std::time::Duration;

use crate::support::*;

#[test]
fn the_cluster_role_leads_and_assigns_while_each_request_takes_three_seconds() {
    let kube = Kube::start();
    kube.install_crds();
    let web = service("web", "10.96.0.10").in_pool("p");
    kube.put_all(all![pool("p", &["192.0.2.0/24"]), web]);
    let relay = Relay::to(&format!("{}:6443", kube.host));
    relay.cause(Fault::Slow(Duration::from_secs(3)));
    let kubeconfig = kube.kubeconfig_through(&relay.address, "admin");
    let agent = Agent::with_kubeconfig(&kubeconfig, "unix:/none", &["--role=cluster"]);
    becomes("192.0.2.1".to_owned(), || ingress_ips(&kube.get(&web)));
    assert_eq!([agent.said("now leads"), agent.said("no longer leads")], [1, 0]);

    relay.cause(Fault::Slow(Duration::from_secs(600)));
    agent.says("no longer leads");
    agent.says("cannot hold the Lease, because the API server did not answer");
}

#[test]
fn nb_follows_an_etcd_that_is_restored_from_a_snapshot() {
    let mut world = World::new(1);
    world.kube.put_all([service("web", "10.96.0.10"), slice("web", &["10.244.1.3"])]);
    world.kube.snapshot();
    let agent = world.agent(&["--role=nb"]);
    // The agent's versions end up far beyond any that the restored etcd reaches in this test.
    for host in 100..250 {
        world.kube.put(slice("web", &[format!("10.244.1.{host}")]));
    }
    world.kube.put(service("later", "10.96.0.11"));
    world.expect("n1", "10.96.0.11:80", "");
    // An agent that does not run meanwhile never finds the server down.
    agent.process.signal(Signal::SIGSTOP);
    world.kube.restore();
    agent.process.signal(Signal::SIGCONT);
    world.expect("n1", "10.96.0.10:80", "10.244.1.3:8080");
    becomes(0, || world.nb.rows().of("later").len());
}

#[test]
fn a_start_reads_from_etcd_where_the_watch_cache_never_learns_its_version() {
    let kube = Kube::with_flags(loopback(), "--experimental-watch-progress-notify-interval 1h", "");
    let world = World { kube, nb: Nb::with_nodes(1) };
    world.kube.put_all((0..600).map(|n| slice(&format!("s{n}"), &["10.244.1.3"])));
    world.kube.put_all([node(1), service("s99", "10.96.0.10")]);
    let _agent = world.agent(&["--role=nb"]);
    world.expect("n1", "10.96.0.10:80", "10.244.1.3:8080");
}

#[test]
fn a_start_reads_many_objects_from_the_watch_cache_and_misses_no_recent_write() {
    // Since 1.34 the server takes a list's later pages from its cache by itself.
    let kube = Kube::with_flags(loopback(), "", "--emulated-version 1.32");
    let world = World { kube, nb: Nb::with_nodes(1) };
    world.kube.put(node(1));
    world.kube.put_all((0..600).map(|n| slice(&format!("s{n}"), &["10.244.1.3"])));
    let read_from_etcd = || {
        let of_slices = ["resource=\"endpointslices\""];
        world.kube.metric("apiserver_storage_list_fetched_objects_total", &of_slices)
    };
    world.kube.put(service("s1", "10.96.0.10"));
    let before = read_from_etcd();
    for host in 4..8 {
        world.kube.put(slice("s1", &[format!("10.244.1.{host}")]));
        let _agent = world.agent(&["--role=nb"]);
        assert_eq!(
            world.nb.rows().pod("n1", "10.96.0.10:80"),
            Some(format!("10.244.1.{host}:8080"))
        );
    }
    assert!((1..50).contains(&(read_from_etcd() - before)), "{}", read_from_etcd() - before);
}
