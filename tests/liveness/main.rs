//! Many real node agents, each in a network namespace of its own, with no OVN. `make test-liveness` runs
//! this in one more namespace, which has their switch, their gateway and the API server.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

use std::fs;
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

struct Cluster {
    /// The node agents of the nodes from n1 on, and last a `cluster` role.
    agents: Vec<Daemon>,
    hosts: Hosts,
    _kube: Kube,
    _folder: TempDir,
}

impl Cluster {
    fn start(count: usize) -> Self {
        Self::on(Hosts::plug_in(count), nodes(count), GATEWAY)
    }

    fn on(hosts: Hosts, nodes: Vec<Value>, next_hop: &str) -> Self {
        let (kube, folder) = (Kube::at(GATEWAY.parse().unwrap()), TempDir::new().unwrap());
        let count = nodes.len();
        let gateway =
            json!({"default": {"mode": "local", "bridge-id": "eth0", "next-hops": [next_hop]}})
                .to_string();
        kube.put_all(
            nodes
                .into_iter()
                .map(|node| Object(node).annotate("k8s.ovn.org/l3-gateway-config", &gateway)),
        );
        let key = folder.path().join("key");
        fs::write(&key, "a key for this test only\n").unwrap();

        let program = setting("PROGRAM", PROGRAM.to_owned());
        let (kubeconfig, key) = (kube.kubeconfig("admin"), key.display());
        let mut lines = (1..=count)
            .map(|n| {
                hosts.enter(n, &format!("{program} node --node-name n{n} --cluster-key-file {key}"))
            })
            .collect_vec();
        lines.push(format!("{program} run --role cluster --cluster-key-file {key}"));
        let start = |(at, line)| {
            let command = command(&format!("{line} --kubeconfig {kubeconfig}"));
            Daemon::start(command, folder.path(), &format!("agent{at}"))
        };
        let agents = lines.iter().enumerate().map(start).collect_vec();
        for n in 1..=count {
            until("a node agent", || agents[n - 1].log().contains("may announce"));
        }
        Self { agents, hosts, _kube: kube, _folder: folder }
    }

    fn said(&self, words: &str) -> Vec<String> {
        let logs = self.agents.iter().map(Daemon::log).join("");
        logs.lines().filter(|line| line.contains(words)).map(String::from).collect()
    }

    /// Shows that nothing has been ejected so far, and that these agents do eject a dead node.
    fn ejects_only(&self, n: usize, agents: usize) {
        assert_eq!(self.said("is ejected"), [""; 0]);
        self.hosts.drop_incoming(n, "");
        becomes(agents, || self.said(&format!("node n{n} does not answer, and is ejected")).len());
        assert_eq!(self.said("is ejected").len(), agents);
    }
}

/// Each step restarts one agent, stops another, and lasts until the first has come up.
#[test]
fn load_loss_and_restarts_eject_nothing() {
    const NODES: usize = 10;
    let mut cluster = Cluster::start(NODES);
    (1..=NODES).for_each(|n| cluster.hosts.drop_incoming(n, "numgen random mod 100 < 5"));
    let end = Instant::now() + Duration::from_secs(setting("SECONDS_OF_LOAD", 20));
    let mut restarts = 0;
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| while Instant::now() < end {});
        }
        for (restarted, stopped) in (0..NODES).map(|at| (at, (at + 3) % NODES)).cycle() {
            let starts =
                |cluster: &Cluster| cluster.agents[restarted].log().matches("may announce").count();
            let before = starts(&cluster);
            cluster.agents[stopped].signal(Signal::SIGSTOP);
            cluster.agents[restarted].restart();
            until("a node agent", || starts(&cluster) > before);
            cluster.agents[stopped].signal(Signal::SIGCONT);
            restarts += 1;
            if Instant::now() >= end {
                break;
            }
        }
    });
    println!("{restarts} restarts and stops; {} ejections", cluster.said("is ejected").len());
    cluster.ejects_only(1, NODES);
}

#[test]
fn a_blocked_port_and_forged_messages_eject_nothing() {
    let cluster = Cluster::start(4);
    cluster.hosts.drop_incoming(2, "meta l4proto { tcp, udp } th dport 9484 counter");
    let stranger = std::net::UdpSocket::bind((GATEWAY, 0)).unwrap();
    // Each watcher tries that port again every four seconds, so this outlasts every timeout.
    until("twenty lost probes", || {
        let forged = std::iter::repeat_with(|| fastrand::u8(..)).take(fastrand::usize(..2000));
        stranger.send_to(&forged.collect_vec(), "172.18.0.1:9484").unwrap();
        let rules = cluster.hosts.on(2, "nft list table netdev test");
        rules
            .split_whitespace()
            .skip_while(|&word| word != "packets")
            .nth(1)
            .unwrap()
            .parse::<u32>()
            .unwrap()
            >= 20
    });
    assert!(cluster.agents[0].log().contains("not signed with this cluster's key"));
    cluster.ejects_only(4, 4);
}

/// Of two nodes, each has lost half when one is cut off, and only the gateway tells which that is.
#[test]
fn a_gateway_that_drops_tcp_still_breaks_a_tie() {
    break_tie(Hosts::plug_in(2), nodes(2), GATEWAY);
}

#[test]
fn an_ipv6_gateway_that_drops_tcp_still_breaks_a_tie() {
    const IPV6_GATEWAY: &str = "fd18::fe";
    let hosts = Hosts::plug_in(2);
    shell_line(&format!("ip address add {IPV6_GATEWAY}/64 dev lan nodad"));
    let mut nodes = Vec::new();
    for n in [1, 2] {
        hosts.on(n, &format!("ip address add fd18::{n}/64 dev eth0 nodad"));
        nodes.push(node(n).addresses(&[&format!("fd18::{n}/64")]).0);
    }
    break_tie(hosts, nodes, IPV6_GATEWAY);
}

fn break_tie(hosts: Hosts, nodes: Vec<Value>, gateway: &str) {
    let chain = "{ type filter hook ingress device lan priority 0; tcp dport 9484 drop; }";
    shell_line(&format!("nft 'add table netdev firewall; add chain netdev firewall in {chain}'"));
    let cluster = Cluster::on(hosts, nodes, gateway);
    cluster.hosts.drop_incoming(2, "");
    until("the ejection", || cluster.agents[0].log().contains("node n2 does not answer"));
    shell_line("nft delete table netdev firewall");
    assert!(!cluster.agents[1].log().contains("is ejected"));
}

#[test]
#[ignore = "a benchmark"]
fn benchmark_idle() {
    const NODES: usize = 50;
    const TIME: Duration = Duration::from_secs(30);
    let cluster = Cluster::start(NODES);
    let spent = |n: usize| {
        let process = format!("/proc/{}", cluster.agents[n - 1].pid());
        let read = |path: String| fs::read_to_string(path).unwrap();
        let number =
            |text: &str, at| text.split_whitespace().nth(at).unwrap().parse::<f64>().unwrap();
        let threads =
            fs::read_dir(format!("{process}/task")).unwrap().map(|entry| entry.unwrap().path());
        let [mut liveness, mut all] = [0.0; 2];
        for thread in threads.map(|path| path.display().to_string()) {
            let seconds = number(&read(format!("{thread}/schedstat")), 0) / 1e9;
            all += seconds;
            liveness += if read(format!("{thread}/comm")) == "liveness\n" { seconds } else { 0.0 };
        }
        let links = read(format!("{process}/net/dev"));
        let link = links.split_once("eth0:").unwrap().1;
        [liveness * 100.0, all * 100.0, (number(link, 0) + number(link, 8)) / 1000.0]
    };
    let before = (1..=NODES).map(spent).collect_vec();
    std::thread::sleep(TIME);
    let after = (1..=NODES).map(spent).collect_vec();
    let names =
        ["% of a core for liveness", "% of a core for the whole node agent", "kB/s, in and out"];
    for (at, name) in names.into_iter().enumerate() {
        let rates =
            before.iter().zip(&after).map(|(old, new)| (new[at] - old[at]) / TIME.as_secs_f64());
        let rates = rates.sorted_by(f64::total_cmp).collect_vec();
        println!("{name}: median {:.2}, most {:.2}", rates[NODES / 2], rates[NODES - 1]);
    }
    cluster.ejects_only(1, NODES);
}
