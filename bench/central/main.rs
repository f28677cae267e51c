//! `make bench-central`. docs/performance.md says what is measured and how.

#[path = "../../tests/support/mod.rs"]
#[macro_use]
mod support;

mod agent;
mod churn;
mod floor;
mod measure;
mod peer;
#[path = "../report.rs"]
mod report;
mod workload;

use std::time::Duration;

use itertools::Itertools;

use self::report::report;
use self::support::*;

/// How many changes a latency is taken over.
const CHANGES: usize = 2000;

fn main() {
    for size in setting("SIZES", "1000x25,10000x25,10000x250".to_owned()).split(',') {
        let numbers = size.split('x').map(|number| number.parse().unwrap());
        let (services, nodes) = numbers.collect_tuple().expect("write SERVICESxNODES");
        println!("\n{services} Services on {nodes} nodes");
        let (kube, has_peer) = (Kube::start(), std::env::var_os("OVNKUBE").is_some());
        kube.put_all((1..=nodes).map(ovnkube_node));
        let topology = if has_peer { peer::topology(&kube, nodes) } else { Nb::with_nodes(nodes) };
        let schema = if has_peer { new_schema("sb") } else { SB_SCHEMA.into() };
        let bench = Bench { kube, topology, sb_schema: schema, services, nodes };
        report("topology alone: NB, MB", [measure::compacted_megabytes(&bench.topology)]);
        if has_peer {
            peer::without_services(&bench);
        }
        bench.kube.put_all(workload::objects(services, nodes));
        agent::alone(&bench);
        if has_peer {
            peer::with_services(&bench);
        }
        if nodes > 25 {
            agent::in_one_zone(&bench);
        }
        // Only ovnkube's topology has the groups that a sidecar must make do with.
        if nodes > 25 && has_peer {
            agent::as_sidecar(&bench);
        }
    }
}

/// The cluster of one size.
struct Bench {
    kube: Kube,
    /// A database with the topology alone, which is copied for each run.
    topology: Nb,
    sb_schema: String,
    services: usize,
    nodes: usize,
}

impl Bench {
    /// The size at which the slowest measurements are made.
    fn is_middle(&self) -> bool {
        self.services > 1000 && self.nodes <= 25
    }

    fn check(&self, nb: &Nb, flags: &[&str]) -> Ran {
        let (remote, kubeconfig) = (nb.remote(), self.kube.kubeconfig("admin"));
        cli(&[&["check", "--nb", &remote, "--kubeconfig", &kubeconfig], flags].concat(), "")
    }

    fn report_northd(&self, who: &str, nb: &Nb) {
        let (flows, took) = measure::northd_cost(nb, &self.sb_schema);
        report(&format!("{who}: SB logical flows"), [flows]);
        report(&format!("{who}: northd's recompute, CPU, s"), [took]);
    }

    /// The kilobytes that a writer sends for a new Node, until it has sent nothing of size for five
    /// seconds. `then` is given the node's number once it exists.
    fn new_node_cost<Writer>(
        &self,
        nb: &Nb,
        start: impl FnOnce(&str) -> Writer,
        then: impl FnOnce(usize),
    ) -> f64 {
        let (relay, n) = (Relay::to(&nb.database.tcp), self.nodes + 1);
        let writer = start(&relay.remote());
        let (before, mut sent) = (relay.bytes().0, 0);
        self.kube.put(ovnkube_node(n));
        then(n);
        while sent == 0 || relay.bytes().0 > sent + 1000 {
            sent = relay.bytes().0;
            std::thread::sleep(Duration::from_secs(5));
        }
        let cost = (relay.bytes().0 - before) as f64 / 1000.0;
        drop(writer);
        self.kube.delete(ovnkube_node(n));
        cost
    }
}
