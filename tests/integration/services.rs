//! Kubernetes' Service semantics, case by case.

use serde_json::{Value, json};

use crate::support::*;

const VIP: &str = "10.96.0.10:80";
const INGRESS: &str = "198.51.100.1:80";

fn web() -> Object {
    service("web", "10.96.0.10")
}

/// The rows for these objects on three nodes, in zones a, b and c.
fn rows_for(objects: Vec<Value>) -> Rows {
    Nb::with_nodes(3).apply(&all![nodes(3), objects])
}

#[test]
fn endpoints_are_chosen_by_the_rules() {
    let other = |endpoints: &[&str]| slice("web", endpoints).named("other");
    for (case, objects, node, backends) in [
        (
            "empty conditions mean ready",
            all![slice("web", &["10.244.1.3"])],
            "n1",
            "10.244.1.3:8080",
        ),
        (
            "the best condition counts",
            all![slice("web", &["10.244.1.3 draining", "10.244.1.4"]), other(&["10.244.1.3"])],
            "n1",
            "10.244.1.3:8080,10.244.1.4:8080",
        ),
        (
            "draining ones serve last",
            all![slice("web", &["10.244.1.3 draining", "10.244.1.4 unready"])],
            "n1",
            "10.244.1.3:8080",
        ),
        (
            "each slice has its number",
            all![slice("web", &["10.244.1.3"]), other(&["10.244.1.4"]).set("ports.0.port", 9090)],
            "n1",
            "10.244.1.3:8080,10.244.1.4:9090",
        ),
        (
            "a port of another name is no match",
            all![slice("web", &["10.244.1.3"]).set("ports.0.name", "x")],
            "n1",
            "",
        ),
        (
            "a port with no number is skipped",
            all![slice("web", &["10.244.1.3"]).set("ports.0.port", ())],
            "n1",
            "",
        ),
        (
            "FQDN is ignored",
            all![slice("web", &["10.244.1.3"]), other(&["a.example"]).set("addressType", "FQDN")],
            "n1",
            "10.244.1.3:8080",
        ),
        (
            "leading zeros are decimal",
            all![slice("web", &["010.244.001.010"])],
            "n1",
            "10.244.1.10:8080",
        ),
        (
            "a zone hint is followed",
            all![slice("web", &["10.244.1.3 zone=a", "10.244.2.3 zone=b"])],
            "n2",
            "10.244.2.3:8080",
        ),
        (
            "no hint names the zone",
            all![slice("web", &["10.244.1.3 zone=a", "10.244.2.3 zone=b"])],
            "n3",
            "10.244.1.3:8080,10.244.2.3:8080",
        ),
        (
            "an unready one needs no hint",
            all![slice("web", &["10.244.1.3 zone=a", "10.244.2.3 zone=b", "10.244.3.3 unready"])],
            "n1",
            "10.244.1.3:8080",
        ),
        (
            "Local drains on its own node",
            all![
                web().internally_local(),
                slice("web", &["10.244.1.3 n1 draining", "10.244.2.3 n2"])
            ],
            "n1",
            "10.244.1.3:8080",
        ),
    ] {
        assert_eq!(
            rows_for(all![web(), objects]).pod(node, VIP).as_deref(),
            Some(backends),
            "{case}"
        );
    }
}

#[test]
fn the_gates_say_whether_hints_are_followed() {
    let asks = |mode| web().annotate("service.kubernetes.io/topology-mode", mode);
    let (only_hints, none) = (
        "ServiceTrafficDistribution=false",
        "ServiceTrafficDistribution=false,TopologyAwareHints=false",
    );
    for (gates, service, followed) in [
        ("TopologyAwareHints=false", web(), true),
        (only_hints, web(), false),
        (only_hints, asks("Auto"), true),
        (only_hints, asks("DISABLED"), false),
        (
            only_hints,
            asks("Auto").annotate("service.kubernetes.io/topology-aware-hints", "disabled"),
            false,
        ),
        (none, asks("Auto"), false),
    ] {
        let nb = Nb::with_nodes(2);
        nb.cli(
            &format!("apply --feature-gates {gates}"),
            &all![nodes(2), service, slice("web", &["10.244.1.3 zone=a", "10.244.2.3 zone=b"])],
        )
        .ok();
        assert_eq!(
            nb.rows().pod("n1", VIP).unwrap() == "10.244.1.3:8080",
            followed,
            "{gates} {service:?}"
        );
    }
}

#[test]
fn some_services_and_addresses_get_no_row() {
    for skipped in [
        service("web", "None"),
        web().set("spec.type", "ExternalName"),
        web().label(PROXY_LABEL, "other"),
    ] {
        assert_eq!(rows_for(all![skipped]).of("web").len(), 0);
    }
    let entries = json!([{"ip": "2001:db8:f::1"}, {"hostname": "a.example"}, {"ip": "198.51.100.1", "ipMode": "Proxy"}]);
    let rows = rows_for(all![web().load_balancer().set("status.loadBalancer.ingress", entries)]);
    assert_eq!(
        rows.of("web").iter().flat_map(|row| row.map("vips").into_keys()).collect::<Vec<_>>(),
        [VIP]
    );
}

#[test]
fn one_port_on_two_protocols_makes_two_rows_and_only_udp_flushes() {
    let ports = |tcp, udp| json!([{"name": "t", "port": tcp}, {"name": "u", "port": udp, "protocol": "UDP"}]);
    let rows = rows_for(all![
        web().set("spec.ports", ports(53, 53)),
        slice("web", &["10.244.1.3"]).set("ports", ports(1053, 2053))
    ]);
    assert_eq!(rows.pod("n1", "10.96.0.10:53").unwrap(), "10.244.1.3:1053");
    assert_eq!(rows.pod("n1", "10.96.0.10:53/udp").unwrap(), "10.244.1.3:2053");
    assert_eq!(
        rows.of("web").iter().map(|row| row.option("ct_flush")).collect::<Vec<_>>(),
        [None, Some("true")]
    );
}

#[test]
fn a_port_without_backends_is_refused_unmasqueraded_beside_one_that_has_some() {
    let rows = rows_for(all![
        web().set("spec.ports", json!([{"port": 80}, {"name": "x", "port": 81}])),
        slice("web", &["10.244.1.3"])
    ]);
    assert_eq!(
        [VIP, "10.96.0.10:81"].map(|vip| rows.serving("GR_n1", vip)[0].0.option("skip_snat")),
        [None, Some("true")]
    );
}

#[test]
fn a_router_renames_only_the_address_that_it_shares_with_its_node() {
    let two_addresses = node(1).addresses(&["172.18.0.1/16", "198.18.0.1/24"]);
    let endpoints = slice("web", &["172.18.0.1 n1", "198.18.0.1 n1"]);
    let rows = Nb::with_nodes(1).apply(&all![two_addresses, web(), endpoints]);
    assert_eq!(rows.outside("n1", VIP).unwrap(), "169.254.169.2:8080,198.18.0.1:8080");
}

#[test]
fn what_a_host_forwards_to_a_cluster_ip_is_not_held_to_the_internal_policy() {
    let (web, endpoints) = (web().internally_local(), slice("web", &["10.244.1.3 n1"]));
    for (service, on_router) in [(web.clone(), ""), (web.node_port(30080), "10.244.1.3:8080")] {
        let rows = rows_for(all![service, endpoints]);
        assert_eq!(rows.pod("n2", VIP).unwrap(), "");
        assert_eq!(rows.outside("n2", VIP).unwrap(), on_router);
    }
}

#[test]
fn each_edit_changes_the_rows() {
    let nb = Nb::with_nodes(2);
    let apply = |objects: Vec<Value>| {
        nb.apply(&all![
            nodes(2),
            slice("web", &["10.244.1.3 n1"]),
            slice("web", &["FD00:1:0::3", "fd00::10.0.0.34"]),
            objects
        ])
    };
    let dual = apply(all![service("web", "10.96.0.10 fd96::10")]);
    assert_eq!(dual.pod("n1", "[fd96::10]:80").unwrap(), "[fd00::a00:22]:8080,[fd00:1::3]:8080");
    assert_eq!(apply(all![web()]).pod("n1", "[fd96::10]:80"), None);
    assert_eq!(apply(all![web().internally_local()]).pod("n2", VIP).unwrap(), "");
    for (asked, given) in [(60, "60"), (86_400, "65535")] {
        assert_eq!(
            apply(all![web().affinity(asked)]).of("web")[0].option("affinity_timeout"),
            Some(given)
        );
    }
    for (second, former) in [("172.19.0.1", "172.19.0.9"), ("172.19.0.9", "172.19.0.1")] {
        let rows = apply(all![
            web().node_port(30080),
            node(1).addresses(&["172.18.0.1/16", &format!("{second}/16")])
        ]);
        assert_eq!(
            ["172.18.0.1", second, former]
                .map(|ip| rows.outside("n1", &format!("{ip}:30080")).is_some()),
            [true, true, false]
        );
    }
}

#[test]
fn of_rival_claims_the_best_keeps_the_address() {
    let (old, new) = (|| service("old", "10.96.0.11").created(2020), || web().created(2024));
    for (case, objects, vip, winner) in [
        ("a cluster IP", all![old().external("10.96.0.10"), new()], VIP, Some("web")),
        (
            "a cluster IP on any port",
            all![old().external("10.96.0.10").set("spec.ports.0.port", 81), new()],
            "10.96.0.10:81",
            None,
        ),
        ("a pod's address", all![old().external("10.244.1.3")], "10.244.1.3:80", None),
        (
            "a NodePort",
            all![
                old().external("172.18.0.1").set("spec.ports.0.port", 30080),
                new().node_port(30080)
            ],
            "172.18.0.1:30080",
            Some("web"),
        ),
        (
            "an ingress IP",
            all![old().external("198.51.100.1"), new().ingress("198.51.100.1")],
            INGRESS,
            Some("web"),
        ),
        (
            "the older",
            all![old().ingress("198.51.100.1"), new().ingress("198.51.100.1")],
            INGRESS,
            Some("old"),
        ),
        (
            "then the name",
            all![old().created(2024).external("198.51.100.1"), new().external("198.51.100.1")],
            INGRESS,
            Some("old"),
        ),
        (
            "another proxy's",
            all![
                old().external("198.51.100.1"),
                new().external("198.51.100.1").label(PROXY_LABEL, "x")
            ],
            INGRESS,
            None,
        ),
        (
            "one refusal for two sharers",
            all![
                old().ingress("198.51.100.1").local(),
                new().ingress("198.51.100.1").local().set("spec.ports.0.port", 81)
            ],
            "198.51.100.1:81",
            Some("old"),
        ),
    ] {
        let rows = rows_for(objects);
        let owners: Vec<_> = rows
            .serving("GR_n1", vip)
            .iter()
            .map(|(row, _)| row.owner().unwrap().replace("default/", ""))
            .collect();
        assert_eq!(owners, Vec::from_iter(winner), "{case}");
    }
}

#[test]
fn an_external_ip_gives_way_to_the_operator_and_to_other_owners() {
    let nb = Nb::with_nodes(1);
    let objects = all![nodes(1), web().external("198.51.100.1")];
    nb.cli("apply --allowed-external-ips 203.0.113.0/24", &objects)
        .fails(0, &["outside --allowed-external-ips"]);
    assert_eq!(nb.rows().pod("n1", INGRESS), None);
    nb.ctl("lb-add theirs 198.51.100.1:80 10.9.9.9:80");
    nb.cli("apply", &objects).fails(0, &["the load balancer \"theirs\" of another owner"]);
    assert_eq!(nb.rows().pod("n1", INGRESS), None);
}

#[test]
fn local_refuses_only_its_own_port_on_a_nodes_address() {
    let rows = rows_for(all![web().external("172.18.0.1").local()]);
    assert_eq!(
        ["172.18.0.1:80", "172.18.0.1:22"].map(|vip| rows.outside("n1", vip)),
        [Some(String::new()), None]
    );
}

#[test]
fn local_refuses_only_its_own_port_on_another_proxys_address() {
    let theirs =
        service("theirs", "10.96.0.11").ingress("198.51.100.1").label(PROXY_LABEL, "other");
    let ours = web().external("198.51.100.1").set("spec.ports.0.port", 81).local();
    let rows = rows_for(all![theirs, ours]);
    assert_eq!(
        ["198.51.100.1:81", "198.51.100.1:80"].map(|vip| rows.outside("n1", vip)),
        [Some(String::new()), None]
    );
}

#[test]
fn source_ranges_never_leave_an_address_open_by_mistake() {
    let guarded = |ranges: &[&str]| {
        service("web", "10.96.0.10 fd96::10")
            .ingress("198.51.100.1 2001:db8:f::1")
            .set("spec.loadBalancerSourceRanges", ranges)
    };
    let (v4, v6) = (
        "ip4.dst == 198.51.100.1 && tcp.dst == {80}",
        "ip6.dst == 2001:db8:f::1 && tcp.dst == {80}",
    );
    let (allow, drop4, drop6) = (
        format!("allow {v4} && ip4.src == {{192.0.2.0/24}}"),
        format!("drop {v4}"),
        format!("drop {v6}"),
    );
    for (ranges, acls) in [
        (&[" 192.0.2.9/24 "][..], vec![&drop4, &allow]),
        (&["192.0.2.0/24", "nonsense"], vec![&drop4, &allow, &drop6]),
        (&["0.0.0.0/0} || 1"], vec![&drop4, &drop6]),
    ] {
        let rows = rows_for(all![guarded(ranges)]);
        let found: Vec<_> = rows
            .table("ACL")
            .iter()
            .map(|acl| format!("{} {}", acl.text("action"), acl.text("match")))
            .collect();
        assert_eq!(found.iter().collect::<Vec<_>>(), acls);
    }
    let nb = Nb::with_nodes(2);
    nb.ctl("lsp-del breth0_n2");
    let rows = nb.apply(&all![nodes(2), guarded(&["192.0.2.0/24"]), slice("web", &["10.244.1.3"])]);
    assert_eq!(
        ["n1", "n2"].map(|node| rows.outside(node, INGRESS).unwrap()),
        ["10.244.1.3:8080", ""]
    );
}
