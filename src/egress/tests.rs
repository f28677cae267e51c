use itertools::Itertools;
use serde_json::Value;

use super::*;
use crate::testing::*;

/// An egress service that n2 hosts, with a pod on n1.
fn mail() -> Object {
    service("mail", "10.96.0.11")
        .ingress("192.0.2.1")
        .egress(&[])
        .annotate(EGRESS_HOST, "n2")
        .created(2022)
}

fn cluster(objects: Vec<Value>) -> Cluster {
    Cluster::with_egress(all![
        nodes(2),
        mail(),
        pod("p", 1, 3),
        slice("mail", &["10.244.1.3 unready"]),
        objects
    ])
}

fn with_model<R>(cluster: &Cluster, look: impl FnOnce(&Model) -> R) -> Result<R, String> {
    match EgressServices::new(&cluster.state, &cluster.settings)
        .resolve(&name("mail"), &cluster.state)
    {
        Resolved::Absent => Err("absent".into()),
        Resolved::Frozen(why) => Err(format!("frozen: {why}")),
        Resolved::Served(model) => Ok(look(model)),
    }
}

#[test]
fn only_what_a_tenant_really_has_is_rerouted() {
    let other = |year| all![mail().named("other").created(year), slice("other", &["10.244.1.3"])];
    let no_host = || mail().annotate(EGRESS_HOST, "n9");
    let last_good = || mail().annotate(EGRESS, "{").annotate("ovn-nb-agent/egress-last-good", "{}");
    let rerouted = "[10.244.1.3] to Some(10.244.2.2)";
    let selecting = mail().set("spec.selector.app", "mail");
    let starting = (pod("new", 1, 9).label("app", "mail").set("status", ()))
        .annotate("k8s.ovn.org/pod-networks", r#"{"default":{"ip_addresses":["10.244.1.9/24"]}}"#);
    let exceptions = vec!["10.0.0.0/8"; 5001].join(",");
    for (case, objects, expected) in [
        ("an unready pod", all![], rerouted),
        (
            "another namespace's pod",
            all![pod("x/victim", 2, 5), slice("mail", &["10.244.1.3", "10.244.2.5"])],
            rerouted,
        ),
        ("a pod that a younger one has too", other(2023), rerouted),
        ("a pod that an older one has too", other(2021), ""),
        ("a host-network pod", all![pod("p", 1, 3).set("spec.hostNetwork", true)], ""),
        ("a Proxy address", all![mail().set("status.loadBalancer.ingress.0.ipMode", "Proxy")], ""),
        ("no host", all![no_host()], ""),
        (
            "failing closed",
            all![no_host().annotate("ovn-nb-agent/egress-fail-closed", "true")],
            "[10.244.1.3] to None[fd00:1::3] to None",
        ),
        (
            "failing closed in the family that it lacks",
            all![mail().annotate("ovn-nb-agent/egress-fail-closed", "true")],
            "[10.244.1.3] to Some(10.244.2.2)[fd00:1::3] to None",
        ),
        ("a pod that has yet to run", all![selecting, starting], "[10.244.1.3, 10.244.1.9] to"),
        (
            "one that claims another's address",
            all![selecting, starting, pod("x/victim", 1, 9)],
            rerouted,
        ),
        ("no LoadBalancer", all![mail().set("spec.type", "NodePort")], "absent"),
        ("a bad request after a good one", all![last_good()], rerouted),
        (
            "a bad first request",
            all![mail().annotate(EGRESS, "{")],
            "frozen: annotation k8s.ovn.org/egress-service",
        ),
        (
            "too many exceptions",
            all![mail().annotate("ovn-nb-agent/egress-except", &exceptions)],
            "frozen: annotation ovn-nb-agent/egress-except: 5001",
        ),
        (
            "past a load balancer's limit",
            all![mail().set("spec.externalIPs", vec!["192.0.2.2"; 50_000])],
            rerouted,
        ),
        ("a malformed slice", all![malformed_slice("mail")], "frozen: its EndpointSlice"),
        ("a malformed Service", all![mail().port(0)], "frozen: it is malformed"),
    ] {
        let cluster = cluster(objects);
        let topology = Rendered::new(&cluster).derived.topology;
        let describe = |reroute: Reroute| format!("{:?} to {:?}", reroute.pods, reroute.next_hop);
        let found = with_model(&cluster, |model| {
            reroutes(model, &cluster.state, &topology).unwrap().into_iter().map(describe).join("")
        });
        let (Ok(found) | Err(found)) = found;
        assert!(
            found.starts_with(expected) && found.is_empty() == expected.is_empty(),
            "{case}: {found}"
        );
    }
}

#[test]
fn replies_are_those_of_its_own_ports_and_of_local_services_that_share_a_pod() {
    let admin = || service("admin", "10.96.0.12").node_port(30090);
    let on_9090 = |address: &str| slice("admin", &[address]).set("ports.0.port", 9090);
    for (objects, expected) in [
        (all![admin(), on_9090("10.244.1.3")], "8080"),
        (all![admin().local(), on_9090("10.244.1.3")], "8080 9090"),
        (all![admin().local(), on_9090("10.244.2.3")], "8080"),
    ] {
        let ports = with_model(&cluster(objects), |model| {
            model.reply_ports.iter().map(|(_, port)| port).join(" ")
        });
        assert_eq!(ports.unwrap(), expected);
    }
}

#[test]
fn a_host_translates_the_pods_unless_their_network_decides() {
    let resource = |source: &str, host: &str| {
        let resource =
            namespaced("k8s.ovn.org/v1", "EgressService", "mail").set("status.host", host);
        all![resource.set("spec.sourceIPBy", source).set("spec.network", "blue")]
    };
    let snat = Some(HostedPod::Snat { source: ip("192.0.2.1"), except: None });
    for (objects, node, pod, tables) in [
        (all![], "n2", snat.clone(), 0),
        (all![], "n1", None, 0),
        (
            all![mail().annotate("ovn-nb-agent/egress-fail-closed", "true")],
            "n1",
            Some(HostedPod::Blocked { except: None }),
            0,
        ),
        (resource("LoadBalancerIP", "n1"), "n1", snat, 2),
        (resource("Network", "ALL"), "n1", Some(HostedPod::Untranslated), 2),
        (resource("Network", "ALL"), "n2", None, 1),
    ] {
        let mut hosted = with_model(&cluster(objects), |model| Hosted::on(node, model)).unwrap();
        assert_eq!(
            (hosted.pods.pop().map(|(_, pod)| pod), hosted.tables.len()),
            (pod, tables),
            "{node}"
        );
    }
}

#[test]
fn a_change_resolves_only_the_egress_services_that_it_concerns() {
    let other = |n: u8| {
        all![
            mail().named(&format!("s{n}")),
            pod(&format!("p{n}"), 2, n),
            slice(&format!("s{n}"), &[format!("10.244.2.{n}")])
        ]
    };
    let mut cluster = cluster((10..50).flat_map(other).collect());
    let mut all = EgressServices::new(&cluster.state, &cluster.settings);
    for (change, expected) in [
        (all![mail().annotate(EGRESS_HOST, "n1")], vec![name("mail")]),
        (all![pod("p20", 1, 9)], vec![name("s20")]),
        (all![slice("mail", &["10.244.2.30"])], vec![name("mail"), name("s30")]),
    ] {
        let changed = cluster.put(change);
        assert_eq!(all.update(&changed, &cluster.state, &cluster.settings), expected);
    }
}

#[test]
fn only_a_service_that_asked_by_the_resource_waits_while_that_kind_is_missing() {
    for (last_good, waits) in [("{}", false), (r#"{"byResource": true}"#, true)] {
        let mail = service("mail", "10.96.0.10").ingress("192.0.2.1");
        let mut cluster =
            Cluster::with_egress(all![mail.annotate("ovn-nb-agent/egress-last-good", last_good)]);
        cluster.lose_kind::<crate::egress::api::EgressService>();
        let all = EgressServices::new(&cluster.state, &cluster.settings);
        assert_eq!(all.request(&name("mail")).is_some(), waits, "{last_good}");
    }
}
