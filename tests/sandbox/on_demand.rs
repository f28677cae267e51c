//! Services that get their rows at their first packet. The clients are on n1, and the endpoint is on n2.

use std::collections::BTreeSet;

use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use crate::lab::*;
use crate::matrix::Frontend;
use crate::support::*;

const ALWAYS_PROGRAMMED: &str = "ovn-nb-agent/always-programmed";
/// How `ovn-nbctl` shows the owners of the traps' shared rows.
const TRAP_OWNER: &str = "owner\"=trap";
const NO_EVICTION: &str = "1h";
/// Long enough for an emulated guest. No test relies on it to notice a lost packet.
const TIMEOUT_SECONDS: u32 = 20;

/// n1 programs on demand until this is dropped.
struct OnDemand;

impl OnDemand {
    fn start(eviction_interval: &str) -> Self {
        Self::restart(eviction_interval);
        Self
    }

    fn restart(eviction_interval: &str) {
        let flags = format!("--programming=on-demand --eviction-interval={eviction_interval}");
        restart_node_agent_with("n1", &flags);
    }
}

impl Drop for OnDemand {
    fn drop(&mut self) {
        restart_node_agent_with("n1", "");
    }
}

/// Clients that send each SYN once, until this is dropped. A connection of theirs shows that no first packet was lost.
struct SingleSyn<'a>(&'a [&'a str]);

impl<'a> SingleSyn<'a> {
    fn start(clients: &'a [&'a str]) -> Self {
        let rules = "add table inet single_syn; \
            add chain inet single_syn out { type filter hook output priority -150; }; \
            add rule inet single_syn out tcp flags == syn tcp dport { 80, 30000-32767 } ct status confirmed drop";
        for_all(clients, |client| sh(client, &format!("nft '{rules}'")));
        Self(clients)
    }
}

impl Drop for SingleSyn<'_> {
    fn drop(&mut self) {
        for_all(self.0, |client| try_in(client, "nft delete table inet single_syn"));
    }
}

fn cluster_ips(number: u16) -> String {
    format!("10.96.{}.{} fd96::1{number:03}", 1 + number / 250, 1 + number % 250)
}

/// The Service `sNUMBER`, which has no selector.
fn numbered(number: u16, protocol: &str) -> Object {
    let port = json!({"protocol": protocol, "port": 80, "targetPort": 8080});
    service(&format!("s{number}"), &cluster_ips(number))
        .handed_over()
        .set("spec.ports", json!([port]))
}

/// A Service with its slices, which have the pod p2a.
fn with_pod(service: Object) -> Vec<Value> {
    let name = service.0["metadata"]["name"].as_str().unwrap();
    let ports = json!([{"protocol": service.0["spec"]["ports"][0]["protocol"], "port": 8080}]);
    let slices = FAMILIES.map(|family| {
        let slice = slice(name, &[format!("{} n2", family.of("p2a"))]).set("ports", ports.clone());
        slice.label("endpointslice.kubernetes.io/managed-by", "test").0
    });
    all![slices, service]
}

/// The numbers of the Services that have rows on n1.
fn warm() -> BTreeSet<u16> {
    let names = sh("n1", "ovn-nbctl --bare --columns name list Load_Balancer");
    let number = |name: &str| name.strip_prefix("default/s")?.split('_').next()?.parse().ok();
    names.lines().filter_map(number).collect()
}

/// Waits until n1's agent has seen a Service, and n1 has all that it should.
fn wait_for(lab: &Lab, last: u16) {
    let address = Family(false).pick(&cluster_ips(last)).to_owned();
    let is_known = format!("ovn-nbctl list Address_Set | grep -qF '\"{address}\"'");
    until("the Service's rows or traps", || {
        warm().contains(&last) || try_in("n1", &is_known).code == Some(0)
    });
    let check = "ovn-nb-agent check --programming=on-demand";
    becomes(Some(0), || try_in("n1", check).code);
    lab.sync();
}

fn ask_once(client: &str, kind: &str, target: &str) -> String {
    sh(client, &format!("echo '{kind} {target}' | peer batch 0 {TIMEOUT_SECONDS}"))
}

fn ask_cluster_ip(client: &str, number: u16) -> String {
    ask_once(client, "tcp", &Family(false).at(&cluster_ips(number), 80))
}

/// Returns once the pod p1b has sent its SYN.
fn start_connection(target: &str) -> Background {
    let client =
        Background::start("p1b", &format!("echo 'tcp {target}' | peer batch 0 {TIMEOUT_SECONDS}"));
    until("the SYN", || sh("p1b", "ss -tn state syn-sent").contains(target));
    client
}

fn answer_to(client: &str) -> String {
    format!("p2a {}", Family(false).of(client))
}

impl Frontend {
    fn addresses(self, number: u16) -> String {
        match self {
            Self::ClusterIp => cluster_ips(number),
            Self::IngressIp => format!("198.51.100.{number} 2001:db8:f::{number}"),
            Self::ExternalIp => format!("203.0.113.{number} 2001:db8:e::{number}"),
            Self::NodePort(interface) => addresses(interface),
        }
    }

    fn target(self, number: u16, family: Family) -> String {
        let port = if matches!(self, Self::NodePort(_)) { 30_000 + number } else { 80 };
        family.at(&self.addresses(number), port)
    }
}

/// A Service with every kind of frontend that can be cold.
fn exposed(number: u16, protocol: &str) -> Object {
    let external_ips = Frontend::ExternalIp.addresses(number);
    let service = numbered(number, protocol)
        .ingress(&Frontend::IngressIp.addresses(number))
        .set("spec.externalIPs", external_ips.split(' ').collect_vec());
    if protocol == "UDP" {
        return service.set("spec.allocateLoadBalancerNodePorts", false);
    }
    service.node_port(30_000 + number)
}

#[test]
fn a_cold_service_answers_a_first_packet_as_a_programmed_one_does() {
    use Frontend::*;
    let lab = Lab::new();
    let _mode = OnDemand::start(NO_EVICTION);
    let paths: [(&str, &[Frontend]); 4] = [
        ("p1b", &[ClusterIp, IngressIp, ExternalIp, NodePort("n1"), NodePort("second1")]),
        ("n1", &[ClusterIp, IngressIp, NodePort("n1")]),
        ("via1", &[IngressIp, ExternalIp, NodePort("n1")]),
        ("side1", &[IngressIp, NodePort("second1")]),
    ];
    // The userspace datapath loses most fragments, with or without a trap.
    let kinds: &[&str] =
        if form_has("DATAPATH=kernel") { &["tcp", "udp", "udp:4000:0"] } else { &["tcp", "udp"] };
    let protocol = |kind: &str| kind[..3].to_uppercase();
    let paths = paths
        .iter()
        .flat_map(|&(client, frontends)| frontends.iter().map(move |&frontend| (client, frontend)));
    let cells = iproduct!(paths, FAMILIES, kinds.iter().copied())
        .filter(|&((_, frontend), _, kind)| kind == "tcp" || !matches!(frontend, NodePort(_)));
    // Each cell has a Service of its own. Those numbered 1 and 2 always have their rows.
    let cells = (3..).zip(cells).collect_vec();
    let reference = |kind: &str| if kind == "tcp" { 1 } else { 2 };
    let references = ["tcp", "udp"]
        .map(|kind| exposed(reference(kind), &protocol(kind)).annotate(ALWAYS_PROGRAMMED, "true"));
    let cold = cells.iter().map(|&(number, (_, _, kind))| exposed(number, &protocol(kind)));
    let services = references.into_iter().chain(cold).collect_vec();
    let last = services.len() as u16;
    lab.apply(services.into_iter().flat_map(with_pod).collect());
    let last_address = format!("198.51.100.{last}");
    until("the node's rules", || sh("n1", LIST_RULES).contains(&last_address));
    wait_for(&lab, last);

    // The references' answers also teach every host its neighbours.
    let mut expected = Vec::new();
    for &(number, ((client, frontend), family, kind)) in &cells {
        let question = format!("{kind} {} 1", frontend.target(reference(kind), family));
        let mut tries = (0..4).map(|_| answers(client, &question).pop_first().unwrap());
        match tries.find(|answer| server_in(answer).is_some()) {
            Some(answer) => {
                expected.push((number, client, kind, frontend.target(number, family), answer))
            }
            None => assert!(kind.contains(':'), "{client} gets no answer to {question}"),
        }
    }
    println!("{} of {} cells are answered by a programmed Service", expected.len(), cells.len());
    assert_eq!(warm(), [1, 2].into());

    let _clients = SingleSyn::start(&["p1b", "n1", "via1", "side1"]);
    let mut wrong = Vec::new();
    for (number, client, kind, target, expected) in &expected {
        let mut answer = ask_once(client, kind, target);
        // An outside client learns the path's MTU for each address anew, from the answer to its first large packet.
        if answer.contains("Message too long") {
            answer = ask_once(client, kind, target);
        }
        if answer != *expected {
            wrong.push(format!(
                "s{number}: {kind} from {client} to {target} got {answer}, not {expected}"
            ));
        }
    }
    assert_eq!(wrong, [""; 0]);
    assert_eq!(warm().len(), 2 + expected.len());
}

#[test]
fn a_cold_service_rejects_and_restricts_as_a_programmed_one_does() {
    let lab = Lab::new();
    let _mode = OnDemand::start(NO_EVICTION);
    let allowed = format!("{}/32", Family(false).of("p1a"));
    let restricted = exposed(2, "TCP").set("spec.loadBalancerSourceRanges", json!([allowed]));
    lab.apply(all![numbered(1, "TCP"), with_pod(restricted), with_pod(numbered(3, "TCP"))]);
    until("the ranges", || sh("n1", "ovn-nbctl list ACL").contains("198.51.100.2 "));
    wait_for(&lab, 3);
    assert_eq!(ask_cluster_ip("p1b", 3), answer_to("p1b"));

    let _clients = SingleSyn::start(&["p1a", "p1b"]);
    assert_eq!(ask_cluster_ip("p1b", 1), "refused");
    let target = Frontend::IngressIp.target(2, Family(false));
    assert_eq!(answers("p1b", &format!("tcp {target} 1")), ["timeout".into()].into());
    assert_eq!(warm(), [1, 3].into(), "a barred client warms nothing");
    assert_eq!(ask_once("p1a", "tcp", &target), answer_to("p1a"));
}

#[test]
fn only_the_services_without_a_connection_lose_their_rows() {
    let lab = Lab::new();
    let _mode = OnDemand::start("1s");
    let unused =
        |is_programmed| with_pod(numbered(4, "TCP").annotate(ALWAYS_PROGRAMMED, is_programmed));
    lab.apply(all![
        (1..=3).flat_map(|number| with_pod(exposed(number, "TCP"))).collect_vec(),
        unused("true")
    ]);
    until("the node's rules", || sh("n1", LIST_RULES).contains("30003"));
    wait_for(&lab, 4);
    let clients = [
        ("p1b", Frontend::ClusterIp),
        ("n1", Frontend::IngressIp),
        ("via1", Frontend::NodePort("n1")),
    ];
    let hold = |(number, (client, frontend)): (u16, (&str, Frontend))| {
        let target = frontend.target(number, Family(number == 2));
        until("an answer", || server_in(&ask_once(client, "tcp", &target)).is_some());
        let mut connection = Background::start(client, &format!("peer hold {target}"));
        assert_eq!(connection.line(), "open");
        connection
    };
    let connections = (1..).zip(clients).map(hold).collect_vec();

    lab.apply(unused("false"));
    becomes(BTreeSet::from([1, 2, 3]), warm);
    for connection in connections {
        assert_eq!(server_in(&connection.finish()[0]), Some("p2a"));
    }
    lab.sync();
    assert_eq!(ask_cluster_ip("p1b", 4), answer_to("p1b"));
}

#[test]
fn no_packet_is_lost_to_a_restart_a_pause_or_the_end_of_the_mode() {
    let lab = Lab::new();
    let _mode = OnDemand::start(NO_EVICTION);
    lab.apply((1..=5).flat_map(|number| with_pod(numbered(number, "TCP"))).collect());
    wait_for(&lab, 5);
    assert_eq!(ask_cluster_ip("p1b", 1), answer_to("p1b"));
    let _clients = SingleSyn::start(&["p1b"]);

    let rows = || sh("n1", "ovn-nbctl --bare --columns _uuid list Load_Balancer | sort");
    let before = rows();
    OnDemand::restart(NO_EVICTION);
    assert_eq!(rows(), before);

    // The packet waits in the socket of a paused node agent, and in the node agent for a paused ovn-controller.
    for (number, part) in [(2, "node_agent"), (3, "controller")] {
        let target = Family(false).at(&cluster_ips(number), 80);
        let client = with_paused("n1", part, || start_connection(&target));
        assert_eq!(client.finish(), [answer_to("p1b")], "{part}");
    }

    // A trap that someone removes comes back.
    let address = Family(false).pick(&cluster_ips(4)).to_owned();
    sh("n1", &format!("ovn-nbctl remove Address_Set ovn_nb_agent_cold_v4_5 addresses {address}"));
    wait_for(&lab, 4);
    assert_eq!(ask_cluster_ip("p1b", 4), answer_to("p1b"));

    // The traps' flows outlast their rows while ovn-controller is paused.
    let target = Family(false).at(&cluster_ips(5), 80);
    let client = with_paused("n1", "controller", || {
        assert!(sh("n1", "ovn-nbctl list Meter").contains(TRAP_OWNER));
        restart_node_agent_with("n1", "--programming=all");
        assert_eq!(warm(), (1..=5).collect());
        let shared_rows = "for table in ACL Address_Set Meter; do ovn-nbctl list $table; done";
        until("the traps' rows to go", || !sh("n1", shared_rows).contains(TRAP_OWNER));
        start_connection(&target)
    });
    assert_eq!(client.finish(), [answer_to("p1b")]);
}

#[test]
fn a_node_agent_that_cannot_hear_misses_writes_every_row() {
    let lab = Lab::new();
    let _mode = OnDemand::start(NO_EVICTION);
    lab.apply(with_pod(numbered(1, "TCP")));
    wait_for(&lab, 1);
    sh("n1", "cd /run/openvswitch; mv br-int.mgmt hidden.mgmt");
    OnDemand::restart(NO_EVICTION);
    sh("n1", "cd /run/openvswitch; mv hidden.mgmt br-int.mgmt");
    assert_eq!(warm(), [1].into());

    // Once it hears them again, a new Service is cold.
    until("the traps", || sh("n1", "ovn-nbctl meter-list").contains("ovn-nb-agent-traps"));
    lab.apply(with_pod(numbered(2, "TCP")));
    wait_for(&lab, 2);
    assert_eq!(warm(), [1].into());
}

#[test]
#[ignore = "slow, so it runs only beside ovnkube"]
fn a_pod_that_floods_cold_services_warms_few_and_starves_no_other_pod() {
    const SCANNED: u16 = 750;
    const OTHERS: std::ops::RangeInclusive<u16> = 751..=770;
    /// What one client may warm at once.
    const BURST: usize = 500;
    let lab = Lab::new();
    let _mode = OnDemand::start(NO_EVICTION);
    let scanned = (1..SCANNED).map(|number| numbered(number, "TCP").0).collect_vec();
    lab.apply(all![
        scanned,
        OTHERS.flat_map(|number| with_pod(numbered(number, "TCP"))).collect_vec()
    ]);
    wait_for(&lab, *OTHERS.end());
    expect("p1b", &Family(false).at(&addresses("p2a"), 8080), &[answer_to("p1b")]);

    let _clients = SingleSyn::start(&["p1b"]);
    let started = std::time::Instant::now();
    let flood = "bash -c 'until read -rt 0; do for host in 10.96.{1..3}.{1..250}; do echo >/dev/udp/$host/80; done; done'";
    let scanner = Background::start("p1a", flood);
    until("the throttle", || {
        sh("n1", "ovn-nbctl get Address_Set ovn_nb_agent_throttled_v4 addresses")
            .contains(&Family(false).of("p1a"))
    });
    for number in OTHERS {
        assert_eq!(ask_cluster_ip("p1b", number), answer_to("p1b"), "s{number}");
    }
    until("the burst", || warm().len() >= BURST);
    scanner.finish();
    let by_scanner = warm().len() - OTHERS.len();
    println!("the scanner has warmed {by_scanner} Services in {:?}", started.elapsed());
    assert!(by_scanner <= BURST + started.elapsed().as_secs() as usize);
    becomes(0, || metric("n1", "throttled_clients"));
}

#[test]
#[ignore = "needs ovnkube"]
fn a_network_policy_judges_a_packet_that_was_held() {
    let lab = Lab::new();
    let _mode = OnDemand::start(NO_EVICTION);
    let policy = |name: &str, kind: &str, pod: &str, rules: Value| {
        namespaced("networking.k8s.io/v1", "NetworkPolicy", name)
            .set("spec.podSelector.matchLabels.pod", pod)
            .set("spec.policyTypes", json!([kind]))
            .set(&format!("spec.{}", kind.to_lowercase()), rules)
    };
    let pods =
        ["p1a", "p1b", "p2a"].map(|name| Object(pods(&[name]).remove(0)).label("pod", name).0);
    lab.apply(all![
        pods,
        (1..=4).flat_map(|number| with_pod(numbered(number, "TCP"))).collect_vec()
    ]);
    wait_for(&lab, 4);
    let direct = Family(false).at(&addresses("p2a"), 8080);
    let only =
        |peers: &str, pod: &str| json!([{peers: [{"podSelector": {"matchLabels": {"pod": pod}}}]}]);
    let cases = [
        (
            1,
            all![
                policy("allow", "Egress", "p1a", only("to", "p2a")),
                policy("deny", "Egress", "p1b", json!([]))
            ],
        ),
        (3, all![policy("allow", "Ingress", "p2a", only("from", "p1a"))]),
    ];
    for (number, policies) in cases {
        lab.apply(policies);
        becomes(BTreeSet::from(["timeout".into()]), || answers("p1b", &format!("tcp {direct} 1")));
        expect("p1a", &direct, &[answer_to("p1a")]);
        let clients = SingleSyn::start(&["p1a"]);
        assert_eq!(ask_cluster_ip("p1a", number), answer_to("p1a"));
        let denied = format!("tcp {} 2", Family(false).at(&cluster_ips(number + 1), 80));
        assert_eq!(answers("p1b", &denied), ["timeout".into()].into());
        assert!(warm().contains(&(number + 1)));
        drop(clients);
        lab.kubectl("delete networkpolicy -l test");
        expect("p1b", &direct, &[answer_to("p1b")]);
    }
}
