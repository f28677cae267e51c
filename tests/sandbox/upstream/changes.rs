//! Changes to a Service, to its pods and to a node.

use super::*;

#[test]
fn a_service_follows_a_change_of_type_an_edited_port_and_being_made_again() {
    under_each_proxy(|lab, proxy| {
        let internal = [Way::cluster_ip("p3b"), Way::cluster_ip("n1")];
        lab.apply(all![proxy.web(), pods(&["p2a"])]);
        served_by("tcp", &internal, &["p2a"]);
        lab.apply(all![proxy.web().node_port(NODE_PORT)]);
        served_by("tcp", &[Way::node_port("n1")], &["p2a"]);
        lab.apply(all![proxy.exposed()]);
        served_by("tcp", &usual_ways(), &["p2a"]);

        let edit = json!([
            {"op": "replace", "path": "/spec/ports/0/port", "value": 81},
            {"op": "replace", "path": "/spec/ports/0/nodePort", "value": NODE_PORT + 1},
        ]);
        lab.kubectl(&format!("patch service web --type json -p '{edit}'"));
        let edited = usual_ways().into_iter().map(|way| Way { port: way.port + 1, ..way });
        let edited = edited.collect_vec();
        served_by("tcp", &edited, &["p2a"]);
        unserved(&usual_ways());

        lab.kubectl(r#"patch service web -p '{"spec": {"type": "ClusterIP"}}'"#);
        let (still_served, external) = edited.split_at(internal.len());
        unserved(external);
        served_by("tcp", still_served, &["p2a"]);

        lab.kubectl("delete service web");
        lab.apply(all![proxy.exposed().set("spec.selector", json!({"pod": "p1a"}))]);
        served_by("tcp", &usual_ways(), &["p1a"]);
    });
}

#[test]
fn a_udp_client_that_keeps_its_port_follows_a_new_backend_on_every_way() {
    let reaches = |ways: &[Way], pod: &str| {
        for (way, family) in iproduct!(ways, FAMILIES) {
            expect_from_one_socket(way.client, family, &way.in_protocol("udp").target(family), pod);
        }
    };
    let test = |lab: &Lab, proxy: Proxy| {
        let replace = |old, new| {
            lab.apply(pods(&[new]));
            remove(lab, old);
        };
        let on_n2 = [Way::cluster_ip("p2b"), Way::cluster_ip("n2")];
        let ways = [&on_n2[..], &[Way::ingress_ip(), Way::node_port("n1")]].concat();
        lab.apply(all![proxy.exposed(), pods(&["p1a"])]);
        served_by("udp", &ways, &["p1a"]);
        reaches(&ways, "p1a");
        replace("p1a", "p2a");
        reaches(&ways, "p2a");

        lab.apply(all![proxy.exposed().internally_local()]);
        unserved(&[Way::cluster_ip("p1b")]);
        reaches(&on_n2, "p2a");
        replace("p2a", "p2b");
        reaches(&on_n2, "p2b");
    };
    // ovnkube moves such a client by flushing the kernel's conntrack, which the userspace datapath does not use.
    if form_has("DATAPATH=kernel") { under_each_proxy(test) } else { under(Proxy::Agent, test) }
}

#[test]
fn a_rolling_update_fails_no_connection_from_outside() {
    let ways = [Way::ingress_ip(), Way::node_port("n1")];
    let targets = iproduct!(&ways, FAMILIES).map(|(way, family)| way.target(family)).join(" ");
    under_each_proxy(|lab, proxy| {
        lab.apply(pods(&["p1a"]));
        for (policy, old, new) in [("Cluster", "p1a", "p1b"), ("Local", "p1b", "p1a")] {
            lab.apply(all![proxy.exposed().set("spec.externalTrafficPolicy", policy)]);
            served_by("tcp", &ways, &[old]);
            for family in FAMILIES {
                let question = format!("tcp {} 1", Way::ingress_ip().target(family));
                let seen_as_itself = format!("{old} {}", family.of("outside"));
                until(policy, || {
                    answers("outside", &question).contains(&seen_as_itself) == (policy == "Local")
                });
            }
            let mut stream =
                Background::start("outside", &format!("PACE_MS=50 peer stream {targets}"));
            stream.line();
            lab.apply(pods(&[new]));
            terminate(lab, old);
            served_by("tcp", &ways, &[new]);
            remove(lab, old);
            lab.sync();
            let rounds = stream.finish();
            let answers = rounds.iter().flat_map(|round| round.split(',')).collect_vec();
            let servers = answers.iter().filter_map(|answer| server_in(answer)).collect_vec();
            let failed = answers.len() - servers.len();
            print!("{policy}: {failed} of {} failed, ", answers.len());
            assert_eq!(servers.into_iter().sorted().dedup().collect_vec(), ["p1a", "p1b"]);
            // ovnkube-node removes a Service's bridge flows for a moment when an endpoint goes.
            assert!(failed == 0 || proxy == Proxy::Ovnkube, "{policy}: {answers:?}");
        }
    });
}

#[test]
#[ignore = "needs ovnkube, which publishes a node's addresses"]
fn a_node_port_is_served_on_an_address_that_a_node_gains() {
    let added = "192.0.2.41 2001:db8::41";
    let change = |verb: &str| {
        let bridge = gateway_bridge();
        format!(
            "ip address {verb} 192.0.2.41/24 dev {bridge}; ip address {verb} 2001:db8::41/128 dev {bridge}"
        )
    };
    under_each_proxy(|lab, proxy| {
        lab.apply(all![proxy.exposed(), pods(&["p2a"])]);
        served_by("tcp", &[Way::node_port("n1")], &["p2a"]);
        let removal = Undo("n1", change("delete"));
        sh("n1", &change("add"));
        let ways = ["outside", "p3b"].map(|client| Way {
            client,
            addresses: added.into(),
            port: NODE_PORT,
        });
        served_by("tcp", &ways, &["p2a"]);
        served_by("udp", &ways, &["p2a"]);
        drop(removal);
        until("the address to go", || !lab.get("node n1").to_string().contains("192.0.2.41"));
        served_by("tcp", &[Way::node_port("n1")], &["p2a"]);
    });
}
