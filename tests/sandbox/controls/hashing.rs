//! Consistent hashing.

use super::*;

const PAGE: &str = include_str!("../../../docs/consistent-hashing.md");
const PODS: [&str; 6] = ["p1a", "p1b", "p2a", "p2b", "p3b", "p3a"];
/// Below the ephemeral ports and the NodePorts.
const FIRST_PORT: u16 = 20_000;

/// The backend of each flow, in both families. No node remembers an earlier answer.
fn backends_of_flows(lab: &Lab, way: &Way) -> Vec<String> {
    lab.forget_connections();
    flush_datapath_conntrack();
    let flows = setting("FLOWS", if form_has("NETWORK=ovnkube") { 2000 } else { 300 });
    let ask = |family| {
        sh(way.client, &format!("peer flows {} {FIRST_PORT} {}", way.target(family), flows / 2))
    };
    let servers = servers_in(&FAMILIES.map(ask).join("\n"));
    assert!(
        servers.iter().all(|server| server.starts_with('p')),
        "{way:?}: {:?}",
        servers.iter().counts()
    );
    servers
}

/// Waits until `backend` is in the hosts' rules if they name backends, or until it is in none.
fn settle_with(lab: &Lab, backend: &str, is_present: bool) {
    lab.settle();
    let without_counters = "nft list ruleset | sed '/^table inet ovn-nb-agent-traffic/,/^}/d'";
    let is_expected = is_present && form_has("GATEWAY=local");
    for family in FAMILIES {
        let target = format!("{} . 8080", family.of(backend));
        until("the hosts' rules", || {
            on_nodes(without_counters).iter().all(|rules| rules.contains(&target) == is_expected)
        });
    }
}

#[test]
fn few_flows_move_when_one_backend_of_ten_leaves_and_all_nodes_agree() {
    let lab = lab();
    let _servers = [PODS[0], PODS[1], PODS[2], PODS[3]].map(|pod| serve(pod, 8081));
    let service = without_selector()
        .node_port(NODE_PORT)
        .set("spec.type", "LoadBalancer")
        .set("spec.allocateLoadBalancerNodePorts", true);
    lab.apply(all![service, slices("web-a", &PODS, 8080), slices("web-b", &PODS[..4], 8081)]);
    run_example(PAGE, "maglev");
    settle_with(&lab, "p3a", true);
    let ways = three_ways();
    let of_ten = ways.each_ref().map(|way| backends_of_flows(&lab, way));
    let [_, from_host, from_outside] = &of_ten;
    assert_eq!(from_outside.iter().unique().count(), 10);

    lab.route(INGRESS, "n2");
    assert!(backends_of_flows(&lab, &Way::ingress_ip()) == *from_outside, "n1 and n2 differ");
    assert!(
        backends_of_flows(&lab, &Way::node_port("n3")) == *from_outside,
        "n3's NodePort differs"
    );
    assert!(backends_of_flows(&lab, &Way::cluster_ip("n3")) == *from_host, "two hosts differ");

    lab.apply(slices("web-a", &PODS[..5], 8080));
    settle_with(&lab, "p3a", false);
    for (way, before) in ways.iter().zip(&of_ten) {
        let after = backends_of_flows(&lab, way);
        let moved = before.iter().zip(&after).filter(|(old, new)| old != new).collect_vec();
        let needless = moved.iter().filter(|(old, _)| *old != "p3a").count();
        let percent = 100.0 * moved.len() as f64 / before.len() as f64;
        println!(
            "from {}: {percent:.1}% of {} flows moved, {needless} from a backend that stays",
            way.client,
            before.len()
        );
        assert!(percent <= 12.0, "{way:?}");
    }
    lab.apply(slices("web-a", &PODS, 8080));
    settle_with(&lab, "p3a", true);
    for (way, before) in ways.iter().zip(&of_ten) {
        assert!(backends_of_flows(&lab, way) == *before, "{way:?}: the flows did not return");
    }
}

#[test]
fn with_affinity_a_client_has_one_backend_through_every_node() {
    let lab = lab();
    let service = without_selector()
        .affinity(60)
        .node_port(NODE_PORT)
        .set("spec.type", "LoadBalancer")
        .set("spec.allocateLoadBalancerNodePorts", true);
    lab.apply(all![service, slices("web-a", &PODS, 8080)]);
    run_example(PAGE, "maglev");
    settle_with(&lab, "p3a", true);
    let mut chosen = Vec::new();
    for (client, family) in
        ["outside", "via1", "via2", "via3"].into_iter().cartesian_product(FAMILIES)
    {
        let through =
            |node: &String| Way { client, ..Way::node_port(node) }.servers("tcp", family, 10);
        let servers = node_names().iter().flat_map(through).unique().collect_vec();
        assert!(servers.len() == 1 && servers[0].starts_with('p'), "{client}: {servers:?}");
        chosen.extend(servers);
    }
    assert!(chosen.iter().unique().count() > 2, "the clients are not spread: {chosen:?}");
    for way in three_ways() {
        assert_eq!(way.servers("tcp", Family(false), 20).len(), 1, "{way:?}");
    }
    assert!(!in_zones("ovn-nbctl list Load_Balancer").concat().contains("affinity_timeout"));
}
