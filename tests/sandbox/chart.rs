//! The chart's pods and the sidecar, from the product's image, under a real kubelet.

use serde_json::json;

use crate::lab::*;
use crate::pools::{FIRST, on_link};
use crate::support::*;

#[test]
#[ignore = "needs SANDBOX_KUBELET=on"]
fn the_charts_pods_and_the_sidecar_serve_a_node() {
    let lab = Lab::new();
    docker(&["stop", container("agent"), container("agent2")]);
    let on_n1 = json!({"kubernetes.io/hostname": "n1"});
    let stand_in = json!({
        "hostNetwork": true, "nodeSelector": on_n1, "serviceAccountName": "ovnkube-node",
        "containers": [{"name": "ovnkube", "image": "ovn-nb-agent-pause", "imagePullPolicy": "Never"}],
    });
    lab.kubectl("taint nodes --all node.kubernetes.io/not-ready-");
    lab.apply(all![
        global("v1", "Namespace", "ovn-kubernetes"),
        namespaced("v1", "ServiceAccount", "ovn-kubernetes/ovnkube-node"),
        namespaced("apps/v1", "DaemonSet", "ovn-kubernetes/ovnkube-node")
            .set("spec.selector.matchLabels.a", "b")
            .set("spec.template", json!({"metadata": {"labels": {"a": "b"}}, "spec": stand_in}))
    ]);
    // The sandbox does not serve the API server's cluster IP.
    sh("outside", &format!(
        "helm install ovn-nb-agent /opt/bin/deploy/chart -n ovn-kubernetes --skip-crds --set egress.enabled=true \
           --set apiServer.host=198.18.0.5,cluster.replicas=1 --set-json 'cluster.nodeSelector={on_n1}'
         kubectl -n ovn-kubernetes patch daemonset ovnkube-node --patch-file /opt/bin/deploy/sidecar-interconnect.yaml
         kubectl -n ovn-kubernetes set env daemonset ovnkube-node -c ovn-nb-agent OVN_NB_AGENT_EGRESS=true \
           KUBERNETES_SERVICE_HOST=198.18.0.5 KUBERNETES_SERVICE_PORT=6443"
    ));
    lab.apply(all![on_link(), web().in_pool("lan").node_port(30080), pods(&["p2a"])]);
    for family in FAMILIES {
        expect(
            "outside",
            &family.at(&addresses("n1"), 30080),
            &from(&family.of("join1"), &["p2a"]),
        );
        expect("p1b", &family.at(FIRST, 80), &from(&family.of("p1b"), &["p2a"]));
    }
    let ready =
        "get pods -n ovn-kubernetes --field-selector spec.nodeName=n1 -o jsonpath={..ready}";
    becomes(["true"; 4].join(" "), || lab.kubectl(ready));
    assert_eq!(lab.kubectl("get events -n ovn-kubernetes --field-selector reason=BackOff"), "");
}
