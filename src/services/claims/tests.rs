use itertools::Itertools;
use serde_json::json;

use crate::services::Resolved;
use crate::testing::*;
use crate::topology::ForeignVips;
use crate::util::net::parse_cidr;

/// The Services that serve a VIP, where node 1 serves NodePorts.
fn owners(cluster: &Cluster, vip: &str) -> String {
    let serves = |name: &&str| {
        let Resolved::Served(model) = cluster.resolve(name) else { return false };
        let node = [ip("172.18.0.1")];
        model
            .frontends
            .iter()
            .flat_map(|served| served.frontend.destinations(&node))
            .any(|destination| destination.socket.to_string() == vip)
    };
    cluster.state.services.names().map(|name| name.name.as_str()).filter(serves).join(" ")
}

#[test]
fn of_conflicting_claims_the_best_keeps_the_port() {
    let (old, new) = (|| service("old", "10.96.0.11").created(2020), || web().created(2024));
    let (shared, vip) = ("198.51.100.1", "198.51.100.1:80");
    let accepted =
        |object: Object| object.set("status.loadBalancer.ingress.0.ports", json!([{"port": 80}]));
    let proxied = |object: Object| object.set("status.loadBalancer.ingress.0.ipMode", "Proxy");
    for (case, objects, vip, winner) in [
        ("a cluster IP", all![old().external("10.96.0.10"), new()], "10.96.0.10:80", "web"),
        (
            "a cluster IP, against an ingress IP",
            all![old().ingress("10.96.0.10"), new()],
            "10.96.0.10:80",
            "web",
        ),
        (
            "a cluster IP on any port",
            all![old().external("10.96.0.10").port(81), new()],
            "10.96.0.10:81",
            "",
        ),
        ("a pod's address", all![old().external("10.244.1.3")], "10.244.1.3:80", ""),
        (
            "a NodePort",
            all![old().external("172.18.0.1").port(30080), new().node_port(30080)],
            "172.18.0.1:30080",
            "web",
        ),
        ("an ingress IP", all![old().external(shared), new().ingress(shared)], vip, "web"),
        ("a Proxy address", all![old().external(shared), proxied(new().ingress(shared))], vip, ""),
        (
            "the one that had the port",
            all![old().ingress(shared), accepted(new().ingress(shared))],
            vip,
            "web",
        ),
        ("the older", all![old().ingress(shared), new().ingress(shared)], vip, "old"),
        (
            "then the name",
            all![old().created(2024).external(shared), new().external(shared)],
            vip,
            "old",
        ),
        (
            "another proxy's",
            all![old().external(shared), new().external(shared).label(PROXY_LABEL, "x")],
            vip,
            "",
        ),
    ] {
        assert_eq!(owners(&Cluster::new(all![nodes(1), objects]), vip), winner, "{case}");
    }
}

#[test]
fn an_external_ip_gives_way_to_the_operator_and_to_other_owners() {
    for (allowed, foreign, warning) in [
        ("198.51.100.0/24", "198.51.100.1:81", ""),
        ("203.0.113.0/24", "198.51.100.1:81", "outside --allowed-external-ips"),
        ("198.51.100.0/24", "198.51.100.1:80", "the load balancer \"theirs\" of another owner"),
        ("198.51.100.0/24", "198.51.100.1", "the load balancer \"theirs\" of another owner"),
    ] {
        let mut cluster = Cluster::new(all![web().external("198.51.100.1")]);
        cluster.settings.allowed_external_ips = parse_cidr(allowed).map(|range| vec![range]);
        cluster.foreign = ForeignVips::with(foreign);
        assert!(cluster.model("web").warnings.iter().join("").ends_with(warning), "{warning}");
        assert_eq!(
            owners(&cluster, "198.51.100.1:80").is_empty(),
            !warning.is_empty(),
            "{warning}"
        );
    }
}

#[test]
fn a_change_to_one_of_many_sharers_concerns_only_itself() {
    let sharer = |n: u16, port| {
        service(&format!("s{n}"), &format!("10.96.1.{n}")).external("192.0.2.1").port(port)
    };
    for port_of in [|n| n, |_| 80] {
        let mut cluster = Cluster::new((1..100).map(|n| sharer(n, port_of(n)).0).collect());
        let changed = cluster.put(all![sharer(50, port_of(50)).local()]);
        assert_eq!(changed.services, [name("s50")].into());
    }
}
