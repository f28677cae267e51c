//! An installed cluster with no Open vSwitch.

use std::fs;
use std::path::PathBuf;

use itertools::Itertools;
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

pub const HANDED_OVER: &str = "service.kubernetes.io/service-proxy-name=ovn-nb-agent";
pub const HEALTH_PORT: u16 = 30_999;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// Each node has an NB, which its agent writes.
    Interconnect,
    /// There is one NB, and no sidecar until the test starts one.
    Central,
}

pub struct Cluster {
    /// The agents of the nodes from n1 on.
    pub agents: Vec<Daemon>,
    pub cluster_role: Daemon,
    pub databases: Vec<Nb>,
    pub kube: Kube,
    pub hosts: Hosts,
    config: String,
    folder: TempDir,
}

/// A `Local` NodePort Service `sN` with the cluster IP 10.96.1.N and the NodePort 30000 + N.
pub fn numbered(n: u16) -> Object {
    service(&format!("s{n}"), &format!("10.96.1.{n}")).node_port(30_000 + n).local()
}

impl Cluster {
    pub fn new() -> Self {
        Self::start(3, Layout::Interconnect, "", "")
    }

    /// `values` are for Helm, and `flags` for each node agent.
    pub fn start(count: usize, layout: Layout, values: &str, flags: &str) -> Self {
        let hosts = Hosts::plug_in(count);
        let kube = Kube::at(GATEWAY.parse().unwrap());
        let config = kube.install_chart(&format!(
            "--set config.announceInterface=eth0,config.egressProbeTimeout=0,config.handBackTimeout=1s {values}"
        ));
        let gateway = json!({"default": {"mode": "local", "next-hops": [GATEWAY]}}).to_string();
        for n in 1..=count {
            let mut node = node(n).annotate("k8s.ovn.org/l3-gateway-config", &gateway);
            if layout == Layout::Interconnect {
                let transit = json!({"ipv4": format!("100.88.0.{n}/16")}).to_string();
                node = node.annotate("k8s.ovn.org/node-transit-switch-port-ifaddr", &transit);
            }
            kube.put_all([node, agent_pod(NAMESPACE, "node", n, &format!("172.18.0.{n}"))]);
        }
        kube.put(agent_pod(NAMESPACE, "cluster", 1, GATEWAY));
        let own_nb = |n| {
            let nb = Nb::with_nodes(0);
            nb.add_nodes([n]);
            nb
        };
        let databases = match layout {
            Layout::Interconnect => (1..=count).map(own_nb).collect_vec(),
            Layout::Central => vec![Nb::with_nodes(count)],
        };
        let folder = TempDir::new().unwrap();
        let key = folder.path().join("key");
        // A large cluster has no CPU to spare for noticing dead nodes.
        if count <= 20 {
            fs::write(&key, "a key for this test only\n").unwrap();
        }
        let program = setting("PROGRAM", PROGRAM.to_owned());
        let start = |name: &str, user, line: String| {
            let shared =
                format!("--config {config} --cluster-key-file {} --listen 9480", key.display());
            let line = format!("{line} {shared} --kubeconfig {}", kube.kubeconfig(user));
            Daemon::start(command(&line), folder.path(), name)
        };
        let node_agent = |n: usize| {
            let nb = databases[(n - 1) % databases.len()].remote();
            let line = format!(
                "{program} node --node-name n{n} --nb {nb} --only-with-interconnect {flags}"
            );
            let agent = start(&format!("n{n}-agent"), "node", hosts.enter(n, &line));
            until("a node agent", || http(n, 9480, "/readyz").is_some());
            agent
        };
        let agents = (1..=count).map(node_agent).collect();
        let cluster_role =
            start("cluster-agent", "cluster", format!("{program} run --role cluster"));
        until("a leader", || cluster_role.log().contains("now leads"));
        Self { agents, cluster_role, databases, kube, hosts, config, folder }
    }

    /// Starts the `nb` role for the central NB, in a pod of ovnkube's.
    pub fn start_sidecar(&self) -> Daemon {
        let pod = pod(&format!("{NAMESPACE}/ovnkube-master"), 1, 0)
            .set("spec.containers.0", json!({"name": "ovn-nb-agent", "image": "none", "ports": [{"containerPort": 9470}]}))
            .set("status.podIP", GATEWAY)
            .set("status.podIPs", json!([{"ip": GATEWAY}]));
        self.kube.put(pod);
        let mut sidecar = program();
        sidecar.args(["run", "--role=nb", "--listen=9470", "--config", &self.config]);
        sidecar.args(["--nb", &self.nb(1).remote(), "--kubeconfig", &self.kube.kubeconfig("nb")]);
        let sidecar = Daemon::start(sidecar, self.folder.path(), "sidecar-agent");
        until("the sidecar", || sidecar.log().contains("in sync"));
        sidecar
    }

    /// Starts a command, whose output goes to its log.
    pub fn spawn(&self, line: &str) -> Daemon {
        let name = format!("{}.command-agent", fastrand::u32(..));
        Daemon::start(self.kube.cli_command(line), self.folder.path(), &name)
    }

    pub fn nb(&self, n: usize) -> &Nb {
        &self.databases[(n - 1) % self.databases.len()]
    }

    pub fn state_dir(&self, n: usize) -> PathBuf {
        self.folder.path().join(format!("n{n}-agent.state"))
    }

    /// Waits until a file in a node's `--state-dir` has these words.
    pub fn until_saved(&self, n: usize, file: &str, words: &str) {
        let path = self.state_dir(n).join(file);
        until(words, || fs::read_to_string(&path).unwrap_or_default().contains(words));
    }

    pub fn restart_agent(&mut self, n: usize) {
        self.agents[n - 1].restart();
        until("the node agent", || http(n, 9480, "/readyz").is_some());
    }

    /// The agent's rules on a node.
    pub fn rules(&self, n: usize) -> String {
        self.hosts.on(n, "nft list table inet ovn_nb_agent 2>/dev/null || true")
    }

    /// Whether the Service [`numbered`] `number` has rows and rules of the agent's on a node.
    pub fn has_rows_and_rules(&self, n: usize, number: u16) -> (bool, bool) {
        let has_rows = !self.nb(n).rows().of(&format!("s{number}")).is_empty();
        (has_rows, self.rules(n).contains(&format!("tcp . {}", 30_000 + number)))
    }

    /// Gives such a Service ovnkube's row, with these backends, and its DNAT rule.
    pub fn ovnkube_serves(&self, n: usize, number: u16, backends: &str) {
        self.nb(n).ctl(&format!(
            "lb-add Service_default/s{number} 10.96.1.{number}:80 {backends} -- set Load_Balancer Service_default/s{number} \
             external_ids:k8s.ovn.org/kind=Service external_ids:k8s.ovn.org/owner=default/s{number}"
        ));
        self.hosts.on(n, &format!(
            "nft 'add table ip nat; add chain ip nat s{number}; add rule ip nat s{number} dnat to 10.96.1.{number}'"
        ));
    }

    pub fn ovnkube_lets_go(&self, n: usize, number: u16) {
        self.nb(n).ctl(&format!("lb-del Service_default/s{number}"));
        self.hosts.on(n, &format!("nft flush chain ip nat s{number}"));
    }
}

/// The body of a successful answer from a node.
pub fn http(n: usize, port: u16, path: &str) -> Option<String> {
    let ran = run(
        &mut command(&format!("curl -sf -m 2 --noproxy * http://172.18.0.{n}:{port}{path}")),
        b"",
    );
    (ran.code == Some(0)).then_some(ran.out)
}

#[track_caller]
pub fn says(daemon: &Daemon, words: &str) {
    until(words, || daemon.log().contains(words));
}
