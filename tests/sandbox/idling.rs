//! Idled Services. The tests do what OpenShift's unidling controller would.

use itertools::{Itertools, iproduct};

use crate::lab::*;
use crate::support::*;
use crate::upstream::*;

const IDLED_AT: &str = "idling.alpha.openshift.io/idled-at";
const WAKE: &str = "ovn-nb-agent/wake-on-traffic";

fn idled(service: Object) -> Object {
    service.annotate(IDLED_AT, "2030-01-01T00:00:00Z")
}

fn has_asked_for_pods(lab: &Lab) -> bool {
    let selector = "--field-selector reason=NeedPods,involvedObject.name=web";
    lab.kubectl(&format!("get events {selector} -o 'jsonpath={{..message}}'"))
        .contains("The service web needs pods")
}

fn all_wait(ways: &[Way]) {
    for_each_way(ways, |way, family| {
        becomes(vec!["timeout".to_owned()], || way.servers("tcp", family, 1));
    });
}

/// Requires that the first connection on each way asks for pods, waits, and is answered by the first pod.
pub fn wakes(lab: &Lab, service: Object, ways: &[Way]) {
    lab.apply(all![service, pods(&["p1a"])]);
    served_by("tcp", ways, &["p1a"]);
    lab.kubectl("delete events --all");
    lab.kubectl(&format!("annotate service web {IDLED_AT}=2030-01-01T00:00:00Z"));
    served_by("tcp", ways, &["p1a"]);
    assert!(!has_asked_for_pods(lab));
    remove(lab, "p1a");
    all_wait(ways);

    let connect = |(way, family): (&Way, Family)| {
        Background::start(
            way.client,
            &format!("echo tcp {} | peer batch 0 100", way.target(family)),
        )
    };
    let clients = iproduct!(ways, FAMILIES).map(connect).collect_vec();
    until("NeedPods", || has_asked_for_pods(lab));
    // OpenShift removes its annotation when it has scaled the workload up, and the pod comes later.
    lab.kubectl(&format!("annotate service web {IDLED_AT}-"));
    lab.sync();
    all_wait(ways);
    lab.apply(pods(&["p1a"]));
    for (client, way) in clients.into_iter().zip(iproduct!(ways, FAMILIES)) {
        let answer = client.finish().concat();
        assert_eq!(server_in(&answer), Some("p1a"), "{way:?}: {answer}");
    }
}

#[test]
fn the_first_connection_waits_for_the_first_pod_and_later_ones_are_rejected_again() {
    under(Proxy::Agent, |lab, proxy| {
        wakes(lab, proxy.exposed(), &usual_ways());
        becomes(String::new(), || lab.annotation("web", WAKE));
        remove(lab, "p1a");
        served_by("tcp", &usual_ways(), &["refused"]);
    });
}

#[test]
fn an_outside_client_wakes_a_local_service() {
    under(Proxy::Agent, |lab, proxy| {
        let ways = [Way::ingress_ip(), Way::node_port("n1")];
        wakes(lab, proxy.exposed().local(), &ways);
        for_each_way(&ways, |way, family| {
            expect(way.client, &way.target(family), &from(&family.of("outside"), &["p1a"]));
        });
    });
}

#[test]
fn each_allowed_client_asks_for_pods_and_a_barred_one_does_not() {
    under(Proxy::Agent, |lab, proxy| {
        let only_outside = vec!["192.0.2.1/32", "2001:db8::1/128"];
        let service = idled(proxy.exposed()).set("spec.loadBalancerSourceRanges", only_outside);
        lab.apply(all![service]);
        until("the ACLs", || {
            in_zones("ovn-nbctl list ACL").iter().all(|rows| rows.contains(":wake:"))
        });
        lab.sync();
        lab.kubectl("delete events --all");
        for client in ["via1", "p2b"] {
            assert_eq!(
                Way { client, ..Way::ingress_ip() }.servers("tcp", Family(false), 1),
                ["timeout"]
            );
        }
        assert!(!has_asked_for_pods(lab));

        // A node asks for one Service's pods only now and then, so each of these clients has its own node.
        for (way, kind, family) in [
            (Way::ingress_ip(), "tcp", Family(false)),
            (Way::node_port("n2"), "udp", Family(true)),
            (Way::cluster_ip("n3"), "tcp", Family(true)),
        ] {
            assert_eq!(way.servers(kind, family, 1), ["timeout"], "{way:?}");
            until(&format!("NeedPods for {way:?}"), || has_asked_for_pods(lab));
            lab.kubectl("delete events --all");
        }
    });
}
