//! `make bench`. docs/performance.md says what is measured and how.

#[path = "../tests/support/mod.rs"]
#[macro_use]
mod support;

mod measure;
mod workload;

use std::time::Duration;

use itertools::Itertools;
use serde_json::json;

use self::measure::{compacted_megabytes, copy, cpu_seconds, megabytes, seconds_of};
use self::support::*;

const NB_ROLE: &[&str] = &["--role", "nb"];
const SIDECAR: &[&str] = &["--role", "nb", "--services", "labelled"];

fn main() {
    for size in setting("SIZES", "1000x25,10000x25,10000x250".to_owned()).split(',') {
        let (services, nodes) = size
            .split('x')
            .map(|number| number.parse().unwrap())
            .collect_tuple()
            .expect("write SERVICESxNODES");
        println!("\n{services} Services on {nodes} nodes");
        let bench = Bench::new(services, nodes);
        bench.agent();
        if bench.has_peer {
            bench.peer();
        }
        if nodes > 25 {
            bench.other_set_ups();
        }
    }
}

fn report(what: &str, values: impl IntoIterator<Item = f64>) {
    let values = values.into_iter().sorted_by(f64::total_cmp).collect_vec();
    println!(
        "  {what:<44}{:>12.2}  ({:.2} to {:.2}, {} runs)",
        values[values.len() / 2],
        values[0],
        values[values.len() - 1],
        values.len()
    );
}

struct Bench {
    kube: Kube,
    /// A database with the topology alone, which is copied for each run.
    topology: Nb,
    services: usize,
    nodes: usize,
    has_peer: bool,
}

impl Bench {
    fn new(services: usize, nodes: usize) -> Self {
        let (kube, has_peer) = (Kube::start(), std::env::var_os("OVNKUBE").is_some());
        kube.put_all((1..=nodes).map(ovnkube_node));
        let topology = if has_peer { Ovnkube::empty_nb() } else { Nb::with_nodes(nodes) };
        let bench = Self { kube, topology, services, nodes, has_peer };
        if has_peer {
            let builder = bench.start_peer(&bench.topology, &bench.topology.remote());
            becomes(nodes, || bench.topology.ctl("lr-list").matches("GR_").count());
            drop(builder);
            report("topology alone: NB, MB", [compacted_megabytes(&bench.topology)]);
            let nb = copy(&bench.topology);
            let (took, peer) = seconds_of(|| bench.start_peer(&nb, &nb.remote()));
            report_start(
                "peer with no Services",
                &[[took, cpu_seconds(&peer.process), megabytes(&peer.process, "VmHWM")]],
            );
            drop(peer);
            if bench.is_middle() {
                bench.report_new_node("peer with no Services", &nb, |remote| {
                    bench.start_peer(&nb, remote)
                });
            }
        }
        bench.kube.put_all(workload::objects(services, nodes));
        bench
    }

    /// The size at which the slowest measurements are made.
    fn is_middle(&self) -> bool {
        self.services > 1000 && self.nodes <= 25
    }

    fn start_agent(&self, remote: &str, flags: &[&str]) -> Agent {
        let agent = Agent::start(&self.kube, remote, flags);
        while agent.said("in sync") == 0 {
            assert_eq!(agent.said("ERROR"), 0);
            std::thread::sleep(Duration::from_millis(4));
        }
        agent
    }

    /// The peer's queue is first in, first out, so it has synced once it serves a Service made last.
    fn start_peer(&self, nb: &Nb, remote: &str) -> Ovnkube {
        let (canary, rows) = (
            service("canary", "10.96.0.10"),
            Monitor::marked(nb, "k8s.ovn.org/owner", "default/canary"),
        );
        let peer = Ovnkube::start(&self.kube, remote);
        peer.wait_for_workers();
        self.kube.put(&canary);
        rows.next("insert");
        self.kube.delete(&canary);
        rows.next("delete");
        peer
    }

    fn check(&self, nb: &Nb, flags: &[&str]) -> Ran {
        cli(
            &[
                &["check", "--nb", &nb.remote(), "--kubeconfig", &self.kube.kubeconfig("admin")],
                flags,
            ]
            .concat(),
            "",
        )
    }

    /// Cold syncs into copies of `topology`. The last agent is left running.
    fn cold_syncs(&self, who: &str, topology: &Nb, flags: &[&str]) -> (Nb, Agent) {
        let (mut costs, mut last) = (Vec::new(), None);
        for _ in 0..setting("RUNS", 3) {
            last.take();
            let nb = copy(topology);
            let (took, agent) = seconds_of(|| self.start_agent(&nb.remote(), flags));
            agent.settle();
            costs.push([took, cpu_seconds(&agent.process), megabytes(&agent.process, "VmHWM")]);
            last = Some((nb, agent));
        }
        report_start(who, &costs);
        last.unwrap()
    }

    fn agent(&self) {
        let recorded = copy(&self.topology);
        let relay = Relay::to(&recorded.database.tcp);
        self.start_agent(&relay.remote(), NB_ROLE).settle();
        let requests = relay.take_requests();
        let floor = |_| {
            seconds_of(|| measure::list(&self.kube)).0
                + measure::replay(&requests, &copy(&self.topology))
        };
        report("floor: list and replay, s", (0..setting("RUNS", 3)).map(floor));

        let (nb, agent) = self.cold_syncs("agent", &self.topology, &[]);
        report("agent: NB, MB", [compacted_megabytes(&nb)]);
        let cpu = cpu_seconds(&agent.process);
        let (watcher, commit) = measure::latency(&self.kube, &nb, 0);
        report("agent: p99 of a bare watcher, ms", [watcher]);
        report("agent: p99 to the commit, ms", [commit]);
        report("agent: CPU for a change, ms", [(cpu_seconds(&agent.process) - cpu) / 2.0]);
        for soaked in (1..=setting("SOAK", 0) / 10_000).map(|round| round * 10_000) {
            self.kube.put_all((soaked..soaked + 10_000).map(|at| workload::change(at).0));
            report(
                &format!("agent: memory after {soaked} changes, MB"),
                [megabytes(&agent.process, "VmRSS")],
            );
        }
        agent.settle();
        drop(agent);

        let restart = |_| {
            let (took, agent) = seconds_of(|| self.start_agent(&nb.remote(), NB_ROLE));
            assert_eq!(agent.metric("transactions_total"), 0);
            (took, megabytes(&agent.process, "VmHWM"))
        };
        let (times, peaks): (Vec<_>, Vec<_>) = (0..setting("RUNS", 3)).map(restart).unzip();
        report("agent: restart, s", times);
        report("agent: peak memory in a restart, MB", peaks);
        self.check(&nb, &[]).ok();
        if self.is_middle() {
            self.report_northd("agent", &nb);
            self.report_new_node("agent", &nb, |remote| self.start_agent(remote, NB_ROLE));
        }
    }

    fn peer(&self) {
        let nb = copy(&self.topology);
        let (took, peer) = seconds_of(|| self.start_peer(&nb, &nb.remote()));
        report_start(
            "peer",
            &[[took, cpu_seconds(&peer.process), megabytes(&peer.process, "VmHWM")]],
        );
        report("peer: p99 to the commit, ms", [measure::latency(&self.kube, &nb, 5000).1]);
        drop(peer);
        report("peer: NB, MB", [compacted_megabytes(&nb)]);
        let findings = self.check(
            &nb,
            &["--feature-gates", "ServiceTrafficDistribution=false,TopologyAwareHints=false"],
        );
        println!("  peer: {}", findings.out.lines().last().unwrap_or(&findings.err));
        if setting("PEER_RESTART", true) {
            report("peer: restart, s", [seconds_of(|| self.start_peer(&nb, &nb.remote())).0]);
        }
        if self.is_middle() {
            self.report_northd("peer", &nb);
            self.report_new_node("peer", &nb, |remote| self.start_peer(&nb, remote));
        }
    }

    fn report_northd(&self, who: &str, nb: &Nb) {
        let (flows, took) = measure::northd_cost(
            nb,
            &if self.has_peer { new_schema("sb") } else { SB_SCHEMA.into() },
        );
        report(&format!("{who}: SB logical flows"), [flows]);
        report(&format!("{who}: northd's recompute, s"), [took]);
    }

    /// Counts from the Node's creation until the writer has sent nothing of size for five seconds.
    fn report_new_node<Writer>(&self, who: &str, nb: &Nb, start: impl FnOnce(&str) -> Writer) {
        let (relay, n) = (Relay::to(&nb.database.tcp), self.nodes + 1);
        let writer = start(&relay.remote());
        let (before, mut sent) = (relay.bytes().0, 0);
        self.kube.put(ovnkube_node(n));
        if who == "agent" {
            nb.ctl(&node_commands(n));
        }
        while sent == 0 || relay.bytes().0 > sent + 1000 {
            sent = relay.bytes().0;
            std::thread::sleep(Duration::from_secs(5));
        }
        report(
            &format!("{who}: sent for a new node, kB"),
            [(sent.max(relay.bytes().0) - before) as f64 / 1000.0],
        );
        drop(writer);
        self.kube.delete(ovnkube_node(n));
    }

    fn other_set_ups(&self) {
        let zone = Nb::with_nodes(1);
        let (nb, _) = self.cold_syncs("one zone", &zone, NB_ROLE);
        self.check(&nb, &[]).ok();
        let relay = Relay::to(&format!("{}:6443", self.kube.host));
        Agent::with_kubeconfig(
            &self.kube.kubeconfig_through(&relay.address, "admin"),
            &nb.remote(),
            NB_ROLE,
        )
        .ready();
        report("one zone: read from the API server, MB", [relay.bytes().1 as f64 / 1e6]);

        let label = json!({"metadata": {"labels": {PROXY_LABEL: "ovn-nb-agent"}}});
        let hand_over = async |s| {
            drop(
                self.kube
                    .send("PATCH", &format!("/api/v1/namespaces/default/services/s{s}"), &label)
                    .await
                    .unwrap(),
            )
        };
        self.kube.runtime.block_on(futures::StreamExt::for_each_concurrent(
            futures::stream::iter(0..self.services),
            16,
            hand_over,
        ));
        let (nb, _) = self.cold_syncs("sidecar", &self.topology, SIDECAR);
        report("sidecar: NB, MB", [compacted_megabytes(&nb)]);
        self.check(&nb, &SIDECAR[2..]).ok();
    }
}

fn report_start(who: &str, costs: &[[f64; 3]]) {
    for (at, what) in ["cold sync, s", "CPU, s", "peak memory, MB"].into_iter().enumerate() {
        report(&format!("{who}: {what}"), costs.iter().map(|cost| cost[at]));
    }
}
