//! Each tool installs, upgrades, rolls back and removes the chart, beside ovn-kubernetes' own CRD.

use serde_json::{Value, json};

use crate::support::*;

const POOLS: &str = "externalippools.crd.antrea.io";
const EGRESS_SERVICES: &str = "egressservices.k8s.ovn.org";

fn crd(kube: &Kube, name: &str) -> Value {
    kube.get(global("apiextensions.k8s.io/v1", "CustomResourceDefinition", name))
}

fn key(kube: &Kube) -> Value {
    let secret = namespaced("v1", "Secret", &format!("{NAMESPACE}/ovn-nb-agent-cluster-key"));
    kube.get(secret)["data"]["key"].take()
}

/// A cluster in which another project has applied an `EgressService` CRD of its own.
fn beside_ovnkube() -> (Kube, Value) {
    let kube = Kube::start();
    kube.put(global("v1", "Namespace", NAMESPACE));
    let theirs =
        cli(&["crds", "egressservices"], "").ok().replace("description: ", "description: Theirs. ");
    kube.kubectl("apply --server-side --field-manager ovn-kubernetes -f -", &theirs).ok();
    kube.kubectl("wait crd --all --for condition=Established", "").ok();
    let theirs = crd(&kube, EGRESS_SERVICES);
    (kube, theirs)
}

/// The `cluster` role, with the account and the settings that the installed chart gives it.
fn cluster_role(kube: &Kube) -> Agent {
    let flags = ["--role=cluster", "--config", &kube.installed_config()];
    Agent::with_kubeconfig(&kube.kubeconfig("cluster"), "unix:/none", &flags).ready()
}

/// The README's `helm install`, less its first word.
fn readme_command() -> &'static str {
    let mut lines = include_str!("../../README.md").lines();
    lines.find_map(|line| line.strip_prefix("helm install ")).unwrap()
}

fn leftovers(kube: &Kube) -> String {
    let kinds = "daemonsets,deployments,configmaps,secrets,serviceaccounts,clusterroles,roles";
    let all = kube.kubectl(&format!("get {kinds} -n {NAMESPACE} -o name"), "").ok();
    // Helm leaves the rights of a hook that has timed out.
    all.lines()
        .filter(|line| line.contains("ovn-nb-agent") && !line.ends_with("-uninstall"))
        .collect()
}

#[test]
fn helm_3_and_helm_4_take_the_readmes_command_through_its_whole_life() {
    for helm in ["helm3", "helm4"] {
        let (kube, theirs) = beside_ovnkube();
        let helm = |line: &str| kube.helm(&format!("{helm} {line}"));
        helm(&format!("install {}", readme_command())).ok();
        until("the pools' CRD", || kube.kubectl("get externalippools", "").code == Some(0));
        kube.put(pool("p", &["192.0.2.0/24"]));
        kube.kubectl("get eip", "").fails(1, &["doesn't have a resource type"]);
        let (first_key, ours) = (key(&kube), crd(&kube, POOLS)["spec"].take());
        assert_eq!(first_key.as_str().map(str::len), Some(64));

        // The last release's CRD had a short name, and another schema.
        let older = r#"[{"op":"add","path":"/spec/names/shortNames","value":["eip"]},{"op":"remove","path":"/spec/versions/0/additionalPrinterColumns"}]"#;
        kube.kubectl(&format!("patch crd {POOLS} --type json -p {older}"), "").ok();
        helm(&format!("upgrade {} --set egress.enabled=true", readme_command())).ok();
        let agent = cluster_role(&kube);
        becomes(ours, || crd(&kube, POOLS)["spec"].take());
        drop(agent);
        helm(&format!("rollback ovn-nb-agent 1 -n {NAMESPACE}")).ok();

        // No kubelet runs the hook's Job, so this is the manual's way back from a failed uninstall.
        helm(&format!("uninstall ovn-nb-agent -n {NAMESPACE} --timeout 1s")).fails(1, &[]);
        let step = namespaced("v1", "ConfigMap", &format!("{NAMESPACE}/ovn-nb-agent-uninstall"));
        kube.put(step.clone().set("data.step", "Cleaning"));
        helm(&format!("rollback ovn-nb-agent 3 -n {NAMESPACE}")).ok();
        helm(&format!("upgrade {}", readme_command())).ok();
        assert_eq!((kube.get(step), key(&kube)), (Value::Null, first_key));

        helm(&format!("uninstall ovn-nb-agent -n {NAMESPACE} --no-hooks")).ok();
        assert_eq!((leftovers(&kube), crd(&kube, EGRESS_SERVICES)), (String::new(), theirs));
        kube.kubectl("get externalippool p", "").ok();
    }
}

#[test]
fn renderings_are_equal_run_no_job_and_get_their_key_and_crds_from_the_cluster_role() {
    let (kube, theirs) = beside_ovnkube();
    let render = |helm: &str, flags: &str| {
        kube.helm(&format!("{helm} template {} {flags}", readme_command())).ok()
    };
    let first = render("helm4", "");
    assert_eq!(render("helm4", ""), first);
    assert_eq!(render("helm3", ""), render("helm3", ""));
    assert!(!first.contains("helm.sh/hook") && !first.contains("kind: Job"));

    kube.kubectl("apply -f -", &first).ok();
    let agent = cluster_role(&kube);
    until("a key and a CRD", || key(&kube).is_string() && crd(&kube, POOLS).is_object());
    let made = key(&kube);
    kube.kubectl("apply -f -", &render("helm3", "--set egress.enabled=true")).ok();
    kube.kubectl("apply -f -", &first).ok();
    assert_eq!((key(&kube), agent.said("refused to")), (made, 0));

    kube.cli(&format!("uninstall -n {NAMESPACE}")).ok();
    agent.says("nothing of this part's is left");
    let step =
        kube.get(namespaced("v1", "ConfigMap", &format!("{NAMESPACE}/ovn-nb-agent-uninstall")));
    assert_eq!(step["metadata"]["ownerReferences"][0]["name"], json!("ovn-nb-agent"));
    kube.kubectl("delete -f -", &first).ok();
    assert_eq!((leftovers(&kube), crd(&kube, EGRESS_SERVICES)), (String::new(), theirs));
}

#[test]
fn a_sidecar_whose_secret_and_settings_are_gone_does_not_exit() {
    let world = World { kube: Kube::start(), nb: Nb::with_nodes(0) };
    let folder = tempfile::tempdir().unwrap();
    let [config, key] =
        ["config.yaml", "key"].map(|name| folder.path().join(name).display().to_string());
    let flags = ["--role=nb", "--config", &config, "--cluster-key-file", &key];
    let agent = Agent::start(&world.kube, &world.nb.remote(), &flags);
    agent.says("waiting for --config");
    std::fs::write(folder.path().join("draft"), "services: labelled").unwrap();
    std::fs::rename(folder.path().join("draft"), &config).unwrap();
    agent.ready().says("no node is ejected until there is a key");
}
