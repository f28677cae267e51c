//! The sandbox in OpenShift's layout, where ovnkube also idles Services and has its own egress services.

mod egress;

use crate::lab::*;
use crate::support::*;
use crate::upstream::*;

#[test]
#[ignore = "needs ovnkube"]
fn an_idled_service_wakes_as_under_ovnkube() {
    // ovnkube knows only the cluster IPs of an idled Service.
    let ways = [Way::cluster_ip("p3b"), Way::cluster_ip("n1")];
    under_each_proxy(|lab, proxy| crate::idling::wakes(lab, proxy.web(), &ways));
}

#[test]
#[ignore = "needs ovnkube"]
fn a_local_backend_with_an_egress_ip_answers_through_its_own_node() {
    let _removal = Undo("outside", "kubectl delete egressips --all".into());
    under_each_proxy(|lab, proxy| {
        lab.kubectl("label --overwrite node n3 k8s.ovn.org/egress-assignable=");
        let egress_ip = global("k8s.ovn.org/v1", "EgressIP", "first")
            .set("spec.egressIPs", vec!["192.0.2.50"])
            .set("spec.podSelector.matchLabels.pod", "p1a")
            .set("spec.namespaceSelector", serde_json::json!({}));
        lab.apply(all![egress_ip, proxy.exposed().local(), pods(&["p1a"])]);
        expect("p1a", "192.0.2.1:8080", &from("192.0.2.50", &["outside"]));
        for_each_way(&[Way::ingress_ip(), Way::node_port("n1")], |way, family| {
            expect("outside", &way.target(family), &from(&family.of("outside"), &["p1a"]));
        });
    });
}
