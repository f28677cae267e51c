//! Port ranges and whole addresses.

use itertools::iproduct;

use super::*;
use crate::egress::{leaks, leaves_as, watch_for_leaks};

const PAGE: &str = include_str!("../../../docs/port-ranges.md");
/// Among the ports that the pods' own connections come from.
const HIGH_PORT: u16 = 40_000;

fn ask(client: &str, kind: &str, target: &str) -> String {
    sh(client, &format!("peer ask {kind} {target} 1"))
}

/// Waits until the server that [`serve`] started on p1a answers at a port, on each way.
fn reaches(ways: &[Way], kind: &str, port: u16) {
    for_each_way(ways, |way, family| {
        let target = family.at(&way.addresses, port);
        becomes((way.client, kind, &target, format!("p1a:{port}")), || {
            (way.client, kind, &target, servers_in(&ask(way.client, kind, &target)).concat())
        });
    });
}

fn gets_nothing(ways: &[Way], kinds_and_ports: &[(&str, u16)]) {
    for_all(
        &iproduct!(ways, FAMILIES, kinds_and_ports).collect_vec(),
        |&(way, family, &(kind, port))| {
            let answer = ask(way.client, kind, &family.at(&way.addresses, port));
            assert_eq!(server_in(&answer), None, "{way:?} {kind} {port}: {answer}");
        },
    );
}

/// Also to the ingress IP from within the cluster, and from the backend to itself.
fn all_ways() -> Vec<Way> {
    let to_ingress_ip = |client| Way { client, ..Way::ingress_ip() };
    let more = [Way::cluster_ip("p1a"), to_ingress_ip("p2b"), to_ingress_ip("n3")];
    three_ways().into_iter().chain(more).collect()
}

fn flows_on(node: &str) -> usize {
    sh(node, r"ovs-ofctl dump-aggregate br-int | sed 's/.*flow_count=//'").parse().unwrap()
}

#[test]
fn a_range_costs_few_flows_and_a_port_outside_it_gets_nothing() {
    let lab = lab();
    let _servers = [9_999, 10_000, 20_000, 20_001, 5_060].map(|port| serve("p1a", port));
    lab.apply(all![web().ingress(INGRESS), pods(&["p1a"])]);
    served_by("tcp", &three_ways(), &["p1a"]);
    lab.settle();
    let before = flows_on("n1");
    run_example(PAGE, "udp/10000-20000");
    lab.settle();
    let added = flows_on("n1") - before;
    println!("{added} flows for four addresses");
    assert!(added < 4 * 100, "{added}");

    for (kind, port) in [("udp", 10_000), ("udp", 20_000), ("tcp", 5_060)] {
        reaches(&all_ways(), kind, port);
    }
    served_by("tcp", &three_ways(), &["p1a"]);
    gets_nothing(
        &all_ways(),
        &[("udp", 9_999), ("udp", 20_001), ("tcp", 10_000), ("udp", 5_060), ("tcp", 8080)],
    );
    sh("n1", "old-nft list table inet ovn_nb_agent; old-nft list table netdev ovn_nb_agent");

    lab.kubectl(r#"patch service web -p '{"spec": {"loadBalancerSourceRanges": ["192.0.2.1/32", "2001:db8::1/128"]}}'"#);
    lab.settle();
    let barred = ["via1", "p2b", "n3"].map(|client| Way { client, ..Way::ingress_ip() });
    unserved(&barred.clone().map(|way| way.at_port(5_060)));
    gets_nothing(&barred, &[("udp", 10_000)]);
    reaches(&three_ways(), "udp", 10_000);
}

#[test]
fn a_sharer_keeps_its_port_inside_a_whole_address_and_udp_follows_a_new_backend() {
    let lab = lab();
    let _servers = [serve("p1a", 5_000), serve("p2a", 5_000), serve("p1a", 81)];
    let whole = without_selector().annotate("networking.cozystack.io/wholeIP", "true");
    let sharer = service("sharer", "10.96.0.11 fd96::11").handed_over().ingress(INGRESS).port(81);
    let sharers_slices = slices("sharer", &["p3a"], 8080)
        .into_iter()
        .map(|slice| Object(slice).label("kubernetes.io/service-name", "sharer").0);
    lab.apply(all![whole, slices("web", &["p1a"], 8080), sharer, sharers_slices]);
    reaches(&all_ways(), "tcp", 5_000);
    served_by(
        "tcp",
        &[Way::ingress_ip().at_port(81), Way { client: "p2b", ..Way::ingress_ip().at_port(81) }],
        &["p3a"],
    );

    let from_one_socket = |server| {
        for (client, addresses) in [("outside", INGRESS), ("p3b", CLUSTER_IPS)] {
            for family in FAMILIES {
                expect_from_one_socket(client, family, &family.at(addresses, 5_000), server);
            }
        }
    };
    from_one_socket("p1a");
    lab.apply(slices("web", &["p2a"], 8080));
    from_one_socket("p2a");

    lab.apply(slices("web", &["n2"], 8080));
    served_by("tcp", &three_ways(), &["n2"]);
    served_by("tcp", &three_ways().map(|way| way.at_port(8080)), &["refused"]);
}

#[test]
fn a_virtual_machine_has_one_address_both_ways() {
    let lab = lab();
    watch_for_leaks();
    let _servers = [22, HIGH_PORT].map(|port| serve("p1a", port));
    lab.apply(all![web().ingress(INGRESS), pods(&["p1a"])]);
    run_example(PAGE, "ports=all");
    let sees_outside_client = || {
        // The last is a target port too.
        for (family, kind, port) in iproduct!(FAMILIES, ["tcp", "udp"], [22, HIGH_PORT, 80, 8080]) {
            let target = family.at(INGRESS, port);
            let server =
                if [80, 8080].contains(&port) { "p1a".to_owned() } else { format!("p1a:{port}") };
            becomes((kind, &target, format!("{server} {}", family.of("outside"))), || {
                (kind, &target, ask("outside", kind, &target))
            });
        }
    };
    leaves_as("p1a", INGRESS);
    sees_outside_client();
    reaches(&all_ways(), "tcp", HIGH_PORT);
    for (family, kind, port) in iproduct!(FAMILIES, ["tcp", "udp"], [5_060, 80]) {
        let question = format!(
            "{kind} {} 1 {}",
            family.at(&addresses("outside"), 8080),
            family.at(&addresses("p1a"), port)
        );
        assert_eq!(
            sh("p1a", &format!("peer ask {question}")),
            format!("outside {}", family.pick(INGRESS)),
            "{question}"
        );
    }

    lab.kubectl("annotate service web ovn-nb-agent/egress-except=192.0.2.1/32,2001:db8::1/128");
    leaves_as("p1a", &addresses("n1"));
    sees_outside_client();

    lab.kubectl("annotate service web ovn-nb-agent/egress-except-");
    lab.kubectl(r#"patch service web -p '{"spec": {"externalTrafficPolicy": "Cluster"}}'"#);
    leaves_as("p1a", INGRESS);
    reaches(&all_ways(), "tcp", HIGH_PORT);
    assert!(!leaks());
}

#[test]
#[ignore = "only the kernel datapath has SCTP and fragments"]
fn on_the_kernel_datapath_a_range_carries_sctp_and_fragments() {
    let lab = lab();
    let _servers = [15_000, 25_000].map(|port| serve("p1a", port));
    let service =
        web().ingress(INGRESS).annotate("ovn-nb-agent/ports", "sctp/10000-20000,udp/10000-20000");
    lab.apply(all![service, pods(&["p1a"])]);
    // Only a client in a guest has SCTP.
    let from_outside = Way { client: "via1", ..Way::ingress_ip() };
    let ways = [Way::cluster_ip("p2b"), Way::cluster_ip("n2"), from_outside];
    for kind in ["sctp", "udp", "udp:4000:4000"] {
        reaches(&ways, kind, 15_000);
    }
    gets_nothing(&ways, &[("sctp", 25_000), ("udp:4000:0", 25_000), ("tcp", 15_000)]);
}
