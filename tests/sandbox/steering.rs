//! The node helper's way in for outside traffic.

use crate::lab::*;
use crate::support::*;

#[test]
fn transfers_larger_than_the_path_mtu_get_through() {
    let lab = Lab::new();
    lab.apply(all![web().ingress(INGRESS).local(), pods(&["p1a"])]);
    lab.route(INGRESS, "n1");
    for family in FAMILIES {
        let (target, wanted) = (family.at(INGRESS, 80), from(&family.of("outside"), &["p1a"]));
        expect("outside", &target, &wanted);
        assert_eq!(Vec::from_iter(answers("outside", &format!("big {target} 2"))), wanted);
    }
}

#[test]
fn without_the_helpers_rules_nothing_gets_in_and_they_come_back() {
    let lab = Lab::new();
    lab.apply(all![web().node_port(30080), pods(&["p2a"])]);
    let served = from("100.64.0.11", &["p2a"]);
    expect("outside", "192.0.2.11:30080", &served);
    sh("n1", "kill -STOP $(pgrep -f '^ovn-nb-agent node')");
    let (refusal, forced) = (
        try_in("n1", "ovn-nb-agent cleanup --this-node"),
        try_in(
            "n1",
            "ovn-nb-agent cleanup --this-node --force; nft list tables; ovs-vsctl list-ports br-int",
        ),
    );
    let meanwhile = answers("outside", "tcp 192.0.2.11:30080 1");
    sh("n1", "kill -CONT $(pgrep -f '^ovn-nb-agent node')");
    refusal.fails(2, &["would cut off 1 Service: default/web"]);
    let left = forced.ok();
    assert!(!left.contains("ovn_nb_agent") && !left.contains("door"), "{left}");
    assert_eq!(meanwhile, ["refused".into()].into());
    expect("outside", "192.0.2.11:30080", &served);
}

#[test]
fn a_host_network_endpoint_of_a_local_service_sees_the_client() {
    let lab = Lab::new();
    let on_host = Object(pods(&["p1a"]).remove(0))
        .set("spec.hostNetwork", true)
        .set("status.podIP", "192.0.2.11");
    lab.apply(all![
        web().ingress(INGRESS).local(),
        on_host.set("status.podIPs.0.ip", "192.0.2.11").set("status.podIPs.1.ip", "2001:db8::11")
    ]);
    lab.route(INGRESS, "n1");
    for family in FAMILIES {
        expect("outside", &family.at(INGRESS, 80), &from(&family.of("outside"), &["n1"]));
        expect("p3b", &family.at(CLUSTER_IPS, 80), &from(&family.of("n3"), &["n1"]));
    }
}

/// Puts node 1 back into shared gateway mode when dropped.
struct LocalGateway;

impl LocalGateway {
    fn switch(mode: &str, next_hops: &str) {
        let routes = FAMILIES.map(|family| {
            let subnet = family.pick("10.244.1.0/24 fd00:1::/64");
            format!(
                "ovn-nbctl --may-exist --policy=src-ip lr-route-add ovn_cluster_router {subnet} {}",
                family.pick(next_hops)
            )
        });
        let gateway = format!(
            r#"{{"default":{{"mode":"{mode}","bridge-id":"breth0","interface-id":"breth0_n1"}}}}"#
        );
        sh(
            "central",
            &format!(
                "{}; kubectl annotate --overwrite node n1 'k8s.ovn.org/l3-gateway-config={gateway}'",
                routes.join("; ")
            ),
        );
    }
}

impl Drop for LocalGateway {
    fn drop(&mut self) {
        Self::switch("shared", "100.64.0.11 fd98::11");
    }
}

#[test]
fn in_local_gateway_mode_the_host_does_the_translating() {
    let (lab, _restore, management) = (Lab::new(), LocalGateway, "10.244.1.2 fd00:1::2");
    LocalGateway::switch("local", management);
    let service = web().ingress(INGRESS).node_port(30080);
    lab.apply(all![service, pods(&["p1a", "p2a"])]);
    lab.route(INGRESS, "n1");
    let targets = |family: Family| [family.at(INGRESS, 80), family.at(&addresses("n1"), 30080)];
    FAMILIES.into_iter().for_each(|family| {
        targets(family).into_iter().for_each(|target| {
            expect("outside", &target, &from(family.pick(management), &["p1a", "p2a"]))
        })
    });
    lab.apply(all![service.local()]);
    FAMILIES.into_iter().for_each(|family| {
        targets(family)
            .into_iter()
            .for_each(|target| expect("outside", &target, &from(&family.of("outside"), &["p1a"])))
    });
}

#[test]
fn a_udp_client_that_the_host_translates_follows_a_backend_swap() {
    let (lab, _restore) = (Lab::new(), LocalGateway);
    LocalGateway::switch("local", "10.244.1.2 fd00:1::2");
    let reaches = |pod| {
        for family in FAMILIES {
            let (target, source) = (family.at(INGRESS, 80), family.at(&addresses("outside"), 5000));
            let ask = || Vec::from_iter(answers("outside", &format!("udp {target} 1 {source}")));
            becomes(from(&family.of("outside"), &[pod]), ask);
        }
    };
    lab.route(INGRESS, "n1");
    lab.apply(all![web().ingress(INGRESS).local(), pods(&["p1a"])]);
    // A flow that began before the rule would stay untranslated.
    expect("outside", "198.51.100.1:80", &from("192.0.2.1", &["p1a"]));
    expect("outside", "[2001:db8:f::1]:80", &from("2001:db8::1", &["p1a"]));
    reaches("p1a");
    lab.apply(pods(&["p1b"]));
    lab.kubectl("delete pod web-p1a --grace-period 0 --force");
    reaches("p1b");
}
