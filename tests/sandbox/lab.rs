//! Drives the sandbox. Pod `p2a` is on node `n2` with the host number 3, and `p2b` has 4.

use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard};

use serde_json::{Value, json};

use crate::support::*;

pub const NODES: [&str; 3] = ["n1", "n2", "n3"];
pub const FAMILIES: [Family; 2] = [Family(false), Family(true)];
pub const INGRESS: &str = "198.51.100.1 2001:db8:f::1";

static CONTAINERS: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    let mut list =
        command("docker ps -a -f label=com.docker.compose.project=ovn-nb-agent --format");
    let listed = run(list.arg(r#"{{.Label "com.docker.compose.service"}} {{.ID}}"#), b"").ok();
    listed
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(name, id)| (name.into(), id.into()))
        .collect()
});

pub fn container(name: &str) -> &'static str {
    CONTAINERS.get(name).expect("the sandbox is not running; use make test-sandbox")
}

/// A shell command in a container or a pod.
fn shell(place: &str, line: &str) -> Command {
    let mut command = match place.strip_prefix('p') {
        Some(rest) => command(&format!(
            "docker exec -i {} ip netns exec {place}",
            container(&format!("n{}", &rest[..1]))
        )),
        None => command(&format!("docker exec -i {}", container(place))),
    };
    command.args(["sh", "-ec", line]);
    command
}

pub fn try_in(place: &str, line: &str) -> Ran {
    run(&mut shell(place, line), b"")
}

#[track_caller]
pub fn sh(place: &str, line: &str) -> String {
    try_in(place, line).ok().trim().into()
}

#[derive(Debug, Clone, Copy)]
pub struct Family(pub bool);

impl Family {
    /// This family's one of two addresses that are separated by a space.
    pub fn pick(self, both: &str) -> &str {
        both.split(' ').nth(self.0.into()).unwrap()
    }

    pub fn at(self, both: &str, port: u16) -> String {
        std::net::SocketAddr::new(self.pick(both).parse().unwrap(), port).to_string()
    }

    pub fn of(self, place: &str) -> String {
        self.pick(&addresses(place)).into()
    }
}

pub fn addresses(place: &str) -> String {
    match place.as_bytes() {
        [b'n', n] => format!("192.0.2.1{0} 2001:db8::1{0}", *n as char),
        [b'p', n, letter] => format!("10.244.{0}.{1} fd00:{0}::{1}", *n as char, letter - b'a' + 3),
        _ => "192.0.2.1 2001:db8::1".into(),
    }
}

/// The distinct answers to `peer ask`.
pub fn answers(place: &str, arguments: &str) -> BTreeSet<String> {
    sh(place, &format!("peer ask {arguments}")).lines().map(String::from).collect()
}

/// Waits until a run of TCP connections gets exactly these answers.
#[track_caller]
pub fn expect(place: &str, target: &str, wanted: &[String]) {
    let count = if wanted.len() > 1 { 40 } else { 8 };
    let ask = |count| answers(place, &format!("tcp {target} {count}"));
    becomes((place, target, wanted.iter().cloned().collect()), || {
        let first = ask(1);
        (
            place,
            target,
            if first.iter().all(|answer| wanted.contains(answer)) && !first.contains("timeout") {
                ask(count)
            } else {
                first
            },
        )
    });
}

/// The answers of these pods to a client that they see as `source`.
pub fn from(source: &str, pods: &[&str]) -> Vec<String> {
    pods.iter().map(|pod| format!("{pod} {source}")).collect()
}

/// A client that runs until it is finished.
pub struct Background(Child, BufReader<ChildStdout>);

impl Background {
    pub fn start(place: &str, line: &str) -> Self {
        let mut child =
            shell(place, line).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(child, output)
    }

    pub fn line(&mut self) -> String {
        (&mut self.1).lines().next().expect("the client has ended").unwrap()
    }

    /// Sends it an empty line.
    pub fn nudge(&mut self) {
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
    }

    pub fn stop(&mut self) {
        self.0.stdin.take();
    }

    pub fn finish(mut self) -> Vec<String> {
        self.stop();
        let lines = (&mut self.1).lines().map(Result::unwrap).collect();
        self.0.wait().unwrap();
        lines
    }
}

/// One test's turn in the sandbox, which starts out clean.
pub struct Lab {
    _turn: MutexGuard<'static, ()>,
}

impl Lab {
    pub fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let lab = Self { _turn: TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner()) };
        NODES.into_iter().for_each(|node| lab.reconnect(node));
        lab.kubectl(
            "delete service,pod,egressservice,externalippool -l test --grace-period 0 --force",
        );
        becomes(String::new(), || {
            sh("central", "ovn-nbctl lb-list | grep -v default/kubern | tail -n +2")
        });
        becomes("No resources found in default namespace.\n".to_owned(), || {
            try_in("outside", "kubectl get endpointslice").err
        });
        sh(
            "outside",
            "ip route flush proto static; ip -6 route flush proto static; ip neigh flush dev lan",
        );
        NODES
            .into_iter()
            .for_each(|node| drop(sh(node, "ovs-appctl dpctl/flush-conntrack; conntrack -F")));
        lab
    }

    pub fn kubectl(&self, line: &str) -> String {
        sh("outside", &format!("kubectl {line}"))
    }

    pub fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {object} -o json"))).unwrap()
    }

    pub fn annotation(&self, service: &str, key: &str) -> String {
        self.get(&format!("service {service}"))["metadata"]["annotations"][key]
            .as_str()
            .unwrap_or_default()
            .into()
    }

    /// Applies objects with their statuses.
    pub fn apply(&self, objects: Vec<Value>) {
        let objects: Vec<_> =
            objects.into_iter().map(|object| Object(object).label("test", "").0).collect();
        let statuses =
            objects.iter().filter(|object| object.get("status").is_some()).map(|object| {
                let (kind, name) = (&object["kind"], &object["metadata"]["name"]);
                format!(
                    "; kubectl patch {kind} {name} --subresource status --type merge -p '{}'",
                    json!({"status": object["status"]})
                )
            });
        run(
            &mut shell("outside", &format!("kubectl apply -f -{}", statuses.collect::<String>())),
            manifests(&objects).as_bytes(),
        )
        .ok();
    }

    /// Routes addresses from the outside to a node.
    pub fn route(&self, both: &str, node: &str) {
        let commands = FAMILIES.map(|family| {
            format!("ip route replace {} via {} proto static", family.pick(both), family.of(node))
        });
        sh("outside", &commands.join("; "));
    }

    /// Cuts a node off from everything, silently.
    pub fn cut_off(&self, node: &str) {
        let chains = [
            "in { type filter hook input priority 0; iifname eth0 drop; }",
            "out { type filter hook output priority 0; oifname eth0 drop; }",
        ];
        sh(
            node,
            &format!(
                "nft 'add table inet cut; add chain inet cut {}; add chain inet cut {}'",
                chains[0], chains[1]
            ),
        );
    }

    pub fn reconnect(&self, node: &str) {
        sh(node, "nft 'add table inet cut; delete table inet cut'");
    }

    /// Waits until every chassis has what NB has.
    pub fn sync(&self) {
        sh("central", "ovn-nbctl --wait=hv --timeout 60 sync");
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            NODES.into_iter().for_each(|node| {
                assert_eq!(
                    sh(node, "grep 'Max recirculation depth' /var/log/vswitchd.log || true"),
                    ""
                )
            });
        }
    }
}

/// The dual-stack Service `web`, with TCP and UDP port 80, for the Pods from [`pods`].
pub fn web() -> Object {
    let port = |name, protocol| json!({"name": name, "protocol": protocol, "port": 80, "targetPort": 8080});
    service("web", CLUSTER_IPS)
        .set("spec.ports", json!([port("t", "TCP"), port("u", "UDP")]))
        .set("spec.selector.app", "web")
}

pub const CLUSTER_IPS: &str = "10.96.0.10 fd96::10";

/// Pod objects for these network namespaces, named `web-` and then as those are.
pub fn pods(names: &[&str]) -> Vec<Value> {
    let one = |name: &&str| {
        pod(&format!("web-{name}"), name[1..2].parse().unwrap(), name.as_bytes()[2] - b'a' + 3)
            .label("app", "web")
            .0
    };
    names.iter().map(one).collect()
}
