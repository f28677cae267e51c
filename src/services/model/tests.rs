use serde_json::{Value, json};

use super::*;
use crate::testing::*;

const RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

fn ports(count: u16) -> Value {
    (1..=count).map(|n| json!({"name": format!("p{n}"), "port": n})).collect()
}

fn addresses(count: u16) -> Vec<String> {
    (0..count).map(|n| format!("12.0.{}.{}", n / 256, n % 256)).collect()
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
    for (objects, wanted) in [
        (all![service("web", "None")], "NoClusterIp"),
        (all![web().set("spec.type", "ExternalName")], "NoClusterIp"),
        (all![web().label(PROXY_LABEL, "other")], "OtherProxy"),
        (all![web().label(PROXY_LABEL, "other"), malformed_slice("web")], "OtherProxy"),
        (all![web(), own_network], "OwnNetwork"),
        (all![web().port(0)], "it is malformed: spec.ports.port: 0 is not between 1 and 65535"),
        (all![web(), malformed_slice("web")], "its EndpointSlice default/web-ipv4 is malformed"),
        (all![large(1000, 100)], "its addresses times its ports, 100100, pass the limit of 100000"),
        (
            all![large(99, 100), slice("web", &addresses(501))],
            "its 10000 frontends times its 501 endpoints",
        ),
        (all![large(40, 100)], "4100 frontends"),
        (all![unserved], "1 frontends"),
    ] {
        let found = match Cluster::new(objects).resolve("web") {
            Resolved::Absent(why) => format!("{why:?}"),
            Resolved::Frozen(why) => why.to_string(),
            Resolved::Served(model) => format!("{} frontends", model.frontends.len()),
        };
        assert!(found.starts_with(wanted), "{found}");
    }
}

#[test]
fn source_ranges_never_leave_an_address_open_without_a_word() {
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
            ["10.0.0.0/8", "all"],
            "its IPv6 ingress IP is open to all",
        ),
        (
            field(&theirs, &["10.0.0.0/8", "nonsense"]),
            ["10.0.0.0/8", ""],
            "\"nonsense\" is not a CIDR",
        ),
        (field(&theirs, &["0.0.0.0/0} || 1"]), ["", ""], "is not a CIDR"),
        (annotated(&ours), ["10.0.0.0/8", "fd00::/8"], ""),
        (field(&annotated(&ours), &[]), ["10.0.0.0/8", "fd00::/8"], ""),
        (field(&annotated(&ours), &["11.0.0.0/8", "::/0"]), ["11.0.0.0/8", "::/0"], ""),
        (annotated(&theirs), ["all", "all"], ""),
    ] {
        let cluster = Cluster::new(all![service]);
        let Model { frontends, warnings, .. } = cluster.model("web");
        let text = |it: &ServedFrontend| {
            it.allowed_sources.as_ref().map_or("all".into(), |it| it.iter().join(" "))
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
        (all![web().affinity(86_400)], 1, Warning::AffinityClamped(86_400)),
        (all![web(), slice("web", &["10.0.0.1 zone=a", "10.0.0.2"])], 1, Warning::HintsIncomplete),
        (all![web().external("fd11::1")], 1, Warning::WrongFamily(ip("fd11::1"))),
        (all![many], 33, Warning::More(67)),
    ] {
        let warnings = Cluster::new(objects).model("web").warnings;
        assert_eq!((warnings.len(), warnings.last()), (count, Some(&last)));
    }
}
