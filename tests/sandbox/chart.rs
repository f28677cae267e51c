//! The chart's whole life, from the product's images, under real kubelets and steady traffic.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::lab::*;
use crate::support::*;

const SERVICES: u16 = 200;
/// The sandbox does not serve the API server's cluster IP.
const VALUES: &str = "-n ovn-kubernetes --set apiServer.host=198.18.0.5,cluster.replicas=1";
const API_SERVER: &str = "KUBERNETES_SERVICE_HOST=198.18.0.5 KUBERNETES_SERVICE_PORT=6443";

/// Each client asks three Services that change hands, and last one that stays with ovnkube.
const PATHS: [(&str, &str); 2] = [
    ("p1b", "10.96.1.1:80 10.96.1.100:80 10.96.1.200:80 10.96.1.201:80"),
    ("via1", "192.0.2.11:30001 192.0.2.11:30100 192.0.2.11:30200 192.0.2.11:30201"),
];

struct Cluster {
    lab: Lab,
    before: Vec<String>,
}

impl Cluster {
    fn with_services() -> Self {
        docker(&["stop", container("agent"), container("agent2")]);
        let lab = Lab::new();
        try_in("outside", "kubectl taint nodes --all node.kubernetes.io/not-ready-");
        // The kubelets cannot start the sandbox's pods, so the slices are written here.
        let one = |n| {
            let name = format!("s{n}");
            let service = service(&name, &format!("10.96.1.{n}")).node_port(30000 + n);
            all![
                service.label("moves", &(n <= SERVICES).to_string()),
                slice(&name, &["10.244.2.3 node=n2"])
            ]
        };
        lab.apply((1..=SERVICES + 1).flat_map(one).collect());
        all_paths_work();
        Self { before: traces(&lab), lab }
    }

    /// Prints how many connections failed, and checks that none went astray.
    fn step(&self, name: &str, act: impl FnOnce()) {
        let mut streams = PATHS.map(|(client, targets)| {
            Background::start(client, &format!("PACE_MS=500 peer stream {targets}"))
        });
        streams.iter_mut().for_each(|stream| drop(stream.line()));
        let started = std::time::Instant::now();
        act();
        self.lab.sync();
        all_paths_work();
        for ((client, _), rounds) in PATHS.iter().zip(streams.map(Background::finish)) {
            let answers = rounds.iter().flat_map(|round| round.split(',').enumerate());
            let failures = answers.filter(|(_, answer)| !answer.starts_with("p2a")).collect_vec();
            assert!(failures.iter().all(|(_, it)| !it.contains(' ')), "{failures:?}");
            let theirs = failures.iter().filter(|(at, _)| *at == 3).count();
            let (ours, count, time) = (failures.len() - theirs, rounds.len(), started.elapsed());
            println!(
                "{name}, {time:.0?}, from {client}: {ours} of {} failed, and {theirs} of {count} to ovnkube's Service",
                3 * count
            );
        }
    }

    fn hand_over(&self, flags: &str) {
        self.step("hand over", || {
            laptop(&format!("ovn-nb-agent hand-over -l moves=true {flags}"));
            let count = "ovn-nbctl --bare --columns name list Load_Balancer | grep -c ^Service_default/s || true";
            // The Service that stays has a row for its cluster IP and one for its NodePort.
            until("ovnkube to let go", || in_zones(count).iter().all(|it| it.parse::<u8>().is_ok_and(|rows| rows <= 3)));
        });
    }

    fn uninstall(self) {
        self.step("uninstall", || {
            laptop("helm uninstall ovn-nb-agent -n ovn-kubernetes --timeout 15m --wait");
        });
        let after = traces(&self.lab);
        let difference = |a: &[String], b: &[String]| {
            a.iter().filter(|it| !b.contains(it)).cloned().collect_vec()
        };
        assert_eq!(
            (difference(&self.before, &after), difference(&after, &self.before)),
            (vec![], vec![])
        );
    }
}

fn laptop(line: &str) -> String {
    sh("outside", &format!("env -i PATH=$PATH KUBECONFIG=$KUBECONFIG sh -ec '{line}'"))
}

fn all_paths_work() {
    for (client, targets) in PATHS {
        for target in targets.split(' ') {
            let question = format!("tcp {target} 2");
            until(target, || answers(client, &question).iter().all(|it| it.starts_with("p2a")));
        }
    }
}

/// All that the agent could leave behind in NB, on the nodes and in Kubernetes.
fn traces(lab: &Lab) -> Vec<String> {
    let on_node = r#"ovn-nbctl --format csv --columns name,vips,options list Load_Balancer
        ovsdb-client dump $OVN_NB_DB | grep -c ovn-nb-agent || true
        ovn-nbctl --bare --columns name list Load_Balancer_Group; ovn-nbctl --bare --columns name list Address_Set
        nft list tables; ip rule; ip -6 rule; ip route show table all; ip -br link | cut -d' ' -f1
        ovs-vsctl list-ports breth0; ovs-ofctl dump-flows breth0 | grep -o 'cookie=[^,]*' | sort -u"#;
    let nodes = node_names().into_iter().zip(on_nodes(on_node));
    let nodes = nodes
        .flat_map(|(node, text)| text.lines().map(|line| format!("{node}: {line}")).collect_vec());
    let objects = lab.get("services,nodes,leases,clusterroles,serviceaccounts,jobs -A");
    let describe = |it: &Value| {
        let kept = ["namespace", "name", "labels", "annotations", "finalizers"];
        json!([it["kind"], kept.map(|key| &it["metadata"][key])]).to_string()
    };
    nodes.chain(objects["items"].as_array().unwrap().iter().map(describe)).collect()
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
    cluster.uninstall();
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
            r#"helm install ovn-nb-agent /opt/bin/released/chart {VALUES} --skip-crds
            alias k="kubectl -n ovn-kubernetes"
            k set env daemonset/ovn-nb-agent-node deployment/ovn-nb-agent-cluster {API_SERVER}
            sed "s/image: .*/$(grep ^image: /opt/bin/released/chart/values.yaml)/" /opt/bin/deploy/sidecar-interconnect.yaml >/tmp/patch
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
    cluster.uninstall();
}
