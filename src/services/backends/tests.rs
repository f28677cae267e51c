use serde_json::{Value, json};

use super::*;
use crate::services::Endpoints;
use crate::settings::FeatureGates;
use crate::testing::*;

/// The backends of `web`'s last frontend, for a pod and for an outside client of a node in zone a.
fn backends(cluster: &Cluster, node: &str) -> [String; 2] {
    let model = cluster.model("web");
    let served = model.frontends.last().unwrap();
    [&served.inside, &served.outside]
        .map(|traffic| traffic.backend_set.at(node, Some("a")).backends.iter().join(" "))
}

fn with(endpoints: &[&str]) -> Vec<Value> {
    all![slice("web", endpoints)]
}

#[test]
fn the_cluster_set_follows_the_rules() {
    let other = |endpoints: &[&str]| slice("web", endpoints).named("other");
    let one = || slice("web", &["10.0.0.1"]);
    for (case, slices, expected) in [
        ("empty conditions mean ready", with(&["10.0.0.1"]), "10.0.0.1:8080"),
        (
            "the best condition counts",
            all![with(&["10.0.0.1 draining", "10.0.0.2"]), other(&["10.0.0.1"])],
            "10.0.0.1:8080 10.0.0.2:8080",
        ),
        (
            "draining ones serve last",
            with(&["10.0.0.1 draining", "10.0.0.2 unready"]),
            "10.0.0.1:8080",
        ),
        (
            "each slice has its number",
            all![one(), other(&["10.0.0.2"]).set("ports.0.port", 90)],
            "10.0.0.1:8080 10.0.0.2:90",
        ),
        ("a port of another name", all![one().set("ports.0.name", "x")], ""),
        ("a port of another protocol", all![one().set("ports.0.protocol", "UDP")], ""),
        ("a port with no number", all![one().set("ports.0.port", ())], ""),
        (
            "FQDN is ignored",
            all![one(), other(&["a.example"]).set("addressType", "FQDN")],
            "10.0.0.1:8080",
        ),
        ("leading zeros are decimal", with(&["010.0.0.010"]), "10.0.0.10:8080"),
        ("a zone hint", with(&["10.0.0.1 zone=a", "10.0.0.2 zone=b"]), "10.0.0.1:8080"),
        (
            "no hint names the zone",
            with(&["10.0.0.1 zone=b", "10.0.0.2 zone=c"]),
            "10.0.0.1:8080 10.0.0.2:8080",
        ),
        ("one lacks a hint", with(&["10.0.0.1 zone=a", "10.0.0.2"]), "10.0.0.1:8080 10.0.0.2:8080"),
        (
            "an unready one needs no hint",
            with(&["10.0.0.1 zone=a", "10.0.0.2 zone=b", "10.0.0.3 unready"]),
            "10.0.0.1:8080",
        ),
        (
            "a node hint beats a zone hint",
            with(&["10.0.0.1 zone=a node=n2", "10.0.0.2 zone=b node=n1"]),
            "10.0.0.2:8080",
        ),
        (
            "no hint names the node",
            with(&["10.0.0.1 zone=a node=n2", "10.0.0.2 zone=b node=n3"]),
            "10.0.0.1:8080",
        ),
    ] {
        assert_eq!(backends(&Cluster::new(all![web(), slices]), "n1"), [expected; 2], "{case}");
    }
}

#[test]
fn the_policies_say_who_gets_the_local_set() {
    let (local, all) = ("10.0.0.1:8080", "10.0.0.2:8080");
    let external = || web().external("192.0.2.1");
    for (case, service, node, expected) in [
        ("internal, draining on its own node", web().internally_local(), "n1", [local, local]),
        ("internal, with none here", web().internally_local(), "n3", ["", ""]),
        ("external, short-circuited", external().local(), "n1", [all, local]),
        ("external, with none here", external().local(), "n3", [all, ""]),
        ("the internal policy is for cluster IPs", external().internally_local(), "n3", [all, all]),
        ("the external one is not", web().local(), "n3", [all, all]),
    ] {
        let cluster = Cluster::new(all![service, with(&["10.0.0.1 n1 draining", "10.0.0.2 n2"])]);
        assert_eq!(backends(&cluster, node), expected, "{case}");
    }
}

#[test]
fn an_ejected_nodes_endpoints_count_as_not_ready_unless_none_would_be_left() {
    let (first, second, both) = ("10.0.0.1:8080", "10.0.0.2:8080", "10.0.0.1:8080 10.0.0.2:8080");
    let asks = |value| web().annotate("ovn-nb-agent/eject-dead-nodes", value);
    for (case, service, [one, two], expected) in [
        ("another is left", web(), ["n1", "n2"], second),
        ("one with no node is left", web(), ["n1", ""], second),
        ("a terminating one is left", web(), ["n1", "n2 draining"], second),
        ("hints fall back to another zone", web(), ["n1 zone=a", "n2 zone=b"], second),
        ("none would be left", web(), ["n1", "n1"], both),
        ("only an unready one would be", web(), ["n1", "n2 unready"], first),
        ("the node's own Local set", web().internally_local(), ["n1", "n2"], first),
        ("it opts out", asks("false"), ["n1", "n2"], both),
        ("it may mean to", asks("never"), ["n1", "n2"], both),
    ] {
        let endpoints = with(&[&format!("10.0.0.1 {one}"), &format!("10.0.0.2 {two}")]);
        let mut cluster = Cluster::new(all![service, endpoints]);
        assert!(cluster.set_liveness(ejecting(&["n1"])).endpoints.contains_key(&name("web")));
        assert_eq!(backends(&cluster, "n1"), [expected; 2], "{case}");
    }
}

#[test]
fn the_gates_say_whether_hints_are_followed() {
    let asks = |mode| web().annotate("service.kubernetes.io/topology-mode", mode);
    let only_hints = "ServiceTrafficDistribution=false";
    for (gates, service, is_followed) in [
        ("TopologyAwareHints=false", web(), true),
        (only_hints, web(), false),
        (only_hints, asks("Auto"), true),
        (only_hints, asks("DISABLED"), false),
        (
            only_hints,
            asks("Auto").annotate("service.kubernetes.io/topology-aware-hints", "disabled"),
            false,
        ),
        ("ServiceTrafficDistribution=false,TopologyAwareHints=false", asks("Auto"), false),
    ] {
        let mut cluster =
            Cluster::new(all![service, with(&["10.0.0.1 zone=a", "10.0.0.2 zone=b"])]);
        cluster.settings.gates = gates.parse().unwrap();
        assert_eq!(
            backends(&cluster, "n1")[0] == "10.0.0.1:8080",
            is_followed,
            "{gates} {service:?}"
        );
    }
}

#[test]
fn only_a_node_with_a_backend_draws_traffic_and_passes_its_health_check() {
    let other = |endpoints: &[&str], ports: Value| {
        slice("web", endpoints).named("other").set("ports", ports)
    };
    let (b, both) = (
        json!([{"name": "b", "port": 81}]),
        json!([{"name": "", "port": 80}, {"name": "b", "port": 81}]),
    );
    for (case, slices, nodes, ready_addresses_on_n1) in [
        ("none", with(&["10.0.0.1 n1 unready"]), "", 0),
        ("two", with(&["10.0.0.1 n1", "10.0.0.2 n1", "10.0.0.3 n2"]), "n1 n2", 2),
        (
            "a pod without the port",
            all![with(&["10.0.0.2 n2"]), other(&["10.0.0.1 n1"], Value::Null)],
            "n2",
            0,
        ),
        (
            "draining while another is ready",
            with(&["10.0.0.1 n1 draining", "10.0.0.2 n2"]),
            "n2",
            0,
        ),
        ("draining alone", with(&["10.0.0.1 n1 draining"]), "n1", 0),
        (
            "one node has every port",
            all![with(&["10.0.0.1 n1"]), other(&["10.0.0.2 n2"], both)],
            "n2",
            1,
        ),
        (
            "no node has every port",
            all![with(&["10.0.0.1 n1"]), other(&["10.0.0.2 n2"], b)],
            "n1 n2",
            1,
        ),
        ("a dual-stack pod", all![with(&["10.0.0.1 n1"]), with(&["fd00::1 n1"])], "n1", 2),
    ] {
        let ports = json!([{"port": 80}, {"name": "b", "port": 81}]);
        let state =
            state(all![web().ingress("192.0.2.1").local().set("spec.ports", ports), slices]);
        let (name, service) = state.services.iter().next().unwrap();
        let endpoints = Endpoints::new(name, service, &state, FeatureGates::default());
        let found = (
            endpoints.entry_nodes(service).unwrap().iter().join(" "),
            endpoints.ready_on(service, "n1").len(),
        );
        assert_eq!(found, (nodes.into(), ready_addresses_on_n1), "{case}");
    }
}
