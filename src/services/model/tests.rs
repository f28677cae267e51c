use itertools::Itertools;
use serde_json::{Value, json};

use super::*;
use crate::services::{Resolved, resolve};
use crate::testing::*;

const RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

fn ports(count: u16) -> Value {
    (1..=count).map(|n| json!({"name": format!("p{n}"), "port": n})).collect()
}

fn addresses(count: u16) -> Vec<String> {
    (0..count).map(|n| format!("12.0.{}.{}", n / 256, n % 256)).collect()
}

#[test]
fn a_service_on_a_network_of_its_own_has_only_that_networks_addresses() {
    let web = service("red/web", "10.96.0.10");
    let own = mirror("red/web", &["10.128.0.3 n1"]);
    let with = |endpoint| mirror("red/web", &["10.128.0.3 n1", endpoint]);
    let second = |network| attachment("red", network, "layer3", 1).named("second");
    for (case, objects, expected) in [
        ("a mirror", all![own], "10.128.0.3:8080"),
        ("it lags", all![], ""),
        (
            "it is of a former network",
            all![own.clone().annotate("k8s.ovn.org/endpointslice-network", "x")],
            "",
        ),
        ("a host-network endpoint", all![with("172.18.0.1 n1")], "10.128.0.3:8080"),
        (
            "a node's address within its subnet",
            all![with("10.128.9.9 n1"), node(1).addresses(&["10.128.9.9/16"])],
            "10.128.0.3:8080",
        ),
        (
            "one that is no Pod",
            all![own.clone().set("endpoints", json!([{"addresses": null}]))],
            "",
        ),
        (
            "a secondary network beside it",
            all![own, second("x").set("spec.config", "{\"role\":\"secondary\"}")],
            "10.128.0.3:8080",
        ),
        (
            "no definition",
            all![attachment("red", "x", "layer3", 1).set("spec.config", "[")],
            "it has no primary",
        ),
        ("two", all![second("other")], "describe different primary networks"),
        ("a bad one", all![attachment("red", "a b", "layer3", 1)], "\"a b\" cannot name a network"),
        (
            "a topology with no router",
            all![attachment("red", "a", "localnet", 1)],
            "is not one of layer3, layer2",
        ),
        (
            "one prefix for two",
            all![
                attachment("red", "a-b", "layer3", 1),
                tenant("blue", "layer2", 2),
                attachment("blue", "a.b", "layer2", 2)
            ],
            "would have the same names as those of a.b",
        ),
    ] {
        let ordinary = slice("red/web", &["10.128.0.9 n1", "10.244.1.3 n1"]);
        let cluster = Cluster::new(all![tenant("red", "layer3", 1), web, ordinary, objects]);
        match resolve(&Name::new("red", "web"), cluster.inputs()) {
            Resolved::Served(model) => assert_eq!(
                model.frontends[0].inside.backend_set.otherwise.backends.iter().join(" "),
                expected,
                "{case}"
            ),
            other => assert!(
                !expected.is_empty() && other.warnings()[0].to_string().contains(expected),
                "{case}"
            ),
        }
    }
    let cluster =
        Cluster::new(all![crate::testing::web(), mirror("default/web", &["10.128.0.3 n1"])]);
    assert!(cluster.model("web").frontends[0].inside.backend_set.otherwise.backends.is_empty());
}

#[test]
fn a_service_is_absent_frozen_or_served() {
    let large =
        |ips, count| web().set("spec.externalIPs", addresses(ips)).set("spec.ports", ports(count));
    let own_network =
        global("v1", "Namespace", "default").label("k8s.ovn.org/primary-user-defined-network", "");
    let (proxied, host) =
        (json!({"ip": "192.0.2.1", "ipMode": "Proxy"}), json!({"hostname": "a.example"}));
    let unserved = web()
        .load_balancer()
        .set("status.loadBalancer.ingress", json!([proxied, host, {"ip": "fd11::1"}]));
    for (objects, expected) in [
        (all![service("web", "None")], "NoClusterIp"),
        (all![web().set("spec.type", "ExternalName")], "NoClusterIp"),
        (all![web().label(PROXY_LABEL, "other")], "OtherProxy"),
        (all![web().label(PROXY_LABEL, "other"), malformed_slice("web")], "OtherProxy"),
        (all![web(), own_network], "UnknownNetwork"),
        (all![web().port(0)], "it is malformed: spec.ports.port: 0 is not between 1 and 65535"),
        (all![web(), malformed_slice("web")], "its EndpointSlice default/web-ipv4 is malformed"),
        (all![large(410, 100)], "its addresses times its ports, 41100, pass the limit of 41000"),
        (
            all![large(99, 100), slice("web", &addresses(51))],
            "its 10000 frontends times its 51 endpoints",
        ),
        (all![large(40, 100)], "4100 frontends"),
        (
            all![
                web()
                    .set("spec.ports", ports(100))
                    .internally_local()
                    .annotate("ovn-nb-agent/lb-algorithm", "maglev"),
                slice(
                    "web",
                    &addresses(400)
                        .iter()
                        .enumerate()
                        .map(|(at, address)| format!("{address} n{}", at / 2))
                        .collect_vec()
                )
            ],
            "its 100 frontends times the 102309 slots",
        ),
        (all![unserved], "1 frontends"),
    ] {
        let found = match Cluster::new(objects).resolve("web") {
            Resolved::Absent(why) => format!("{why:?}"),
            Resolved::Frozen(why) => why.to_string(),
            Resolved::Served(model) => format!("{} frontends", model.frontends.len()),
        };
        assert!(found.starts_with(expected), "{found}");
    }
}

#[test]
fn source_ranges_close_every_family_and_say_what_allows_nobody() {
    let dual = || service("web", "10.96.0.10 fd96::10");
    let (ours, theirs) =
        (dual().assigned("192.0.2.1 fd11::1"), dual().ingress("192.0.2.1 fd11::1"));
    let field = |service: &Object, ranges: &[&str]| {
        service.clone().set("spec.loadBalancerSourceRanges", ranges)
    };
    let annotated = |service: &Object| service.clone().annotate(RANGES, "10.0.0.0/8, fd00::/8");
    for (service, allowed, warning) in [
        (ours.clone(), ["all", "all"], ""),
        (
            field(&theirs, &[" 10.0.0.9/8 "]),
            ["10.0.0.0/8", ""],
            "its IPv6 ingress IP is closed to all",
        ),
        (
            field(&theirs, &["10.0.0.0/8", "nonsense"]),
            ["10.0.0.0/8", ""],
            "\"nonsense\" is not a CIDR",
        ),
        (field(&theirs, &["0.0.0.0/0} || 1"]), ["", ""], "is not a CIDR"),
        (annotated(&ours), ["10.0.0.0/8", "fd00::/8"], ""),
        (field(&annotated(&ours), &[]), ["10.0.0.0/8", "fd00::/8"], ""),
        (field(&annotated(&ours), &["11.0.0.0/8", "::/0"]), ["11.0.0.0/8", "all"], ""),
        (annotated(&theirs), ["all", "all"], ""),
    ] {
        let cluster = Cluster::new(all![service]);
        let Model { frontends, warnings, .. } = cluster.model("web");
        let text = |served: &ServedFrontend| {
            served.allowed_sources.as_ref().map_or("all".into(), |sources| sources.iter().join(" "))
        };
        assert_eq!(frontends.iter().map(text).collect_vec(), [["all", "all"], allowed].concat());
        let found = warnings.iter().join("");
        assert!(found.contains(warning) && found.is_empty() == warning.is_empty(), "{found}");
    }
}

#[test]
fn what_is_ignored_gets_a_warning_and_warnings_are_bounded() {
    let many = web().set("spec.externalIPs", (1..100).map(|n| format!("fd11::{n}")).collect_vec());
    for (objects, count, last) in [
        (all![web().affinity(86_399)], 1, Warning::AffinityClamped(86_399)),
        (all![web(), slice("web", &["10.0.0.1 zone=a", "10.0.0.2"])], 1, Warning::HintsIncomplete),
        (all![web().external("fd11::1")], 1, Warning::WrongFamily(ip("fd11::1"))),
        (all![many], 33, Warning::More(67)),
    ] {
        let warnings = Cluster::new(objects).model("web").warnings;
        assert_eq!((warnings.len(), warnings.last()), (count, Some(&last)));
    }
}

#[test]
fn the_source_ranges_past_the_limit_allow_nobody() {
    let ranges = [vec!["10.0.0.0/8"; 10_000], vec!["192.0.2.0/24"]].concat();
    let service = web().ingress("198.51.100.1").set("spec.loadBalancerSourceRanges", ranges);
    let cluster = Cluster::new(all![service]);
    let model = cluster.model("web");
    let (_, allowed) = model.restricted().next().unwrap();
    assert_eq!(allowed.iter().join(" "), "10.0.0.0/8");
    assert_eq!(model.warnings, [Warning::TooManySourceRanges(10_001)]);
}
