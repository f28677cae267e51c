//! Which endpoints serve.

use super::*;

#[test]
fn terminating_endpoints_serve_while_none_is_ready_under_both_policies() {
    under_each_proxy(|lab, proxy| {
        lab.apply(all![proxy.exposed(), pods(&["p1a", "p2a"])]);
        served_by("tcp", &usual_ways(), &["p1a", "p2a"]);
        terminate(lab, "p1a");
        served_by("tcp", &usual_ways(), &["p2a"]);

        // A node's own terminating endpoint counts although another node has a ready one.
        lab.apply(all![proxy.exposed().local().internally_local()]);
        let on_n1 = [Way::cluster_ip("p1b"), Way::ingress_ip(), Way::node_port("n1")];
        served_by("tcp", &on_n1, &["p1a"]);
        served_by("tcp", &[Way::cluster_ip("p2b"), Way::node_port("n2")], &["p2a"]);

        lab.apply(all![proxy.exposed()]);
        served_by("tcp", &usual_ways(), &["p2a"]);
        terminate(lab, "p2a");
        served_by("tcp", &usual_ways(), &["p1a", "p2a"]);
    });
}

#[test]
fn the_health_port_fails_once_a_node_has_only_terminating_endpoints() {
    let status =
        || sh("outside", "curl -s -m 2 -o /dev/null -w '%{http_code}' 192.0.2.11:30999 || true");
    under_each_proxy(|lab, proxy| {
        let service = proxy.exposed().local().set("spec.healthCheckNodePort", 30999);
        lab.apply(all![service, pods(&["p1a"])]);
        becomes("200".to_owned(), status);
        terminate(lab, "p1a");
        becomes("503".to_owned(), status);
        served_by("tcp", &[Way::ingress_ip()], &["p1a"]);
    });
}

#[test]
fn unready_pods_serve_only_while_their_addresses_are_published() {
    under_each_proxy(|lab, proxy| {
        let publishing = |is_on: bool| proxy.exposed().set("spec.publishNotReadyAddresses", is_on);
        let unready = Object(pods(&["p2a"]).remove(0)).ready(false);
        lab.apply(all![publishing(true), unready, pods(&["p1a"])]);
        served_by("tcp", &usual_ways(), &["p1a", "p2a"]);
        lab.apply(all![publishing(false)]);
        served_by("tcp", &usual_ways(), &["p1a"]);
    });
}

#[test]
fn each_port_has_the_endpoints_of_its_own_slice() {
    let slices = |port: &'static str, pod: &'static str| {
        FAMILIES.map(|family| {
            let name = format!("web-{port}-{}", u8::from(family.0));
            slice("web", &[family.of(pod)]).named(&name).set("ports.0.name", port).0
        })
    };
    under_each_proxy(|lab, proxy| {
        let ports = json!([{"name": "a", "port": 80}, {"name": "b", "port": 81}]);
        let service = proxy.web().set("spec.ports", ports).set("spec.selector", json!({}));
        lab.apply(all![service, slices("a", "p1a"), slices("b", "p2a")]);
        let ways = [Way::cluster_ip("p3b"), Way::cluster_ip("n3")];
        served_by("tcp", &ways, &["p1a"]);
        served_by("tcp", &ways.map(|way| way.at_port(81)), &["p2a"]);
    });
}

#[test]
fn a_named_target_port_is_each_pods_own_and_may_change_in_a_rollout() {
    let with_port = |pod: &str, port: u16| {
        let ports = json!([{"name": "http", "containerPort": port}]);
        Object(pods(&[pod]).remove(0)).set("spec.containers.0.ports", ports)
    };
    let second_server = |pod: &str| {
        Background::start(pod, &format!("PORT=8081 peer serve {pod}:8081 & cat; kill $!"))
    };
    let servers = ["p1b", "p2a"].map(second_server);
    let test = |lab: &Lab, proxy: Proxy| {
        let service = proxy.exposed().set("spec.ports.0.targetPort", "http");
        lab.apply(all![service, with_port("p1a", 8080), with_port("p2a", 8081)]);
        served_by("tcp", &usual_ways(), &["p1a", "p2a:8081"]);

        lab.apply(all![service.local(), with_port("p1b", 8081)]);
        let from_outside = [Way::ingress_ip(), Way::node_port("n1")];
        served_by("tcp", &from_outside, &["p1a", "p1b:8081"]);
        remove(lab, "p1a");
        served_by("tcp", &from_outside, &["p1b:8081"]);
        served_by("tcp", &[Way::cluster_ip("p3b")], &["p1b:8081", "p2a:8081"]);
    };
    // ovnkube v1.3.0 serves only one of a port's numbers. It is the last version with this flag.
    let is_old_ovnkube =
        try_in("n1", "grep -e --enable-interconnect /opt/bin/ovnkube.help").code == Some(0);
    if is_old_ovnkube {
        under(Proxy::Agent, test)
    } else {
        under_each_proxy(test)
    }
    for server in servers {
        server.finish();
    }
}

/// ovnkube ignores all hints. The comparison with kube-proxy checks the agent's choice of backends for them.
#[test]
fn prefer_same_node_falls_back_to_the_zone_and_then_to_all() {
    under(Proxy::Agent, |lab, proxy| {
        let service = proxy.web().set("spec.trafficDistribution", "PreferSameNode");
        lab.apply(all![service, pods(&["p1a", "p2a", "p3a"])]);
        let on_n1 = [Way::cluster_ip("p1b"), Way::cluster_ip("n1")];
        served_by("tcp", &on_n1, &["p1a"]);
        remove(lab, "p1a");
        served_by("tcp", &on_n1, &["p2a"]);
        remove(lab, "p2a");
        served_by("tcp", &on_n1, &["p3a"]);
    });
}
