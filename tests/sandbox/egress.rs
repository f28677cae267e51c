//! Egress services, by the source that an outside server sees.

use crate::lab::*;
use crate::support::*;

const PODS: [&str; 3] = ["p1a", "p2a", "p3a"];

pub fn leaves_as(pod: &str, sources: &str) {
    FAMILIES.into_iter().for_each(|family| {
        expect(
            pod,
            &family.at(&addresses("outside"), 8080),
            &from(family.pick(sources), &["outside"]),
        )
    });
}

/// Counts the packets that reach the outside with a pod's address.
pub fn watch_for_leaks() {
    let rules = "ip saddr 10.244.0.0/16 ip saddr & 0.0.0.255 != 0.0.0.2 counter; ip6 saddr fd00::/16 counter";
    sh(
        "outside",
        &format!(
            "nft 'add table inet leaks; delete table inet leaks; add table inet leaks; add chain inet leaks in {{ type filter hook prerouting priority -300; {rules}; }}'"
        ),
    );
}

pub fn leaks() -> bool {
    sh("outside", "nft list table inet leaks").matches("packets 0 ").count() != 2
}

#[test]
fn pods_on_every_node_leave_with_the_ingress_ip_and_nothing_else_is_rerouted() {
    let lab = Lab::new();
    watch_for_leaks();
    sh(
        "central",
        "ovn-nbctl --may-exist lr-policy-add ovn_cluster_router 100 'ip4.src == 10.244.3.3 && ip4.dst == 192.0.2.1' reroute 100.64.0.11",
    );
    leaves_as("p3a", "192.0.2.11 2001:db8::13");
    let stream = Background::start("p1a", "peer stream 192.0.2.1:8080");
    let service = web().ingress(INGRESS).egress(&["n2"]);
    lab.route(INGRESS, "n2");
    lab.apply(all![service, pods(&PODS)]);
    PODS.into_iter().for_each(|pod| leaves_as(pod, INGRESS));
    sh("central", "ovn-nbctl lr-policy-del ovn_cluster_router 100");
    leaves_as("p1b", &addresses("n1"));
    stream.finish();

    for family in FAMILIES {
        expect("p1a", &family.at(&addresses("p3b"), 8080), &from(&family.of("p1a"), &["p3b"]));
        expect("p1a", &family.at(&addresses("n3"), 8080), &from(&family.of("n1"), &["n3"]));
        let hairpin = from(family.pick("169.254.169.5 fd69::5"), &["p1a"]);
        expect(
            "p1a",
            &family.at(CLUSTER_IPS, 80),
            &[hairpin, from(&family.of("p1a"), &PODS[1..])].concat(),
        );
        expect(
            "outside",
            &family.at(INGRESS, 80),
            &from(family.pick("100.64.0.12 fd98::12"), &PODS),
        );
    }
    lab.apply(all![service.clone().local().node_port(30080)]);
    for family in FAMILIES {
        expect("outside", &family.at(INGRESS, 80), &from(&family.of("outside"), &["p2a"]));
        expect(
            "outside",
            &family.at(&addresses("n1"), 30080),
            &from(&family.of("outside"), &["p1a"]),
        );
    }
    lab.apply(all![service.annotate("ovn-nb-agent/egress-except", "192.0.2.0/29, 2001:db8::/120")]);
    leaves_as("p1a", &addresses("n1"));
    assert!(!leaks());
}

#[test]
fn traffic_that_is_rerouted_before_its_rule_exists_is_dropped() {
    let _lab = Lab::new();
    watch_for_leaks();
    sh(
        "central",
        "ovn-nbctl --wait=hv lr-policy-add ovn_cluster_router 100 'ip4.src == 10.244.1.4' reroute 10.244.2.2",
    );
    let (guarded, leaked) = (answers("p1b", "udp 192.0.2.1:8080 1"), leaks());
    // Without the helper's table the same packet does get out, so the counter can be trusted.
    sh("n2", "kill -STOP $(pgrep -f '^ovn-nb-agent node'); nft delete table inet ovn_nb_agent");
    answers("p1b", "udp 192.0.2.1:8080 1");
    sh("n2", "kill -CONT $(pgrep -f '^ovn-nb-agent node')");
    sh("central", "ovn-nbctl lr-policy-del ovn_cluster_router 100");
    assert_eq!((guarded, leaked, leaks()), (["timeout".into()].into(), false, true));
    until("the table to be repaired", || sh("n2", "nft list tables").contains("inet ovn_nb_agent"));
}

#[test]
fn a_host_that_is_cut_off_is_replaced_and_is_a_candidate_when_it_returns() {
    let lab = Lab::new();
    watch_for_leaks();
    let service = |nodes| {
        web().ingress(INGRESS).egress(nodes).annotate("ovn-nb-agent/egress-fail-closed", "true")
    };
    lab.apply(all![service(&["n1", "n2"]), pods(&["p3a"])]);
    becomes("n1".to_owned(), || lab.annotation("web", EGRESS_HOST));
    lab.route(INGRESS, "n1");
    leaves_as("p3a", INGRESS);

    // One connection attempt is lost, and the probe after it is answered.
    sh(
        "n1",
        "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; tcp dport 9481 ct state new numgen inc mod 1000 0 counter drop; tcp dport 9481 ct state new counter; }'",
    );
    until("more probes", || {
        (0..5).all(|seen| {
            !sh("n1", "nft list table inet cut")
                .contains(&format!("ct state new counter packets {seen} "))
        })
    });
    assert_eq!(lab.annotation("web", EGRESS_HOST), "n1");
    lab.reconnect("n1");

    let stream = Background::start("p3a", "peer stream 192.0.2.1:8080");
    lab.cut_off("n1");
    becomes("n2".to_owned(), || lab.annotation("web", EGRESS_HOST));
    lab.route(INGRESS, "n2");
    leaves_as("p3a", INGRESS);
    lab.apply(all![service(&["n1"])]);
    expect("p3a", "192.0.2.1:8080", &["timeout".into()]);
    lab.reconnect("n1");
    lab.route(INGRESS, "n1");
    leaves_as("p3a", INGRESS);
    assert!(
        stream
            .finish()
            .iter()
            .all(|answer| !answer.starts_with("outside") || answer.ends_with("198.51.100.1"))
    );
    assert!(!leaks());
}

#[test]
fn what_happens_while_the_agents_are_down_is_dealt_with_at_their_start() {
    let lab = Lab::new();
    let resource = namespaced("k8s.ovn.org/v1", "EgressService", "web").set("spec.network", "blue");
    lab.apply(all![web().ingress(INGRESS), resource, pods(&["p3a"])]);
    let host = || lab.get("egressservice web")["status"]["host"].as_str().map(String::from);
    let traces = |node| {
        sh(node, "ip rule; nft list ruleset | grep 'snat ip to 198' || true")
            .matches("10.244.3.3")
            .count()
    };
    becomes((Some("n1".into()), 2), || (host(), traces("n1")));
    let while_down = |act: &dyn Fn()| {
        let docker = |verb| {
            run(
                &mut command(&format!(
                    "docker {verb} {} {}",
                    container("agent"),
                    container("agent2")
                )),
                b"",
            )
            .ok()
        };
        docker("stop");
        act();
        docker("start");
    };
    while_down(&|| lab.cut_off("n1"));
    becomes((Some("n2".into()), 2), || (host(), traces("n2")));
    lab.reconnect("n1");
    while_down(&|| drop(lab.kubectl("delete service web")));
    becomes([0, 0], || ["n1", "n2"].map(traces));
    until("the rows and labels to go", || {
        !sh("central", "ovn-nbctl list Address_Set; kubectl get nodes --show-labels")
            .contains("default/web")
            && !lab.kubectl("get nodes --show-labels").contains("egress-service")
    });
}
