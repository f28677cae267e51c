use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};

use super::*;
use crate::cluster::EXCLUDE_LABEL;
use crate::egress::EgressServices;
use crate::failover::api::Liveness;
use crate::pools::api::metallb::{L2Advertisement, Resource};
use crate::settings::Served;
use crate::testing::*;

/// Each request as `name=host`, with why the host changed or why there is none.
fn outcomes(objects: Vec<Value>) -> String {
    let mut cluster = Cluster::with_metallb(all![nodes(3), pool("p", &["192.0.2.0/24"]), objects]);
    cluster.settings.drain_time = Duration::from_secs(600);
    let Cluster { state, settings, .. } = &cluster;
    let egress = EgressServices::new(state, settings);
    let reachability = Default::default();
    let outcomes = elect(Request::all(state, &egress, settings), state, &reachability);
    let describe = |outcome: &outcome::Outcome| {
        let role = if outcome.request.role == Role::EgressHost { " egress" } else { "" };
        let cause = outcome.replaced(state, &reachability).map(|(_, why)| format!(" ({why:?})"));
        format!(
            "{}{role}={}{}",
            outcome.request.name.name,
            outcome.host.unwrap_or("none"),
            cause.unwrap_or_default()
        )
    };
    outcomes.iter().map(describe).sorted().join(", ")
}

fn holder(name: &str, host: u8) -> Object {
    service(name, &format!("10.96.0.{}", name.as_bytes()[0])).assigned(&format!("192.0.2.{host}"))
}

fn on(node: &str, name: &str, host: u8) -> Object {
    holder(name, host).annotate(ANNOUNCER, node)
}

fn cordoned(n: usize) -> Object {
    node(n).set("spec.unschedulable", true)
}

#[test]
fn standbys_are_published_and_the_leader_records_the_one_that_took_over() {
    let led = |order| on("n1", "a", 1).annotate(FAILOVER_ORDER, order);
    let blind_to = |node: &str| Liveness { unreachable: [node.into()].into(), ..ejecting(&[]) };
    let returning = |nodes| Liveness { unreachable: [].into(), ..ejecting(nodes) };
    let reported = Liveness { reported_dead: ["n1".into()].into(), ..ejecting(&[]) };
    let local = all![led("").local(), slice("a", &["10.0.0.1 n1", "10.0.0.4 n4"])];
    for (case, objects, liveness, expected) in [
        ("without a key", all![led("n1,n4")], Liveness::default(), "n1: "),
        ("other zones first", all![led("")], ejecting(&[]), "n1: n1,n2,n3"),
        ("they stay", all![led("n1,n4,n3")], ejecting(&[]), "n1: n1,n4,n3"),
        ("only candidates", local, ejecting(&[]), "n1: n1,n4"),
        ("a tenant's list", all![led("n9,n4,n4")], ejecting(&[]), "n1: n1,n4,n2"),
        ("a dead standby", all![led("n1,n4,n3")], ejecting(&["n4"]), "n1: n1,n3,n2"),
        ("a returning one is last", all![led("n1,n4,n3")], returning(&["n4"]), "n1: n1,n3,n2"),
        ("and better than none", all![led("n1,n4,n3")], returning(&["n2", "n4"]), "n1: n1,n3,n4"),
        ("one that is split off", all![led("n1,n4,n3")], blind_to("n4"), "n1: n1,n3,n2"),
        ("a dead host", all![led("n1,n4,n3")], ejecting(&["n1"]), "n4: n4,n3,n2"),
        ("and its standby", all![led("n1,n4,n3")], ejecting(&["n1", "n4"]), "n3: n3,n2"),
        ("one that only the leader reaches", all![led("n1,n4,n3")], reported, "n4: n4,n3,n2"),
        ("no better is left", all![led("n1,n2")], ejecting(&["n1", "n2", "n3", "n4"]), "n1: "),
    ] {
        let mut cluster = Cluster::new(all![nodes(4), pool("p", &["192.0.2.0/24"]), objects]);
        cluster.set_liveness(liveness);
        let state = &cluster.state;
        let egress = EgressServices::default();
        let elected =
            elect(Request::all(state, &egress, &cluster.settings), state, &Default::default());
        let found =
            format!("{}: {}", elected[0].host.unwrap(), elected[0].failover_order.join(","));
        assert_eq!(found, expected, "{case}");
    }
}

#[test]
fn a_leader_that_reaches_both_sides_of_a_split_moves_an_address_to_its_endpoints() {
    let held = || on("n1", "a", 1);
    let only_n1 = pool("p", &["192.0.2.0/24"])
        .set("spec.nodeSelector.matchLabels", json!({"kubernetes.io/hostname": "n1"}));
    let across = || slice("a", &["10.0.0.4 n4"]);
    let malformed = || malformed_slice("a").set("metadata.name", "other");
    for (case, objects, expected) in [
        ("all are across", all![held(), across()], "n3"),
        ("one is on its side", all![held(), slice("a", &["10.0.0.2 n2", "10.0.0.4 n4"])], "n1"),
        ("one is on a node that reaches both", all![held(), slice("a", &["10.0.0.5 n5"])], "n1"),
        (
            "the only other is on a dead node",
            all![held(), slice("a", &["10.0.0.4 n4", "10.0.0.6 n6"])],
            "n3",
        ),
        ("there is none", all![held()], "n1"),
        ("a slice is malformed", all![held(), across(), malformed()], "n1"),
        ("no node across is a candidate", all![held(), across(), only_n1], "n1"),
        ("a cordon counts for less", all![held(), across(), cordoned(3), cordoned(4)], "n3"),
    ] {
        let mut cluster = Cluster::new(all![nodes(6), pool("p", &["192.0.2.0/24"]), objects]);
        let split = split_between(&["n1", "n2"], &["n3", "n4"]);
        cluster.set_liveness(Liveness { passed_over: ["n6".into()].into(), ..split });
        let Cluster { state, settings, .. } = &cluster;
        let egress = EgressServices::default();
        let reachability = Default::default();
        let elected = elect(Request::all(state, &egress, settings), state, &reachability);
        assert_eq!(elected[0].host, Some(expected), "{case}");
        let why = if expected == "n1" { None } else { Some(("n1", Rejection::SplitOff)) };
        assert_eq!(elected[0].replaced(state, &reachability), why, "{case}");
    }
}

#[test]
fn no_node_announces_a_restricted_address_that_ovnkube_passes_straight_to_its_host() {
    let open = || on("n1", "a", 1).local();
    let restricted = || open().set("spec.loadBalancerSourceRanges", ["198.51.100.0/24"]);
    let on_host = &["172.18.0.1 n1"][..];
    for (case, service, endpoints, expected) in [
        ("no ranges", open(), on_host, Some("n1")),
        ("only on the host", restricted(), on_host, None),
        ("a pod elsewhere", restricted(), &["172.18.0.1 n1", "10.244.2.3 n2"], Some("n2")),
        ("handed over", restricted().handed_over(), on_host, Some("n1")),
        (
            "policy Cluster",
            restricted().set("spec.externalTrafficPolicy", "Cluster"),
            on_host,
            Some("n1"),
        ),
    ] {
        let mut cluster = Cluster::new(all![
            nodes(3),
            pool("p", &["192.0.2.0/24"]),
            service,
            slice("a", endpoints)
        ]);
        cluster.settings.services = Served::Labelled;
        let egress = EgressServices::default();
        let requests = Request::all(&cluster.state, &egress, &cluster.settings);
        assert_eq!(
            elect(requests, &cluster.state, &Default::default())[0].host,
            expected,
            "{case}"
        );
    }
}

#[test]
fn hosts_are_balanced_and_stay_while_they_can() {
    let only_n3 = pool("p", &["192.0.2.0/24"])
        .set("spec.nodeSelector.matchLabels", serde_json::json!({ZONE_LABEL: "c"}));
    for (objects, expected) in [
        (all![holder("a", 1), holder("b", 2), on("n1", "c", 3)], "a=n2, b=n3, c=n1"),
        (all![on("n3", "a", 1), on("n3", "b", 2)], "a=n3, b=n3"),
        (all![on("n1", "a", 1), node(1).ready(false)], "a=n2 (NotReady)"),
        (all![on("n2", "a", 1).handed_over(), cordoned(1), cordoned(2), cordoned(3)], "a=n2"),
        (all![on("n9", "a", 1)], "a=n1 (Gone)"),
        (all![on("n1", "a", 1), node(1).label(EXCLUDE_LABEL, "")], "a=n2 (Excluded)"),
        (all![on("n1", "a", 1), without_network(1)], "a=n2 (NetworkUnavailable)"),
        (all![on("n1", "a", 1), only_n3], "a=n3 (NotSelected)"),
        (all![on("n2", "a", 1), node(2).annotate("k8s.ovn.org/node-subnets", "{")], "a=n2"),
        (all![on("n1", "a", 1).local(), slice("a", &["10.244.2.3 n2"])], "a=n2 (NoEndpoint)"),
        (
            all![on("n1", "a", 1).local(), slice("a", &["10.244.1.3 n1"]).set("ports", ())],
            "a=none (NoEndpoint)",
        ),
    ] {
        assert_eq!(outcomes(objects), expected);
    }
}

#[test]
fn a_plain_cordon_moves_only_what_keeps_its_connections() {
    let drained = || cordoned(1).label("ovn-nb-agent/drained", "");
    let foreign = || on("n1", "a", 1).label(PROXY_LABEL, "other");
    let ours = |name| on("n1", name, 1).handed_over();
    let with_sctp = ours("a").set("spec.ports", json!([{"port": 80, "protocol": "SCTP"}]));
    let egress = || {
        let service = ours("a").egress(&[]).annotate(EGRESS_HOST, "n1");
        all![service, pod("p", 2, 3), slice("a", &["10.244.2.3 n2"])]
    };
    for (case, objects, expected) in [
        ("TCP", all![ours("a"), cordoned(1)], "a=n2 (Cordoned)"),
        ("SCTP", all![with_sctp, cordoned(1)], "a=n1"),
        ("another proxy's", all![foreign(), cordoned(1)], "a=n1"),
        ("its sharer", all![foreign(), ours("b"), cordoned(1)], "a=n1, b=n1"),
        ("another proxy's, drained", all![foreign(), drained()], "a=n2 (Drained)"),
        ("egress", all![egress(), cordoned(1)], "a egress=n1, a=n1"),
        ("egress, drained", all![egress(), drained()], "a egress=n2 (Drained), a=n2 (Drained)"),
        (
            "drained, and the others cordoned",
            all![on("n1", "a", 1), drained(), cordoned(2), cordoned(3)],
            "a=n2 (Drained)",
        ),
    ] {
        assert_eq!(outcomes(objects), expected, "{case}");
    }
}

/// By the SHA-256 of `NODE#198.51.100.1`, the nodes rank n2, n3, n1.
#[test]
fn an_address_of_metallbs_is_announced_as_its_advertisements_say() {
    let web = web().adopted("198.51.100.1");
    let served = slice("web", &["10.244.2.3 n2"]);
    let on = |object: Object, key: &str, value: &str| {
        object.set("spec.nodeSelectors", json!([{"matchLabels": {key: value}}]))
    };
    let l2 = l2_advertisement("a");
    let bgp = bgp_advertisement("a");
    let by_pool_label =
        l2.clone().set("spec.ipAddressPoolSelectors", json!([{"matchLabels": {"a": "b"}}]));
    let hosted = all![web.clone().egress(&[]), pod("p", 2, 3), served];
    let host_label = "egress-service.k8s.ovn.org/default-web";
    let pool = address_pool("p", &["198.51.100.0/24"]);
    for (case, objects, expected) in [
        ("by the hash", all![web, served, l2], "web=n2"),
        ("the next by it", all![web, served, l2, node(2).label(EXCLUDE_LABEL, "")], "web=n3"),
        ("it stays", all![web.clone().annotate(ANNOUNCER, "n1"), served, l2], "web=n1"),
        ("Local", all![web.clone().local(), served, l2], "web=n2"),
        ("no advertisement", all![web, served, bgp], ""),
        ("no endpoint", all![web, slice("web", &["10.244.2.3 n2 unready"]), l2], ""),
        (
            "another pool's",
            all![web, served, l2.clone().set("spec.ipAddressPools", json!(["q"]))],
            "",
        ),
        ("a pool that is not selected", all![web, served, by_pool_label], ""),
        ("one that is", all![web, served, by_pool_label, pool.clone().label("a", "b")], "web=n2"),
        ("an edited pool", all![web, served, l2, address_pool("p", &["203.0.113.0/24"])], "web=n2"),
        ("its nodes", all![web, served, on(l2.clone(), ZONE_LABEL, "b")], "web=n2"),
        (
            "by the egress host's label",
            all![hosted, on(l2, host_label, "")],
            "web egress=n2, web=n2",
        ),
        (
            "a host that can advertise",
            all![hosted, on(bgp.clone(), ZONE_LABEL, "c")],
            "web egress=n3",
        ),
        (
            "and has a peer",
            all![hosted, bgp, on(bgp_peer("r", "192.0.2.1"), ZONE_LABEL, "b")],
            "web egress=n2",
        ),
    ] {
        assert_eq!(outcomes(all![pool, objects]), expected, "{case}");
    }
}

#[test]
fn all_that_share_an_address_have_one_node() {
    let frozen = all![on("n1", "a", 1), on("n1", "b", 1).local(), malformed_slice("b")];
    let pod_on_n2 = all![pod("p", 2, 3), slice("a", &["10.244.2.3 n2 unready"])];
    for (case, objects, expected) in [
        ("sharers", all![on("n2", "a", 1), on("n3", "b", 1)], "a=n2, b=n2 (Sharing)"),
        (
            "a Local sharer",
            all![on("n1", "a", 1), holder("b", 1).local(), slice("b", &["10.244.3.3 n3"])],
            "a=n3 (Sharing), b=n3",
        ),
        ("one with no endpoint", all![on("n1", "a", 1), holder("b", 1).local()], "a=n1, b=none"),
        (
            "a frozen one, drained",
            all![frozen, cordoned(1).label("ovn-nb-agent/drained", "")],
            "a=n1, b=n1",
        ),
        (
            "a frozen one, dead",
            all![frozen, node(1).ready(false)],
            "a=n2 (NotReady), b=n2 (NotReady)",
        ),
        (
            "an egress selector",
            all![holder("a", 1).egress(&["n3"]), holder("b", 1), pod_on_n2],
            "a egress=n3, a=n3, b=n3",
        ),
        (
            "one that no node meets",
            all![holder("a", 1).egress(&["n9"]), pod_on_n2],
            "a egress=none, a=n1",
        ),
        (
            "Local egress with no ready pod",
            all![holder("a", 1).local().egress(&[]), pod_on_n2],
            "a egress=n2, a=n2",
        ),
    ] {
        assert_eq!(outcomes(objects), expected, "{case}");
    }
}

#[test]
fn sharers_whose_annotations_disagree_still_have_one_announcer() {
    let foreign = web().external("192.0.2.1").annotate(ANNOUNCER, "n3").created(2000);
    let state = state(all![
        holder("a", 1).created(2019),
        on("n2", "c", 1).created(2020),
        on("n1", "b", 1),
        foreign
    ]);
    assert_eq!(announcers_of(ip("192.0.2.1"), &state).map(|(nodes, _)| nodes[0]), Some("n2"));
}

#[test]
fn the_host_of_a_local_egress_service_has_a_ready_pod_if_any_node_has() {
    let mail =
        holder("a", 1).local().egress(&[]).annotate(EGRESS_HOST, "n1").annotate(ANNOUNCER, "n1");
    let pods = all![
        pod("p", 1, 3),
        pod("q", 2, 3),
        slice("a", &["10.244.1.3 n1 unready", "10.244.2.3 n2"])
    ];
    assert_eq!(outcomes(all![mail, pods]), "a egress=n2 (NoEndpoint), a=n2 (NoEndpoint)");
}

#[test]
fn only_the_nodes_of_metallbs_speakers_announce_even_once_those_have_gone() {
    let pool = address_pool("p", &["198.51.100.0/24"]);
    let objects = all![
        web().adopted("198.51.100.1"),
        slice("web", &["10.244.2.3 n2"]),
        l2_advertisement("a")
    ];
    let speaker = metallb_pod("speaker").set("spec.nodeName", "n1");
    let recorded =
        pool.clone().annotate("ovn-nb-agent/speaker-nodes", r#"{"except": ["n2", "n3"]}"#);
    for (others, expected) in
        [(all![pool], "web=n2"), (all![pool, speaker], "web=n1"), (all![recorded], "web=n1")]
    {
        assert_eq!(outcomes(all![objects, others]), expected);
    }
}

#[test]
fn foreign_service_is_announced_though_the_agent_would_leave_out_its_only_endpoint() {
    let web = service("red/web", "10.96.0.10").adopted("198.51.100.1");
    let objects =
        all![nodes(1), tenant("red", "layer3", 7), web, mirror("red/web", &["172.18.0.1 n1"])];
    let mut cluster = Cluster::with_metallb(all![
        objects,
        address_pool("p", &["198.51.100.0/24"]),
        l2_advertisement("a")
    ]);
    for (services, announcers) in [(Served::Labelled, 1), (Served::All, 0)] {
        cluster.settings.services = services;
        let state = &cluster.state;
        let egress = EgressServices::default();
        let elected =
            elect(Request::all(state, &egress, &cluster.settings), state, &Default::default());
        assert_eq!(elected.iter().filter_map(|outcome| outcome.host).count(), announcers);
    }
}

#[test]
fn two_egress_services_whose_names_run_together_have_one_label_each_everywhere() {
    let mail = |name, host: u8, year| {
        service(name, &format!("10.96.0.{host}"))
            .adopted(&format!("198.51.100.{host}"))
            .egress(&[])
            .created(year)
    };
    let Cluster { state, settings, .. } =
        &Cluster::with_metallb(all![mail("a-b/c", 1, 2020), mail("a/b-c", 2, 2021)]);
    let [older, younger] = ["a-b/c", "a/b-c"].map(name).map(|name| {
        let label = crate::egress::host_label(&name, state, settings).unwrap();
        let advertised =
            Advertised::find(&name, state.services.get(&name).unwrap(), state, settings).unwrap();
        assert_eq!(advertised.host_label.as_ref(), Some(&label));
        label
    });
    assert_eq!(older, "egress-service.k8s.ovn.org/a-b-c");
    assert!(younger.starts_with(&format!("{older}.")), "{younger}");
}

#[test]
fn an_announcer_stays_while_the_api_server_lacks_the_advertisements_kind() {
    let web = web().adopted("198.51.100.1").annotate(ANNOUNCER, "n3");
    let pool = address_pool("p", &["198.51.100.0/24"]);
    let mut cluster =
        Cluster::with_metallb(all![nodes(3), pool, web, slice("web", &["10.244.2.3 n2"])]);
    let announcer = |Cluster { state, settings, .. }: &Cluster| {
        let egress = EgressServices::default();
        let elected = elect(Request::all(state, &egress, settings), state, &Default::default());
        elected.first().and_then(|outcome| outcome.host.map(String::from))
    };
    assert_eq!(announcer(&cluster), None);
    cluster.lose_kind::<Resource<L2Advertisement>>();
    assert_eq!(announcer(&cluster).as_deref(), Some("n3"));
}
