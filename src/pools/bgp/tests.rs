use itertools::{Itertools, chain};
use serde_json::{Value, json};

use super::*;
use crate::cluster::EXCLUDE_LABEL;
use crate::egress::EgressServices;
use crate::failover::election::{Request, elect};
use crate::pools::api::metallb::frr::FrrConfiguration;
use crate::pools::resource_warnings;
use crate::testing::*;
use crate::util::Name;

fn holder() -> Object {
    service("web", "10.96.0.10 fd96::10").adopted("198.51.100.1 2001:db8:f::1")
}

fn router() -> Object {
    bgp_peer("r", "192.0.2.1").created(2020)
}

fn copy_of_secret() -> Object {
    let copy = namespaced("v1", "Secret", "frr-k8s-system/ovn-nb-agent-s");
    copy.label("app.kubernetes.io/managed-by", "ovn-nb-agent").set("data.password", "czNjcmV0Cg==")
}

fn cluster(objects: Vec<Value>) -> Cluster {
    let pool = address_pool("p", &["198.51.100.0/24", "2001:db8:f::/120"]);
    let served = slice("web", &["10.244.2.3 n2"]);
    Cluster::with_metallb(all![
        nodes(3),
        pool,
        holder(),
        served,
        bgp_advertisement("a"),
        router(),
        objects
    ])
}

/// Gives the configurations and the warnings. An egress service is on n3, and n1 is its first standby.
fn decide(Cluster { state, settings, .. }: &Cluster) -> (Vec<(Name, FrrConfiguration)>, String) {
    let egress = EgressServices::new(state, settings);
    let mut bgp =
        Bgp::new(state, settings, &egress, &Default::default(), |_| vec!["n3", "n1", "n2"])
            .unwrap();
    let configurations = configurations(&mut bgp).into_iter().collect();
    (configurations, chain(resource_warnings(state), bgp.warnings).unique().join("\n"))
}

/// Describes each node with the prefixes of each of its neighbours.
fn summary(configurations: &[(Name, FrrConfiguration)]) -> String {
    let node = |(name, configuration): &(Name, FrrConfiguration)| {
        let neighbors = configuration.bgp.routers.iter().flat_map(|router| &router.neighbors);
        let prefixes = neighbors.map(|neighbor| {
            format!("[{}]", neighbor.to_advertise.allowed.prefixes.iter().join(" "))
        });
        let standby = configuration.raw.iter().map(|_| " standby".to_owned());
        format!("{}{}", &name.name[13..], prefixes.chain(standby).join(""))
    };
    configurations.iter().map(node).join(" ").replace("198.51.100", "").replace("2001:db8:f", "")
}

#[test]
fn an_aggregate_covers_only_its_pools_addresses() {
    let aggregating = bgp_advertisement("a").set("spec.aggregationLength", 24);
    for (range, is_advertised) in [
        ("198.51.100.0/23", true),
        ("198.51.99.128-198.51.100.127", false),
        ("203.0.113.0/24", false),
    ] {
        let (configurations, _) = decide(&cluster(all![aggregating, address_pool("p", &[range])]));
        assert_eq!(summary(&configurations).contains("/24"), is_advertised, "{range}");
    }
}

#[test]
fn only_the_side_of_a_split_that_has_the_endpoint_advertises() {
    let mut cluster = cluster(Vec::new());
    cluster.set_liveness(split_between(&["n1"], &["n2", "n3"]));
    assert_eq!(summary(&decide(&cluster).0), "n1[] n2[.1/32] n3[.1/32]");
}

#[test]
fn a_malformed_node_keeps_its_configuration_and_a_deleted_one_does_not() {
    let mut cluster = cluster(Vec::new());
    let written = decide(&cluster)
        .0
        .iter()
        .map(|(name, configuration)| FrrConfiguration::object(configuration, name))
        .collect();
    cluster.put(written);
    cluster.change([(node(1).addresses(&["x"]).0, true), (node(2).0, false)]);
    let Cluster { state, settings, .. } = &cluster;
    let egress = EgressServices::new(state, settings);
    let mut bgp = Bgp::new(state, settings, &egress, &Default::default(), |_| Vec::new()).unwrap();
    let desired = configurations(&mut bgp);
    assert_eq!(obsolete(&bgp, &desired).iter().map(|name| &name.name).join(" "), "ovn-nb-agent-n2");
}

#[test]
fn each_candidate_advertises() {
    let in_zone = |object: Object| {
        object.set("spec.nodeSelectors", json!([{"matchLabels": {ZONE_LABEL: "a"}}]))
    };
    let ad = bgp_advertisement("a");
    let second = bgp_peer("s", "2001:db8::1");
    let unfit = all![node(1).label(EXCLUDE_LABEL, ""), without_network(2), node(3).ready(false)];
    let sharer = all![
        service("b", "10.96.0.11").adopted("198.51.100.1").port(81),
        slice("b", &["10.244.1.3 n1"])
    ];
    let earlier = decide(&cluster(all![holder().local()]))
        .0
        .into_iter()
        .map(|(name, configuration)| configuration.object(&name));
    for (case, objects, expected) in [
        ("Cluster", all![], "n1[.1/32] n2[.1/32] n3[.1/32]"),
        ("Local", all![holder().local()], "n1[] n2[.1/32] n3[]"),
        (
            "frozen",
            all![earlier.clone().collect_vec(), malformed_slice("web")],
            "n1[] n2[.1/32] n3[]",
        ),
        ("no endpoint", all![slice("web", &["10.244.2.3 n2 unready"])], "n1[] n2[] n3[]"),
        ("not adopted", all![holder().set("status.conditions", ())], "n1[] n2[] n3[]"),
        ("unfit nodes", unfit, "n1[] n2[] n3[.1/32]"),
        ("the advertisement's nodes", all![in_zone(ad.clone())], "n1[.1/32] n2[] n3[]"),
        ("the peer's nodes", all![in_zone(router())], "n1[.1/32]"),
        (
            "a session for each family",
            all![in_zone(router()), in_zone(second.clone())],
            "n1[.1/32][::1/128]",
        ),
        (
            "one for both",
            all![in_zone(router()).set("spec.dualStackAddressFamily", true)],
            "n1[.1/32 ::1/128]",
        ),
        (
            "only some peers",
            all![in_zone(router()), in_zone(second), ad.clone().set("spec.peers", ["s"])],
            "n1[][::1/128]",
        ),
        (
            "an aggregate",
            all![in_zone(router()), ad.clone().set("spec.aggregationLength", 24)],
            "n1[.0/24]",
        ),
        (
            "other Services",
            all![
                in_zone(router()),
                ad.set("spec.serviceSelectors", json!([{"matchLabels": {"a": "b"}}]))
            ],
            "n1[]",
        ),
        (
            "egress, for its sharers too",
            all![holder().egress(&[]), sharer],
            "n1[] standby n2[] n3[.1/32]",
        ),
    ] {
        let (configurations, warnings) = decide(&cluster(objects));
        assert_eq!((&*summary(&configurations), &*warnings), (expected, ""), "{case}");
    }
}

#[test]
fn a_bad_resource_gets_a_warning_and_disturbs_no_other() {
    let peer =
        |field: &str, value: Value| bgp_peer("z", "192.0.2.2").set(&format!("spec.{field}"), value);
    let ad =
        |field: &str, value: Value| bgp_advertisement("z").set(&format!("spec.{field}"), value);
    for (object, expected) in [
        (
            peer("myASN", json!(1)),
            "BGPPeer metallb-system/z: it has no session on the nodes of the older peer metallb-system/r, which has another myASN",
        ),
        (peer("peerAddress", json!("192.0.2.1")), "which is the same neighbour"),
        (
            peer("peerAddress", json!("x")),
            "spec.peerAddress: invalid IP address syntax; it is left out",
        ),
        (peer("interface", json!("eth0")), "give either this or interface"),
        (peer("dynamicASN", json!("external")), "give either this or dynamicASN"),
        (
            peer("vrf", json!("red\n no router bgp")),
            r#"spec.vrf: "red\n no router bgp" has more than"#,
        ),
        (peer("holdTime", json!("2s")), "spec.holdTime: give 0, or"),
        (peer("password", json!("s3cret\nexit")), "spec.password: a password is"),
        (peer("password", json!(["s3cret"])), "spec.password: a password is"),
        (
            peer("passwordSecret", json!({"name": "s"})),
            "there is no basic-auth Secret metallb-system/s",
        ),
        (router().set("spec.peerASN", "x"), "its last good spec stays in force"),
        (
            router().set("spec.future", 7),
            "BGPPeer metallb-system/r: the agent does not follow spec.future",
        ),
        (
            peer("localASN", json!(7)).set("spec.peerASN", 64512),
            "spec.localASN: the peer is in this AS",
        ),
        (router().set("spec.bfdProfile", "b"), "it runs without BFD"),
        (ad("aggregationLength", json!(16)), "it leaves out 198.51.100.0-198.51.100.255 of pool p"),
        (ad("aggregationLength", json!(33)), "33 is not between 1 and 32"),
        (
            ad("communities", json!(["no-export"])),
            "it advertises nothing, because \"no-export\" is no community",
        ),
        (ad("peers", json!(vec!["r"; 1001])), "1001 entries pass the limit"),
        (metallb("BFDProfile", "z").set("spec.detectMultiplier", 1), "1 is not between 2 and 255"),
        (
            metallb("Community", "z")
                .set("spec.communities", json!([{"name": "a", "value": "70000:1"}])),
            "is no community",
        ),
    ] {
        let (configurations, warnings) = decide(&cluster(all![object]));
        assert!(
            warnings.contains(expected) && !warnings.contains("s3cret"),
            "{expected}: {warnings}"
        );
        assert_eq!(summary(&configurations), "n1[.1/32] n2[.1/32] n3[.1/32]", "{expected}");
    }
}

/// The real frr-k8s takes this form in `make test-metallb`.
#[test]
fn every_field_reaches_frr_k8s() {
    let peer = metallb("BGPPeer", "r").set("spec", json!({
        "myASN": 64512, "peerASN": 64512, "peerAddress": "192.0.2.1", "peerPort": 1179, "vrf": "red",
        "sourceAddress": "192.0.2.11", "routerID": "10.0.0.1", "holdTime": "1m30s", "connectTime": "5s",
        "passwordSecret": {"name": "s"}, "bfdProfile": "fast", "dualStackAddressFamily": true,
    }));
    let other =
        all![service("b", "10.96.0.11").adopted("198.51.100.2"), slice("b", &["10.244.1.3 n1"])];
    let mut cluster = cluster(all![
        peer,
        namespaced("v1", "Secret", "metallb-system/s").set("data.password", "czNjcmV0Cg=="),
        copy_of_secret(),
        metallb("BFDProfile", "fast").set("spec.receiveInterval", 100),
        metallb("Community", "c")
            .set("spec.communities", json!([{"name": "no-export", "value": "65535:65281"}])),
        bgp_advertisement("a")
            .set("spec", json!({"localPref": 50, "communities": ["no-export", "large:1:2:3"]})),
        holder().egress(&[]),
        other
    ]);
    let (configurations, warnings) = decide(&cluster);
    let (name, standby) = &configurations[0];
    assert!(warnings.is_empty() && !format!("{standby:?}").contains("s3cret"));
    let raw = &standby.raw.as_ref().unwrap().raw_config;
    insta::assert_snapshot!(format!(
        "{:#}\n{raw}",
        FrrConfiguration { raw: None, ..standby.clone() }.object(name)
    ));

    cluster.settings.metallb.as_mut().unwrap().frr_k8s_namespace = "metallb-system".into();
    let neighbor = json!(decide(&cluster).0[0].1.bgp.routers[0].neighbors[0]);
    assert_eq!(
        (&neighbor["password"], &neighbor["passwordSecret"]["name"]),
        (&Value::Null, &json!("s"))
    );
}

#[test]
fn a_local_asn_is_one_line_for_frr_unless_it_is_the_routers_own() {
    let raw = |local_asn: u32| {
        let peer = router().set("spec.localASN", local_asn).set("spec.vrf", "red");
        let (configurations, _) = decide(&cluster(all![peer]));
        configurations[0].1.raw.clone().map(|raw| raw.raw_config)
    };
    let lines =
        "router bgp 64512 vrf red\n neighbor 192.0.2.1 local-as 7 no-prepend replace-as\nexit\n";
    assert_eq!((raw(7).as_deref(), raw(64512)), (Some(lines), None));
}

#[test]
fn an_aggregate_at_the_edge_of_a_range_is_advertised_as_metallb_does() {
    let pool = address_pool("p", &["198.51.100.2-198.51.100.254"]);
    let aggregating = bgp_advertisement("a").set("spec.aggregationLength", 26);
    let (configurations, warnings) =
        decide(&cluster(all![pool, aggregating, web().adopted("198.51.100.2")]));
    assert_eq!((&*summary(&configurations), &*warnings), ("n1[.0/26] n2[.0/26] n3[.0/26]", ""));
}

#[test]
fn only_a_node_with_a_speaker_that_serves_every_holder_advertises() {
    let sharer = service("b", "10.96.0.11").adopted("198.51.100.1").port(81).local();
    let speaker = metallb_pod("speaker").set("spec.nodeName", "n3");
    for (objects, expected) in [
        (
            all![sharer, slice("b", &["10.244.1.3 n1", "10.244.3.3 n3 unready"])],
            "n1[.1/32] n2[] n3[]",
        ),
        (all![speaker], "n1[] n2[] n3[.1/32]"),
    ] {
        assert_eq!(summary(&decide(&cluster(objects)).0), expected);
    }
}

#[test]
fn the_routes_of_a_deleted_pool_stay_as_they_are_and_reach_no_other_peer() {
    let by_label = |name, label: &str, peer: &str, community: &str| {
        (bgp_advertisement(name).set("spec.peers", [peer]).set("spec.communities", [community]))
            .set("spec.ipAddressPoolSelectors", json!([{"matchLabels": {"reach": label}}]))
    };
    let pool = address_pool("p", &["198.51.100.0/24"]).label("reach", "private");
    let mut cluster = cluster(all![
        pool,
        bgp_peer("isp", "192.0.2.2"),
        by_label("a", "private", "r", "1:1"),
        by_label("b", "public", "isp", "2:2"),
        by_label("c", "public", "r", "3:3")
    ]);
    let before = decide(&cluster).0;
    assert_eq!(summary(&before), "n1[][.1/32] n2[][.1/32] n3[][.1/32]");
    cluster.put(before.iter().map(|(name, configuration)| configuration.object(name)).collect());
    cluster.change([(pool.0, false)]);
    assert_eq!(decide(&cluster).0, before);
}

/// Decides, and records the configurations as the API server would.
fn configure(cluster: &mut Cluster) -> String {
    let (configurations, _) = decide(cluster);
    cluster.put(
        configurations.iter().map(|(name, configuration)| configuration.object(name)).collect(),
    );
    summary(&configurations)
}

#[test]
fn the_route_of_a_deleted_pool_outlasts_the_endpoints_and_follows_a_local_pod() {
    let pool = address_pool("p", &["198.51.100.0/24"]);
    let aggregate = bgp_advertisement("a").set("spec.aggregationLength", 24);
    let mut cluster = cluster(all![pool, aggregate, web().adopted("198.51.100.1").local()]);
    assert_eq!(configure(&mut cluster), "n1[] n2[.0/24] n3[]");
    cluster.change([(pool.0, false)]);
    for (endpoint, expected) in [
        ("10.244.2.3 n2 unready", "n1[] n2[.0/24] n3[]"),
        ("10.244.3.3 n3", "n1[] n2[.0/24] n3[.0/24]"),
        ("10.244.3.3 n3", "n1[] n2[] n3[.0/24]"),
    ] {
        cluster.put(all![slice("web", &[endpoint])]);
        assert_eq!(configure(&mut cluster), expected, "{endpoint}");
    }
}

#[test]
fn a_missing_copy_of_a_secret_holds_up_only_its_own_new_session() {
    let with_secret = |peer: Object| peer.set("spec.passwordSecret.name", "s");
    let secret =
        namespaced("v1", "Secret", "metallb-system/s").set("data.password", "czNjcmV0Cg==");
    let mut cluster = cluster(all![secret, with_secret(bgp_peer("x", "192.0.2.2"))]);
    assert_eq!(configure(&mut cluster), "n1[.1/32] n2[.1/32] n3[.1/32]");

    let secret_of_first = |cluster: &Cluster| {
        let (configurations, _) = decide(cluster);
        json!(configurations[0].1.bgp.routers[0].neighbors[0])["passwordSecret"]["name"].clone()
    };
    cluster.put(all![with_secret(router())]);
    assert_eq!(configure(&mut cluster), "n1[.1/32] n2[.1/32] n3[.1/32]");
    assert_eq!(secret_of_first(&cluster), Value::Null);
    cluster.put(all![copy_of_secret()]);
    assert_eq!(configure(&mut cluster), "n1[.1/32][.1/32] n2[.1/32][.1/32] n3[.1/32][.1/32]");
    assert_eq!(secret_of_first(&cluster), "ovn-nb-agent-s");
}

#[test]
fn a_local_egress_service_is_advertised_from_its_ready_pod_and_not_from_its_former_host() {
    let mail = holder().local().egress(&[]).annotate(EGRESS_HOST, "n1");
    let endpoints = slice("web", &["10.244.1.3 n1 unready", "10.244.2.3 n2", "10.244.3.3 n3"]);
    let mut cluster =
        cluster(all![mail, endpoints, pod("p", 1, 3), pod("q", 2, 3), pod("r", 3, 3)]);
    // Only nodes that watch each other have standbys, and the first standby is prepared to advertise.
    cluster.set_liveness(ejecting(&[]));
    let Cluster { state, settings, .. } = &cluster;
    let egress = EgressServices::new(state, settings);
    let reachability = Default::default();
    let elected = elect(Request::all(state, &egress, settings), state, &reachability);
    let succession = |_: &Name| elected[0].failover_order.clone();
    let mut bgp = Bgp::new(state, settings, &egress, &reachability, succession).unwrap();
    let advertised = summary(&Vec::from_iter(configurations(&mut bgp)));
    assert_eq!(advertised, "n1[] n2[.1/32] n3[] standby");
}
