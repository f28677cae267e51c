//! What a node spends when it has rows only for the Services that it uses.

use std::net::UdpSocket;
use std::time::Duration;

use itertools::Itertools;

use crate::changes::NAMESPACE;
use crate::proxy::{Kind, Proxy};
use crate::report::{report, report_percentiles};
use crate::support::*;
use crate::{NODES, SERVICES, cost, host};

/// No Service is evicted while it is measured.
pub const FLAGS: &[&str] = &["--programming=on-demand", "--eviction-interval=24h"];
pub const DEFAULT_PERCENT: usize = 2;

/// A round has so few cold connections that the share of warm Services stays near the usual one.
const ROUND: usize = 200;
/// The backend of the cold connections. A Service with a pod on this node would never be cold.
const OUTSIDE: &str = "192.0.2.1";

/// Sends a datagram from the host to this share of the Services, and waits until they have their rows.
pub fn use_services(proxy: &Proxy, count: usize, percent: usize) {
    let services = workload::services(count, NODES).filter(|object| object["kind"] == "Service");
    // A step that shares no factor with ten keeps the workload's mix of kinds.
    let chosen =
        services.enumerate().filter(|(number, _)| number * 7_919 % count < count * percent / 100);
    let addresses =
        chosen.map(|(_, service)| service["spec"]["clusterIPs"][0].as_str().unwrap().to_owned());
    // Past 50,000 Services the cluster IPs leave the sandbox's Service CIDR, and ovnkube gives the host no route to them.
    host::output("ip route replace 10.97.0.0/16 via 10.244.1.1");
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    for addresses in addresses.collect_vec().chunks(ROUND) {
        until("the Services to be warm", || {
            let sets = host::output("ovn-nbctl --bare --columns addresses list Address_Set");
            let listed: std::collections::HashSet<_> = sets.split_whitespace().collect();
            let cold =
                addresses.iter().filter(|address| listed.contains(address.as_str())).collect_vec();
            for address in &cold {
                socket.send_to(b"", (address.as_str(), 80)).unwrap();
            }
            proxy.settle();
            cold.is_empty()
        });
    }
    host::wait_until_quiet(&proxy.processes, Duration::from_secs(2));
}

/// One node agent uses more and more of the Services.
pub fn report_curve() {
    let proxy = Proxy::start_cold(Kind::Agent(FLAGS));
    for percent in [1, 10, 25, 50, 100] {
        use_services(&proxy, SERVICES, percent);
        report(
            &format!("{percent}% in use: Services with rows"),
            proxy.metric("programmed_services"),
        );
        report(&format!("{percent}% in use: memory at rest, MB"), [cost::net_memory(&proxy)]);
    }
}

/// A cold start with ten times the Services, on as many nodes as before.
pub fn report_tenfold() {
    let count = 10 * SERVICES;
    host::control("stop_proxies");
    workload::store(host::ETCD, workload::services(count, NODES));
    cost::report_cold_starts(Kind::Agent(FLAGS), count);
}

/// A pod connects to cold Services, one after the other.
pub fn report_cold_connections(api: &Api) {
    let mut proxy = Proxy::start_cold(Kind::Agent(FLAGS));
    use_services(&proxy, SERVICES, DEFAULT_PERCENT);
    let objects = (1..=ROUND).flat_map(|number| {
        let name = format!("{NAMESPACE}/cold{number}");
        [service(&name, &format!("10.96.220.{number}")), slice(&name, &[OUTSIDE])]
    });
    let objects = objects.map(|object| object.handed_over().0).collect_vec();
    api.put_all(objects.iter().cloned());
    let in_pod = |line: &str| host::output(&format!("ip netns exec p1a {line}"));
    in_pod(&format!("peer ask tcp {OUTSIDE}:8080 2"));
    let repeated_syns = || {
        let counters = in_pod("nstat -asz TcpExtTCPSynRetrans");
        counters.split_whitespace().nth(2).unwrap().parse::<f64>().unwrap()
    };
    let repeated_before = repeated_syns();
    let mut times = Vec::new();
    while times.len() < setting("COLD_CONNECTIONS", 10_000) {
        // A new node agent gives the pod its whole budget again. It finds no rows, and so sets the traps.
        proxy.restart_agent(delete_cold_rows);
        let targets = (1..=ROUND).map(|number| format!("10.96.220.{number}:80"));
        for line in in_pod(&format!("peer time {}", targets.format(" "))).lines() {
            let (milliseconds, answer) = line.split_once(' ').unwrap();
            assert!(answer.starts_with("outside"), "a connection has failed: {answer}");
            times.push(milliseconds.parse::<f64>().unwrap());
        }
        assert_eq!(
            proxy.metric("miss_duration_seconds_count"),
            Some(ROUND as f64),
            "not all were cold"
        );
    }
    report_percentiles("A cold connection, ms", times);
    report("SYNs that were sent twice", [repeated_syns() - repeated_before]);
    objects.into_iter().for_each(|object| api.delete(object));
    proxy.settle();
}

fn delete_cold_rows() {
    let rows = (1..=ROUND)
        .map(|number| format!("--if-exists lb-del {NAMESPACE}/cold{number}_tcp4_cluster"));
    host::output(&format!("ovn-nbctl -- {}", rows.format(" -- ")));
}
