//! The chart's whole life, from the product's images, under real kubelets and steady traffic.

use serde_json::json;

use crate::adoption::{Cluster, laptop};
use crate::lab::*;
use crate::support::*;

/// The sandbox does not serve the API server's cluster IP.
const VALUES: &str = "-n ovn-kubernetes --set apiServer.host=198.18.0.5,cluster.replicas=1";
const API_SERVER: &str = "KUBERNETES_SERVICE_HOST=198.18.0.5 KUBERNETES_SERVICE_PORT=6443";

fn helm_uninstall() {
    laptop("helm uninstall ovn-nb-agent -n ovn-kubernetes --timeout 15m --wait");
}

#[test]
#[ignore = "needs SANDBOX_KUBELET=on"]
fn a_cluster_is_taken_over_and_given_back() {
    let cluster = Cluster::with_services();
    cluster.step("install", || {
        laptop(&format!("helm install ovn-nb-agent /opt/bin/deploy/chart {VALUES} --skip-crds --wait --timeout 15m"));
        becomes("ok".to_owned(), || laptop("ovn-nb-agent doctor >/tmp/doctor && echo ok || cat /tmp/doctor"));
    });
    cluster.hand_over("");
    cluster.uninstall(helm_uninstall);
}

#[test]
#[ignore = "needs SANDBOX_KUBELET=on"]
fn the_last_release_and_its_sidecar_are_upgraded() {
    // ovnkube runs outside a pod here, so the sidecar joins one that only has its name.
    let stand_in = json!({
        "hostNetwork": true, "serviceAccountName": "ovnkube-node", "terminationGracePeriodSeconds": 1,
        "containers": [{"name": "ovnkube", "image": "ovn-nb-agent-pause", "imagePullPolicy": "Never"}],
    });
    sh("outside", "kubectl -n ovn-kubernetes create serviceaccount ovnkube-node");
    let cluster = Cluster::with_services();
    cluster.step("install the last release", || {
        cluster.lab.apply(all![
            namespaced("apps/v1", "DaemonSet", "ovn-kubernetes/ovnkube-node")
                .set("spec.selector.matchLabels.a", "b")
                .set("spec.updateStrategy.rollingUpdate.maxUnavailable", 2)
                .set("spec.template", json!({"metadata": {"labels": {"a": "b"}}, "spec": stand_in}))
        ]);
        laptop(&format!(
            r#"helm install ovn-nb-agent /opt/bin/released/deploy/chart {VALUES} --skip-crds
            alias k="kubectl -n ovn-kubernetes"
            k set env daemonset/ovn-nb-agent-node deployment/ovn-nb-agent-cluster {API_SERVER}
            sed "s/image: .*/$(grep ^image: /opt/bin/released/deploy/chart/values.yaml)/" /opt/bin/deploy/sidecar-interconnect.yaml >/tmp/patch
            k patch daemonset ovnkube-node --patch-file /tmp/patch
            k set env daemonset ovnkube-node -c ovn-nb-agent {API_SERVER}
            k rollout status daemonset"#
        ));
    });
    // That release cannot be asked whether it is ready.
    cluster.hand_over("--force");
    cluster.step("upgrade", || {
        laptop(&format!(
            "helm upgrade ovn-nb-agent /opt/bin/deploy/chart {VALUES} --wait --timeout 15m"
        ));
        laptop("kubectl -n ovn-kubernetes rollout status daemonset ovn-nb-agent-node");
        let is_writer = "curl -s 127.0.0.1:9483/metrics | grep ^ovn_nb_agent_writer";
        becomes(vec!["ovn_nb_agent_writer 1".to_owned(); 2], || on_nodes(is_writer));
        laptop("kubectl -n ovn-kubernetes delete daemonset ovnkube-node --cascade=foreground");
    });
    cluster.uninstall(helm_uninstall);
}
