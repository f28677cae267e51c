//! What changes cost OVN's daemons, and the row shape that costs them less.

use itertools::{Itertools, iproduct};

use crate::lab::*;
use crate::support::*;

/// OVN 25.03 runs these whatever the rows are. None of them builds flows.
const ALWAYS_RECOMPUTED: [&str; 16] = [
    // They have no handler for a change to a load balancer.
    "sync_to_sb",
    "sync_to_sb_addr_set",
    "sync_to_sb_pb",
    "mac_binding_aging",
    "fdb_aging",
    "dynamic_routes",
    "advertised_route_sync",
    // It runs when a router learns a neighbour, and no load balancer is among its inputs.
    "ecmp_nexthop",
    // They are inputs, which count every run.
    "mac_binding_aging_waker",
    "fdb_aging_waker",
    "ofctrl_is_connected",
    "postponed_ports",
    "sb_ro",
    "activated_ports",
    "mff_ovn_geneve",
    "route_table_notify",
];

fn recomputed() -> Vec<(String, u64)> {
    let of = |daemon| {
        let show = format!("ovn-appctl -t {daemon} inc-engine/show-stats");
        recomputes(&sh("n1", &format!("{show}; {}", show.replace("show", "clear"))))
    };
    let all = ["ovn-northd", "ovn-controller"].into_iter().flat_map(of);
    all.filter(|(node, _)| !ALWAYS_RECOMPUTED.contains(&node.as_str())).collect()
}

#[test]
fn a_zones_daemons_recompute_for_no_endpoint_and_no_service_that_comes_or_goes() {
    let lab = Lab::new();
    let kinds = |at: u16| {
        let one = |name: &str, n: u16| {
            service(&format!("{name}{at}"), &format!("10.96.{at}.{n} fd96::{at}0{n}")).handed_over()
        };
        [
            one("plain", 1),
            one("port", 2).node_port(30_100 + at),
            one("internal", 3).internally_local(),
            one("external", 4).ingress(&format!("198.51.100.{at}")).node_port(30_200 + at).local(),
            one("sticky", 5).affinity(60).node_port(30_300 + at),
        ]
    };
    let give = |at, endpoints: &[&str]| {
        let of =
            |service: &Object| slice(service.0["metadata"]["name"].as_str().unwrap(), endpoints).0;
        lab.apply(all![kinds(at).map(|service| service.0), kinds(at).iter().map(of).collect_vec()]);
        until("NB to be in sync", || try_in("n1", "ovn-nb-agent check").code == Some(0));
    };
    // The first of a kind makes northd's datapath groups.
    give(1, &["10.244.1.3 n1"]);
    lab.sync();
    recomputed();
    for endpoints in [
        &["10.244.1.3 n1"][..],
        &["10.244.2.3 n2"],
        &["10.244.1.4 n1 zone=a", "10.244.3.3 n3 zone=b"],
        &["10.244.1.4 n1 draining"],
        &[],
    ] {
        give(2, endpoints);
        lab.sync();
        assert_eq!(recomputed(), [], "{endpoints:?}");
    }
    give(2, &["10.244.1.3 n1"]);
    lab.kubectl("delete service plain2 port2 internal2 external2 sticky2");
    until("the rows to go", || {
        !sh("n1", "ovn-nbctl --columns name list Load_Balancer").contains("2_")
    });
    lab.sync();
    assert_eq!(recomputed(), []);

    sh("n1", "ovn-nbctl ls-add extra; ovn-nbctl --wait=sb ls-del extra");
    assert_ne!(recomputed(), [], "a real recompute must be seen");
}

#[test]
fn a_cluster_ip_that_is_only_on_switches_gives_pods_and_nodes_the_same_backends() {
    struct Restore;
    impl Drop for Restore {
        fn drop(&mut self) {
            restart_node_agents_with("");
        }
    }
    let (lab, _restore) = (Lab::new(), Restore);
    restart_node_agents_with("--cluster-ips-on-switches");
    lab.apply(all![host_pod("n1")]);
    for (selected, is_local, on_n1, on_n2) in [
        ("p1a", false, "p1a", "p1a"),
        ("p1a", true, "p1a", "refused"),
        ("n1", false, "n1", "n1"),
        ("n1", true, "n1", "refused"),
        ("none", false, "refused", "refused"),
    ] {
        let service = web().set("spec.selector", serde_json::json!({"pod": selected}));
        lab.apply(all![if is_local { service.internally_local() } else { service }]);
        let clients = [("p1b", on_n1), ("n1", on_n1), ("p2b", on_n2), ("n2", on_n2)];
        for ((client, wanted), family, kind) in iproduct!(clients, FAMILIES, ["tcp", "udp"]) {
            let question = format!("{kind} {} 1", family.at(CLUSTER_IPS, 80));
            becomes((client, &question, wanted.to_owned()), || {
                let answer = answers(client, &question).pop_first().unwrap();
                (client, &question, answer.split(' ').next().unwrap().to_owned())
            });
        }
        assert_eq!(sh("n1", "ovn-sbctl lflow-list GR_n1 | grep -c '10.96.0.10\\b' || true"), "0");
    }
}
