//! Pool addresses are reached with no route set by hand.

use serde_json::json;

use crate::egress::leaves_as;
use crate::lab::*;
use crate::liveness::host_on_n1;
use crate::support::*;

pub const FIRST: &str = "192.0.2.100 2001:db8::100";

pub fn on_link() -> Object {
    pool("lan", &["192.0.2.100-192.0.2.110", "2001:db8::100-2001:db8::110"])
}

/// Waits until the pod answers, whatever source it sees.
pub fn reaches(kind: &str, target: &str, pod: &str) {
    until(&format!("{pod} at {target}"), || {
        answers("outside", &format!("{kind} {target} 1"))
            .iter()
            .all(|answer| answer.starts_with(pod))
    });
}

#[test]
fn two_services_share_an_address_through_a_failover_and_a_deletion() {
    let lab = Lab::new();
    let sharer = |name, ip, protocol| {
        let ports = json!([{"port": 80, "targetPort": 8080, "protocol": protocol}]);
        service(name, ip)
            .handed_over()
            .in_pool("lan")
            .sharing("192.0.2.100")
            .set("spec.ports", ports)
            .set("spec.selector.app", "web")
    };
    lab.apply(all![
        on_link().set("spec.nodeSelector.matchLabels", json!({ZONE_LABEL: "a"})),
        sharer("tcp", "10.96.0.10", "TCP"),
        sharer("udp", "10.96.0.11", "UDP"),
        pods(&["p3a"])
    ]);
    ["tcp", "udp"].into_iter().for_each(|kind| reaches(kind, "192.0.2.100:80", "p3a"));
    let announcer = lab.annotation("tcp", ANNOUNCER);
    assert_eq!(lab.annotation("udp", ANNOUNCER), announcer);
    lab.cut_off(&announcer);
    ["tcp", "udp"].into_iter().for_each(|kind| reaches(kind, "192.0.2.100:80", "p3a"));
    lab.kubectl("delete service tcp");
    until("the TCP port to close", || {
        !answers("outside", "tcp 192.0.2.100:80 1").iter().any(|answer| answer.starts_with("p3a"))
    });
    sh("outside", "ip neigh flush dev lan");
    reaches("udp", "192.0.2.100:80", "p3a");
}

#[test]
fn one_address_serves_ingress_and_egress_through_a_failover() {
    let lab = Lab::new();
    host_on_n1(&lab, "p3a");
    let both_ways_through = |node: &str| {
        leaves_as("p3a", FIRST);
        sh("outside", "ip neigh flush dev lan");
        FAMILIES.into_iter().for_each(|family| reaches("tcp", &family.at(FIRST, 80), "p3a"));
        for key in [ANNOUNCER, EGRESS_HOST] {
            becomes(node.to_owned(), || lab.annotation("web", key));
        }
    };
    both_ways_through("n1");
    lab.cut_off("n1");
    both_ways_through("n2");
}

#[test]
fn an_announcer_sends_nothing_for_its_address_back_to_the_link() {
    let lab = Lab::new();
    let pool =
        on_link().set("spec.nodeSelector.matchLabels", json!({"kubernetes.io/hostname": "n1"}));
    lab.apply(all![pool, web().in_pool("lan"), pods(&["p1a"])]);
    for family in FAMILIES {
        let (address, ip) = (family.pick(FIRST), family.pick("ip ip6"));
        reaches("tcp", &family.at(FIRST, 80), "p1a");
        let count = |hook: &str| {
            format!(
                "chain {hook}_count {{ type filter hook {hook} priority 200; {ip} daddr {address} tcp dport 9 counter; }};"
            )
        };
        sh(
            "n1",
            &format!(
                "nft 'add table inet counts {{ {} {} }}'",
                count("prerouting"),
                count("postrouting")
            ),
        );
        answers("outside", &format!("tcp {} 1", family.at(FIRST, 9)));
        let counters = sh("n1", "nft list table inet counts; nft delete table inet counts");
        let is_zero = counters.split("counter packets ").skip(1).map(|rest| rest.starts_with("0 "));
        assert_eq!(is_zero.collect::<Vec<_>>(), [false, true], "{counters}");
    }
}
