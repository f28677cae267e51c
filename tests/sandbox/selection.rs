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
    let ask = |count| {
        targets()
            .into_iter()
            .map(move |(target, pods)| (answers("p3b", &format!("tcp {target} {count}")), pods))
    };
    serve(&lab, "a");
    sh("n3", "ovs-appctl revalidator/purge; ovs-appctl revalidator/pause");
    ask(1).for_each(drop);
    serve(&lab, "b");
    serve(&lab, "ab");
    let all = ask(4).collect_vec();
    sh("n3", "ovs-appctl revalidator/resume");
    assert!(
        all.iter().all(|(answers, pods)| answers.iter().all(|it| it.starts_with(pods))),
        "{all:?}"
    );
}

/// The price of each `--selection-method`, for connections that follow one another.
#[test]
#[ignore = "a benchmark"]
fn benchmark() {
    let (lab, count) = (Lab::new(), setting("CONNECTIONS", 1000));
    serve(&lab, "ab");
    let upcalls = || -> u32 {
        sh("n2", r"ovs-appctl dpctl/show | sed -n 's/.*missed:\([0-9]*\).*/\1/p'").parse().unwrap()
    };
    for (method, has_fields) in [("dp-hash", false), ("hash", true)].repeat(3) {
        control("n2", "stop node_agent");
        sh(
            "n2",
            &format!("OVN_NB_AGENT_SELECTION_METHOD={method} /sandbox/start.sh start node_agent"),
        );
        becomes(has_fields, || {
            sh("n2", "ovn-nbctl list Load_Balancer default/s2_tcp4_cluster").contains("tp_src")
        });
        lab.sync();
        let (before, started) = (upcalls(), Instant::now());
        let answers = answers("p2b", &format!("tcp 10.96.0.21:80 {count}"));
        let (each, upcalls) = (started.elapsed() / count, upcalls() - before);
        assert!(answers.iter().all(|answer| answer.starts_with("p1")), "{answers:?}");
        println!("{method}: {each:.2?} for each of {count} connections, {upcalls} upcalls");
    }
}
