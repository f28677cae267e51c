//! No connection reaches another Service's backend while rows change.

use std::time::Instant;

use itertools::Itertools;
use serde_json::Value;

use crate::lab::*;
use crate::support::*;

/// The Service numbered N has the pods of node N, and these cluster IPs.
const SERVICES: [(usize, &str); 2] = [(1, "10.96.0.21 fd96::21"), (2, "10.96.0.22 fd96::22")];

/// Both Services, with these of their pods.
fn objects(letters: &str) -> Vec<Value> {
    let mut objects = Vec::new();
    for (n, cluster_ips) in SERVICES {
        let name = format!("s{n}");
        objects.extend(service(&name, cluster_ips).handed_over());
        for family in FAMILIES {
            let pods = letters.chars().map(|letter| family.of(&format!("p{n}{letter}")));
            objects.extend(
                slice(&name, &pods.collect_vec())
                    .label("endpointslice.kubernetes.io/managed-by", "test"),
            );
        }
    }
    objects
}

/// Each target, with how the names of its pods start.
fn targets() -> Vec<(String, String)> {
    let all = SERVICES.into_iter().cartesian_product(FAMILIES);
    all.map(|((n, cluster_ips), family)| (family.at(cluster_ips, 80), format!("p{n}"))).collect()
}

fn serve(lab: &Lab, letters: &str) {
    lab.apply(objects(letters));
    let pods = letters.chars().map(|letter| Family(true).of(&format!("p2{letter}")));
    let backends = format!("]:80={}\n", pods.map(|pod| format!("[{pod}]:8080")).join(","));
    let rows = "ovn-nbctl --bare --columns vips list Load_Balancer; echo .";
    until("the rows", || in_zones(rows).iter().all(|rows| rows.contains(&backends)));
    lab.sync();
}

#[test]
#[ignore = "slow, so it runs only beside ovnkube"]
fn twenty_rolling_replacements_of_two_services_send_nobody_astray() {
    let lab = Lab::new();
    serve(&lab, "a");
    let (targets, pods): (Vec<_>, Vec<_>) = targets().into_iter().unzip();
    let stream = Background::start("p3b", &format!("peer stream {}", targets.join(" ")));
    for letters in ["b", "a"].into_iter().cycle().take(20) {
        serve(&lab, "ab");
        serve(&lab, letters);
    }
    let rounds = stream.finish();
    let answers = rounds.iter().flat_map(|round| round.split(',').zip_eq(&pods)).collect_vec();
    let wrong = answers.iter().filter(|(answer, pods)| !answer.starts_with(*pods)).counts();
    println!("{} connections", answers.len());
    assert!(answers.len() > 1000 && wrong.is_empty(), "{wrong:?}");
}

/// Holds open the moment in which the datapath's flows are older than OpenFlow's groups.
#[test]
fn flows_that_outlive_their_group_lead_to_no_other_service() {
    let lab = Lab::new();
    serve(&lab, "a");
    assert_no_stale_flow_misleads(|| {
        serve(&lab, "b");
        serve(&lab, "ab");
    });
}

/// ovn-controller numbers all groups afresh when it starts. No row changes here, so no way of writing rows could
/// make `dp_hash` pass.
#[test]
fn flows_that_outlive_ovn_controller_lead_to_no_other_service() {
    let lab = Lab::new();
    serve(&lab, "a");
    serve(&lab, "ab");
    assert_no_stale_flow_misleads(|| {
        control("n3", "stop controller; /sandbox/start.sh start controller");
        lab.sync();
    });
}

fn assert_no_stale_flow_misleads(change: impl FnOnce()) {
    let ask = |count| {
        targets()
            .into_iter()
            .map(move |(target, pods)| (answers("p3b", &format!("tcp {target} {count}")), pods))
    };
    sh("n3", "ovs-appctl revalidator/purge; ovs-appctl revalidator/pause");
    ask(1).for_each(drop);
    change();
    let all = ask(4).collect_vec();
    sh("n3", "ovs-appctl revalidator/resume");
    assert!(
        all.iter().all(|(answers, pods)| answers.iter().all(|answer| answer.starts_with(pods))),
        "{all:?}"
    );
}

fn upcalls(node: &str) -> u32 {
    sh(node, r"ovs-appctl dpctl/show | sed -n 's/.*missed:\([0-9]*\).*/\1/p'").parse().unwrap()
}

#[test]
fn connections_to_a_single_backend_share_their_cached_flows() {
    let lab = Lab::new();
    serve(&lab, "a");
    for (target, pods) in targets() {
        let before = upcalls("n3");
        let answers = answers("p3b", &format!("tcp {target} 400"));
        let upcalls = upcalls("n3") - before;
        assert!(answers.iter().all(|answer| answer.starts_with(&pods)), "{answers:?}");
        assert!(upcalls < 200, "400 connections to {target} took {upcalls} upcalls");
    }
}

/// The price of each `--selection-method`, for connections that follow one another.
#[test]
#[ignore = "a benchmark"]
fn benchmark() {
    let (lab, count) = (Lab::new(), setting("CONNECTIONS", 1000));
    serve(&lab, "ab");
    for (method, has_fields) in [("dp-hash", false), ("hash", true)].repeat(3) {
        control("n2", "stop node_agent");
        sh(
            "n2",
            &format!("OVN_NB_AGENT_SELECTION_METHOD={method} /sandbox/start.sh start node_agent"),
        );
        becomes(has_fields, || {
            sh("n2", "ovn-nbctl list Load_Balancer default/s2_tcp46_cluster").contains("tp_src")
        });
        lab.sync();
        let (before, started) = (upcalls("n2"), Instant::now());
        let answers = answers("p2b", &format!("tcp 10.96.0.21:80 {count}"));
        let (each, upcalls) = (started.elapsed() / count, upcalls("n2") - before);
        assert!(answers.iter().all(|answer| answer.starts_with("p1")), "{answers:?}");
        println!("{method}: {each:.2?} for each of {count} connections, {upcalls} upcalls");
    }
}
