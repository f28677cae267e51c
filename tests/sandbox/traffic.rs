//! Traffic metrics, and `top`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde_json::Value;

use crate::doctor::{laptop, register_agents};
use crate::lab::*;
use crate::support::*;
use crate::upstream::*;

const README: &str = include_str!("../../README.md");

static NEXT_PORT: AtomicU16 = AtomicU16::new(10_000);

fn sums(metric: &str, label: &str) -> BTreeMap<String, u64> {
    sums_for("default", "web", metric, label)
}

/// The sums over all nodes of one metric of a Service, by the value of a label.
pub fn sums_for(namespace: &str, name: &str, metric: &str, label: &str) -> BTreeMap<String, u64> {
    let start = format!(
        "ovn_nb_agent_service_{metric}_total{{service_namespace=\"{namespace}\",service_name=\"{name}\""
    );
    let mut sums = BTreeMap::new();
    for line in on_nodes("curl -sf 127.0.0.1:9480/metrics").join("\n").lines() {
        let Some((labels, value)) = line.strip_prefix(&start).and_then(|rest| rest.split_once(' '))
        else {
            continue;
        };
        let (_, rest) = labels.split_once(&format!("{label}=\"")).unwrap();
        *sums.entry(rest.split('"').next().unwrap().into()).or_default() +=
            value.parse::<u64>().unwrap();
    }
    sums
}

fn total(metric: &str) -> u64 {
    sums(metric, "port").values().sum()
}

/// What the clients have made so far.
#[derive(Debug, Default, PartialEq)]
struct Made {
    by_port: BTreeMap<String, u64>,
    rejected: u64,
    by_backend: BTreeMap<String, u64>,
}

impl Made {
    fn counted() -> Self {
        let by_backend = sums("backend_connections", "backend");
        Self {
            by_port: sums("connections", "port"),
            rejected: total("rejected_connections"),
            by_backend,
        }
    }

    /// Makes some connections on each way, in each family and in both protocols.
    fn connect(&mut self, ways: &[Way], count: usize) {
        for (way, family) in ways.iter().cartesian_product(FAMILIES) {
            for (kind, port) in [("tcp", "80/TCP"), ("udp", "90/UDP")] {
                let target = way.in_protocol(kind).target(family);
                // A port that is used again would be a new connection to its client, but not to conntrack.
                let ports = (0..count).map(|_| NEXT_PORT.fetch_add(1, Ordering::Relaxed)).join(" ");
                let any = family.pick("0.0.0.0 [::]");
                let line =
                    format!("for port in {ports}; do peer ask {kind} {target} 1 {any}:$port; done");
                for answer in sh(way.client, &line).lines() {
                    self.note(way, port, family, answer);
                }
            }
        }
    }

    fn note(&mut self, way: &Way, port: &str, family: Family, answer: &str) {
        *self.by_port.entry(port.into()).or_default() += 1;
        match server_in(answer) {
            Some(server) => *self.by_backend.entry(family.of(server)).or_default() += 1,
            None if answer == "refused" => self.rejected += 1,
            None => panic!("a connection to {port} on {way:?} got {answer:?}"),
        }
    }

    #[track_caller]
    fn is_counted(&self) {
        becomes(format!("{self:?}"), || format!("{:?}", Self::counted()));
    }
}

fn start(service: Object, backends: &[&str]) -> Lab {
    let lab = Lab::new();
    lab.route(INGRESS, "n1");
    becomes(Made::default(), Made::counted);
    lab.apply(all![service, pods(backends)]);
    settle(&lab, backends);
    lab
}

/// Waits until every node has these backends, and makes no connection meanwhile.
fn settle(lab: &Lab, backends: &[&str]) {
    let endpoints =
        || lab.kubectl("get endpointslice -o jsonpath='{.items[*].endpoints[*].addresses[0]}'");
    becomes(2 * backends.len(), || endpoints().split_whitespace().count());
    lab.settle();
    flush_datapath_conntrack();
    lab.forget_connections();
}

/// Open vSwitch adds what its cached flows have counted twice a second.
fn wait_for_statistics() {
    on_nodes("ovs-appctl revalidator/wait; ovs-appctl revalidator/wait");
}

fn remove(lab: &Lab, pod: &str) {
    lab.kubectl(&format!("delete pod web-{pod} --grace-period 0 --force"));
}

#[test]
fn the_counts_are_the_clients_through_endpoint_changes_and_a_restart() {
    let lab = start(Proxy::Agent.exposed(), &["p1a", "p2a"]);
    let ways = usual_ways();
    let mut made = Made::default();
    made.connect(&ways, 3);
    made.is_counted();

    // No scrape comes between these, so only the agent's own reads can keep the old flows' counts.
    made.connect(&ways, 4);
    lab.apply(pods(&["p2b"]));
    settle(&lab, &["p1a", "p2a", "p2b"]);
    made.connect(&ways, 5);
    control("n1", "stop node_agent");
    made.connect(&ways, 2);
    control("n1", "start node_agent");
    restart_node_agents_with("");
    remove(&lab, "p2a");
    settle(&lab, &["p1a", "p2b"]);
    made.connect(&ways, 6);
    made.is_counted();

    remove(&lab, "p1a");
    remove(&lab, "p2b");
    settle(&lab, &[]);
    made.connect(&ways, 1);
    assert_eq!(made.rejected, 16);
    made.is_counted();
}

/// The old flows count until ovn-controller replaces them, however long that takes.
#[test]
fn the_connections_between_a_change_and_its_flows_are_counted() {
    let lab = start(Proxy::Agent.web(), &["p1a", "p2a"]);
    let way = [Way::cluster_ip("p3b")];
    let mut made = Made::default();
    made.connect(&way, 2);
    made.is_counted();
    with_paused("n3", "northd", || {
        lab.apply(pods(&["p2b"]));
        until("the rows", || sh("n3", "ovn-nbctl lb-list").contains("fd00:2::4"));
        let change = Instant::now();
        while change.elapsed() < Duration::from_secs(6) {
            made.connect(&way, 1);
        }
        wait_for_statistics();
    });
    settle(&lab, &["p1a", "p2a", "p2b"]);
    made.connect(&way, 3);
    made.is_counted();
}

/// ovn-controller then overwrites the flow, whose count goes on.
#[test]
fn a_change_in_a_recompute_is_not_counted_twice() {
    let lab = start(Proxy::Agent.web(), &["p1a", "p2a"]);
    let way = [Way::cluster_ip("p3b")];
    let mut made = Made::default();
    made.connect(&way, 5);
    made.is_counted();
    with_paused("n3", "controller", || {
        // It finds the change when it connects again, and recomputes then.
        sh("n3", "ovn-appctl -t /run/ovn/ovnsb_db.ctl ovsdb-server/reconnect");
        lab.apply(pods(&["p2b"]));
        until("the flows", || {
            let flows = sh("n3", "ovn-sbctl lflow-list n3");
            flows.contains("10.244.2.4:8080") && flows.contains("[fd00:2::4]:8080")
        });
    });
    settle(&lab, &["p1a", "p2a", "p2b"]);
    let flows = sh("n3", "ovs-ofctl dump-flows br-int | grep '+new+trk,tcp.*10.96.0.10'");
    assert!(flows.contains("n_packets=5,"), "{flows}");
    made.connect(&way, 6);
    made.is_counted();
}

/// The host translates or rejects some of these clients itself, depending on the gateway mode.
#[test]
fn a_local_service_and_one_with_affinity_are_counted_once() {
    let lab = start(Proxy::Agent.exposed().local(), &["p1a", "p1b"]);
    let mut ways = usual_ways();
    ways.push(Way::node_port("n2"));
    let mut made = Made::default();
    made.connect(&ways, 4);
    assert_eq!(made.rejected, 16);
    made.is_counted();
    made.connect(&ways, 1);
    restart_node_agents_with("");
    made.connect(&ways, 3);
    made.is_counted();
    // A host's own `nft` must be able to list the counters.
    on_nodes(
        "old-nft list table inet ovn-nb-agent-traffic; old-nft list table inet ovn_nb_agent; old-nft list table netdev ovn_nb_agent",
    );

    lab.apply(all![Proxy::Agent.exposed().affinity(60)]);
    settle(&lab, &["p1a", "p1b"]);
    // The userspace datapath loses a client's first connection under affinity.
    for (way, family) in ways.iter().cartesian_product(FAMILIES) {
        way.servers("tcp", family, 1);
        way.servers("udp", family, 1);
    }
    wait_for_statistics();
    let mut made = Made::counted();
    made.connect(&ways, 4);
    becomes(made.by_port, || sums("connections", "port"));
}

#[test]
fn the_packets_and_bytes_are_those_that_clients_send() {
    const DATAGRAMS: u64 = 10;
    const PADDING: u64 = 1000;
    let _lab = start(Proxy::Agent.exposed(), &["p2a"]);
    let mut sent = 0;
    for (way, family) in usual_ways().iter().cartesian_product(FAMILIES) {
        let target = way.in_protocol("udp").target(family);
        let source = family.pick("0.0.0.0:5000 [::]:5000");
        sh(way.client, &format!("peer ask udp:{PADDING} {target} {DATAGRAMS} {source}"));
        sent += 1;
        becomes((way.client, sent, sent * DATAGRAMS), || {
            (way.client, total("connections"), total("packets"))
        });
    }
    let size = total("bytes") / total("packets");
    assert!((PADDING..PADDING + 80).contains(&size), "{size}");
}

#[test]
fn a_hung_open_vswitch_holds_up_no_scrape_and_the_setting_turns_all_off() {
    let _lab = start(Proxy::Agent.exposed(), &["p2a"]);
    let mut made = Made::default();
    made.connect(&[Way::cluster_ip("p1b")], 2);
    made.is_counted();
    // Stopping ovs-vswitchd itself would have the node ejected.
    let socket = "/run/openvswitch/br-int.mgmt";
    let listener = sh(
        "n1",
        &format!(
            "mv {socket} {socket}.real; peer deaf {socket} </dev/null >/dev/null 2>&1 & echo $!"
        ),
    );
    let hung = Undo("n1", format!("kill {listener}; mv {socket}.real {socket}"));
    restart_node_agent_with("n1", "");
    until("a failed read", || metric("n1", "traffic_read_failures_total") > 0);
    // The saved sums may be behind, and so are not given out.
    assert_eq!(Made::counted(), Made::default());
    drop(hung);
    made.connect(&[Way::cluster_ip("p1b")], 2);
    made.is_counted();

    restart_node_agent_with("n1", "--no-traffic-metrics");
    assert_eq!(Made::counted(), Made::default());
    until("the counting rules to go", || !sh("n1", "nft list ruleset").contains("counter }"));
    restart_node_agent_with("n1", "");
}

fn top(arguments: &str) -> Ran {
    laptop(&format!("ovn-nb-agent top --interval 1s {arguments}"))
}

#[test]
fn top_shows_the_rates_of_services_nodes_and_backends_and_names_a_silent_node() {
    let lab = start(Proxy::Agent.web(), &["p1a", "p2a"]);
    register_agents(&lab);
    lab.apply(all![service("empty", "10.96.0.11").handed_over()]);
    let _clients = [
        Background::start("p3b", "PACE_MS=20 peer stream 10.96.0.10:80 >/dev/null"),
        Background::start("n2", "PACE_MS=200 peer stream 10.96.0.11:80 >/dev/null"),
    ];
    becomes(Ok(()), || {
        let ran = top("web -o json");
        let detail: Value = serde_json::from_str(&ran.out).expect(&ran.err);
        let is_about = |rate: &Value, expected: f64| {
            rate.as_f64().is_some_and(|rate| (rate / expected - 1.0).abs() < 0.4)
        };
        let is_right = ran.code == Some(0)
            && is_about(&detail["byNode"]["n3"]["connections"], 50.0)
            && detail["byPort"]["80/TCP"] == detail["perSecond"]
            && [0, 1]
                .iter()
                .all(|&at| is_about(&detail["byBackend"][at]["connectionsPerSecond"], 25.0));
        if is_right { Ok(()) } else { Err(detail.to_string()) }
    });

    // The README's table differs from this one in its figures alone.
    let without_figures = |line: &str| {
        let is_figure = |word: &str| word.trim_end_matches('k').parse::<f64>().is_ok();
        line.split_whitespace().filter(|word| !is_figure(word)).join(" ")
    };
    let shown = README.lines().skip_while(|line| *line != "$ ovn-nb-agent top").skip(1);
    let shown = shown.take_while(|line| *line != "```").map(without_figures).collect_vec();
    let printed = top("").ok();
    assert_eq!(printed.lines().map(without_figures).collect_vec(), shown);

    // `script` gives it a terminal. The rejecting Service is first, so one step down is `web`.
    let live = r"mkfifo /tmp/keys; exec 3<>/tmp/keys; rm /tmp/keys; : >/tmp/screen
        script -qfec 'ovn-nb-agent top --interval 1s' /tmp/screen <&3 >/dev/null &
        shows() { timeout 60 sh -c 'until grep -q $0 /tmp/screen; do sleep 0.1; done' $1; }
        shows '[0-9]k'; printf 'j\r' >&3; shows 10.244.2.3; printf q >&3; wait $!";
    sh("outside", live);

    control("n3", "stop node_agent");
    let _restart = Undo("n3", "/sandbox/start.sh start node_agent".into());
    let ran = top("");
    assert_eq!(
        (ran.code, ran.out.lines().next()),
        (Some(1), Some("The rates lack n3: its agent is not running"))
    );
}

/// How many connections are not counted while the backends change under load. Those are the ones that begin between a
/// flow's last read and its deletion.
#[test]
#[ignore = "a benchmark"]
fn benchmark() {
    count_under_load(&["p1a", "p2a"]);
    // With one backend the datapath counts, and tells ovs-vswitchd only twice a second.
    count_under_load(&["p1a"]);
}

fn count_under_load(steady: &[&str]) {
    let lab = start(Proxy::Agent.exposed(), steady);
    let changes = setting("ROUNDS", 20);
    let streams = usual_ways().into_iter().map(|way| {
        Background::start(way.client, &format!("peer stream {}", way.target(FAMILIES[0])))
    });
    let streams = streams.collect_vec();
    for change in 0..changes {
        if change % 2 == 0 {
            lab.apply(pods(&["p2b"]))
        } else {
            remove(&lab, "p2b")
        }
        let has_it = |zone: &String| sh(zone, "ovn-nbctl lb-list").contains("10.244.2.4");
        until("the change", || zones().iter().all(|zone| has_it(zone) == (change % 2 == 0)));
        lab.sync();
        if change == changes / 2 {
            restart_node_agents_with("");
        }
    }
    let made = streams.into_iter().flat_map(Background::finish).count() as u64;
    wait_for_statistics();
    let told_apart: u64 = sums("backend_connections", "backend").values().sum();
    println!(
        "beside {steady:?}, {changes} changes and a restart: {made} made, {} counted, {told_apart} by backend",
        total("connections")
    );
}
