//! Who answers for an address, and who is given one, while a node's agent or its NB is away.

use std::net::TcpStream;

use itertools::Itertools;
use nix::sys::signal::Signal;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::cluster::*;
use crate::support::*;

/// A cluster whose leader probes, with a pool on the nodes' link.
fn with_pool(range: &str) -> Cluster {
    let cluster =
        Cluster::start(3, Layout::Interconnect, "--set config.egressProbeTimeout=300ms", "");
    for n in 1..=3 {
        cluster.hosts.on(n, &format!("ip address add 10.244.{n}.2 dev lo"));
        shell_line(&format!("ip route add 10.244.{n}.2 via 172.18.0.{n}"));
    }
    cluster.kube.install_crds();
    cluster.kube.put(pool("lan", &[range]));
    cluster
}

fn announcer(cluster: &Cluster, service: &Object) -> String {
    let annotation = || cluster.kube.get(service)["metadata"]["annotations"][ANNOUNCER].take();
    until("an announcer", || annotation().is_string());
    annotation().as_str().unwrap().into()
}

#[test]
fn an_address_that_a_host_on_the_link_has_is_skipped_and_so_is_the_gateway() {
    let cluster = with_pool("172.18.0.253-172.18.1.9");
    cluster.hosts.on(2, "ip address add 172.18.0.253/16 dev eth0");
    cluster.hosts.on(3, "ip address add 172.18.0.255/16 dev eth0");
    let web = service("web", "10.96.0.10").in_pool("lan");
    cluster.kube.put(&web);
    announcer(&cluster, &web);
    assert_eq!(ingress_ips(&cluster.kube.get(&web)), "172.18.1.0");

    cluster.hosts.on(2, "ip link add other link eth0 up type macvlan");
    cluster.hosts.on(2, "sysctl -qw net.ipv4.conf.all.arp_ignore=1");
    cluster.hosts.on(2, "ip address add 172.18.1.5/32 dev other");
    let copy = service("copy", "10.96.0.11").in_pool("lan");
    cluster.kube.put(copy.clone().annotate("ovn-nb-agent/granted-addresses", "172.18.1.5"));
    announcer(&cluster, &copy);
    assert_eq!(ingress_ips(&cluster.kube.get(&copy)), "172.18.1.1");
}

#[test]
fn a_node_without_its_nb_gets_no_new_address_and_fails_its_health_checks() {
    let mut cluster = with_pool("172.18.1.0/24");
    let local =
        numbered(1).load_balancer().set("spec.healthCheckNodePort", HEALTH_PORT).handed_over();
    cluster.kube.put_all([local, slice("s1", &["10.244.1.3 n1"])]);
    until("a healthy n1", || http(1, HEALTH_PORT, "/").is_some());

    cluster.databases[0].database.server.kill();
    until("an unhealthy n1", || http(1, HEALTH_PORT, "/").is_none());
    let status =
        format!("curl -s -o /dev/null -w %{{http_code}} --noproxy '*' 172.18.0.1:{HEALTH_PORT}");
    assert_eq!(shell_line(&status), "503");
    let services = (2..8)
        .map(|n| service(&format!("s{n}"), &format!("10.96.1.{n}")).in_pool("lan"))
        .collect_vec();
    cluster.kube.put_all(&services);
    assert!(services.iter().all(|service| announcer(&cluster, service) != "n1"));

    cluster.databases[0].database.server.restart();
    until("a healthy n1", || http(1, HEALTH_PORT, "/").is_some());
}

/// What n1 answers to the leader's probe.
async fn grpc_status() -> ServingStatus {
    let channel = Endpoint::from_static("http://172.18.0.1:9481").connect().await.unwrap();
    let request = HealthCheckRequest { service: "Service_Egress_IP".into() };
    HealthClient::new(channel).check(request).await.unwrap().into_inner().status()
}

#[test]
fn idle_connections_are_capped_and_starve_no_check() {
    let cluster = Cluster::start(1, Layout::Interconnect, "", "");
    let local =
        numbered(1).load_balancer().set("spec.healthCheckNodePort", HEALTH_PORT).handed_over();
    cluster.kube.put_all([local, slice("s1", &["10.244.1.3 n1"])]);
    until("the health port", || http(1, HEALTH_PORT, "/").is_some());
    let open_files =
        || std::fs::read_dir(format!("/proc/{}/fd", cluster.agents[0].pid())).unwrap().count();
    let before = open_files();
    let connect = |port| (0..300).map(move |_| TcpStream::connect(("172.18.0.1", port)).unwrap());
    let _idle = [9480, 9481, HEALTH_PORT].into_iter().flat_map(connect).collect_vec();
    assert!(http(1, HEALTH_PORT, "/").is_some() && http(1, 9480, "/readyz").is_some());
    assert_eq!(cluster.kube.runtime.block_on(grpc_status()), ServingStatus::Serving);
    assert!(open_files() < before + 3 * 150, "{} files are open", open_files());
    until("the idle connections to be closed", || open_files() < before + 20);
}

#[test]
fn a_restricted_address_is_shown_only_once_every_working_node_filters_it() {
    let cluster = with_pool("172.18.1.0/24");
    let restricted = |n: u8| {
        (service(&format!("s{n}"), &format!("10.96.1.{n}")).in_pool("lan"))
            .annotate("service.beta.kubernetes.io/load-balancer-source-ranges", "198.51.100.0/24")
    };
    let shown = |n| ingress_ips(&cluster.kube.get(restricted(n)));
    let filters = |node, address: &str| {
        let acls = cluster.nb(node).ctl("--bare --columns=match list ACL");
        acls.contains(address) && cluster.rules(node).contains(&format!("{address} . tcp . 80"))
    };
    cluster.kube.put(restricted(1));
    becomes("172.18.1.1".to_owned(), || shown(1));
    assert!((1..=3).all(|node| filters(node, "172.18.1.1")));

    cluster.agents[1].signal(Signal::SIGSTOP);
    cluster.kube.put(restricted(2));
    until("the other nodes' filters", || filters(1, "172.18.1.2") && filters(3, "172.18.1.2"));
    assert_eq!(shown(2), "");
    cluster.agents[1].signal(Signal::SIGCONT);
    becomes("172.18.1.2".to_owned(), || shown(2));
    assert!(filters(2, "172.18.1.2"));

    // An agent that stays away takes its node out of service, and then holds nothing up.
    cluster.agents[1].signal(Signal::SIGSTOP);
    cluster.kube.put(restricted(3));
    becomes("172.18.1.3".to_owned(), || shown(3));
    says(&cluster.cluster_role, "its address waits until the nodes enforce its source ranges; n2");
    assert_ne!(announcer(&cluster, &restricted(3)), "n2");
}
