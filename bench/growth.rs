//! What the agent's own process costs at ten times the size. `make bench` runs it.

#[path = "../tests/support/mod.rs"]
#[macro_use]
mod support;

mod report;

use itertools::Itertools;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use self::report::report;
use self::support::*;

/// What etcd takes in one transaction.
const MOST_OPERATIONS: usize = 128;

fn main() {
    for (services, nodes) in [(10_000, 250), (100_000, 2500)] {
        println!("\n{services} Services on {nodes} nodes");
        let kube = Kube::start();
        let remote = (2..=nodes).map(|n| workload::remote_node(n, &Value::Null).0);
        store(
            &kube,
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

/// Writes straight into etcd, since the API server would take an hour to admit so many.
fn store(kube: &Kube, objects: impl Iterator<Item = Value>) {
    let put = |object: Value| {
        let text = |key| object["metadata"][key].as_str().unwrap();
        let key = match object["kind"].as_str().unwrap() {
            "Node" => format!("/registry/minions/{}", text("name")),
            "Service" => format!("/registry/services/specs/default/{}", text("name")),
            _ => format!("/registry/endpointslices/default/{}", text("name")),
        };
        let [key, value] = [key, object.to_string()].map(|it| ByteString(it.into()));
        json!({"requestPut": {"key": key, "value": value}})
    };
    for puts in &objects.map(put).chunks(MOST_OPERATIONS) {
        let line = format!("curl -sf --data-binary @- http://{}:2379/v3/kv/txn", kube.host);
        run(&mut command(&line), json!({"success": puts.collect_vec()}).to_string().as_bytes())
            .ok();
    }
}
