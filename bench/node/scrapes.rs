//! What reading the traffic counters costs a node that has rows for every Service.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use itertools::Itertools;

use crate::proxy::{Kind, Proxy};
use crate::report::report;
use crate::support::*;
use crate::{NODES, SERVICES, changes, host};

const INTERVAL: Duration = Duration::from_secs(15);
/// Only some scrapes read all flows, and those cost the most.
const SCRAPES: usize = 10;
/// A node counts no more ports than this one by one.
const MAX_SERIES: usize = 5_000;
const STATE_DIR: &str = "/run/scraped-agent";

pub fn report_costs(api: &Api) {
    // The sums of an earlier run would pass for this one's.
    std::fs::remove_dir_all(STATE_DIR).ok();
    let mut proxy = Proxy::start_cold(Kind::Agent(&["--state-dir", STATE_DIR]));
    let services = workload::services(SERVICES, NODES).filter(|object| object["kind"] == "Service");
    let addresses = services
        .map(|service| service["spec"]["clusterIPs"][0].as_str().unwrap().to_owned())
        .collect_vec();
    // The host's packets then meet the switch, as a pod's do.
    host::output("ip route replace 10.96.0.0/17 via 10.244.1.1");
    for percent in [2, 20, 100] {
        // A step that shares no factor with ten keeps the workload's mix of kinds.
        let chosen = addresses
            .iter()
            .enumerate()
            .filter(|(number, _)| number * 7_919 % SERVICES < SERVICES * percent / 100);
        let chosen = chosen.map(|(_, address)| address.as_str()).collect_vec();
        // The first scrapes find all those Services new.
        connect_to_each(&chosen);
        until("the Services to be counted", || {
            proxy.series("service_connections_total") >= chosen.len().min(MAX_SERIES)
        });
        let mut costs = Vec::new();
        let mut sums = vec![scrape(&proxy).1];
        for _ in 0..SCRAPES {
            let next = Instant::now() + INTERVAL;
            connect_to_each(&chosen);
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
            let (cost, sum) = scrape(&proxy);
            costs.push(cost);
            sums.push(sum);
        }
        report(
            &format!("{percent}% in use: a scrape, ms in the agent"),
            costs.iter().map(|[agent, _]| *agent),
        );
        report(
            &format!("{percent}% in use: a scrape, ms in ovs-vswitchd"),
            costs.iter().map(|[_, vswitchd]| *vswitchd),
        );
        report(
            &format!("{percent}% in use: the dearest scrapes, ms"),
            costs.iter().map(|cost| cost.iter().sum()).sorted_by(f64::total_cmp).rev().take(3),
        );
        report(
            &format!("{percent}% in use: scrapes with new sums, of {SCRAPES}"),
            [sums.iter().dedup().count() as f64 - 1.0],
        );
        let mean = costs.iter().flatten().sum::<f64>() / SCRAPES as f64;
        report(
            &format!("{percent}% in use: one every 15 s, % of a core"),
            [mean / INTERVAL.as_millis() as f64 * 100.0],
        );
    }
    host::output("ip route del 10.96.0.0/17");
    // After an endpoint's sudden loss, the agent looks through all the unanswered SYNs that conntrack still has.
    println!("with the unanswered connections");
    changes::report_costs(api, &proxy);
    println!("without them");
    proxy.restart_agent(|| {
        host::output("ovs-appctl dpctl/flush-conntrack netdev@ovs-netdev");
        host::output("conntrack -F");
    });
    changes::report_costs(api, &proxy);
    drop(proxy);
    println!("with --no-traffic-metrics");
    changes::report_costs(api, &Proxy::start_cold(Kind::Agent(&["--no-traffic-metrics"])));
}

/// The backends do not exist, so each connection is only its SYN.
fn connect_to_each(addresses: &[&str]) {
    for address in addresses {
        let socket = SocketAddr::new(address.parse().unwrap(), 80);
        TcpStream::connect_timeout(&socket, Duration::from_millis(1)).ok();
    }
}

/// Gives the milliseconds of CPU in the agent and in ovs-vswitchd, and the sum of the connections. Neither process has
/// its use at rest subtracted.
fn scrape(proxy: &Proxy) -> ([f64; 2], u64) {
    let (_, vswitchd) = proxy.processes.iter().find(|(name, _)| *name == "ovs-vswitchd").unwrap();
    let used = || [proxy.own().cpu_seconds(), vswitchd.cpu_seconds()];
    let before = used();
    let text = proxy.scrape();
    let after = used();
    let sum = |metric: &str| -> u64 {
        let lines = text.lines().filter(|line| line.starts_with(&format!("ovn_nb_agent_{metric}")));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    let failures = sum("traffic_read_failures_total");
    assert!(failures <= 1, "{failures} reads have failed");
    ([0, 1].map(|at| (after[at] - before[at]) * 1000.0), sum("service_connections_total"))
}
