//! Services' rows in a real database. The deciders' own tests have the rules, case by case.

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
    // No ACL allows anything, since that would let through what one of ovnkube's drops.
    let (others4, drop4, drop6) = (
        format!("drop {v4} && ip4.src == {{0.0.0.0/1, 128.0.0.0/2}}"),
        format!("drop {v4}"),
        format!("drop {v6}"),
    );
    for (ranges, acls) in [
        (&[" 192.0.2.9/2 "][..], vec![&others4, &drop6]),
        (&["192.0.0.0/2", "::/0"], vec![&others4]),
        (&["192.0.0.0/2", "nonsense"], vec![&others4, &drop6]),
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
