//! No Service is labelled before every node serves it.

use serde_json::json;

use crate::cluster::*;
use crate::support::*;

const ANNOTATION: &str = "ovn-nb-agent/hand-over";

#[test]
fn ovnkube_keeps_a_service_while_a_node_is_dead_stalled_or_without_nb() {
    let mut cluster = Cluster::new();
    for (first, fault) in [(10, "dead"), (20, "stalled"), (30, "without NB")] {
        cluster
            .kube
            .put_all((first..first + 7).map(|n| numbered(n).label("first", &first.to_string())));
        let labelled = format!("{HANDED_OVER},first={first}");
        let count =
            |cluster: &Cluster| cluster.kube.services_with(&labelled).split_whitespace().count();
        // At this rate a batch has five Services, and takes four seconds to label.
        let line = format!("hand-over -l first={first} --rate 1");
        let mut command = cluster.spawn(&format!("{line} --timeout 1s"));
        until("the first label", || count(&cluster) > 0);
        match fault {
            "dead" => cluster.agents[1].kill(),
            "stalled" => cluster.agents[1].signal(Signal::SIGSTOP),
            _ => cluster.nb(2).database.server.signal(Signal::SIGSTOP),
        }
        assert_eq!((command.exit_status().code(), count(&cluster)), (Some(1), 5), "{fault}");
        assert!(command.log().contains("2 Services to go, held up by n2: "), "{}", command.log());

        cluster.nb(2).database.server.signal(Signal::SIGCONT);
        for n in first..first + 5 {
            assert_eq!(cluster.has_rows_and_rules(2, n), (true, true), "{fault}");
        }
        cluster.restart_agent(2);
        cluster.kube.cli(&line).ok();
        assert_eq!((count(&cluster), cluster.kube.services_with(PHASE_LABEL)), (7, String::new()));
    }
}

#[test]
fn a_service_whose_rows_one_nb_refuses_holds_up_no_other() {
    let mut cluster = Cluster::new();
    // n3's NB gets room for only one load balancer, and the first Service needs more.
    let schema = edited_schema(|schema| schema["tables"]["Load_Balancer"]["maxRows"] = 1.into());
    let convert =
        format!("ovsdb-client convert {} {}", cluster.nb(3).remote(), schema.path().display());
    run(&mut command(&convert), b"").ok();
    cluster.restart_agent(3);
    cluster.kube.put_all([numbered(1), service("small", "10.96.0.20")]);
    let ran = cluster.kube.cli("hand-over s1 small --timeout 1s");
    ran.fails(1, &["1 Service to go, held up by n3: its rows are not in NB yet"]);
    assert_eq!(cluster.kube.services_with(HANDED_OVER), "small");
}

#[test]
fn a_new_service_waits_for_the_sidecar_through_a_restart_of_the_cluster_role() {
    let mut cluster = Cluster::start(2, Layout::Central, "--set handOverNamespaces=proxy=ours", "");
    cluster.kube.put(global("v1", "Namespace", "shop").label("proxy", "ours"));
    cluster.kube.put_all([service("shop/a", "10.96.0.11"), service("elsewhere", "10.96.0.12")]);
    cluster.kube.put(global("v1", "Namespace", "openshift-dns").label("proxy", "ours"));
    cluster.kube.put(service("openshift-dns/dns-default", "10.96.0.13"));
    cluster.kube.expect_event("dns-default", "HandOverSkipped: it is unsafe: KubeVirt");
    cluster
        .kube
        .expect_event("a", "HandOverWaiting: it is held up by n1, n2: no agent follows its NB");
    assert_eq!(cluster.kube.services_with(HANDED_OVER), "");

    cluster.cluster_role.restart();
    let _sidecar = cluster.start_sidecar();
    becomes("a".to_owned(), || cluster.kube.services_with(HANDED_OVER));
    assert_eq!(cluster.nb(1).rows().pod("n2", "10.96.0.11:80").as_deref(), Some(""));

    cluster.kube.cli("hand-back shop/a --force").ok();
    cluster.kube.put(service("shop/b", "10.96.0.14"));
    becomes("b".to_owned(), || cluster.kube.services_with(HANDED_OVER));
    assert!(!cluster.cluster_role.log().contains("refused to"));
}

#[test]
fn an_annotation_moves_a_service_both_ways_even_where_only_labelled_ones_are_watched() {
    let mut cluster = Cluster::start(2, Layout::Interconnect, "", "--watch labelled");
    let annotate = |cluster: &Cluster, value: &str| {
        cluster.kube.patch(numbered(1), json!({"metadata": {"annotations": {ANNOTATION: value}}}));
    };
    cluster.kube.put_all([numbered(1), slice("s1", &["10.244.1.3 n1"])]);
    annotate(&cluster, "please");
    cluster.kube.expect_event("s1", "is neither true nor false");
    annotate(&cluster, "true");
    becomes("s1".to_owned(), || cluster.kube.services_with(HANDED_OVER));
    assert_eq!([1, 2].map(|n| cluster.has_rows_and_rules(n, 1)), [(true, true); 2]);
    cluster.kube.cli("hand-back s1").fails(1, &["asks for the opposite"]);

    annotate(&cluster, "false");
    becomes(String::new(), || cluster.kube.services_with(HANDED_OVER));
    cluster.restart_agent(2);
    assert_eq!([1, 2].map(|n| cluster.has_rows_and_rules(n, 1)), [(true, true); 2]);
    [1, 2].into_iter().for_each(|n| cluster.ovnkube_serves(n, 1, "10.244.1.3:8080"));
    becomes(String::new(), || cluster.kube.services_with(PHASE_LABEL));
    assert_eq!([1, 2].map(|n| cluster.has_rows_and_rules(n, 1)), [(false, false); 2]);
}

/// `NODES=250` gives the figure in the manual.
#[test]
fn a_batch_costs_a_few_requests_for_each_node_however_many_services_it_has() {
    let nodes: u64 = setting("NODES", 5);
    let cluster = Cluster::start(nodes as usize, Layout::Central, "", "");
    let _sidecar = cluster.start_sidecar();
    cluster.kube.put_all((1..=100).map(|n| service(&format!("s{n}"), &format!("10.96.1.{n}"))));
    let count = |labels: &[&str]| cluster.kube.metric("apiserver_request_total", labels);
    let requests = || {
        let patches = count(&["resource=\"services\"", "verb=\"PATCH\""]);
        [count(&["subresource=\"proxy\""]), count(&["resource=\"tokenreviews\""]), patches]
    };
    let before = requests();
    cluster.kube.cli("hand-over -n default --rate 20").ok();
    let after = requests();
    let [questions, reviews, patches] = [0, 1, 2].map(|at| after[at] - before[at]);
    println!(
        "100 Services on {nodes} nodes: {questions} questions, {reviews} reviews, {patches} patches"
    );
    // The sidecar and the cluster role are asked too.
    assert!((2 * nodes..=6 * (nodes + 2)).contains(&questions));
    assert!(reviews <= 2 * (nodes + 2));
    assert_eq!(patches, 300);
}
