use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use fastrand::Rng;
use itertools::{Itertools, iproduct};
use serde_json::Value;

use super::egress_hosts::EgressHosts;
use super::nft::{Layout, Ruleset};
use super::plan::{Forwarding, HostFrontend, NodePlan, SHARES};
use super::routing::xfrm;
use crate::cluster::Changed;
use crate::egress::EgressServices;
use crate::failover::api::{Liveness, Trouble};
use crate::failover::liveness::{Notice, ResumedAddresses};
use crate::pools::l2::{Announced, Duties, Duty};
use crate::services::Warning;
use crate::settings::Served;
use crate::testing::*;
use crate::topology::{ForeignVips, Side};
use crate::util::net::{Destination, Protocol};

/// A node agent, with the elements that its scripts have left in the kernel.
struct Agent {
    plan: NodePlan,
    ruleset: Ruleset,
    announced: Announced,
    elements: BTreeMap<(String, String), String>,
    /// The size of each script.
    scripts: Vec<usize>,
}

impl Agent {
    fn start(node: &str, cluster: &Cluster) -> Self {
        Self::with_saved(node, None, Announced::default(), cluster)
    }

    /// Starts again from what `--state-dir` would have.
    fn restart(&self, cluster: &Cluster) -> Self {
        let saved = serde_json::to_string(&(&self.plan, &self.announced)).unwrap();
        let (plan, announced) = serde_json::from_str(&saved).unwrap();
        Self::with_saved(&self.plan.name, Some(plan), announced, cluster)
    }

    fn with_saved(
        node: &str,
        saved: Option<NodePlan>,
        announced: Announced,
        cluster: &Cluster,
    ) -> Self {
        let mut plan =
            NodePlan::new(node, cluster.state.node(node).unwrap(), saved, cluster.inputs());
        plan.take_changes();
        let layout = Layout {
            counts_traffic: true,
            management: "mp0".into(),
            bridge: "breth0".into(),
            steering_ports: [(None, 1), (Some(7), 2)].into(),
            has_networks: true,
            has_port_ranges: true,
            has_egress: true,
            has_xfrm_policies: true,
            addresses: [None; 2],
        };
        let (ruleset, script) = Ruleset::new(layout, &plan, Vec::new());
        let mut agent =
            Self { plan, ruleset, announced, elements: BTreeMap::new(), scripts: Vec::new() };
        agent.announced.start(node, &cluster.state, &cluster.settings);
        agent.run(&script);
        agent.drain();
        agent
    }

    /// Returns the script that this took.
    fn update(&mut self, changed: &Changed, cluster: &Cluster) -> String {
        self.plan.update(changed, cluster.inputs());
        self.announced.update(
            &self.plan.name,
            changed.services.iter(),
            &cluster.state,
            &cluster.settings,
        );
        let changes = self.plan.take_changes();
        let script = self.ruleset.update(&self.plan, &changes);
        self.run(&script);
        script
    }

    fn drain(&mut self) {
        while self.ruleset.has_backlog() {
            let script = self.ruleset.update(&self.plan, &Default::default());
            self.run(&script);
        }
    }

    /// Fails where the kernel would: on deleting what is not there, or on giving a key two values.
    fn run(&mut self, script: &str) {
        self.scripts.push(script.len());
        for line in script.lines() {
            // Both tables have the sets of source ranges, so the netdev table's are named apart.
            let name_of = |family: &str, set: &str| match family {
                "netdev" if set.starts_with("restricted") => {
                    format!("netdev {set}")
                }
                _ => set.to_owned(),
            };
            match line.splitn(6, ' ').collect_vec()[..] {
                ["flush", "set", family, _, set] => {
                    self.elements.retain(|(name, _), _| *name != name_of(family, set));
                }
                [verb, "element", family, _, set, list] => {
                    let set = name_of(family, set);
                    for element in list.trim_matches(['{', '}', ' ']).split(", ") {
                        let (key, value) = element.split_once(" : ").unwrap_or((element, ""));
                        let old = self.elements.remove(&(set.clone(), key.into()));
                        if verb == "add" {
                            assert!(old.is_none_or(|old| old == value), "{line}");
                            self.elements.insert((set.clone(), key.into()), value.into());
                        } else {
                            assert!(old.is_some(), "{line}");
                        }
                    }
                }
                _ => {}
            }
        }
    }

    fn announces(&self, cluster: &Cluster) -> Duties<&str> {
        self.announced.duties(&self.plan.name, &cluster.state)
    }

    fn frontend(&self, vip: &str) -> Option<&HostFrontend> {
        self.plan
            .frontends
            .get(Destination { socket: vip.parse().unwrap(), protocol: Protocol::Tcp })
    }
}

fn sockets(list: &str) -> Vec<SocketAddr> {
    list.split_terminator(',').map(|socket| socket.parse().unwrap()).collect()
}

#[test]
fn outside_clients_of_a_local_service_keep_their_address_at_pods_and_hosts_alike() {
    let pod = "10.244.1.3 n1";
    let host = "172.18.0.1 n1";
    let kept = |list| Forwarding::Kept(sockets(list));
    for (mode, endpoints, shares, from_outside) in [
        ("shared", &[pod][..], SHARES, Forwarding::Masqueraded(sockets("10.96.0.10:80"))),
        ("shared", &[host], 0, kept("172.18.0.1:8080")),
        ("shared", &[pod, host], SHARES / 2, kept("172.18.0.1:8080")),
        ("shared", &["10.244.2.3 n2"], 0, Forwarding::Masqueraded(Vec::new())),
        ("local", &[pod, host], 0, kept("10.244.1.3:8080,172.18.0.1:8080")),
    ] {
        let node = node(1).annotate(
            "k8s.ovn.org/l3-gateway-config",
            &format!(r#"{{"default":{{"mode":"{mode}"}}}}"#),
        );
        let agent = Agent::start(
            "n1",
            &Cluster::new(all![node, web().ingress("192.0.2.1").local(), slice("web", endpoints)]),
        );
        let found = agent.frontend("192.0.2.1:80").unwrap();
        assert_eq!(
            (found.steered_shares, &found.from_outside),
            (shares, &from_outside),
            "{mode} {endpoints:?}"
        );
    }
}

#[test]
fn a_service_on_a_network_of_its_own_is_marked_and_steered_to_that_network() {
    let web = || service("red/web", "10.96.0.10").ingress("192.0.2.1").local();
    let in_mode = |mode: &str| {
        (node(1).annotate(
            "k8s.ovn.org/l3-gateway-config",
            &format!(r#"{{"default":{{"mode":"{mode}"}}}}"#),
        ))
        .annotate("k8s.ovn.org/node-masquerade-subnet", r#"{"ipv4":"169.254.0.0/17"}"#)
    };
    let cluster = |objects: Vec<serde_json::Value>| {
        Cluster::new(all![
            tenant("red", "layer2", 7),
            mirror("red/web", &["10.128.0.3 n1"]),
            objects
        ])
    };
    let element = |agent: &Agent, set: &str| {
        agent.elements.get(&(set.into(), "192.0.2.1 . tcp . 80".into())).cloned()
    };

    let mut shared = cluster(all![in_mode("shared"), web().internally_local()]);
    let mut agent = Agent::start("n1", &shared);
    let found = ["marks4", "networks4", "steered4"].map(|set| element(&agent, set));
    assert_eq!(found, [Some("0x1007".into()), Some("goto network7_steer".into()), None]);
    assert_eq!(agent.plan.steering_ports()[&Some(7)], "ovn-nb-agent-door_red_net_n1");
    assert_eq!(agent.frontend("10.96.0.10:80"), None);
    let changed = shared.change([(attachment("red", "red_net", "layer2", 7).0, false)]);
    agent.update(&changed, &shared);
    assert!(agent.elements.is_empty() && agent.plan.steering_ports().len() == 1);

    let own_nb = in_mode("local")
        .annotate("k8s.ovn.org/node-transit-switch-port-ifaddr", r#"{"ipv4":"100.88.0.2/16"}"#);
    let masqueraded = Forwarding::Masqueraded(sockets("10.96.0.10:80"));
    for (node, service, expected) in [
        (own_nb.clone(), web().node_port(30080), Forwarding::Kept(sockets("169.254.0.3:30080"))),
        (own_nb, web(), masqueraded.clone()),
        (in_mode("local"), web().node_port(30080), masqueraded.clone()),
    ] {
        let cluster = cluster(all![node, service]);
        let agent = Agent::start("n1", &cluster);
        assert_eq!(agent.frontend("192.0.2.1:80").unwrap().from_outside, expected);
        let warnings = cluster.model("red/web").warnings;
        assert_eq!(warnings.contains(&Warning::SourceNotKept), expected == masqueraded);
    }
}

/// Without its network's mark, such an error does not reach the backend, and a client behind a
/// narrow path gets no large reply.
#[test]
fn an_icmp_error_is_marked_by_its_connections_frontend() {
    let agent = Agent::start("n1", &Cluster::new(all![node(1)]));
    let (_, script) = Ruleset::new(agent.ruleset.layout, &agent.plan, Vec::new());
    for (chain, (ip, v)) in iproduct!(["route_outside", "route_host"], [("ip", 4), ("ip6", 6)]) {
        let by_connection =
            format!("{ip} daddr . ct protocol . ct original proto-dst map @marks{v}");
        let blocks = script.split("\tchain ").filter(|block| block.starts_with(chain));
        let rules = blocks.flat_map(str::lines);
        let rules =
            rules.filter(|rule| rule.contains("ct state related") && rule.contains(&by_connection));
        assert_eq!(rules.count(), 1, "{chain} {ip}");
    }
}

#[test]
fn only_a_local_gateway_routes_ipv6_to_a_network_by_its_mark() {
    let web = service("red/web", "10.96.0.10 fd96::10").ingress("2001:db8:f::1").node_port(30080);
    for (mode, addresses, is_routed) in [
        ("local", &["172.18.0.1/16", "fc00::1/64"][..], true),
        ("local", &["172.18.0.1/16"], false),
        ("shared", &["172.18.0.1/16", "fc00::1/64"], false),
    ] {
        let gateway = format!(r#"{{"default":{{"mode":"{mode}"}}}}"#);
        let node = node(1).annotate("k8s.ovn.org/l3-gateway-config", &gateway).addresses(addresses);
        let objects = all![node, tenant("red", "layer2", 7), web.clone()];
        let agent = Agent::start("n1", &Cluster::new(objects));
        assert_eq!(agent.plan.ipv6_networks().eq([7]), is_routed, "{mode} {addresses:?}");
    }
}

#[test]
fn an_external_ip_that_another_owner_has_gets_no_rule() {
    let mut cluster = Cluster::new(all![nodes(1), web().external("192.0.2.1")]);
    assert!(Agent::start("n1", &cluster).frontend("192.0.2.1:80").is_some());
    cluster.foreign = ForeignVips::with("192.0.2.1:80");
    assert_eq!(Agent::start("n1", &cluster).frontend("192.0.2.1:80"), None);
}

#[test]
fn a_frozen_service_keeps_all_that_it_has() {
    let web = web()
        .assigned("192.0.2.1")
        .annotate(ANNOUNCER, "n1")
        .local()
        .set("spec.healthCheckNodePort", 31_000);
    let egress = namespaced("k8s.ovn.org/v1", "EgressService", "web")
        .set("spec.network", "blue")
        .set("status.host", "n1");
    let too_large = web.clone().set("spec.externalIPs", vec!["192.0.2.2"; 100_000]);
    for bad in [malformed_slice("web"), web.clone().port(0), too_large] {
        let mut cluster = Cluster::with_egress(all![
            nodes(1),
            web,
            egress,
            pod("p", 1, 3),
            slice("web", &["10.244.1.3 n1"])
        ]);
        let mut agent = Agent::start("n1", &cluster);
        let mut rendered = Rendered::new(&cluster);
        let rows = rendered.rows.clone();
        let changed = cluster.put(all![bad]);
        rendered.update(&cluster, changed.dirty_services());
        assert_eq!((agent.update(&changed, &cluster), rendered.rows), (String::new(), rows));
        let restarted = agent.restart(&cluster);
        assert_eq!(restarted.elements, agent.elements);
        let Agent { plan, announced, .. } = restarted;
        assert_eq!(
            plan.health_ports.get(31_000).map(|check| (&check.service, check.endpoints())),
            Some((&name("web"), 1))
        );
        assert_eq!(
            (
                plan.ip_rules.len(),
                plan.egress_pods.len(),
                announced.duties("n1", &cluster.state).len()
            ),
            (2, 1, 1)
        );
    }
}

#[test]
fn a_frozen_service_cannot_hold_on_to_what_it_has_given_up() {
    let exposed = |service: Object| service.ingress("192.0.2.1").node_port(30080);
    let mut cluster = Cluster::new(all![
        nodes(1),
        exposed(service("a", "10.96.0.9")),
        slice("a", &["10.244.1.3"])
    ]);
    let mut agent = Agent::start("n1", &cluster);
    let changed =
        cluster.put(all![malformed_slice("a"), service("a", "10.96.0.9"), exposed(web())]);
    agent.update(&changed, &cluster);
    for vip in ["192.0.2.1:80", "172.18.0.1:30080"] {
        assert_eq!(agent.frontend(vip).unwrap().from_outside, Forwarding::Masqueraded(Vec::new()));
    }
}

#[test]
fn a_service_that_is_handed_back_is_steered_to_its_endpoints_until_it_is_released() {
    let web = web().ingress("192.0.2.1").local();
    let mut cluster = Cluster::new(all![nodes(1), web.clone().handed_over()]);
    cluster.settings.services = Served::Labelled;
    let mut agent = Agent::start("n1", &cluster);
    let changed = cluster.put(all![web.external("192.0.2.2"), slice("web", &["172.18.0.1 n1"])]);
    agent.update(&changed, &cluster);
    let kept = &agent.frontend("192.0.2.1:80").unwrap().from_outside;
    assert_eq!(*kept, Forwarding::Kept(sockets("172.18.0.1:8080")));
    assert_eq!(agent.plan.frontends.len(), 2);
    assert_eq!(agent.plan.handed_back[&name("web")].dnat_targets, [ip("10.96.0.10")]);

    let restarted = agent.restart(&cluster);
    assert_eq!(
        (&restarted.elements, &restarted.plan.handed_back),
        (&agent.elements, &agent.plan.handed_back)
    );
    assert_eq!(Agent::start("n1", &cluster).elements.len(), 0);

    agent.plan.release(&name("web"), &cluster.state, &cluster.settings);
    agent.update(&cluster.put(all![slice("web", &["10.244.1.3 n1"])]), &cluster);
    assert_eq!((agent.plan.handed_back.len(), agent.elements.len()), (0, 0));
}

#[test]
fn a_deleted_node_keeps_its_rules_but_stops_announcing_once_replaced() {
    let web = |announcer| web().assigned("192.0.2.1").annotate(ANNOUNCER, announcer);
    let mut cluster = Cluster::new(all![nodes(2), web("n1")]);
    let mut agent = Agent::start("n1", &cluster);
    assert_eq!(agent.announces(&cluster).len(), 1);
    let changed = cluster.change([(node(1).0, false), (web("n2").0, true)]);
    assert_eq!(
        (agent.update(&changed, &cluster), agent.announces(&cluster).len()),
        (String::new(), 0)
    );
}

#[test]
fn the_phase_label_gives_a_service_rules_before_its_hand_over_and_with_no_saved_state_after() {
    for (phase, has_rules) in [("Requested", false), ("Preparing", true), ("Returning", true)] {
        let web = web().ingress("192.0.2.1").label("ovn-nb-agent/hand-over-phase", phase);
        let mut cluster = Cluster::new(all![nodes(1), web]);
        cluster.settings.services = Served::Labelled;
        let plan = Agent::start("n1", &cluster).plan;
        let found = (plan.has_rules(&name("web")), plan.handed_back.len());
        assert_eq!(found, (has_rules, usize::from(phase == "Returning")), "{phase}");
    }
}

#[test]
fn a_restart_drops_what_was_saved_of_a_service_that_is_gone() {
    let mut cluster = Cluster::with_egress(all![nodes(3), hosted_by("n1,n2", "5")]);
    let agent = Agent::start("n1", &cluster);
    assert_eq!((agent.announces(&cluster).len(), agent.plan.egress_pods.len()), (1, 1));
    cluster.change([(web().0, false)]);
    let restarted = agent.restart(&cluster);
    assert_eq!(restarted.elements, Agent::start("n1", &cluster).elements);
    assert_eq!(restarted.announces(&cluster).len(), 0);
}

#[test]
fn a_peer_objects_to_saved_addresses_only_if_it_knows_better() {
    let other =
        |version: &str| service("other", "10.96.0.11").set("metadata.resourceVersion", version);
    for (case, objects, objection) in [
        ("unchanged", all![hosted_by("n1,n2", "5"), other("9")], None),
        ("another standby", hosted_by("n1,n3", "9"), None),
        ("moved", hosted_by("n3,n2", "9"), Some(9)),
        ("freed", all![other("7")], Some(8)),
        ("the peer is behind", hosted_by("n3,n2", "3"), None),
    ] {
        let mut announced = Agent::start("n2", &Cluster::new(all![nodes(3), objects])).announced;
        announced.object_to(&ResumedAddresses {
            node: "n1".into(),
            addresses: vec![(ip("192.0.2.1"), 7)],
        });
        assert_eq!(announced.notices.first().map(|notice| notice.version), objection, "{case}");
    }
}

fn hosted_by(order: &str, version: &str) -> Vec<Value> {
    let web = web().assigned("192.0.2.1").egress(&[]).set("metadata.resourceVersion", version);
    let web = web.annotate(ANNOUNCER, &order[..2]).annotate(EGRESS_HOST, &order[..2]);
    all![web.annotate(FAILOVER_ORDER, order), pod("p", 3, 3), slice("web", &["10.244.3.3 n3"])]
}

#[test]
fn an_address_and_its_egress_pass_to_the_standby_together() {
    let address = ip("192.0.2.1");
    let well = || ejecting(&[]);
    let moved_at = |version| Liveness { superseded: [(address, version)].into(), ..well() };
    let ejected_by_n2 =
        Liveness { ejected_by: [("n2".into(), ["n1".into()].into())].into(), ..well() };
    let crashed = |is_watched| {
        let trouble = Trouble {
            is_silent: true,
            unanswered: vec![("breth0".into(), [1; 6])],
            is_lasting: false,
        };
        let watched = if is_watched { ["n1".into()].into() } else { BTreeSet::new() };
        Liveness { troubled: [("n1".into(), trouble)].into(), watched, ..well() }
    };
    let while_returning =
        |liveness| Liveness { ejected_by: [("n5".into(), [].into())].into(), ..liveness };
    let split_from = |other: &str| Liveness {
        ejected_by: [(other.into(), [].into())].into(),
        ..ejecting(&[other])
    };
    let announces = Some(Duty::Announce);
    let for_n1 = Some(Duty::AnswerFor("n1"));
    for (case, node, liveness, duty, has_egress) in [
        ("the announcer", "n1", well(), announces, true),
        ("its standby", "n2", well(), None, false),
        ("the standby of a dead one", "n2", ejecting(&["n1"]), announces, true),
        ("the second standby", "n3", ejecting(&["n1"]), None, false),
        (
            "one that has lost its standby",
            "n1",
            ejecting(&["n2"]),
            Some(Duty::AnnounceOrYield),
            true,
        ),
        ("one that is cut off", "n1", Liveness { is_fenced: true, ..well() }, None, true),
        ("one that was replaced", "n1", ejected_by_n2, None, false),
        ("one that is split from the only pod", "n1", split_from("n3"), None, false),
        ("the standby that has that pod", "n3", split_from("n1"), announces, true),
        ("one that has missed a change", "n1", moved_at(8), None, true),
        ("one that has seen it", "n1", moved_at(7), announces, true),
        ("the standby of one with no agent", "n2", crashed(false), for_n1, false),
        ("such a standby that is returning", "n2", while_returning(crashed(false)), for_n1, false),
        ("a watcher that is returning", "n4", while_returning(crashed(true)), None, false),
        (
            "a standby that still passes it over",
            "n2",
            Liveness { passed_over: ["n1".into()].into(), ..crashed(false) },
            Some(Duty::AnnounceInPlace),
            true,
        ),
        ("its watcher", "n4", crashed(true), for_n1, false),
        ("any other node", "n4", crashed(false), None, false),
    ] {
        let mut cluster = Cluster::with_egress(all![nodes(4), hosted_by("n1,n2,n3", "7")]);
        let mut agent = Agent::start(node, &cluster);
        let changed = cluster.set_liveness(Liveness { observer: Some(node.into()), ..liveness });
        agent.update(&changed, &cluster);
        let found =
            (agent.announces(&cluster).get(&address).copied(), agent.plan.egress_pods.len() == 1);
        assert_eq!(found, (duty, has_egress), "{case}");
    }
}

#[test]
fn the_former_announcer_and_standbys_are_told_of_a_move() {
    let mut cluster = Cluster::with_egress(all![nodes(3), hosted_by("n1,n2,n3", "7")]);
    let mut agent = Agent::start("n2", &cluster);
    agent.update(&cluster.put(hosted_by("n1,n2,n3,n4", "7")), &cluster);
    agent.update(&cluster.put(hosted_by("n1,n2,n3", "7")), &cluster);
    assert_eq!(agent.announced.notices.drain(..).map(|notice| notice.node).collect_vec(), ["n4"]);
    agent.update(&cluster.change([(web().0, false)]), &cluster);
    agent.update(&cluster.put(hosted_by("n2,n1", "8")), &cluster);
    let told =
        ["n1", "n3"].map(|node| Notice { node: node.into(), address: ip("192.0.2.1"), version: 8 });
    assert_eq!(agent.announced.notices, told);
}

#[test]
fn watchers_tell_a_node_of_each_change_that_concerns_it_and_it_then_knows_that_it_is_behind() {
    for (case, is_freed_between, order, told) in [
        ("a move", false, "n3", vec!["n1", "n2", "n3"]),
        ("a new standby", false, "n1,n2,n3", vec!["n3"]),
        ("no change", false, "n1,n2", vec![]),
        ("the same nodes after a vacancy", true, "n1,n2", vec!["n1", "n2"]),
    ] {
        let mut cluster = Cluster::with_egress(all![nodes(4), hosted_by("n1,n2", "7")]);
        let mut agent = Agent::start("n4", &cluster);
        let watched = ["n1", "n2", "n3"].map(Into::into).into();
        cluster.set_liveness(Liveness { watched, ..ejecting(&[]) });
        if is_freed_between {
            agent.update(&cluster.change([(web().0, false)]), &cluster);
        }
        agent.update(&cluster.put(hosted_by(order, "8")), &cluster);
        let notices = agent.announced.notices.iter().map(|notice| &notice.node);
        assert_eq!(notices.collect_vec(), told, "{case}");

        let is_behind = |version| {
            let superseded = [(ip("192.0.2.1"), version)].into();
            !agent.announced.missed(&Liveness { superseded, ..ejecting(&[]) }).is_empty()
        };
        assert_eq!([is_behind(8), is_behind(9)], [false, true]);
    }
}

#[test]
fn watchers_tell_a_node_of_an_egress_role_that_comes_with_no_announcer() {
    let hosted = |order: &str| {
        let web = web().ingress("192.0.2.1").egress(&[]).set("metadata.resourceVersion", "8");
        all![web.annotate(EGRESS_HOST, &order[..2]).annotate(FAILOVER_ORDER, order)]
    };
    for (case, objects, told) in [
        ("a move", hosted("n3,n1"), vec!["n2", "n3"]),
        ("a new standby", hosted("n1,n2,n3"), vec!["n3"]),
        ("no change", hosted("n1,n2"), vec![]),
        ("a Service with an announcer", hosted_by("n3,n1", "8"), vec![]),
    ] {
        let mut cluster = Cluster::with_egress(all![nodes(4), hosted("n1,n2")]);
        cluster
            .set_liveness(Liveness { watched: ["n2".into(), "n3".into()].into(), ..ejecting(&[]) });
        let mut hosts = EgressHosts::default();
        let first = hosts.update("n4", [name("web")].iter(), &cluster.state);
        assert_eq!(first, [Notice { node: "n2".into(), address: ip("10.96.0.10"), version: 8 }]);

        let changed = cluster.put(objects);
        let notices = hosts.update("n4", changed.services.iter(), &cluster.state);
        assert_eq!(notices.iter().map(|notice| &notice.node).collect_vec(), told, "{case}");
    }
}

#[test]
fn a_node_is_replaced_only_by_a_standby_of_its_own_address() {
    let mut cluster = Cluster::with_egress(all![nodes(3), hosted_by("n1,n2", "7")]);
    for (node, ejector, expected) in [("n1", "n2", true), ("n1", "n3", false), ("n2", "n1", false)]
    {
        let ejected_by = [(ejector.into(), [node.into()].into())].into();
        cluster.set_liveness(Liveness { ejected_by, ..ejecting(&[]) });
        let announced = Agent::start(node, &cluster).announced;
        assert_eq!(announced.is_replaced(node, &cluster.state), expected, "{node} by {ejector}");
    }
}

#[test]
fn a_change_sends_as_much_with_ten_thousand_services_as_with_two_hundred() {
    let scripts = |count| {
        let one = |n: u16| {
            let address = format!("10.96.{}.{}", n / 250, 1 + n % 250);
            service(&format!("s{n}"), &address).node_port(20_000 + n).0
        };
        let mut cluster = Cluster::new(nodes(3).into_iter().chain((0..count).map(one)).collect());
        let mut agent = Agent::start("n1", &cluster);
        let new = service("web", "10.96.250.1").node_port(32_700).local();
        let near = slice("web", &["10.244.1.3 n1"]);
        let far = slice("web", &["10.244.2.3 n2"]);
        let steps = [(new.clone(), true), (near, true), (far, true), (new, false)];
        steps.map(|(object, exists)| {
            let changed = cluster.change([(object.0, exists)]);
            agent.update(&changed, &cluster)
        })
    };
    let few = scripts(200);
    assert!(few.iter().all(|script| (1..2500).contains(&script.len())), "{few:?}");
    assert_eq!(scripts(10_000), few);
}

#[test]
fn a_host_reaches_a_cluster_ip_that_is_only_on_switches_without_its_router() {
    let direct = |list| Some(Forwarding::Masqueraded(sockets(list)));
    for (service, endpoint, from_host, on_router) in [
        (web(), "10.244.2.3 n2", Some(Forwarding::ViaManagementPort), None),
        (web(), "172.18.0.1 n1", direct("172.18.0.1:8080"), None),
        (web(), "172.18.0.2 n2", direct("172.18.0.2:8080"), None),
        (web(), "192.0.2.9", direct("192.0.2.9:8080"), None),
        (web().internally_local(), "10.244.2.3 n2", Some(Forwarding::ViaManagementPort), None),
        (web().node_port(30_080), "10.244.2.3 n2", None, Some("10.244.2.3:8080")),
    ] {
        let mut cluster = Cluster::new(all![nodes(2), service, slice("web", &[endpoint])]);
        cluster.settings.cluster_ips_on_switches = true;
        let agent = Agent::start("n1", &cluster);
        let rows = Rendered::new(&cluster);
        let vip = "10.96.0.10:80";
        assert_eq!(
            agent.frontend(vip).map(|frontend| frontend.from_host.clone()),
            from_host,
            "{endpoint}"
        );
        assert_eq!(rows.backends("n1", Side::Router, vip), on_router, "{endpoint}");
        assert!(rows.backends("n1", Side::Switch, vip).is_some());
    }
}

#[test]
fn a_change_of_another_node_reaches_the_services_whose_endpoints_it_makes_a_hosts() {
    let on_red = all![
        tenant("red", "layer3", 7),
        service("red/web", "10.96.0.10").ingress("192.0.2.1"),
        mirror("red/web", &["10.128.9.9 n1"])
    ];
    let elsewhere = r#"{"default":["10.244.9.0/24"]}"#;
    for (objects, new_node) in [
        (on_red, node(2).addresses(&["10.128.9.9/16"])),
        (
            all![web(), slice("web", &["10.244.2.3 n2"])],
            node(2).annotate("k8s.ovn.org/node-subnets", elsewhere),
        ),
    ] {
        let mut cluster = Cluster::new(all![nodes(2), objects]);
        cluster.settings.cluster_ips_on_switches = true;
        let mut agent = Agent::start("n1", &cluster);
        let before = agent.elements.clone();
        agent.update(&cluster.put(all![new_node]), &cluster);
        let frontends = |agent: &Agent| format!("{:?}", agent.plan.frontends.iter().collect_vec());
        assert_ne!(agent.elements, before);
        assert_eq!(frontends(&agent), frontends(&Agent::start("n1", &cluster)));
    }
}

#[test]
fn a_restricted_port_that_ovnkube_served_stays_closed_until_it_lets_go_or_the_port_is_claimed() {
    let restricted = |name, cluster_ip, ports: &[u16]| {
        let ports =
            ports.iter().map(|port| serde_json::json!({"name": format!("p{port}"), "port": port}));
        (service(name, cluster_ip).assigned("192.0.2.1"))
            .set("spec.ports", ports.collect_vec())
            .set("spec.loadBalancerSourceRanges", ["198.51.100.0/24"])
    };
    let web = |ports| restricted("web", "10.96.0.10", ports);
    let sharer = restricted("sharer", "10.96.0.11", &[82]);
    let mut cluster = Cluster::new(all![nodes(1), web(&[80, 81]), sharer]);
    cluster.settings.services = Served::Labelled;
    let mut agent = Agent::start("n1", &cluster);
    let closed = |agent: &Agent| {
        let is_closed = |frontend: &HostFrontend| {
            frontend.sources.is_some_and(|id| agent.plan.source_ranges.get(id).unwrap().is_empty())
        };
        let closed = agent.plan.frontends.iter().filter(|(_, frontend)| is_closed(frontend));
        closed.map(|(key, _)| key.socket.port()).collect_vec()
    };
    agent.update(&cluster.change([(web(&[80]).0, true), (sharer.0, false)]), &cluster);
    assert_eq!(closed(&agent), [81, 82]);
    agent = agent.restart(&cluster);
    assert_eq!(closed(&agent), [81, 82]);
    agent.update(&cluster.put(all![web(&[82])]), &cluster);
    assert_eq!(closed(&agent), [80, 81]);
    agent.plan.release_freed_ports(|port| port.socket.port() == 81);
    assert_eq!(closed(&agent), [81]);
}

#[test]
fn no_outside_client_is_steered_to_a_row_that_leaves_out_its_affinity() {
    let web = web().node_port(30080).affinity(60);
    let local = service("local", "10.96.0.11").node_port(30081).affinity(60).local();
    let mut cluster = Cluster::new(all![nodes(1), web, slice("web", &["10.244.1.3 n1"])]);
    let mut agent = Agent::start("n1", &cluster);
    let shares = |agent: &Agent| agent.frontend("172.18.0.1:30080").unwrap().steered_shares;
    assert_eq!(shares(&agent), SHARES);
    agent.update(&cluster.put(all![local]), &cluster);
    assert_eq!(shares(&agent), 0);
    agent.update(&cluster.change([(local.0, false)]), &cluster);
    assert_eq!(shares(&agent), SHARES);
}

#[test]
fn a_change_sends_only_its_own_elements() {
    let one = |n: u8, host: u8| {
        let name = format!("s{n}");
        let service =
            service(&name, &format!("10.96.1.{n}")).ingress(&format!("192.0.2.{n}")).local();
        all![
            service.egress(&[]).annotate(EGRESS_HOST, "n1"),
            pod(&name, 1, host),
            slice(&name, &[format!("10.244.1.{host} n1")])
        ]
    };
    let mut cluster =
        Cluster::with_egress(all![nodes(1), (1..50).flat_map(|n| one(n, n)).collect_vec()]);
    let mut agent = Agent::start("n1", &cluster);
    let changed = cluster.put(one(7, 77));
    let id = super::nft::priority_id(ip("192.0.2.7"));
    let script = format!(
        "delete element inet ovn_nb_agent snat4 {{ 10.244.1.7 }}\n\
         delete element inet ovn_nb_agent source_ids4 {{ 10.244.1.7 }}\n\
         add element inet ovn_nb_agent snat4 {{ 10.244.1.77 : 192.0.2.7 }}\n\
         add element inet ovn_nb_agent source_ids4 {{ 10.244.1.77 : {id} }}\n"
    );
    assert!(agent.elements.contains_key(&("served_ports4".into(), format!("tcp . 80 . {id}"))));
    assert_eq!(agent.update(&changed, &cluster), script);
}

#[test]
fn any_order_of_changes_ends_as_a_fresh_start_does() {
    for seed in seeds() {
        let mut random = Rng::with_seed(seed);
        let mut cluster = Cluster::with_egress(nodes(NODES));
        let mut agent = Agent::start("n1", &cluster);
        let mut rendered = Rendered::new(&cluster);
        let mut egress = EgressServices::default();
        let mut last = BTreeMap::<String, (Value, bool)>::new();
        for step in 0..=40 {
            let mut batch = (0..random.u8(1..4))
                .map(|_| random_change(&mut random, step % 10 != 0))
                .collect_vec();
            if step % 10 == 0 {
                let malformed =
                    last.values().filter(|(object, _)| object["ports"][0]["port"] == 70_000);
                batch.splice(..0, malformed.map(|(object, _)| (object.clone(), false)));
            }
            for (object, exists) in &batch {
                let key = format!("{}{}", object["kind"], object["metadata"]["name"]);
                last.insert(key, (object.clone(), *exists));
            }
            let changed = cluster.change(batch);
            agent.update(&changed, &cluster);
            rendered.update(&cluster, changed.dirty_services());
            egress.update(&changed, &cluster.state, &cluster.settings);
            if step % 10 != 0 {
                continue;
            }
            let present =
                last.values().filter(|(_, exists)| *exists).map(|(object, _)| object.clone());
            let fresh = Cluster::with_egress(all![nodes(NODES), present]);
            let mut started = Agent::start("n1", &fresh);
            // The loop for the rules would release these.
            agent.plan.release_freed_ports(|_| false);
            agent.update(&Changed::default(), &cluster);
            agent.announced.withheld.clear();
            started.announced.withheld.clear();
            assert_eq!(rendered.rows, Rendered::new(&fresh).rows, "seed {seed}");
            assert_eq!(egress, EgressServices::new(&fresh.state, &fresh.settings), "seed {seed}");
            assert_eq!(agent.elements, started.elements, "seed {seed}");
            assert_eq!(agent.announces(&cluster), started.announces(&fresh), "seed {seed}");
            assert!(
                agent.plan.health_ports.iter().eq(started.plan.health_ports.iter()),
                "seed {seed}"
            );
        }
    }
}

/// For each outside frontend: the host and its router together reach the model's backends, the
/// host sends nothing to a row that is not there, and the health port tells the truth.
#[test]
fn the_outputs_agree_with_each_other() {
    let mut compared = 0;
    for seed in seeds() {
        let mut random = Rng::with_seed(seed);
        let mut cluster = Cluster::with_egress(nodes(NODES));
        cluster.change((0..40).map(|_| random_change(&mut random, false)));
        let rendered = Rendered::new(&cluster);
        let mut announced = Vec::new();
        for (name, node) in
            cluster.state.nodes.iter().map(|(name, node)| (name.name.as_str(), node))
        {
            let agent = Agent::start(name, &cluster);
            announced.extend(agent.announces(&cluster).into_keys());
            let in_nb = |side, vip: SocketAddr| {
                let row = rendered.backends(name, side, &vip.to_string()).unwrap_or_default();
                sockets(&row.replace("169.254.169.2", &node.addresses[0].to_string()))
            };
            for service in cluster.state.services.names() {
                let crate::services::Resolved::Served(model) = cluster.resolve(&service.name)
                else {
                    continue;
                };
                for served in &model.frontends {
                    // The scenarios in `port-ranges` show the outputs for ranges.
                    if served.frontend.socket() == Some(served.cluster_ip)
                        || served.ranges.is_some()
                    {
                        continue;
                    }
                    let vip = served.frontend.destinations(&node.addresses).next().unwrap().socket;
                    let host = agent.frontend(&vip.to_string()).unwrap();
                    let through = |forwarding: &Forwarding| -> BTreeSet<_> {
                        let follow = |&target| {
                            if target == served.cluster_ip {
                                in_nb(Side::Router, target)
                            } else {
                                vec![target]
                            }
                        };
                        forwarding.targets().unwrap().iter().flat_map(follow).collect()
                    };
                    let mut outside = if host.steered_shares < SHARES {
                        through(&host.from_outside)
                    } else {
                        BTreeSet::new()
                    };
                    if host.steered_shares > 0 {
                        outside.extend(in_nb(Side::Router, vip));
                    }
                    let expected = &served.outside.backend_set.at(name, node.zone()).backends;
                    let expected = expected.iter().map(|backend| backend.socket());
                    assert!(outside.iter().copied().eq(expected), "seed {seed}: {vip} on {name}");
                    assert!(
                        through(&host.from_host) == BTreeSet::from_iter(in_nb(Side::Switch, vip)),
                        "seed {seed}: {vip} on {name}"
                    );
                    let health =
                        agent.plan.health_ports.iter().find(|(_, check)| check.service == *service);
                    assert!(
                        health
                            .is_none_or(|(_, check)| check.endpoints() == 0 || !outside.is_empty()),
                        "seed {seed}"
                    );
                    compared += 1;
                }
            }
        }
        assert!(announced.iter().all_unique(), "seed {seed}");
    }
    assert!(compared > 3 * seeds().count(), "{compared}");
}

fn restricted(service: Object, ranges: &[&str]) -> Object {
    service.set("spec.loadBalancerSourceRanges", ranges)
}

#[test]
fn another_proxys_service_is_filtered_and_its_new_address_is_withheld_until_then() {
    let web = web().assigned("192.0.2.1").annotate(ANNOUNCER, "n1");
    let mut cluster = Cluster::new(all![nodes(2)]);
    cluster.settings.services = Served::Labelled;
    let mut agent = Agent::start("n1", &cluster);
    let mut watcher = Agent::start("n2", &cluster);
    let changed = cluster.put(all![restricted(web.clone(), &["198.51.100.0/24"])]);
    let script = agent.update(&changed, &cluster);
    assert!(script.contains("ip saddr { 198.51.100.0/24 } return"), "{script}");
    assert_eq!(
        agent.elements.keys().collect_vec(),
        [
            &("pool_addresses4".into(), "192.0.2.1".into()),
            &("restricted4".into(), "192.0.2.1 . tcp . 80".into())
        ]
    );
    assert!(!agent.plan.has_rules(&name("web")));
    assert_eq!(
        [&agent, &agent.restart(&cluster)].map(|agent| agent.announces(&cluster).len()),
        [0, 0]
    );
    agent.announced.withheld.clear();
    assert_eq!(
        [&agent, &agent.restart(&cluster)].map(|agent| agent.announces(&cluster).len()),
        [1, 1]
    );

    // Nor does a peer answer for a node that may have crashed before it had the filter.
    watcher.update(&changed, &cluster);
    let trouble = Trouble { unanswered: vec![("breth0".into(), [1; 6])], ..Trouble::default() };
    let crashed = Liveness {
        troubled: [("n1".into(), trouble)].into(),
        watched: ["n1".into()].into(),
        ..ejecting(&[])
    };
    cluster.set_liveness(crashed.clone());
    for (meanwhile, duties) in [(&crashed, 0), (&ejecting(&[]), 1)] {
        for _ in 0..3 {
            watcher.announced.age(meanwhile);
        }
        assert_eq!(watcher.announced.duties("n2", &cluster.state).len(), duties);
    }
    cluster.set_liveness(Liveness::default());

    // The filter outlasts the Service, until ovnkube has let go or another Service has the address.
    agent.update(&cluster.change([(web.clone().0, false)]), &cluster);
    assert_eq!([&agent, &agent.restart(&cluster)].map(|agent| agent.elements.len()), [1, 1]);
    let script = agent.update(&cluster.put(all![web.named("next")]), &cluster);
    assert!(script.contains("delete chain"), "{script}");
    assert_eq!(agent.elements.keys().map(|(set, _)| set).collect_vec(), ["pool_addresses4"]);
}

#[test]
fn an_outside_client_of_an_exposed_cluster_ip_gets_the_local_set() {
    for (endpoints, expected) in
        [(&["10.244.1.3 n1", "10.244.2.3 n2"][..], "10.244.1.3:8080"), (&["10.244.2.3 n2"], "")]
    {
        let web = web().node_port(30080).internally_local();
        let agent = Agent::start("n1", &Cluster::new(all![nodes(2), web, slice("web", endpoints)]));
        assert_eq!(
            agent.frontend("10.96.0.10:80").unwrap().from_outside,
            Forwarding::Masqueraded(sockets(expected))
        );
    }
}

fn with_ports(service: Object, count: u16) -> Object {
    let port = |n| serde_json::json!({"name": format!("p{n}"), "port": 1000 + n});
    service.set("spec.ports", (0..count).map(port).collect_vec())
}

#[test]
fn rules_grow_with_the_ports_plus_the_source_ranges() {
    let size = |ports, ranges: usize| {
        let ranges = (0..ranges).map(|n| format!("198.{n}.0.0/24")).collect_vec();
        let web = with_ports(web().ingress("192.0.2.1"), ports)
            .set("spec.loadBalancerSourceRanges", ranges);
        Agent::start("n1", &Cluster::new(all![nodes(1), web])).scripts.iter().sum::<usize>()
    };
    let by_few_ports = size(1, 200) - size(1, 1);
    let by_many = size(500, 200) - size(500, 1);
    assert!(by_many < 2 * by_few_ports, "{by_many} and {by_few_ports}");
}

#[test]
fn a_large_service_is_written_in_parts_and_holds_up_no_other() {
    let large = |name: &str, n: u8, ports: u16| {
        let service =
            service(name, &format!("10.96.1.{n}")).ingress(&format!("192.0.2.{n}")).local();
        let endpoints = (3..103).map(|host| format!("10.244.1.{host} n1")).collect_vec();
        let targets = (0..ports)
            .map(|n| serde_json::json!({"name": format!("p{n}"), "port": 8080}))
            .collect_vec();
        all![with_ports(service, ports), slice(name, &endpoints).set("ports", targets)]
    };
    let local_gateway =
        node(1).annotate("k8s.ovn.org/l3-gateway-config", r#"{"default":{"mode":"local"}}"#);
    let mut cluster = Cluster::new(all![local_gateway]);
    let mut agent = Agent::start("n1", &cluster);
    let script =
        agent.update(&cluster.put(all![large("huge", 1, 500), web().node_port(30080)]), &cluster);
    assert!(script.contains("30080") && !script.contains("192.0.2.1"));
    let script = agent.update(&cluster.put(large("large", 2, 20)), &cluster);
    assert!(script.contains("192.0.2.2") && !script.contains("192.0.2.1"));
    agent.drain();
    let restarted = agent.restart(&cluster);
    assert_eq!(restarted.elements, agent.elements);
    assert!(agent.elements.len() > 52_000);

    agent.update(
        &cluster.change(large("huge", 1, 500).into_iter().map(|object| (object, false))),
        &cluster,
    );
    agent.drain();
    assert_eq!(agent.elements, Agent::start("n1", &cluster).elements);
    assert!(agent.scripts.iter().chain(&restarted.scripts).all(|&bytes| bytes < 500_000));
}

#[test]
fn a_node_whose_transit_annotation_changes_alone_gets_other_rules() {
    let node = (node(1)
        .annotate("k8s.ovn.org/l3-gateway-config", r#"{"default":{"mode":"local"}}"#))
    .annotate("k8s.ovn.org/node-masquerade-subnet", r#"{"ipv4":"169.254.0.0/17"}"#);
    let with_transit = node
        .clone()
        .annotate("k8s.ovn.org/node-transit-switch-port-ifaddr", r#"{"ipv4":"100.88.0.2/16"}"#);
    let in_shared_zone = with_transit.clone().annotate("k8s.ovn.org/zone-name", "east");
    let web = service("red/web", "10.96.0.10").ingress("192.0.2.1").local().node_port(30080);
    let mut cluster = Cluster::new(all![
        node,
        tenant("red", "layer2", 7),
        mirror("red/web", &["10.128.0.3 n1"]),
        web
    ]);
    let mut agent = Agent::start("n1", &cluster);
    for node in [with_transit, in_shared_zone] {
        assert_ne!(agent.update(&cluster.put(all![node]), &cluster), "");
        assert_eq!(agent.elements, Agent::start("n1", &cluster).elements);
    }
}

#[test]
fn rerouted_sources_and_another_proxys_restricted_addresses_stay_blocked_after_a_flush() {
    let mail = |host| web().ingress("192.0.2.1").egress(&[]).annotate(EGRESS_HOST, host);
    let closed = mail("n2").annotate("ovn-nb-agent/egress-fail-closed", "true");
    let restricted = restricted(web().assigned("192.0.2.1"), &["198.51.100.0/24"]);
    for (service, expected) in [
        (mail("n1"), "src 10.244.1.3/32, src 10.244.2.0/24, src fd00:2::/64"),
        (mail("n2"), "src 10.244.2.0/24, src fd00:2::/64"),
        (closed, "src 10.244.1.3/32, src 10.244.2.0/24, src fd00:1::3/128, src fd00:2::/64"),
        (restricted.clone().handed_over(), "src 10.244.2.0/24, src fd00:2::/64"),
        (restricted, "dst 192.0.2.1/32, src 10.244.2.0/24, src fd00:2::/64"),
    ] {
        let mut cluster = Cluster::with_egress(all![
            nodes(2),
            service,
            pod("p", 1, 3),
            slice("web", &["10.244.1.3 n1"])
        ]);
        cluster.settings.services = Served::Labelled;
        let found = xfrm::selectors(&Agent::start("n1", &cluster).plan).iter().join(", ");
        assert_eq!(
            found
                .replace(" dst 0.0.0.0/0", "")
                .replace(" dst ::/0", "")
                .replace("src 0.0.0.0/0 ", ""),
            expected
        );
    }
}
