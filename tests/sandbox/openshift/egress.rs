//! The agent's egress services beside ovnkube's own.

use itertools::Itertools;
use serde_json::json;

use crate::doctor::register_agents;
use crate::egress::{leaks, leaves_as, watch_for_leaks};
use crate::lab::*;
use crate::liveness::for_rounds;
use crate::pools::{FIRST, on_link};
use crate::support::*;
use crate::upstream::*;

const THEIR_INGRESS: &str = "198.51.100.2 2001:db8:f::2";

fn resource(name: &str) -> Object {
    namespaced("k8s.ovn.org/v1", "EgressService", name)
}

fn on_node(name: &str, node: &str) -> Object {
    resource(name).set("spec.nodeSelector.matchLabels", json!({"kubernetes.io/hostname": node}))
}

/// The nodes with the label that a proxy gives a Service's host.
fn hosts(lab: &Lab, proxy: Proxy, service: &str) -> String {
    let domain = if proxy == Proxy::Agent { "ovn-nb-agent" } else { "k8s.ovn.org" };
    let label = format!("egress-service.{domain}/default-{service}");
    lab.kubectl(&format!("get nodes -l {label} -o 'jsonpath={{.items[*].metadata.name}}'"))
}

#[test]
#[ignore = "needs ovnkube"]
fn an_egress_service_changes_proxies_and_outlasts_ovnkubes_restart_with_no_other_source() {
    let lab = Lab::new();
    register_agents(&lab);
    watch_for_leaks();
    let theirs = service("theirs", "10.96.0.11 fd96::11")
        .ingress(THEIR_INGRESS)
        .set("spec.selector.pod", "p1b");
    let in_zone_a = resource("web").set("spec.nodeSelector.matchLabels", json!({ZONE_LABEL: "a"}));
    lab.apply(all![on_link()]);
    // n2 is not the node that the agent would elect by itself.
    lab.apply(all![Proxy::Ovnkube.web().in_pool("lan"), on_node("web", "n2"), pods(&["p3a"])]);
    lab.apply(all![theirs, on_node("theirs", "n3")]);
    lab.route(THEIR_INGRESS, "n3");
    let both_work = |proxy| {
        leaves_as("p3a", FIRST);
        leaves_as("p1b", THEIR_INGRESS);
        becomes(["n2", "n3"].map(String::from), || {
            [hosts(&lab, proxy, "web"), hosts(&lab, Proxy::Ovnkube, "theirs")]
        });
    };
    both_work(Proxy::Ovnkube);
    lab.apply(all![in_zone_a]);

    let targets = FAMILIES.map(|family| family.at(&addresses("outside"), 8080)).join(" ");
    let stream = Background::start("p3a", &format!("PACE_MS=50 peer stream {targets}"));
    let mut held = Background::start("p3a", &format!("peer hold {targets}"));
    assert_eq!(held.line(), "open");
    let change_proxies =
        |command| sh("outside", &format!("ovn-nb-agent {command} web --egress-beside-ovnkube"));
    change_proxies("hand-over");
    until("ovnkube to let go", || {
        in_zones("ovn-nbctl find Logical_Router_Policy priority=101")
            .iter()
            .all(|rows| !rows.contains("default/web"))
    });
    both_work(Proxy::Agent);
    assert_eq!(lab.annotation("web", EGRESS_HOST), "n2");
    assert_eq!(held.finish(), FIRST.split(' ').map(|ip| format!("outside {ip}")).collect_vec());

    let versions = || {
        let columns = "custom-columns=:.kind,:.metadata.name,:.metadata.resourceVersion";
        lab.kubectl(&format!("get egressservices,services,nodes -o {columns}"))
    };
    let changed_in_a_while = || {
        let before = versions();
        for_rounds(15);
        versions().lines().filter(|&line| !before.lines().contains(&line)).join("; ")
    };
    becomes(String::new(), changed_in_a_while);
    let policies = || {
        in_zones("ovn-nbctl --bare --columns _uuid find Logical_Router_Policy priority=103 | sort")
    };
    let before = policies();
    control("controller-manager", "stop manager; /sandbox/start.sh start manager");
    for node in node_names() {
        control(&node, "stop ovnkube; /sandbox/start.sh start_network");
    }
    both_work(Proxy::Agent);
    assert_eq!(policies(), before);

    lab.apply(all![on_node("web", "n2")]);
    change_proxies("hand-back");
    becomes(String::new(), || policies().concat());
    both_work(Proxy::Ovnkube);
    becomes(String::new(), || hosts(&lab, Proxy::Agent, "web"));
    let rounds = stream.finish();
    let sources = rounds
        .iter()
        .flat_map(|round| round.split(','))
        .filter_map(|answer| answer.strip_prefix("outside "));
    assert_eq!(sources.sorted().dedup().join(" "), FIRST);
    assert!(!leaks());
}

#[test]
#[ignore = "needs ovnkube"]
fn a_local_services_host_follows_its_pod_and_a_nodes_second_address_is_not_outside() {
    under_each_proxy(|lab, proxy| {
        lab.apply(all![proxy.web().ingress(INGRESS).local(), resource("web")]);
        for (pod, node) in [("p1a", "n1"), ("p2a", "n2")] {
            lab.apply(pods(&[pod]));
            becomes(node.to_owned(), || hosts(lab, proxy, "web"));
            lab.route(INGRESS, node);
            leaves_as(pod, INGRESS);
            for family in FAMILIES {
                expect(
                    pod,
                    &family.at(&addresses("second3"), 8080),
                    &from(&family.of(node), &["n3"]),
                );
            }
            remove(lab, pod);
        }
    });
}

#[test]
#[ignore = "needs ovnkube"]
fn egress_takes_the_routing_table_of_its_network() {
    // Only the table leads to this address, which each node's side client has.
    let target = "203.0.113.9:8080";
    let _removals = [("n1", "side1"), ("n2", "side2")].map(|(node, side)| {
        sh(side, "ip address replace 203.0.113.9/32 dev lo");
        sh(node, "mkdir -p /etc/iproute2; echo 100 blue >/etc/iproute2/rt_tables");
        sh(
            node,
            &format!("ip route replace 203.0.113.9 via {} table blue", Family(false).of(side)),
        );
        Undo(node, "ip route flush table blue".into())
    });
    under_each_proxy(|lab, proxy| {
        let on_blue = on_node("web", "n2").set("spec.network", "blue");
        lab.apply(all![proxy.web().ingress(INGRESS), on_blue, pods(&["p1a", "p2a"])]);
        for pod in ["p1a", "p2a"] {
            expect(pod, target, &from("198.51.100.1", &["side2"]));
        }
        assert!(
            answers("p1b", &format!("tcp {target} 1"))
                .iter()
                .all(|answer| server_in(answer).is_none())
        );
        if form_has("GATEWAY=local") {
            lab.apply(all![
                resource("web").set("spec", json!({"network": "blue", "sourceIPBy": "Network"}))
            ]);
            expect("p1a", target, &from("198.18.1.1", &["side1"]));
            expect("p2a", target, &from("198.18.2.1", &["side2"]));
        }
    });
}
