//! What ovnkube costs.

use std::time::Instant;

use crate::churn::Churn;
use crate::measure::{Cost, compacted_megabytes, copy, report_costs};
use crate::report::report;
use crate::support::*;
use crate::{Bench, CHANGES};

/// ovnkube ignores hints, so its rows are checked as if they were off.
const NO_HINTS: &[&str] =
    &["--feature-gates", "ServiceTrafficDistribution=false,TopologyAwareHints=false"];

/// The database that ovnkube builds for the nodes.
pub fn topology(kube: &Kube, nodes: usize) -> Nb {
    let nb = Ovnkube::empty_nb();
    let _builder = start(kube, &nb, &nb.remote());
    becomes(nodes, || nb.ctl("lr-list").matches("GR_").count());
    nb
}

/// The costs that are subtracted from those with Services.
pub fn without_services(bench: &Bench) {
    let nb = cold_syncs(bench, "peer with no Services").0;
    if bench.is_middle() {
        report("peer with no Services: sent for a new node, kB", [new_node_cost(bench, &nb)]);
    }
}

pub fn with_services(bench: &Bench) {
    let (nb, peer) = cold_syncs(bench, "peer");
    let churn = Churn::run(&bench.kube, &Monitor::of_all(&nb), 5000..5000 + CHANGES);
    report("peer: p99 to the commit, ms", [churn.p99_to_commit()]);
    drop(peer);
    report("peer: NB, MB", [compacted_megabytes(&nb)]);
    let findings = bench.check(&nb, NO_HINTS);
    println!("  peer: {}", findings.out.lines().last().unwrap_or(&findings.err));
    let cost = start(&bench.kube, &nb, &nb.remote()).0;
    report_costs("peer: restart", &[cost]);
    if bench.is_middle() {
        bench.report_northd("peer", &nb);
        report("peer: sent for a new node, kB", [new_node_cost(bench, &nb)]);
    }
}

/// The last one is left running.
fn cold_syncs(bench: &Bench, who: &str) -> (Nb, Ovnkube) {
    let mut costs = Vec::new();
    loop {
        let nb = copy(&bench.topology);
        let (cost, peer) = start(&bench.kube, &nb, &nb.remote());
        costs.push(cost);
        if costs.len() >= setting("PEER_RUNS", 3) {
            report_costs(&format!("{who}: cold sync"), &costs);
            return (nb, peer);
        }
    }
}

/// Its queue is first in, first out, so it has synced once it serves a Service that was made last.
fn start(kube: &Kube, nb: &Nb, remote: &str) -> (Cost, Ovnkube) {
    let canary = service("canary", "10.96.0.10");
    let rows = Monitor::marked(nb, "k8s.ovn.org/owner", "default/canary");
    let mut peer = Ovnkube::start(kube, remote);
    let started = Instant::now();
    peer.wait_for_workers();
    kube.put(&canary);
    let cost = Cost::of(&peer.process, (rows.next("insert") - started).as_secs_f64());
    kube.delete(&canary);
    rows.next("delete");
    (cost, peer)
}

fn new_node_cost(bench: &Bench, nb: &Nb) -> f64 {
    bench.new_node_cost(nb, |remote| start(&bench.kube, nb, remote), |_| ())
}
