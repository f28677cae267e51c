use serde_json::{Value, json};

use crate::testing::*;
use crate::topology::ForeignVips;
use crate::topology::Side::{Router, Switch};

const VIP: &str = "10.96.0.10:80";

fn rows(objects: Vec<Value>) -> Rendered {
    Rendered::new(&Cluster::new(all![nodes(3), objects]))
}

#[test]
fn local_rejects_other_ports_only_on_an_address_that_is_the_services_alone() {
    let address = "192.0.2.100";
    let other = || service("other", "10.96.0.11").port(81);
    let pooled = || web().assigned(address).local();
    for (case, objects, foreign, is_whole) in [
        ("from a pool", all![pooled()], "", true),
        ("an external IP", all![web().external(address).local()], "", false),
        ("another implementation's", all![web().ingress(address).local()], "", false),
        ("shared", all![pooled(), other().assigned(address).local()], "", false),
        (
            "with another proxy",
            all![pooled(), other().external(address).label(PROXY_LABEL, "x")],
            "",
            false,
        ),
        ("with another owner", all![pooled()], "192.0.2.100:22", false),
        ("a node's", all![pooled(), node(2).addresses(&["192.0.2.100/24"])], "", false),
    ] {
        let mut cluster = Cluster::new(all![nodes(3), objects]);
        cluster.foreign = ForeignVips::with(foreign);
        let rows = Rendered::new(&cluster);
        let found =
            [80, 6443].map(|port| rows.backends("n1", Router, &format!("{address}:{port}")));
        assert_eq!(found, [Some(""), is_whole.then_some("")], "{case}");
    }
}

#[test]
fn in_a_large_database_an_ingress_ips_rejection_is_left_to_the_node_agent() {
    let objects = all![
        web().ingress("192.0.2.1").external("192.0.2.2").local(),
        slice("web", &["10.244.1.3 n1"])
    ];
    for (count, on_ingress_ip) in [(16, Some("")), (17, None)] {
        let rows = rows(all![nodes(count), objects]);
        let found = ["192.0.2.1:80", "192.0.2.2:80"].map(|vip| rows.backends("n4", Router, vip));
        assert_eq!(found, [on_ingress_ip, Some("")]);
    }
}

#[test]
fn a_router_keeps_the_clients_address_for_every_pod() {
    for (endpoints, backends, skip_snat) in [
        (&["10.244.1.3 n1"][..], "10.244.1.3:8080", Some("true")),
        (&["10.244.1.3 n1", "172.18.0.1 n1"], "10.244.1.3:8080", Some("true")),
        (&["172.18.0.1 n1"], "169.254.169.2:8080", None),
    ] {
        let rows = rows(all![web().ingress("192.0.2.1").local(), slice("web", endpoints)]);
        let (row, found) = rows.serving("n1", Router, "192.0.2.1:80").unwrap();
        assert_eq!((found, row.options.get("skip_snat")), (backends, skip_snat));
    }
}

#[test]
fn a_router_renames_only_the_address_that_it_shares_with_its_node() {
    let two_addresses = node(1).addresses(&["172.18.0.1/16", "198.18.0.1/24"]);
    let rows = rows(all![two_addresses, web(), slice("web", &["172.18.0.1 n1", "198.18.0.1 n1"])]);
    assert_eq!(rows.backends("n1", Router, VIP), Some("169.254.169.2:8080,198.18.0.1:8080"));
}

#[test]
fn a_port_without_backends_is_rejected_unmasqueraded_beside_one_that_has_some() {
    let ports = json!([{"port": 80}, {"name": "x", "port": 81}]);
    let rows = rows(all![web().set("spec.ports", ports), slice("web", &["10.244.1.3"])]);
    let skips = [VIP, "10.96.0.10:81"]
        .map(|vip| rows.serving("n1", Router, vip).unwrap().0.options.get("skip_snat"));
    assert_eq!(skips, [None, Some("true")]);
}

#[test]
fn what_a_host_forwards_to_a_cluster_ip_is_not_held_to_the_internal_policy() {
    let web = web().internally_local();
    for (service, on_router) in [(web.clone(), ""), (web.node_port(30080), "10.244.1.3:8080")] {
        let rows = rows(all![service, slice("web", &["10.244.1.3 n1"])]);
        assert_eq!(
            [Switch, Router].map(|side| rows.backends("n2", side, VIP)),
            [Some(""), Some(on_router)]
        );
    }
}

#[test]
fn a_router_has_no_affinity_for_a_cluster_service_that_could_cost_a_local_one_its_source() {
    let sticky = |service: Object, app| service.affinity(60).set("spec.selector.app", app);
    let rival = |name, app| sticky(service(name, "10.96.0.11").port(81).local(), app);
    let node_port = |name, app| rival(name, app).node_port(30081);
    let (kept, omitted) = (Some("60"), None);
    for (case, other, expected) in [
        ("the nodes' addresses", node_port("local", "web"), [omitted, kept]),
        ("an external IP", rival("local", "web").external("192.0.2.1"), [kept, omitted]),
        ("other pods", node_port("local", "db"), [kept, kept]),
        ("another namespace", node_port("other/local", "web"), [kept, kept]),
        (
            "no affinity",
            node_port("local", "web").set("spec.sessionAffinity", "None"),
            [kept, kept],
        ),
    ] {
        let web = sticky(web().node_port(30080).external("192.0.2.1"), "web");
        let mut cluster = Cluster::new(all![nodes(3), web, slice("web", &["10.244.1.3 n1"])]);
        let mut rows = Rendered::new(&cluster);
        let changed = cluster.put(all![other]);
        rows.update(&cluster, changed.dirty_services());
        let timeouts = |side| {
            ["172.18.0.1:30080", "192.0.2.1:80"]
                .map(|vip| rows.serving("n1", side, vip).unwrap().0.options.get("affinity_timeout"))
        };
        assert_eq!((timeouts(Router), timeouts(Switch)), (expected, [kept, kept]), "{case}");
    }
}
