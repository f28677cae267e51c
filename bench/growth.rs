//! What the agent's own process costs at ten times the size. `make bench` runs it.

#[path = "../tests/support/mod.rs"]
#[macro_use]
mod support;

mod report;

use serde_json::Value;

use self::report::report;
use self::support::*;

fn main() {
    for (services, nodes) in [(10_000, 250), (100_000, 2500)] {
        println!("\n{services} Services on {nodes} nodes");
        let kube = Kube::start();
        let remote = (2..=nodes).map(|n| workload::remote_node(n, &Value::Null).0);
        workload::store(
            &kube.host.to_string(),
            [node(1).0].into_iter().chain(remote).chain(workload::services(services, nodes)),
        );
        let start = |_| {
            let nb = Nb::with_nodes(1);
            let agent = Agent::start(&kube, &nb.remote(), &["--role", "nb"]);
            until("the agent", || agent.said("in sync") > 0);
            agent.settle();
            assert!(agent.metric("operations") > services as u64);
            (agent.process.cpu_seconds(), agent.process.process().megabytes("VmHWM"))
        };
        let (cpu, memory): (Vec<_>, Vec<_>) = (0..setting("RUNS", 3)).map(start).unzip();
        report("cold start, CPU, s", cpu);
        report("peak memory, MB", memory);
    }
}
