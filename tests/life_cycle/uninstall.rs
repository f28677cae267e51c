//! An uninstall removes nothing until every node has confirmed, and can be called off.

use serde_json::{Value, json};

use crate::cluster::*;
use crate::support::*;

const POD: &str = "10.244.2.3:8080";

fn step(cluster: &Cluster) -> String {
    let step = namespaced("v1", "ConfigMap", &format!("{NAMESPACE}/ovn-nb-agent-uninstall"));
    cluster.kube.get(step)["data"]["step"].as_str().unwrap_or_default().into()
}

/// Gives the hook's account its rights, and runs what its Job would.
fn run_hook(cluster: &Cluster, flags: &str) -> Ran {
    let hooks = cluster.kube.helm(&format!("helm4 get hooks ovn-nb-agent -n {NAMESPACE}")).ok();
    let rights: Vec<_> = hooks
        .split("\n---")
        .filter(|document| {
            document.contains("\nkind: Role") || document.contains("\nkind: ClusterRole")
        })
        .collect();
    cluster.kube.kubectl("apply -f -", &rights.join("\n---")).ok();
    let line = format!(
        "uninstall -n {NAMESPACE} {flags} --kubeconfig {}",
        cluster.kube.kubeconfig("uninstall")
    );
    run(program().args(line.split_whitespace()), b"")
}

#[test]
fn it_stops_at_an_agent_that_is_silent_or_has_lost_nb_and_then_leaves_nothing() {
    let mut cluster =
        Cluster::start(2, Layout::Interconnect, "--set cluster.extraArgs={--lease-name=mine}", "");
    let leases = |cluster: &Cluster| {
        cluster.kube.kubectl(&format!("get leases -n {NAMESPACE} -o name"), "").ok()
    };
    assert_eq!(leases(&cluster).trim(), "lease.coordination.k8s.io/mine");
    cluster.kube.put_all([numbered(1), slice("s1", &["10.244.2.3 n2"])]);
    cluster.kube.cli("hand-over s1").ok();

    cluster.agents[1].kill();
    run_hook(&cluster, "--timeout 1s").fails(2, &["waited in vain", "n2: "]);
    assert_eq!((cluster.has_rows_and_rules(2, 1), step(&cluster)), ((true, true), String::new()));

    cluster.restart_agent(2);
    cluster.ovnkube_serves(1, 1, POD);
    cluster.databases[1].database.server.kill();
    run_hook(&cluster, "--timeout 1s").fails(2, &["n2: it is not connected to NB"]);
    assert!(cluster.rules(2).contains("tcp . 30001"));

    cluster.databases[1].database.restart();
    cluster.ovnkube_serves(2, 1, POD);
    run_hook(&cluster, "").ok();
    for n in [1, 2] {
        assert_eq!((cluster.rules(n), cluster.nb(n).rows().ours()), (String::new(), Vec::new()));
        assert_eq!(std::fs::read_dir(cluster.state_dir(n)).unwrap().count(), 0);
    }
    assert_eq!((leases(&cluster), cluster.kube.services_with(PHASE_LABEL)), Default::default());
}

#[test]
fn a_sidecar_cleans_the_central_nb_and_a_rollback_brings_every_part_back() {
    let cluster = Cluster::start(1, Layout::Central, "", "");
    let _sidecar = cluster.start_sidecar();
    let traces = || (!cluster.rules(1).is_empty(), !cluster.nb(1).rows().ours().is_empty());
    assert_eq!(traces(), (true, true));
    // No kubelet runs the hook's Job, so Helm times out while the uninstall goes on.
    cluster
        .kube
        .helm(&format!("helm4 uninstall ovn-nb-agent -n {NAMESPACE} --timeout 1s"))
        .fails(1, &[]);
    run_hook(&cluster, "").ok();
    assert_eq!((traces(), step(&cluster)), ((false, false), "Cleaning".into()));

    cluster.kube.helm(&format!("helm4 rollback ovn-nb-agent 1 -n {NAMESPACE}")).ok();
    becomes((true, true), traces);
    cluster.kube.put(numbered(1).annotate("ovn-nb-agent/hand-over", "true"));
    becomes("s1".to_owned(), || cluster.kube.services_with(HANDED_OVER));
    assert_eq!(cluster.has_rows_and_rules(1, 1), (true, true));
}

#[test]
fn a_central_nb_whose_sidecar_is_gone_is_cleaned_by_the_command() {
    let cluster = Cluster::start(1, Layout::Central, "", "--watch labelled");
    drop(cluster.start_sidecar());
    cluster.kube.delete(pod(&format!("{NAMESPACE}/ovnkube-master"), 1, 0));
    cluster.kube.put(numbered(1));
    run_hook(&cluster, &format!("--nb {}", cluster.nb(1).remote())).ok();
    assert_eq!((cluster.rules(1), cluster.nb(1).rows().ours()), Default::default());
}

#[test]
fn a_service_that_refuses_its_patch_holds_up_no_other_object() {
    const RECORD: &str = "ovn-nb-agent/fence";
    let cluster = Cluster::start(1, Layout::Interconnect, "", "");
    let kube = &cluster.kube;
    let [locked, other] = [1, 2].map(|n| numbered(n).annotate(RECORD, "1"));
    kube.put_all([&locked, &other]);
    kube.refuse_updates(&locked, json!({"expression": "object.metadata.name != 's1'"}));
    run_hook(&cluster, "").fails(2, &["s1"]);
    let record = |service| kube.get(service)["metadata"]["annotations"][RECORD].clone();
    assert_eq!([record(&locked), record(&other)], [json!("1"), Value::Null]);
}

#[test]
fn a_copy_of_a_password_that_stays_fails_the_uninstall_and_goes_in_the_next() {
    let cluster = Cluster::start(1, Layout::Interconnect, "", "");
    let kube = &cluster.kube;
    let agents = |object: Object| object.label("app.kubernetes.io/managed-by", "ovn-nb-agent");
    let secret = |name| namespaced("v1", "Secret", &format!("frr-k8s-system/{name}"));
    let copy = agents(secret("ovn-nb-agent-s"));
    let routers = json!([{"neighbors": [{"passwordSecret": {"name": "ovn-nb-agent-s"}}]}]);
    let configuration =
        agents(namespaced("frrk8s.metallb.io/v1beta1", "FRRConfiguration", "frr-k8s-system/n1"))
            .set("spec.bgp.routers", routers);
    kube.install_metallb_crds();
    kube.put_all([&copy, &secret("theirs"), &configuration]);
    let upgrade = "--reuse-values --set metallb.enabled=true,metallb.copyPasswords=false";
    kube.install_chart(upgrade);

    run_hook(&cluster, "--metallb").fails(2, &["secrets"]);
    assert_eq!(kube.get(&configuration), Value::Null);
    kube.cli(&format!("uninstall -n {NAMESPACE} --metallb")).ok();
    assert_eq!(kube.get(&copy), Value::Null);
    assert_ne!(kube.get(secret("theirs")), Value::Null);
}
