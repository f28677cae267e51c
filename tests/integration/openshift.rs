//! The chart and `doctor` on an API server that has what OpenShift's network operator makes.

use serde_json::{Value, json};

use crate::support::*;

const OPENSHIFT: &str = "openshift-ovn-kubernetes";

fn cluster() -> Kube {
    let kube = Kube::start();
    kube.install_crds();
    let config = "[default]\nmtu=\"1400\"\n\n[ovnkubernetesfeature]\nenable-egress-service=true\n";
    kube.put(global("v1", "Namespace", OPENSHIFT));
    kube.put(
        namespaced("v1", "ConfigMap", &format!("{OPENSHIFT}/ovnkube-config"))
            .set("data", json!({"ovnkube.conf": config})),
    );
    kube.put_all(all![
        nodes(1),
        service("web", "10.96.0.10").load_balancer(),
        namespaced("k8s.ovn.org/v1", "EgressService", "web")
    ]);
    kube
}

/// Installs the chart, and makes the Pod that its DaemonSet would. Returns that Pod's `spec`.
fn install(kube: &Kube, arguments: &str) -> Value {
    kube.helm(&format!("helm4 upgrade --install {arguments}")).ok();
    let daemon_set = namespaced("apps/v1", "DaemonSet", &format!("{OPENSHIFT}/ovn-nb-agent-node"));
    let spec = kube.get(daemon_set)["spec"]["template"]["spec"].take();
    let pod = agent_pod(OPENSHIFT, "node", 1, "127.0.0.1")
        .ready(false)
        .set("spec.volumes", spec["volumes"].clone());
    kube.kubectl(&format!("delete pods --all -n {OPENSHIFT} --force"), "").ok();
    kube.put(pod);
    spec
}

fn openshift_check(kube: &Kube) -> Value {
    let diagnosis: Value = serde_json::from_str(&kube.cli("doctor -o json").out).unwrap();
    assert_eq!(diagnosis["checks"][0]["name"], "OpenShift");
    diagnosis["checks"][0]["failures"].clone()
}

#[test]
fn doctor_recognises_openshift_and_the_manuals_install_fits_it() {
    let kube = &cluster();
    assert_eq!(openshift_check(kube), json!([]));
    let plan = || kube.cli("hand-over web --dry-run").out;

    install(kube, &format!("ovn-nb-agent deploy/chart -n {OPENSHIFT} --set egress.enabled=true"));
    let failure = "n1: its agent lacks the host's /var/run/ovn-ic, where NB's socket is";
    assert_eq!(openshift_check(kube), json!([failure]));
    assert!(plan().contains("ovnkube would stop serving its EgressService"), "{}", plan());

    let mut manual = include_str!("../../docs/openshift.md").lines();
    let command = manual.find_map(|line| line.strip_prefix("helm install ")).unwrap();
    let spec = install(kube, &format!("{command} --set node.nodeSelector.role=worker"));
    assert_eq!(openshift_check(kube), json!([]));
    assert!(plan().contains("1 Service to hand over, 0 skipped"), "{}", plan());
    assert_eq!(spec["nodeSelector"], json!({"kubernetes.io/os": "linux", "role": "worker"}));
    assert!(spec["affinity"].to_string().contains("dpu-host"));

    // The socket that `--nb` names is in the host's folder.
    let container = &spec["containers"][0];
    let find = |list: &Value, test: &dyn Fn(&Value) -> bool| {
        list.as_array().unwrap().iter().find(|&item| test(item)).unwrap().clone()
    };
    let volume = find(&spec["volumes"], &|volume| volume["hostPath"]["path"] == "/var/run/ovn-ic");
    let mount = find(&container["volumeMounts"], &|mount| mount["name"] == volume["name"]);
    let flag = format!("--nb=unix:{}/ovnnb_db.sock", mount["mountPath"].as_str().unwrap());
    assert!(container["args"].as_array().unwrap().contains(&flag.into()));
}
