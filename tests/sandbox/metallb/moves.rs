//! Open connections while an address moves, under MetalLB and with BGP.

use super::*;
use crate::doctor::register_agents;
use crate::moves::direct::{
    assert_even_and_direct, assert_only_n1s_are_lost, uneven_backends, without_selector,
};
use crate::moves::drains::lost_in_a_rolling_update;
use crate::moves::{Held, entry_node, moved_from, reaches_in_both_families, uncordoning};
use crate::upstream::Proxy;

const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// Returns the connections that are lost, of 100 each, in a cordon, in a drain and in two replacements of a pod.
fn lost_in_planned_moves(lab: &Lab, proxy: Proxy) -> [usize; 4] {
    let _undo =
        [uncordoning(), Undo("outside", format!("kubectl label nodes --all {EXCLUDE_LABEL}-"))];
    flush_datapath_conntrack();
    let advertisement = l2_advertisement("lan").set("spec.interfaces", [gateway_bridge()]);
    lab.apply(all![
        address_pool("lan", &ON_LINK),
        advertisement,
        proxy.web().load_balancer(),
        pods(&["p3a"])
    ]);
    reaches_in_both_families(FIRST, "p3a");
    let first = moved_from(&[]);
    let held = Held::to(FIRST);
    lab.kubectl(&format!("cordon {first}"));
    // A speaker that ignores the cordon says nothing, so it gets fifty rounds of ARP in which to act.
    let mut asking = Background::start("outside", "peer arp lan 192.0.2.100");
    (0..50).for_each(|_| drop(asking.line()));
    asking.finish();
    print!("after a cordon of {first}, {} announces; ", entry_node());
    let in_cordon = held.lost();

    // This label is how a node is drained of MetalLB's addresses.
    let second = moved_from(&[]);
    let held = Held::to(FIRST);
    lab.kubectl(&format!("label node {second} {EXCLUDE_LABEL}="));
    moved_from(&[&second]);
    let in_drain = held.lost();

    drop(_undo);
    crate::upstream::remove(lab, "p3a");
    lab.apply(all![proxy.web().load_balancer().local(), pods(&["p1a"])]);
    becomes("n1".to_owned(), entry_node);
    lab.sync();
    let [unready, serving] = lost_in_a_rolling_update(lab);
    [in_cordon, in_drain, unready, serving]
}

#[test]
#[ignore = "needs METALLB"]
fn planned_moves_side_by_side() {
    let lab = lab();
    start_controller(&lab);
    start_speakers(&lab);
    let proxy = if form_has("NETWORK=ovnkube") { Proxy::Ovnkube } else { Proxy::Agent };
    println!("MetalLB lost {:?}", lost_in_planned_moves(&lab, proxy));
    drop(lab);
    under_the_agent(|lab| assert_eq!(lost_in_planned_moves(lab, Proxy::Agent), [0; 4]));
}

#[test]
#[ignore = "needs METALLB"]
fn a_withdrawn_route_and_its_return_reset_no_connection() {
    under_the_agent(|lab| {
        let _undo = uncordoning();
        register_agents(lab);
        lab.apply(all![bgp(), web().load_balancer(), pods(&["p2a", "p3a"])]);
        routed_through("n1 n2 n3", 3);
        reaches_in_both_families(INGRESS, "p");
        let through_three = Held::to(INGRESS);
        let drained = try_in("outside", "ovn-nb-agent drain n1 --metallb --timeout 2s");
        assert!(
            drained.out.contains("BGP route of 198.51.100.1, 2001:db8:f::1: to n2, n3"),
            "{}",
            drained.out
        );
        routed_through("n2 n3", 2);
        let through_two = Held::to(INGRESS);
        assert_eq!(through_three.lost(), 0);
        lab.kubectl("uncordon n1");
        routed_through("n1 n2 n3", 3);
        assert_eq!(through_two.lost(), 0);
    });
}

#[test]
#[ignore = "needs METALLB"]
fn direct_server_return_outlasts_a_dead_router_path() {
    under_the_agent(|lab| {
        let (slices, _servers) = uneven_backends();
        lab.apply(all![bgp(), without_selector().load_balancer(), slices]);
        routed_through("n1 n2 n3", 3);
        assert_even_and_direct(INGRESS);
        let has_lost_n1 = |family: Family| {
            let show = format!("ip -{} route show {}", family.pick("4 6"), family.pick(INGRESS));
            sh("outside", &show).matches("via").count() == 2
        };
        assert_only_n1s_are_lost(lab, INGRESS, || {
            until("the router", || FAMILIES.into_iter().all(has_lost_n1));
            until("the ejection", || {
                lab.kubectl("get events --field-selector reason=NodeEjected").contains("n1")
            });
        });
    });
}
