//! What Services cost one node of a large cluster. `make bench` runs this inside the
//! sandbox's n1. Arguments choose some of the steps.

#[path = "../../tests/support/mod.rs"]
#[macro_use]
mod support;

mod changes;
mod cost;
mod host;
mod latency;
mod on_demand;
mod proxy;
#[path = "../report.rs"]
mod report;
mod scrapes;

use futures::StreamExt;
use serde_json::{Value, json};

use self::proxy::{Kind, Proxy};
use self::report::report;
use self::support::*;

const SERVICES: usize = 10_000;
const FEW_SERVICES: usize = 200;
const NODES: usize = 250;

type Step = fn(&Api);

/// Each needs the cluster as those before it have left it.
const STEPS: [(&str, Step); 14] = [
    ("baseline", without_services),
    ("few", with_few_services),
    ("load", load),
    ("agent", |api| measure(api, Kind::Agent(&[]))),
    ("scrapes", scrapes::report_costs),
    ("on-demand", |api| measure(api, Kind::Agent(on_demand::FLAGS))),
    ("cold-connections", on_demand::report_cold_connections),
    ("curve", |_| on_demand::report_curve()),
    ("switches", |_| {
        cost::report_cold_starts(Kind::Agent(&["--cluster-ips-on-switches"]), SERVICES);
    }),
    ("bytes", bytes_at_a_start),
    ("hand-back", |api| hand_back(api, |_| true)),
    ("ovnkube", |api| match host::has_ovnkube() {
        true => measure(api, Kind::Ovnkube),
        false => host::control("resume_network"),
    }),
    ("kube-proxy", |api| measure(api, Kind::KubeProxy)),
    ("tenfold", |_| on_demand::report_tenfold()),
];

fn main() {
    let (api, chosen) = (host::api(), Vec::from_iter(std::env::args().skip(1)));
    for (name, step) in STEPS {
        if chosen.is_empty() || chosen.iter().any(|step| step == name) {
            println!("\n{name}");
            step(&api);
        }
    }
}

fn without_services(api: &Api) {
    let own = api.get(global("v1", "Node", "n1"));
    api.put_all((2..=NODES).map(|n| workload::remote_node(n, &own)));
    api.put(global("v1", "Namespace", changes::NAMESPACE));
    host::wait_for_routes(NODES);
    host::control("save_topology");
    for kind in [Kind::KubeProxy, Kind::Ovnkube] {
        cost::record_baseline(kind);
    }
}

fn with_few_services(api: &Api) {
    api.put_all(workload::services(FEW_SERVICES, NODES));
    changes::report_costs(api, &Proxy::start_cold(Kind::Agent(&[])));
}

fn load(api: &Api) {
    let made = workload::services(FEW_SERVICES, NODES).count();
    api.put_all(workload::services(SERVICES, NODES).skip(made));
}

fn measure(api: &Api, kind: Kind) {
    let proxy = cost::report_cold_starts(kind, SERVICES);
    changes::report_costs(api, &proxy);
    latency::report_all(api, &proxy);
}

fn bytes_at_a_start(api: &Api) {
    let read = |what: &str| {
        for flags in [&[][..], &["--watch", "labelled"]] {
            let label = format!("read with {what} handed over {}, MB", flags.join(" "));
            report(&label, [Proxy::bytes_to_start(flags) as f64 / 1e6]);
        }
    };
    read("all");
    // A step of 101 keeps the workload's mix of kinds.
    hand_back(api, |number| number % 101 != 0);
    read("a hundredth");
}

/// Takes the label off these Services and, as Kubernetes would, off their slices.
fn hand_back(api: &Api, is_chosen: impl Fn(usize) -> bool) {
    let patch = &json!({"metadata": {"labels": {PROXY_LABEL: null}}});
    for (root, plural) in [("api/v1", "services"), ("apis/discovery.k8s.io/v1", "endpointslices")] {
        let path = &format!("/{root}/namespaces/default/{plural}");
        let list = api.request("GET", &format!("{path}?labelSelector={PROXY_LABEL}"), &Value::Null);
        let list = list.unwrap();
        let names = list["items"].as_array().unwrap().iter();
        let names = names.map(|item| item["metadata"]["name"].as_str().unwrap());
        let chosen = names.filter(|name| workload::number_of(name).is_some_and(&is_chosen));
        let send =
            async |name| drop(api.send("PATCH", &format!("{path}/{name}"), patch).await.unwrap());
        api.runtime.block_on(futures::stream::iter(chosen).for_each_concurrent(16, send));
    }
}
