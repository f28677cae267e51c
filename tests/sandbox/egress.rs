//! Egress services, by the source that an outside server sees.

use itertools::Itertools;

use crate::lab::*;
use crate::liveness::for_rounds;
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

/// Applies `web` with n1 as its host and n2 as its standby. Given both at once, the leader would
/// take n2 if n1 were late for the first probe. It also does while n1 is ejected, as a node is for
/// some seconds after its Open vSwitch has stalled on the flows of the test before.
pub fn elect_n1(lab: &Lab, web_on: impl Fn(&'static [&'static str]) -> Object) {
    let order = || lab.annotation("web", FAILOVER_ORDER);
    becomes("n1,n2".to_owned(), || {
        lab.apply(all![web_on(&["n1"])]);
        becomes(("n1".to_owned(), String::new()), || (lab.annotation("web", EGRESS_HOST), order()));
        lab.apply(all![web_on(&["n1", "n2"])]);
        until("a standby", || !order().is_empty());
        order()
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

/// Reroutes an IPv4 pod to n2 below the agent's priority, as an EgressIP would, until dropped.
struct Reroute;

impl Reroute {
    fn of(pod: &str, next_hop: &str) -> Self {
        let (pod, next_hop) = (Family(false).of(pod), Family(false).of(next_hop));
        for zone in zones() {
            let next_hop =
                if ["central", "n2"].contains(&&*zone) { &next_hop } else { "100.88.0.3" };
            let policy = format!("'ip4.src == {pod} && ip4.dst == 192.0.2.1' reroute {next_hop}");
            sh(
                &zone,
                &format!(
                    "ovn-nbctl --wait=hv --timeout 120 lr-policy-add ovn_cluster_router 99 {policy}"
                ),
            );
        }
        Self
    }
}

impl Drop for Reroute {
    fn drop(&mut self) {
        in_zones("ovn-nbctl lr-policy-del ovn_cluster_router 99");
    }
}

/// A source NAT of someone else's on a node, until dropped.
struct ForeignSnat(&'static str);

impl ForeignSnat {
    fn on(node: &'static str, rule: &str) -> Self {
        let chain = format!("{{ type nat hook postrouting priority 95; {rule}; }}");
        sh(node, &format!("nft 'add table ip foreign; add chain ip foreign source {chain}'"));
        Self(node)
    }
}

impl Drop for ForeignSnat {
    fn drop(&mut self) {
        sh(self.0, "nft delete table ip foreign");
    }
}

#[test]
fn pods_on_every_node_leave_with_the_ingress_ip_and_nothing_else_is_rerouted() {
    let lab = Lab::new();
    watch_for_leaks();
    let reroute = Reroute::of("p3a", "join2");
    leaves_as("p3a", "192.0.2.12 2001:db8::13");
    let stream = Background::start("p1a", "peer stream 192.0.2.1:8080");
    let service = web().ingress(INGRESS).egress(&["n2"]);
    lab.route(INGRESS, "n2");
    lab.apply(all![service, pods(&PODS)]);
    PODS.into_iter().for_each(|pod| leaves_as(pod, INGRESS));
    drop(reroute);
    leaves_as("p1b", &addresses("n1"));
    stream.finish();

    for family in FAMILIES {
        expect("p1a", &family.at(&addresses("p3b"), 8080), &from(&family.of("p1a"), &["p3b"]));
        expect("p1a", &family.at(&addresses("n3"), 8080), &from(&family.of("n1"), &["n3"]));
        let hairpin = from(family.pick(HAIRPIN), &["p1a"]);
        expect(
            "p1a",
            &family.at(CLUSTER_IPS, 80),
            &[hairpin, from(&family.of("p1a"), &PODS[1..])].concat(),
        );
        expect("outside", &family.at(INGRESS, 80), &from(&family.of("join2"), &PODS));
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
    let _reroute = Reroute::of("p1b", "management2");
    assert_eq!(
        (answers("p1b", "udp 192.0.2.1:8080 1"), leaks()),
        (["timeout".into()].into(), false)
    );
    // Without the node agent's table and its xfrm policies, the same packet does get out.
    with_node_agent_paused("n2", || {
        sh("n2", "nft delete table inet ovn_nb_agent; ip xfrm policy flush");
        let unguarded = answers("p1b", "udp 192.0.2.1:8080 1");
        assert!(leaks() || unguarded.contains("outside 192.0.2.12"), "{unguarded:?}");
    });
    until("both to be repaired", || {
        let present = sh("n2", "nft list tables; ip xfrm policy");
        present.contains("inet ovn_nb_agent") && present.contains("priority 177")
    });
}

#[test]
fn what_others_send_through_the_host_on_purpose_is_let_out() {
    let lab = Lab::new();
    // As an EgressIP on a second interface does.
    let _egress_ip = (
        Reroute::of("p1b", "management2"),
        ForeignSnat::on("n2", "ip saddr 10.244.1.4 snat to 198.51.100.9"),
    );
    lab.route("198.51.100.9 2001:db8:f::9", "n2");
    expect("p1b", "192.0.2.1:8080", &from("198.51.100.9", &["outside"]));
    if form_has("GATEWAY=local") {
        // As route advertisements do.
        let _advertised = ForeignSnat::on("n3", "ip saddr 10.244.3.4 snat to ip saddr");
        lab.route(&addresses("p3b"), "n3");
        expect("p3b", "192.0.2.1:8080", &from("10.244.3.4", &["outside"]));
    }
}

#[test]
fn a_udp_flow_gets_the_source_that_its_pod_has_now() {
    let (lab, second) = (Lab::new(), "198.51.100.2 2001:db8:f::2");
    let leaves_as = |sources: &str| {
        for family in FAMILIES {
            let (target, source) = (family.at(&addresses("outside"), 8080), family.pick(sources));
            expect_from_one_socket("p2a", family, &target, &format!("outside {source}"));
        }
    };
    leaves_as(&addresses("n2"));
    for ingress in [INGRESS, second] {
        lab.route(ingress, "n2");
        lab.apply(all![web().ingress(ingress).egress(&["n2"]), pods(&["p2a"])]);
        leaves_as(ingress);
    }
}

#[test]
fn a_host_that_is_cut_off_is_replaced_and_is_a_candidate_when_it_returns() {
    let lab = Lab::new();
    watch_for_leaks();
    let service = |nodes| {
        web().ingress(INGRESS).egress(nodes).annotate("ovn-nb-agent/egress-fail-closed", "true")
    };
    lab.apply(pods(&["p3a"]));
    elect_n1(&lab, service);
    lab.route(INGRESS, "n1");
    leaves_as("p3a", INGRESS);

    // One connection attempt is lost, and the probe after it is answered.
    sh(
        "n1",
        "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; tcp dport 9481 ct state new numgen inc mod 1000 0 counter drop; tcp dport 9481 ct state new counter; }'",
    );
    until("five more probes", || {
        let rules = sh("n1", "nft list table inet cut");
        let (_, rest) = rules.split_once("ct state new counter packets ").unwrap();
        rest.split(' ').next().unwrap().parse::<u32>().unwrap() >= 5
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
    let sources = stream.finish().into_iter().filter(|answer| answer.starts_with("outside"));
    assert_eq!(sources.unique().collect_vec(), ["outside 198.51.100.1"]);
    assert!(!leaks());
}

#[test]
fn what_happens_while_the_agents_are_down_is_dealt_with_at_their_start() {
    let lab = Lab::new();
    let resource = (namespaced("k8s.ovn.org/v1", "EgressService", "web"))
        .set("spec.network", "blue")
        .set("spec.nodeSelector.matchLabels", serde_json::json!({ZONE_LABEL: "a"}));
    lab.apply(all![web().ingress(INGRESS), resource, pods(&["p3a"])]);
    let host = || lab.get("egressservice web")["status"]["host"].as_str().map(String::from);
    let traces = |node: &str| {
        let rules = sh(node, "ip rule; nft list map inet ovn_nb_agent snat4");
        rules.matches("10.244.3.3").count() + rules.matches("from 10.96.0.10 lookup 100").count()
    };
    let order = || lab.annotation("web", FAILOVER_ORDER).split(',').map(String::from).collect_vec();
    until("a standby", || order().len() == 2);
    let [first, standby] = &order()[..] else { panic!("the standby has gone") };
    becomes((Some(first.clone()), 3), || (host(), traces(first)));
    // The node agent runs no command while its rules are in place, yet restores one that is deleted.
    until("the node agent to be idle", || {
        let childrens_faults = || sh(first, "cut -d' ' -f11 /proc/$(cat /run/node_agent.pid)/stat");
        let before = childrens_faults();
        for_rounds(25);
        childrens_faults() == before
    });
    sh(first, "ip rule del from 10.96.0.10 lookup 100");
    becomes(3, || traces(first));
    let while_down = |act: &dyn Fn()| {
        docker(&["stop", container("agent"), container("agent2")]);
        act();
        docker(&["start", container("agent"), container("agent2")]);
    };
    while_down(&|| lab.cut_off(first));
    becomes((Some(standby.clone()), 3), || (host(), traces(standby)));
    lab.reconnect(first);
    while_down(&|| drop(lab.kubectl("delete service web")));
    becomes([0, 0], || [first, standby].map(|node| traces(node)));
    until("the rows and labels to go", || {
        !in_zones("ovn-nbctl list Address_Set").concat().contains("default/web")
            && !lab.kubectl("get nodes --show-labels").contains("egress-service")
    });
}
