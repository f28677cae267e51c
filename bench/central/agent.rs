//! What the agent costs, in each of its set-ups.

use std::time::Duration;

use futures::StreamExt;
use itertools::Itertools;
use serde_json::json;

use crate::churn::Churn;
use crate::floor::Floor;
use crate::measure::{Cost, compacted_megabytes, copy, report_costs, seconds_of};
use crate::report::report;
use crate::support::*;
use crate::{Bench, CHANGES, workload};

const NB_ROLE: &[&str] = &["--role", "nb"];
const LABELLED: &[&str] = &["--services", "labelled"];
/// Memory is read after each round of this many changes.
const SOAK_ROUND: usize = 10_000;

/// With `--services all`.
pub fn alone(bench: &Bench) {
    cold_syncs_beside_the_floor(bench);
    waits_in_a_bulk_sync(bench);
    let nb = copy(&bench.topology);
    let agent = timed_start(bench, &nb, &[]).1;
    report("agent: NB, MB", [compacted_megabytes(&nb)]);
    changes(bench, &nb, &agent);
    drop(agent);

    let restart = || {
        let (cost, agent) = timed_start(bench, &nb, NB_ROLE);
        assert_eq!(agent.metric("operations"), 0);
        cost
    };
    report_costs("agent: restart", &runs(restart));
    bench.check(&nb, &[]).ok();
    if bench.is_middle() {
        bench.report_northd("agent", &nb);
        let add_its_rows = |n| drop(nb.ctl(&node_commands(n)));
        let cost = bench.new_node_cost(&nb, |remote| start(bench, remote, NB_ROLE), add_its_rows);
        report("agent: sent for a new node, kB", [cost]);
    }
}

pub fn in_one_zone(bench: &Bench) {
    let zone = Nb::with_nodes(1);
    report_costs("one zone: cold sync", &runs(|| cold_sync(bench, &zone, &[]).0));
    let relay = Relay::to(&format!("{}:6443", bench.kube.host));
    let kubeconfig = bench.kube.kubeconfig_through(&relay.address, "admin");
    Agent::with_kubeconfig(&kubeconfig, &zone.remote(), NB_ROLE).ready();
    report("one zone: read from the API server, MB", [relay.bytes().1 as f64 / 1e6]);
}

/// Hands every Service over, for good.
pub fn as_sidecar(bench: &Bench) {
    let label = json!({"metadata": {"labels": {PROXY_LABEL: "ovn-nb-agent"}}});
    let hand_over = async |s| {
        let path = format!("/api/v1/namespaces/default/services/s{s}");
        bench.kube.send("PATCH", &path, &label).await.unwrap();
    };
    let services = futures::stream::iter(0..bench.services);
    bench.kube.runtime.block_on(services.for_each_concurrent(16, hand_over));
    let sync = || {
        let (cost, nb) = cold_sync(bench, &bench.topology, LABELLED);
        (cost, compacted_megabytes(&nb))
    };
    let (costs, sizes): (Vec<_>, Vec<_>) = runs(sync).into_iter().unzip();
    report_costs("sidecar: cold sync", &costs);
    report("sidecar: NB, MB", sizes);
}

/// The two take turns, so that a slow minute of the machine's falls on both.
fn cold_syncs_beside_the_floor(bench: &Bench) {
    let recorded = copy(&bench.topology);
    let relay = Relay::to(&recorded.database.tcp);
    start(bench, &relay.remote(), NB_ROLE).settle();
    let requests = relay.take_requests();
    let pair = || {
        let floor = Floor::of(bench, &requests);
        let nb = copy(&bench.topology);
        let loading = nb.database.server.cpu_seconds();
        let cost = timed_start(bench, &nb, &[]).0;
        let server = nb.database.server.cpu_seconds() - loading;
        bench.check(&nb, &[]).ok();
        (floor, cost, server)
    };
    let (floors, costs, servers): (Vec<_>, Vec<_>, Vec<_>) = runs(pair).into_iter().multiunzip();
    report("floor: list, s", floors.iter().map(|floor| floor.list));
    report("floor: replay, s", floors.iter().map(|floor| floor.replay));
    report("floor, s", floors.iter().map(Floor::seconds));
    report_costs("agent: cold sync", &costs);
    report("agent: cold sync, ovsdb-server's CPU, s", servers);
    let ratios = costs.iter().zip(&floors).map(|(cost, floor)| cost.seconds / floor.seconds());
    report("agent: cold sync, times the floor", ratios);
}

/// Makes changes from the moment that the first batch is in.
fn waits_in_a_bulk_sync(bench: &Bench) {
    let waits = |run: usize| {
        let nb = copy(&bench.topology);
        let monitor = Monitor::of_all(&nb);
        let _agent = Agent::start(&bench.kube, &nb.remote(), NB_ROLE);
        monitor.next("insert");
        let first = 10_000 + run * workload::CHANGING;
        let churn = Churn::run(&bench.kube, &monitor, first..first + workload::CHANGING);
        churn.batches_ahead().collect_vec()
    };
    let waits = (0..setting("RUNS", 5)).flat_map(waits).counts();
    println!(
        "  agent: changes by the bulk batches ahead of them: {:?}",
        waits.iter().sorted().format(", ")
    );
}

fn changes(bench: &Bench, nb: &Nb, agent: &Agent) {
    let cpu = agent.process.cpu_seconds();
    let churn = Churn::run(&bench.kube, &Monitor::of_all(nb), 0..CHANGES);
    let each = (agent.process.cpu_seconds() - cpu) * 1000.0 / CHANGES as f64;
    report("agent: p99 of a bare watcher, ms", [churn.p99_to_watcher()]);
    report("agent: p99 to the commit, ms", [churn.p99_to_commit()]);
    report("agent: CPU for a change, ms", [each]);
    for soaked in (SOAK_ROUND..=setting("SOAK", 0)).step_by(SOAK_ROUND) {
        bench.kube.put_all((soaked..soaked + SOAK_ROUND).map(|at| workload::change(at).0));
        let memory = agent.process.process().megabytes("VmRSS");
        report(&format!("agent: memory after {soaked} changes, MB"), [memory]);
    }
    agent.settle();
}

/// Syncs the `nb` role into a copy of `topology`, and checks the result.
fn cold_sync(bench: &Bench, topology: &Nb, serving: &[&str]) -> (Cost, Nb) {
    let nb = copy(topology);
    let cost = timed_start(bench, &nb, &[NB_ROLE, serving].concat()).0;
    bench.check(&nb, serving).ok();
    (cost, nb)
}

/// The time is that until it is ready; its CPU and memory also cover the check of its own writes.
fn timed_start(bench: &Bench, nb: &Nb, flags: &[&str]) -> (Cost, Agent) {
    // The last agent was killed, and its Lease would keep this one from leading.
    bench.kube.delete(namespaced("coordination.k8s.io/v1", "Lease", "ovn-nb-agent"));
    let (seconds, agent) = seconds_of(|| start(bench, &nb.remote(), flags));
    agent.settle();
    assert_eq!(agent.metric("leader") == 1, flags.is_empty());
    (Cost::of(&agent.process, seconds), agent)
}

fn start(bench: &Bench, remote: &str, flags: &[&str]) -> Agent {
    let mut agent = Agent::start(&bench.kube, remote, flags);
    while !agent.process.log().contains("in sync") {
        assert!(agent.process.is_running(), "the agent has ended");
        std::thread::sleep(Duration::from_millis(4));
    }
    assert_eq!(agent.said("ERROR"), 0);
    agent
}

fn runs<T>(run: impl FnMut() -> T) -> Vec<T> {
    std::iter::repeat_with(run).take(setting("RUNS", 5)).collect()
}
