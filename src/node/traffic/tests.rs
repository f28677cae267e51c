use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::flows::{Action, Filter, Flow, FlowKey, Stage, take_flow};
use super::ledger::{Found, Ledger, Scene};
use super::totals::{MAX_BACKENDS, MAX_IDLE_TIME, MAX_PORTS, Totals};
use crate::node::nft::counters::{Counted, Counter, CounterKey};
use crate::rpc::traffic::{CountedPort, Counts};
use crate::testing::*;
use crate::topology::Side;
use crate::util::net::{Destination, Protocol};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn tcp(socket: &str) -> Destination {
    Destination { socket: socket.parse().unwrap(), protocol: Protocol::Tcp }
}

fn unhex(hex: &str) -> Vec<u8> {
    let digits = hex.replace(' ', "");
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

/// An `ofp_flow_stats` with these OXM fields and these actions.
fn entry(priority: u16, fields: &str, actions: &str) -> Bytes {
    let fields = unhex(fields);
    let actions = unhex(actions);
    let mut entry = vec![0; 12];
    entry.put_u16(priority);
    entry.put_bytes(0, 34);
    entry.put_u16(1);
    entry.put_u16(4 + fields.len() as u16);
    entry.put_slice(&fields);
    entry.resize(entry.len().next_multiple_of(8), 0);
    entry.put_u16(4);
    entry.put_u16(8 + actions.len() as u16);
    entry.put_bytes(0, 4);
    entry.put_slice(&actions);
    let length = (entry.len() as u16).to_be_bytes();
    entry[..2].copy_from_slice(&length);
    entry.into()
}

#[test]
fn the_flows_of_a_vip_are_told_from_all_others() {
    const VIP: &str = "80000a02 0800 80001804 0a60000a";
    const PORT: &str = "80001401 06 80001c02 0050";
    const NEW: &str = "0001d308 00000021 00000021";
    const NEW_ON_ROUTER: &str = "0001d308 00000021 00000025";
    const GROUP: &str = "0016 0008 00000007";
    const CONTROLLER: &str = "ffff 0010 00002320 0025 000000000000";
    for (case, priority, fields, actions, expected) in [
        (
            "ls_in_lb",
            120,
            &[VIP, PORT, NEW][..],
            GROUP,
            "10.96.0.10:80 TCP Balancing Switch Group(7)",
        ),
        (
            "lr_in_dnat",
            120,
            &[VIP, PORT, NEW_ON_ROUTER],
            GROUP,
            "10.96.0.10:80 TCP Balancing Router Group(7)",
        ),
        (
            "OVN 25.09",
            120,
            &[VIP, "00010308 00110035 00ffffff", NEW],
            GROUP,
            "10.96.0.10:53 UDP Balancing Switch Group(7)",
        ),
        ("no port", 110, &[VIP, NEW], CONTROLLER, "10.96.0.10:0 TCP Balancing Switch Reject"),
        (
            "ls_in_pre_stateful",
            120,
            &[VIP, PORT, "00010108 00000004 00000004"],
            "",
            "10.96.0.10:80 TCP Packets Switch Other",
        ),
        (
            "the affinity check",
            100,
            &[VIP, PORT, NEW],
            "",
            "10.96.0.10:80 TCP AffinityCheck Switch Other",
        ),
        ("learning affinity", 100, &[VIP, PORT, NEW, "00010804 0a60000a"], "", ""),
        ("an ACL", 2001, &[VIP, PORT, NEW], CONTROLLER, ""),
        ("no address", 120, &[NEW], GROUP, ""),
    ] {
        let found = take_flow(&mut entry(priority, &fields.join(" "), actions)).unwrap();
        let found = found.map(|(FlowKey { destination, stage, .. }, flow)| {
            format!(
                "{} {} {stage:?} {:?} {:?}",
                destination.socket, destination.protocol, flow.side, flow.action
            )
        });
        assert_eq!(found.unwrap_or_default(), expected, "{case}");
    }
}

/// A node's ledger, beside a cluster in which `web` and `twin` have the same two backends.
struct Node {
    cluster: Cluster,
    ledger: Ledger,
}

impl Node {
    fn new() -> Self {
        let backends = |service| slice(service, &["10.244.1.3 n1", "10.244.2.3 n2"]);
        let objects: Vec<Value> = all![
            nodes(2),
            web().node_port(30080),
            backends("web"),
            service("twin", "10.96.0.11"),
            backends("twin")
        ];
        Self { cluster: Cluster::new(objects), ledger: Ledger::default() }
    }

    fn scene(cluster: &Cluster) -> Scene<'_> {
        Scene {
            name: "n1",
            node: cluster.state.node("n1").unwrap(),
            inputs: cluster.inputs(),
            now: NOW,
        }
    }

    /// Reads the balancing flows of some VIPs. Each has a cookie, a count, and the buckets of its group 1, or else rejects.
    fn read(&mut self, vips: &[(&str, u64, u64, &[u64])]) {
        let mut flows = BTreeMap::new();
        let mut groups = BTreeMap::new();
        for &(vip, cookie, packets, buckets) in vips {
            let action = if buckets.is_empty() { Action::Reject } else { Action::Group(1) };
            let key = FlowKey { destination: tcp(vip), datapath: 1, stage: Stage::Balancing };
            flows.insert(key, Flow { side: Side::Switch, cookie, action, packets, bytes: 0 });
            groups.insert(1, buckets.to_vec());
        }
        let only = |asked: Vec<u32>| {
            groups.clone().into_iter().filter(|(id, _)| asked.contains(id)).collect()
        };
        let buckets = &only(self.ledger.groups_in_doubt(&flows, Self::scene(&self.cluster)));
        let found = Found { filters: &[Filter::NewConnections], flows: &flows, buckets };
        let used = self.ledger.take_flows(found, |_, _, _| None, Self::scene(&self.cluster));
        self.ledger.take_buckets(only(used), NOW);
        // Every read may be followed by a restart.
        self.ledger = serde_json::from_str(&serde_json::to_string(&self.ledger).unwrap()).unwrap();
    }

    /// The connections, the rejected ones and the packets of `web`, and the connections of its backends.
    fn sums(&self) -> String {
        let report = self.ledger.totals.report(NOW);
        let port = CountedPort { service: name("web"), port: Some((Protocol::Tcp, 80)) };
        let Counts { connections, rejected, packets, .. } =
            report.ports.get(&port).copied().unwrap_or_default();
        let backends = report.backends.iter().filter(|((service, _), _)| *service == name("web"));
        format!(
            "{connections} {rejected} {packets} [{}]",
            backends.map(|(_, count)| count).join(" ")
        )
    }
}

#[test]
fn a_sum_goes_on_however_its_flow_is_replaced() {
    const VIP: &str = "10.96.0.10:80";
    for (case, next, expected) in [
        ("the same flow", vec![(VIP, 1, 13, &[6, 7][..])], "13 0 0 [6 7]"),
        ("a successor with fewer", vec![(VIP, 2, 3, &[1, 2])], "13 0 0 [5 8]"),
        ("a successor with more", vec![(VIP, 2, 30, &[10, 20])], "40 0 0 [14 26]"),
        ("an overwritten flow", vec![(VIP, 2, 13, &[1, 2])], "13 0 0 [5 8]"),
        (
            "overwritten, beside a busy NodePort",
            vec![(VIP, 2, 11, &[20, 21]), ("172.18.0.1:30080", 3, 40, &[20, 21])],
            "51 0 0 [24 27]",
        ),
        ("a restart of Open vSwitch", vec![(VIP, 1, 3, &[1, 2])], "13 0 0 [5 8]"),
        ("no flow", vec![], "10 0 0 [4 6]"),
        ("no backend", vec![(VIP, 2, 3, &[])], "13 3 0 [4 6]"),
        ("buckets that are not the model's", vec![(VIP, 2, 3, &[1, 1, 1])], "13 0 0 [4 6]"),
        (
            "the NodePort too",
            vec![(VIP, 1, 10, &[5, 7]), ("172.18.0.1:30080", 3, 2, &[5, 7])],
            "12 0 0 [5 7]",
        ),
        (
            "a twin in the same group",
            vec![(VIP, 1, 11, &[6, 7]), ("10.96.0.11:80", 3, 2, &[6, 7])],
            "11 0 0 [4 6]",
        ),
    ] {
        let mut node = Node::new();
        node.read(&[(VIP, 1, 10, &[4, 6])]);
        node.read(&next);
        assert_eq!(node.sums(), expected, "{case}");
    }
}

#[test]
fn a_frozen_service_is_still_counted() {
    const VIP: &str = "10.96.0.10:80";
    const NODE_PORT: &str = "172.18.0.1:30080";
    for (case, next, expected) in [
        ("the same flow", vec![(VIP, 1, 13, &[6, 7][..])], "13 0 0 [6 7]"),
        ("a successor, whose backends no model names", vec![(VIP, 2, 3, &[3])], "13 0 0 [4 6]"),
        ("a successor with more", vec![(VIP, 2, 30, &[30])], "40 0 0 [4 6]"),
        ("the NodePort", vec![(VIP, 1, 10, &[5, 7]), (NODE_PORT, 3, 2, &[5, 7])], "12 0 0 [5 7]"),
    ] {
        let mut node = Node::new();
        node.read(&[(VIP, 1, 10, &[4, 6])]);
        node.cluster.put(all![malformed_slice("web")]);
        node.read(&next);
        assert_eq!(node.sums(), expected, "{case}");
    }
}

#[test]
fn the_host_counts_a_connection_only_if_it_picks_the_backend() {
    let to = |target: &str| target.parse().unwrap();
    // Each case has the counter's readings, in which 0 stands for an element that is missing.
    for (counted, readings, expected) in [
        (Counted::NewlyTranslated(to("10.244.1.3:8080")), &[5][..], "5 0 0 [5]"),
        (Counted::Translated(to("10.244.1.3:8080")), &[5], "0 0 5 []"),
        (Counted::NewlyTranslated(to("10.96.0.10:80")), &[5], "0 0 0 []"),
        (Counted::Translated(to("10.96.0.10:80")), &[5], "0 0 0 []"),
        (Counted::Rejected, &[5], "5 5 5 []"),
        (Counted::Steered, &[5, 4, 6], "0 0 7 []"),
        (Counted::Steered, &[5, 0, 6], "0 0 6 []"),
        (Counted::Steered, &[5, 0, 2], "0 0 7 []"),
        (Counted::Steered, &[5, 0, 0, 6], "0 0 11 []"),
    ] {
        let mut node = Node::new();
        for &packets in readings {
            let mut found = BTreeMap::new();
            if packets > 0 {
                found.insert(
                    CounterKey { destination: tcp("172.18.0.1:30080"), counted },
                    Counter { packets, bytes: 0 },
                );
            }
            node.ledger.take_host_counters(found, Node::scene(&node.cluster));
        }
        assert_eq!(node.sums(), expected, "{counted:?} {readings:?}");
    }
}

#[test]
fn the_sums_are_bounded_and_idle_ones_make_room() {
    let mut totals = Totals::default();
    let one = Counts { connections: 1, ..Counts::default() };
    let port = |number: usize| CountedPort { service: name(&format!("s{number}")), port: None };
    for number in 0..MAX_BACKENDS + 7 {
        totals.add(port(number), one, NOW);
        totals.add_to_backend(&port(number).service, ip("10.244.1.3"), 1, NOW);
    }
    let sizes = |totals: &Totals| {
        let report = totals.report(NOW);
        [report.ports.len(), report.backends.len(), report.overflow.connections as usize]
    };
    let overflow = MAX_BACKENDS + 7 - MAX_PORTS;
    assert_eq!(sizes(&totals), [MAX_PORTS, MAX_BACKENDS, overflow]);
    totals.prune(|service| *service != name("s0"), NOW);
    assert_eq!(sizes(&totals), [MAX_PORTS - 1, MAX_BACKENDS - 1, overflow]);
    totals.add(port(1), one, NOW + MAX_IDLE_TIME);
    totals.prune(|_| true, NOW + MAX_IDLE_TIME);
    assert_eq!(sizes(&totals), [1, 0, overflow]);
}
