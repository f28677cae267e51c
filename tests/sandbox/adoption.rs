//! Takes over a cluster of ovnkube's and gives it back, under steady traffic.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::doctor::register_agents;
use crate::lab::*;
use crate::support::*;

const SERVICES: u16 = 200;

/// Each client asks three Services that change hands, and last one that stays with ovnkube.
const PATHS: [(&str, &str); 2] = [
    ("p1b", "10.96.1.1:80 10.96.1.100:80 10.96.1.200:80 10.96.1.201:80"),
    ("via1", "192.0.2.11:30001 192.0.2.11:30100 192.0.2.11:30200 192.0.2.11:30201"),
];

pub struct Cluster {
    pub lab: Lab,
    before: Vec<String>,
}

impl Cluster {
    pub fn with_services() -> Self {
        let lab = Lab::new();
        docker(&["stop", container("agent"), container("agent2")]);
        try_in("outside", "kubectl taint nodes --all node.kubernetes.io/not-ready-");
        // A kubelet cannot start the sandbox's pods, so the slices are written here.
        let one = |n| {
            let name = format!("s{n}");
            let service = service(&name, &format!("10.96.1.{n}")).node_port(30000 + n);
            all![
                service.label("moves", &(n <= SERVICES).to_string()),
                slice(&name, &["10.244.2.3 n2", "10.244.2.4 n2"])
            ]
        };
        // With all of the Services, ovnkube takes so much of an emulated guest that its own Service times out.
        let is_wanted =
            |n: &u16| !form_has("DATAPATH=kernel") || n % 100 <= 1 || n.is_multiple_of(20);
        let numbers = (1..=SERVICES + 1).filter(is_wanted).collect_vec();
        lab.apply(numbers.iter().copied().flat_map(one).collect());
        all_paths_work();
        // ovnkube-node adds one Service's rule at a time, and its flows after that. It adds some rules twice.
        let rules = "iptables -t nat -S OVN-KUBE-NODEPORT | sort -u | grep -cF 10.96.1. || true";
        until("ovnkube's rules", || {
            on_nodes(rules).iter().all(|count| count.parse() == Ok(numbers.len()))
        });
        let mut before = traces(&lab);
        until("ovnkube's flows", || std::mem::replace(&mut before, traces(&lab)) == before);
        Self { before, lab }
    }

    /// Prints how many connections failed. None may go astray, and no larger share may fail than of
    /// those to ovnkube's Service, which shows what the sandbox itself loses.
    pub fn step(&self, name: &str, act: impl FnOnce()) {
        self.step_allowing(0, name, act);
    }

    /// The last release may lose this many more connections to each Service in a change of proxy.
    pub fn step_allowing(&self, losses: usize, name: &str, act: impl FnOnce()) {
        // A guest that is starting pods has little time to spare.
        let pace = if form_has("DATAPATH=kernel") {
            "PACE_MS=3000 TIMEOUT_MS=8000"
        } else {
            "PACE_MS=500"
        };
        let mut streams = PATHS.map(|(client, targets)| {
            Background::start(client, &format!("{pace} peer stream {targets}"))
        });
        streams.iter_mut().for_each(|stream| drop(stream.line()));
        let started = std::time::Instant::now();
        act();
        self.lab.sync();
        all_paths_work();
        for ((client, _), rounds) in PATHS.iter().zip(streams.map(Background::finish)) {
            let answers = rounds.iter().flat_map(|round| round.split(',').enumerate());
            let failures = answers.filter(|(_, answer)| !answer.starts_with("p2")).collect_vec();
            let is_astray = |answer: &str| answer.contains(' ') && !answer.starts_with("failed:");
            assert!(!failures.iter().any(|(_, answer)| is_astray(answer)), "{failures:?}");
            let theirs = failures.iter().filter(|(at, _)| *at == 3).count();
            let (ours, count, time) = (failures.len() - theirs, rounds.len(), started.elapsed());
            println!(
                "{name}, {time:.0?}, from {client}: {ours} of {} failed, and {theirs} of {count} to ovnkube's Service",
                3 * count
            );
            assert!(ours <= 3 * (theirs + losses), "{rounds:?}");
        }
    }

    pub fn hand_over(&self, program: &str, losses: usize) {
        self.step_allowing(losses, "hand over", || {
            laptop(&format!("{program} hand-over -l moves=true"));
            let count = "ovn-nbctl --bare --columns name list Load_Balancer | grep -c ^Service_default/s || true";
            // The Service that stays has a row for its cluster IP and one for its NodePort.
            until("ovnkube to let go", || in_zones(count).iter().all(|printed| printed.parse::<u8>().is_ok_and(|rows| rows <= 3)));
        });
    }

    /// Prints how many connections do not last through `act`. Those to ovnkube's Service all must.
    pub fn count_open_connections(&self, act: impl FnOnce()) {
        const EACH: usize = 10;
        let mut held = PATHS.map(|(client, targets)| {
            let targets = targets.split(' ').flat_map(|target| [target; EACH]).join(" ");
            Background::start(client, &format!("peer hold {targets}"))
        });
        held.iter_mut().for_each(|held| assert_eq!(held.line(), "open"));
        act();
        for ((client, _), answers) in PATHS.iter().zip(held.map(Background::finish)) {
            let lost = |answers: &[String]| {
                answers.iter().filter(|answer| !answer.starts_with("p2")).count()
            };
            let (moved, stayed) = answers.split_at(3 * EACH);
            println!(
                "from {client}: {} of {} open connections were lost",
                lost(moved),
                moved.len()
            );
            assert_eq!((lost(stayed), stayed.len()), (0, EACH), "{answers:?}");
        }
    }

    /// Checks that all is as it was before the install.
    pub fn uninstall(&self, losses: usize, act: impl FnOnce()) {
        self.step_allowing(losses, "uninstall", act);
        let difference = |a: &[String], b: &[String]| {
            a.iter().filter(|entry| !b.contains(entry)).cloned().collect_vec()
        };
        // ovnkube-node may still be adding its flows.
        becomes((vec![], vec![]), || {
            let after = traces(&self.lab);
            (difference(&self.before, &after), difference(&after, &self.before))
        });
    }
}

pub fn laptop(line: &str) -> String {
    sh("outside", &format!("cd /opt/bin; env -i PATH=$PATH KUBECONFIG=$KUBECONFIG sh -ec '{line}'"))
}

fn all_paths_work() {
    for (client, targets) in PATHS {
        for target in targets.split(' ') {
            let question = format!("tcp {target} 2");
            until(target, || {
                answers(client, &question).iter().all(|answer| answer.starts_with("p2"))
            });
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
    let describe = |object: &Value| {
        let kept = ["namespace", "name", "labels", "annotations", "finalizers"];
        json!([object["kind"], kept.map(|key| &object["metadata"][key])]).to_string()
    };
    nodes.chain(objects["items"].as_array().unwrap().iter().map(describe)).collect()
}

#[test]
#[ignore = "needs ovnkube"]
fn an_uninstall_gives_every_service_back_and_leaves_nothing() {
    drop(Lab::new());
    on_nodes(
        "/sandbox/start.sh stop node_agent; ovn-nb-agent cleanup --force; ovn-nb-agent cleanup --this-node --force",
    );
    sh("outside", "echo --release=ovn-nb-agent >/shared/flags");
    let mut cluster = Cluster::with_services();
    cluster.lab.kubectl("delete lease ovn-nb-agent --ignore-not-found");
    register_agents(&cluster.lab);
    cluster
        .lab
        .kubectl("create configmap ovn-nb-agent --from-literal 'config.yaml=services: labelled'");
    cluster.before = traces(&cluster.lab);
    cluster.step("install", || {
        docker(&["start", container("agent")]);
        on_nodes("/sandbox/start.sh start node_agent");
        until("the node agents", || {
            on_nodes("curl -s 127.0.0.1:9480/readyz || true").iter().all(|answer| answer == "ok")
        });
    });
    cluster.hand_over("ovn-nb-agent", 0);
    cluster.uninstall(0, || drop(laptop("ovn-nb-agent uninstall")));
    cluster.lab.kubectl("delete configmap ovn-nb-agent ovn-nb-agent-uninstall --ignore-not-found");
    restart_node_agents_with("");
    docker(&["restart", container("agent"), container("agent2")]);
}
