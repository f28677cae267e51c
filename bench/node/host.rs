//! The node that this runs on, and its daemons.

use std::fs::read_to_string;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::*;

pub const NB_SOCKET: &str = "/run/ovn/ovnnb_db.sock";
pub const SB_SOCKET: &str = "/run/ovn/ovnsb_db.sock";
pub const KUBECONFIG: &str = "/shared/kubeconfig";
pub const ETCD: &str = "198.18.0.4";

const VSWITCHD: &str = "ovs-vswitchd";
const PID_FILES: [(&str, &str); 6] = [
    ("ovnkube", "ovnkube"),
    ("NB server", "ovn/ovnnb_db"),
    ("northd", "northd"),
    ("SB server", "ovn/ovnsb_db"),
    ("ovn-controller", "controller"),
    (VSWITCHD, "vswitchd"),
];

pub type Processes = Vec<(&'static str, Process)>;

pub fn api() -> Api {
    Api::of(&read_to_string(KUBECONFIG).expect("this runs in the sandbox; use make bench"))
}

pub fn has_ovnkube() -> bool {
    std::env::var("SANDBOX_NETWORK").is_ok_and(|network| network == "ovnkube")
}

pub fn output(line: &str) -> String {
    run(&mut command(line), b"").ok()
}

/// Runs a function of the sandbox's scripts.
pub fn control(line: &str) {
    output(&format!("/sandbox/start.sh {line}"));
}

/// Those that run.
pub fn daemons() -> Processes {
    let of = |&(name, file): &(_, &str)| {
        let process =
            Process(read_to_string(format!("/run/{file}.pid")).ok()?.trim().parse().ok()?);
        process.is_alive().then_some((name, process))
    };
    PID_FILES.iter().filter_map(of).collect()
}

/// Waits until ovnkube has a route to each node's pods.
pub fn wait_for_routes(nodes: usize) {
    let routes = || output("ovn-nbctl lr-route-list ovn_cluster_router").matches("10.244.").count();
    until("every node's routes", || !has_ovnkube() || routes() >= nodes);
    wait_until_quiet(&daemons(), Duration::from_secs(2));
}

/// Returns the start of the first span in which they used under 5% of a core together.
/// ovs-vswitchd does not count, since the userspace datapath never rests.
pub fn wait_until_quiet(processes: &Processes, span: Duration) -> Instant {
    let counted =
        || processes.iter().filter(|(name, _)| *name != VSWITCHD).map(|(_, process)| process);
    let used = || counted().map(Process::cpu_seconds).sum::<f64>();
    loop {
        let (start, before) = (Instant::now(), used());
        sleep(span);
        if used() - before < span.as_secs_f64() * 0.05 && !counted().any(Process::has_children) {
            return start;
        }
    }
}

/// The rows of NB's load balancers.
pub fn load_balancers() -> usize {
    output("ovn-nbctl --bare --columns _uuid list Load_Balancer").split_whitespace().count()
}

/// All that has come in from the API server's network.
pub fn received_bytes() -> u64 {
    read_to_string("/sys/class/net/eth0/statistics/rx_bytes").unwrap().trim().parse().unwrap()
}

/// Tells northd and ovn-controller the same.
pub fn engines(words: &str) -> [(&'static str, String); 2] {
    ["ovn-northd", "ovn-controller"]
        .map(|daemon| (daemon, output(&format!("ovn-appctl -t {daemon} inc-engine/{words}"))))
}
