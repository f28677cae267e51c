//! Connections that a proxy could mistake for something else.

use super::*;

#[test]
fn a_pod_reaches_the_outside_from_a_source_port_that_is_a_node_port() {
    under_each_proxy(|lab, proxy| {
        lab.apply(all![proxy.exposed(), pods(&["p2a"])]);
        served_by("tcp", &[Way::node_port("n1")], &["p2a"]);
        for (kind, family) in iproduct!(["tcp", "udp"], FAMILIES) {
            let target = family.at(&addresses("outside"), 8080);
            let source = family.at(&addresses("p1b"), Way::node_port("n1").in_protocol(kind).port);
            let found = answers("p1b", &format!("{kind} {target} 1 {source}"));
            assert_eq!(Vec::from_iter(found), from(&family.of("n1"), &["outside"]), "{kind}");
        }
    });
}

/// Conntrack does not translate a segment that is far outside the window. If that reached the client with the pod's
/// own address, the client's reset would end the connection at the pod.
#[test]
fn a_segment_that_conntrack_finds_invalid_resets_no_connection() {
    let spoil_next_reply = "nft 'add table inet spoil; delete table inet spoil; add table inet spoil
        add chain inet spoil out { type filter hook output priority 0; }
        add rule inet spoil out tcp sport 8080 tcp flags psh numgen inc mod 1000 0 tcp sequence set 1 counter'";
    under_each_proxy(|lab, proxy| {
        let _removal = Undo("p1a", "nft delete table inet spoil".into());
        for service in [proxy.exposed(), proxy.exposed().local()] {
            lab.apply(all![service, pods(&["p1a"])]);
            served_by("tcp", &usual_ways(), &["p1a"]);
            for (way, family) in iproduct!(usual_ways(), FAMILIES) {
                sh("p1a", spoil_next_reply);
                assert_eq!(way.servers("tcp", family, 1), ["p1a"], "{way:?} {family:?}");
                assert!(sh("p1a", "nft list table inet spoil").contains("counter packets 1 "));
            }
        }
    });
}
