//! The CPU and the memory of a cold start, for each process.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;

use crate::proxy::{Kind, Proxy};
use crate::report::report;
use crate::support::*;
use crate::{host, on_demand};

/// northd and ovn-controller give memory back after 30 s of rest.
const REST: Duration = Duration::from_secs(33);

const MEASURES: [&str; 4] =
    ["CPU, s", "peak memory, MB", "memory at rest, MB", "idle, % of a core"];

/// The measures of each process.
type Usage = BTreeMap<String, [f64; 4]>;

fn usage(proxy: &Proxy) -> Usage {
    let cpu = || proxy.processes.iter().map(|(_, process)| process.cpu_seconds()).collect_vec();
    let started = cpu();
    std::thread::sleep(REST);
    let rested = cpu();
    let peaks = proxy.processes.iter().map(|(_, process)| process.megabytes("VmHWM")).collect_vec();
    // The servers give memory back when they compact, which they would do within half an hour.
    host::control("compact_databases");
    let of = |(at, (name, process)): (usize, &(&str, Process))| {
        let idle = (rested[at] - started[at]) / REST.as_secs_f64() * 100.0;
        (name.to_string(), [started[at], peaks[at], process.megabytes("VmRSS"), idle])
    };
    proxy.processes.iter().enumerate().map(of).collect()
}

fn baseline_file(kind: Kind) -> &'static str {
    if kind == Kind::KubeProxy { "/run/kube-proxy.baseline" } else { "/run/ovn.baseline" }
}

/// Keeps the costs with no Services, which are subtracted from all others.
pub fn record_baseline(kind: Kind) {
    let usage = usage(&Proxy::start_cold(kind));
    std::fs::write(baseline_file(kind), serde_json::to_string(&usage).unwrap()).unwrap();
    report_usages(&[usage]);
}

/// The usage without the baseline.
fn net_usage(proxy: &Proxy) -> Usage {
    let baseline =
        std::fs::read_to_string(baseline_file(proxy.kind)).expect("run the baseline first");
    let baseline: Usage = serde_json::from_str(&baseline).unwrap();
    let mut usage = usage(proxy);
    for (name, before) in &baseline {
        usage.get_mut(name).unwrap().iter_mut().zip(before).for_each(|(used, less)| *used -= less);
    }
    usage
}

/// The memory of all processes at rest.
pub fn net_memory(proxy: &Proxy) -> f64 {
    net_usage(proxy).values().map(|[_, _, at_rest, _]| at_rest).sum()
}

/// The last one is left running.
pub fn report_cold_starts(kind: Kind, services: usize) -> Proxy {
    let (mut usages, mut times) = (Vec::new(), Vec::new());
    loop {
        let proxy = Proxy::start_cold(kind);
        let mut least_rows = services;
        if kind == Kind::Agent(on_demand::FLAGS) {
            on_demand::use_services(&proxy, services, on_demand::DEFAULT_PERCENT);
            least_rows = services * on_demand::DEFAULT_PERCENT / 100;
        }
        let usage = net_usage(&proxy);
        let rows = host::load_balancers();
        assert!(kind == Kind::KubeProxy || rows > least_rows, "it rested at {rows} rows");
        usages.push(usage);
        times.push(proxy.took.as_secs_f64());
        if usages.len() >= setting("RUNS", 3) {
            report("rows", [rows as f64]);
            report("until all are quiet, s", times);
            report_usages(&usages);
            return proxy;
        }
    }
}

fn report_usages(usages: &[Usage]) {
    for (at, measure) in MEASURES.iter().enumerate() {
        for name in usages[0].keys() {
            report(&format!("{measure}: {name}"), usages.iter().map(|usage| usage[name][at]));
        }
        let whole = usages.iter().map(|usage| usage.values().map(|figures| figures[at]).sum());
        report(&format!("{measure}: in all"), whole);
    }
}
