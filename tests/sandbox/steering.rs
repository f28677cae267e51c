//! The node agent's rules.

use crate::lab::*;
use crate::support::*;

#[test]
fn without_the_node_agents_rules_nothing_gets_in_and_they_come_back() {
    let lab = Lab::new();
    lab.apply(all![web().node_port(30080), pods(&["p2a"])]);
    let served = from(&Family(false).of("join1"), &["p2a"]);
    expect("outside", "192.0.2.11:30080", &served);
    with_node_agent_paused("n1", || {
        let cleanup = "ovn-nb-agent cleanup --this-node";
        try_in("n1", cleanup).fails(2, &["would cut off 1 Service: default/web"]);
        let left = sh(
            "n1",
            &format!(
                "{cleanup} --force; nft list tables; ovs-vsctl list-ports br-int; ip xfrm policy"
            ),
        );
        assert!(
            !["ovn_nb_agent", "door", "priority 177"].iter().any(|word| left.contains(word)),
            "{left}"
        );
        assert_eq!(answers("outside", "tcp 192.0.2.11:30080 1"), ["refused".into()].into());
    });
    expect("outside", "192.0.2.11:30080", &served);
}

#[test]
fn the_tables_are_replaced_only_when_damaged_and_an_old_nft_can_list_them() {
    let lab = Lab::new();
    let web = web().ingress(INGRESS).node_port(30080).affinity(60).egress(&["n1"]);
    let ranges = vec!["198.18.1.0/24", "2001:db8:1::/64"];
    let restorations = || sh("n1", "cat /var/log/node_agent.log").matches("restoring").count();
    let before = restorations();
    lab.apply(all![web.set("spec.loadBalancerSourceRanges", ranges), pods(&["p1a"])]);
    let served = from(&Family(false).of("join1"), &["p1a"]);
    expect("side1", "198.51.100.1:80", &served);
    until("the source NAT", || sh("n1", "nft list ruleset").contains("10.244.1.3 : 198.51.100.1"));
    let tables = "old-nft list table inet ovn_nb_agent; old-nft list table netdev ovn_nb_agent";
    assert!(sh("n1", tables).contains("198.51.100.1 . tcp . 80"));

    sh("n1", "nft flush map inet ovn_nb_agent from_outside4");
    expect("side1", "198.51.100.1:80", &served);
    // The node agent has the two seconds of this timeout to take another table's change for damage.
    sh("n1", "nft 'add table ip foreign; delete table ip foreign'");
    assert_eq!(answers("side2", "tcp 198.51.100.1:80 1"), ["timeout".into()].into());
    assert_eq!(restorations(), before + 1);
}

#[test]
fn a_port_of_an_external_ip_that_another_owner_has_is_translated_nowhere() {
    let lab = Lab::new();
    lab.apply(all![web().external("198.51.100.1"), pods(&["p2a"])]);
    let is_translated = || {
        let table = sh("n1", LIST_RULES);
        ["tcp", "udp"].map(|protocol| table.contains(&format!("198.51.100.1 . {protocol}")))
    };
    becomes([true, true], is_translated);
    in_zones("ovn-nbctl lb-add theirs 198.51.100.1:80 10.244.3.3:8080");
    becomes([false, true], is_translated);
    in_zones("ovn-nbctl lb-del theirs");
    becomes([true, true], is_translated);
}

/// The imitation has no ovnkube-node, so the test adds a rule such as it would.
#[test]
fn a_service_that_is_handed_back_is_steered_until_ovnkube_node_has_a_rule() {
    let lab = Lab::new();
    lab.apply(all![web().node_port(30080), pods(&["p2a"])]);
    let served = from(&Family(false).of("join1"), &["p2a"]);
    expect("outside", "192.0.2.11:30080", &served);
    let is_steered = || sh("n1", LIST_RULES).contains("tcp . 30080");
    lab.kubectl(&format!("label service web {PROXY_LABEL}-"));
    lab.apply(all![service("marker", "10.96.0.11").handed_over().node_port(30090)]);
    until("the node agent", || sh("n1", LIST_RULES).contains("tcp . 30090"));
    assert!(is_steered());
    expect("outside", "192.0.2.11:30080", &served);

    let rule = "PREROUTING -p tcp --dport 1 -j DNAT --to-destination 10.96.0.10:80";
    sh("n1", &format!("iptables -t nat -A {rule}"));
    let rows = ["10.96.0.10:80 10.244.2.3:8080", "[fd96::10]:80 [fd00:2::3]:8080"];
    let marks = "external_ids:k8s.ovn.org/kind=Service external_ids:k8s.ovn.org/owner=default/web";
    sh(
        "n1",
        &format!(
            "ovn-nbctl lb-add theirs {} -- lb-add theirs {} -- set Load_Balancer theirs {marks}",
            rows[0], rows[1]
        ),
    );
    becomes(false, is_steered);
    sh("n1", &format!("iptables -t nat -D {rule}; ovn-nbctl lb-del theirs"));
}

#[test]
fn a_hung_nft_stalls_only_the_rules_and_fails_the_health_check() {
    let lab = Lab::new();
    let metric = |name| metric("n1", name);
    let is_healthy = || try_in("n1", "curl -sf 127.0.0.1:9480/healthz").code == Some(0);
    let web = web().in_pool("lan").local();
    lab.apply(all![crate::pools::on_link(), web, pods(&["p1a"])]);
    becomes(2, || metric("announced_addresses"));
    let (failures, applies) =
        (metric("host_apply_failures_total"), metric("host_apply_duration_seconds_count"));
    assert!(applies > 0 && metric("host_frontends") > 0);

    sh(
        "n1",
        "printf '#!/bin/sh\\nexec sleep 600\\n' >/usr/local/sbin/nft; chmod +x /usr/local/sbin/nft",
    );
    lab.apply(all![web.node_port(30080), pods(&["p2a"])]);
    lab.kubectl("delete pod web-p1a --grace-period 0 --force");
    becomes(0, || metric("announced_addresses"));
    assert!(is_healthy());
    // The whole deadline is a minute, so CI waits for it in one form only.
    if form_has("NETWORK=central") {
        becomes((false, failures + 1), || (is_healthy(), metric("host_apply_failures_total")));
    }
    sh("n1", "rm /usr/local/sbin/nft; pkill -P $(cat /run/node_agent.pid) sleep || true");
    becomes(true, is_healthy);
    expect("outside", "192.0.2.11:30080", &["refused".into()]);
    sh("n1", "truncate -s 0 /var/log/node_agent.log");
}

/// On the kernel datapath, a copy of a fragment can take its whole datagram away from the host.
#[test]
fn fragments_for_the_host_itself_are_not_passed_to_the_gateway_router() {
    let lab = Lab::new();
    lab.apply(all![web().node_port(30081).set("spec.ports.1.nodePort", 30080), pods(&["p1a"])]);
    for family in FAMILIES {
        expect("via1", &family.at(&addresses("n1"), 30081), &from(&family.of("join1"), &["p1a"]));
        let passed = |port| {
            let count = "nft 'add table netdev count; add chain netdev count out \
                { type filter hook egress device ovn-nb-door priority 0; meta length > 1000 counter; }'";
            try_in("n1", count);
            // The userspace datapath's conntrack would lose them.
            let flow = format!(
                "hard_timeout=2,priority=999,in_port=wire,{},ip_frag=yes",
                family.pick("ip ipv6")
            );
            sh(
                "n1",
                &format!(
                    "ovs-ofctl add-flow {} {flow},actions=LOCAL; ovs-appctl revalidator/purge",
                    gateway_bridge()
                ),
            );
            answers("via1", &format!("udp:4000:0 {} 1", family.at(&addresses("n1"), port)));
            let counted =
                try_in("n1", "nft list table netdev count; nft delete table netdev count");
            counted.out.contains("packets") && !counted.out.contains("packets 0 ")
        };
        assert_eq!([8080, 30080].map(passed), [false, form_has("GATEWAY=shared")]);
    }
}

#[test]
fn a_udp_client_that_the_host_translates_follows_each_change() {
    let lab = Lab::new();
    let gets = |answer| {
        for family in FAMILIES {
            expect_from_one_socket(
                "side1",
                family,
                &family.at(&addresses("second1"), 30080),
                answer,
            );
        }
    };
    // This leaves a conntrack entry without NAT.
    gets("refused");
    let web = web().node_port(30081).set("spec.ports.1.nodePort", 30080).local();
    lab.apply(all![web, host_pod("n1").label("app", "web")]);
    gets("n1");
    lab.apply(pods(&["p1b"]));
    lab.kubectl("delete pod n1 --grace-period 0 --force");
    gets("p1b");
}
