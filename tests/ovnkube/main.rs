//! Beside a real ovnkube. `make test-ovnkube` runs it; docs/development.md says what it needs.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

use std::time::Instant;

use serde_json::{Value, json};
use support::*;

const FLAGS: &[&str] = &["--services", "labelled", "--egress", "--lease-duration", "1s"];

/// Positive if nobody served the Service between the two moments, negative if both did.
fn gap(gone: Instant, came: Instant) -> f64 {
    (came.duration_since(gone).as_secs_f64() - gone.duration_since(came).as_secs_f64()) * 1000.0
}

/// The balancers and policies of others, which unlike their switches should stay just as they are.
fn theirs(rows: &Rows) -> Vec<Row> {
    ["Load_Balancer", "Logical_Router_Policy"]
        .into_iter()
        .flat_map(|table| rows.table(table))
        .filter(|row| !row.is_ours())
        .cloned()
        .collect()
}

#[test]
fn a_service_is_handed_over_and_back_and_survives_ovnkubes_restart() {
    let world = World { kube: Kube::start(), nb: Ovnkube::empty_nb() };
    let World { kube, nb } = &world;
    let web =
        service("web", "10.96.0.10").ingress("198.51.100.1").node_port(30080).local().egress(&[]);
    let web = web
        .set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"])
        .annotate("ovn-nb-agent/egress-except", "192.0.2.0/24");
    kube.put_all((1..=3).map(ovnkube_node));
    kube.put_all(all![
        web,
        slice("web", &["10.244.1.3 n1"]),
        pod("web-1", 1, 3),
        service("other", "10.96.0.11").node_port(30081),
        slice("other", &["10.244.2.3 n2"])
    ]);
    let mut ovnkube = Ovnkube::start(kube, &nb.remote());
    ovnkube.wait_for_workers();
    world.expect("GR_n3", "172.18.0.3:30081", "10.244.2.3:8080");
    world.expect("GR_n3", "198.51.100.1:80", "");
    let (remote, config) = (nb.remote(), kube.kubeconfig("admin"));
    let check = |flags: &[&str]| {
        cli(&[&["check", "--nb", &remote, "--kubeconfig", &config], flags].concat(), "")
    };
    let before = check(&[]).fails(1, &["should be only to its source ranges", "1 finding"]);
    println!("before the hand-over:\n{}", before.out);

    let (untouched, agent) = (theirs(&nb.rows()), world.agent(FLAGS));
    assert_eq!(theirs(&nb.rows()), untouched);
    let hand = |label: Value, from: &str, to: &str| {
        let monitors =
            [from, to].map(|who| Monitor::marked(nb, &format!("{who}/owner"), "default/web"));
        kube.patch(&web, json!({"metadata": {"labels": {PROXY_LABEL: label}}}));
        gap(monitors[0].next("delete"), monitors[1].next("insert"))
    };
    let over = || hand(json!("ovn-nb-agent"), "k8s.ovn.org", "ovn-nb-agent");
    let (mut overs, mut backs): (Vec<_>, Vec<_>) =
        (0..20).map(|_| (over(), hand(Value::Null, "ovn-nb-agent", "k8s.ovn.org"))).unzip();
    for (way, gaps) in [("over", &mut overs), ("back", &mut backs)] {
        gaps.sort_by(f64::total_cmp);
        println!(
            "gap in handing {way}, in ms: least {:.1}, median {:.1}, most {:.1}",
            gaps[0], gaps[10], gaps[19]
        );
    }

    over();
    until("NB to be in sync", || {
        check(&FLAGS[..3]).code == Some(0)
            && nb.ctl("lr-policy-list ovn_cluster_router").contains("ovn_nb_agent_egress")
    });
    drop((agent, ovnkube));
    let ours = nb.rows().ours();
    kube.put_all([ovnkube_node(4), service("later", "10.96.0.12")]);
    let mut ovnkube = Ovnkube::start(kube, &nb.remote());
    ovnkube.wait_for_workers();
    world.expect("GR_n4", "10.96.0.12:80", "");
    assert_eq!(nb.rows().ours(), ours);
    assert_eq!(nb.rows().outside("n1", "172.18.0.1:30080").unwrap(), "10.244.1.3:8080");
    assert_eq!(nb.rows().pod("n2", "172.18.0.2:30080").unwrap(), "10.244.1.3:8080");
}
