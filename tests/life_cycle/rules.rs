//! The host's rules in a real kernel: whom they remember, and what they cost.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Instant;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::cluster::*;
use crate::support::*;

fn one_node() -> Cluster {
    let cluster = Cluster::start(1, Layout::Interconnect, "", "");
    // The pods' subnet leads nowhere, and conntrack shows where each packet was sent.
    cluster.hosts.on(1, "ip link add pods up type veth peer name nowhere");
    cluster.hosts.on(1, "ip link set nowhere up");
    cluster.hosts.on(1, "ip address add 10.244.1.2/24 dev pods");
    cluster.hosts.on(1, "sysctl -qw net.ipv4.ip_forward=1");
    cluster
}

fn endpoints(service: &str, count: usize) -> Object {
    slice(service, &(0..count).map(|n| format!("10.244.1.{} n1", 3 + n)).collect_vec())
}

fn has_rule(cluster: &Cluster, words: &str) -> bool {
    cluster.rules(1).contains(words)
}

/// The backend to which each of a hundred clients is sent at the NodePort.
fn backends(cluster: &Cluster) -> Vec<String> {
    cluster.hosts.on(1, "conntrack -F 2>/dev/null");
    let clients = (1..=100).map(|host| Ipv4Addr::new(172, 18, 7, host)).collect_vec();
    for &client in &clients {
        UdpSocket::bind((client, 0)).unwrap().send_to(b"", "172.18.0.1:30001").unwrap();
    }
    let flows = || cluster.hosts.on(1, "conntrack -L -p udp --dport 30001 2>/dev/null");
    becomes(clients.len(), || flows().lines().count());
    let flows = flows();
    let backend = |client| {
        let flow = flows.lines().find(|flow| flow.contains(&format!("src={client} "))).unwrap();
        flow.split("src=").nth(2).unwrap().split(' ').next().unwrap().to_owned()
    };
    clients.into_iter().map(backend).collect()
}

#[test]
fn a_client_with_affinity_keeps_its_backend_until_that_goes_or_its_time_is_up() {
    let mut cluster = one_node();
    shell_line(
        "for host in $(seq 100); do echo address add 172.18.7.$host/16 dev lan; done | ip -batch -",
    );
    let web =
        |seconds| numbered(1).set("spec.ports.0.protocol", "UDP").affinity(seconds).handed_over();
    let pods = |count| endpoints("s1", count).set("ports.0.protocol", "UDP");
    cluster.kube.put_all([web(600), pods(2)]);
    until("two backends", || has_rule(&cluster, "10.244.1.4"));
    let with_two = backends(&cluster);
    assert_eq!(with_two.iter().unique().count(), 2);

    cluster.kube.put(pods(3));
    until("a third backend", || has_rule(&cluster, "10.244.1.5"));
    assert_eq!(backends(&cluster), with_two);
    cluster.restart_agent(1);
    assert_eq!(backends(&cluster), with_two);

    cluster.kube.put(pods(3).set("endpoints.0.conditions.ready", false));
    until("the first backend to go", || !has_rule(&cluster, "10.244.1.3"));
    let without_first = backends(&cluster);
    assert!(
        with_two
            .iter()
            .zip(&without_first)
            .all(|(before, now)| (before == now) == (before != "10.244.1.3"))
    );
    cluster.kube.put(pods(3));
    until("the first backend", || has_rule(&cluster, "10.244.1.3"));
    assert_eq!(backends(&cluster), without_first);

    cluster.kube.put_all([web(1), pods(1)]);
    until("the short timeout", || has_rule(&cluster, "goto outside4_keep_affinity1_1"));
    backends(&cluster);
    cluster.kube.put(pods(3));
    let remembered =
        || cluster.hosts.on(1, "nft list map inet ovn_nb_agent clients4_1").contains("expires");
    until("the clients to be forgotten", || {
        has_rule(&cluster, "goto outside4_keep_affinity1_3") && !remembered()
    });
    assert_eq!(backends(&cluster).iter().unique().count(), 3);
}

/// A `Local` Service with an ingress IP and these numbers of ports, source ranges and endpoints on n1.
fn large(ports: usize, ranges: usize, pods: usize) -> Vec<Value> {
    let numbered = |port: &dyn Fn(usize) -> usize| {
        (0..ports).map(|n| json!({"name": format!("p{n}"), "port": port(n)})).collect_vec()
    };
    let ranges = (0..ranges).map(|n| format!("198.{}.{}.0/25", n / 250, n % 250)).collect_vec();
    let service = (service("large", "10.96.0.10").ingress("192.0.2.1").local().handed_over())
        .set("spec.ports", numbered(&|n| 1000 + n))
        .set("spec.loadBalancerSourceRanges", ranges);
    // A slice has at most a hundred ports.
    let targets = numbered(&|_| 8080);
    let slice = |(at, ports): (usize, &[Value])| {
        endpoints("large", pods).named(&format!("large-{at}")).set("ports", ports).0
    };
    all![targets.chunks(100).enumerate().map(slice).collect_vec(), service]
}

/// Whether the host has the last port of that Service.
fn has_last_port(cluster: &Cluster, ports: usize) -> bool {
    let tables = cluster.hosts.on(1, "nft list tables inet | grep ovn_nb_agent || true");
    let table = tables.lines().last().unwrap_or_default().trim_start_matches("table ");
    let key = format!("192.0.2.1 . tcp . {}", 999 + ports);
    cluster.hosts.on(1, &format!("nft list map {table} from_outside4 || true")).contains(&key)
}

#[test]
fn a_service_with_many_ports_and_ranges_is_programmed_beside_others_and_through_a_restart() {
    let mut cluster = one_node();
    cluster.kube.put_all(all![large(500, 200, 20), numbered(1).handed_over(), endpoints("s1", 1)]);
    until("both Services", || {
        has_last_port(&cluster, 500) && cluster.has_rows_and_rules(1, 1) == (true, true)
    });
    assert_eq!(cluster.rules(1).matches("198.0.199.0/25").count(), 1);
    cluster.restart_agent(1);
    let tables = "table inet ovn_nb_agent\ntable inet ovn_nb_agent_large2\n".to_owned();
    becomes(tables, || cluster.hosts.on(1, "nft list tables inet | grep ovn_nb_agent || true"));
    assert!(has_last_port(&cluster, 500));
    assert!(!cluster.agents[0].log().contains("nftables"), "{}", cluster.agents[0].log());
}

/// A field of a process's status in MiB, or 0 if the process has ended.
fn memory(pid: &str, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let Some(line) = status.lines().find(|line| line.starts_with(field)) else { return 0 };
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
}

#[test]
#[ignore = "a benchmark"]
fn benchmark_services_at_the_limits() {
    /// The memory that the chart requests for a node agent.
    const POD_MIB: u64 = 96;
    for (ports, ranges, pods) in [
        (500, 200, 1),
        (500, 10_000, 1),
        (100, 0, 250),
        (500, 0, 100),
        (2500, 0, 4),
        (20_500, 0, 0),
    ] {
        let cluster = one_node();
        let agent = cluster.agents[0].pid();
        cluster.kube.put_all(large(ports, ranges, pods));
        let start = Instant::now();
        cluster.kube.put_all([endpoints("s1", 1), numbered(1).handed_over()]);
        let (mut nft, mut small, mut busy) = (0, None, start.elapsed());
        while start.elapsed() < busy + std::time::Duration::from_secs(5) {
            let children =
                std::fs::read_to_string(format!("/proc/{agent}/task/{agent}/children")).unwrap();
            if let Some(child) = children.split_whitespace().next() {
                busy = start.elapsed();
                // Until its exec, a child has the agent's memory.
                if std::fs::read_to_string(format!("/proc/{child}/comm"))
                    .is_ok_and(|name| name == "nft\n")
                {
                    nft = nft.max(memory(child, "VmHWM"));
                }
            }
            if small.is_none()
                && cluster
                    .hosts
                    .on(1, "nft list map inet ovn_nb_agent from_outside4")
                    .contains("30001")
            {
                small = Some(start.elapsed());
            }
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        // A debug build's code is several times as large as a release's, and their data are the same.
        let agent = agent.to_string();
        let data = memory(&agent, "VmHWM") - memory(&agent, "RssFile");
        println!(
            "{ports} ports, {ranges} ranges, {pods} pods: written in {busy:.1?}, the next Service in {:.2?}; the agent's data {data} MiB, nft {nft} MiB",
            small.unwrap(),
        );
        assert!(data + nft <= POD_MIB, "the Service does not fit the pod's memory");
    }
}
