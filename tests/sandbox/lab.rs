//! Drives the sandbox, in whichever form it was started. docs/sandbox.md names its places.

use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

pub const FAMILIES: [Family; 2] = [Family(false), Family(true)];
pub const INGRESS: &str = "198.51.100.1 2001:db8:f::1";
/// What a pod that reaches itself sees.
pub const HAIRPIN: &str = "169.254.0.5 fd69::5";

/// Lists a node's main table, without the counts of what it has rejected earlier.
pub const LIST_RULES: &str = "nft list table inet ovn_nb_agent | sed '/counter packets/d'";

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The sandbox's settings, and its containers' ids by their names.
static STATE: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    let state = std::fs::read_to_string(format!("{ROOT}/target/sandbox/state"));
    let state = state.expect("the sandbox is not running; use make test-sandbox");
    let pairs = state.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
});

pub fn container(name: &str) -> &'static str {
    &STATE[name]
}

/// Whether the sandbox was started with this `SANDBOX_` setting, such as `GATEWAY=local`.
pub fn form_has(setting: &str) -> bool {
    let (name, value) = setting.split_once('=').unwrap();
    STATE.get(&format!("SANDBOX_{name}")).is_some_and(|given| given == value)
}

/// The one of two names that the sandbox's layout uses.
fn in_layout(upstream: &'static str, openshift: &'static str) -> &'static str {
    if form_has("LAYOUT=openshift") { openshift } else { upstream }
}

pub fn gateway_bridge() -> &'static str {
    in_layout("breth0", "br-ex")
}

pub fn agents_namespace() -> &'static str {
    in_layout("default", "openshift-ovn-kubernetes")
}

pub fn frr_k8s_namespace() -> &'static str {
    in_layout("frr-k8s-system", "openshift-frr-k8s")
}

pub fn node_names() -> Vec<String> {
    STATE["SANDBOX_NODES"].split(' ').map(|n| format!("n{n}")).collect()
}

/// A place for each NB.
pub fn zones() -> Vec<String> {
    if form_has("NETWORK=central") { vec!["central".into()] } else { node_names() }
}

/// Runs `act` for all items at once.
pub fn for_all<T: Sync, R: Send>(items: &[T], act: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads = items.iter().map(|item| scope.spawn(|| act(item))).collect_vec();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn on_nodes(line: &str) -> Vec<String> {
    for_all(&node_names(), |node| sh(node, line))
}

pub fn in_zones(line: &str) -> Vec<String> {
    for_all(&zones(), |zone| sh(zone, line))
}

/// A shell command in a container, a pod or a client.
pub fn shell(place: &str, line: &str) -> Command {
    let mut command = Command::new(format!("{ROOT}/sandbox/sandbox.sh"));
    command.args([place, "sh", "-ec", line]);
    command
}

pub fn try_in(place: &str, line: &str) -> Ran {
    run(&mut shell(place, line), b"")
}

#[track_caller]
pub fn sh(place: &str, line: &str) -> String {
    try_in(place, line).ok().trim().into()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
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

/// The addresses of a place, or of node N's `joinN`, `managementN` or `secondN` interface.
pub fn addresses(place: &str) -> String {
    let n: u8 = place.matches(char::is_numeric).next().map_or(0, |n| n.parse().unwrap());
    let in_subnet = |host| format!("10.244.{n}.{host} fd00:{n}::{host}");
    match &*place.replace(char::is_numeric, "") {
        "n" => format!("192.0.2.1{n} 2001:db8::1{n}"),
        "via" => format!("192.0.2.2{n} 2001:db8::2{n}"),
        "second" => format!("198.18.{n}.1 2001:db8:{n}::1"),
        "side" => format!("198.18.{n}.2 2001:db8:{n}::2"),
        "join" => format!("100.64.0.{0} fd98::{0}", n + 1),
        "management" => in_subnet(2),
        "pa" => in_subnet(3),
        "pb" => in_subnet(4),
        "far" => "198.18.9.2 2001:db8:9::2".into(),
        "outside" => "192.0.2.1 2001:db8::1".into(),
        _ => panic!("there is no place {place}"),
    }
}

/// The name of the server that gave an answer, if any did.
pub fn server_in(answer: &str) -> Option<&str> {
    let (server, source) = answer.split_once(' ')?;
    source.parse::<std::net::IpAddr>().is_ok().then_some(server)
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
    loops_before: Vec<String>,
}

impl Lab {
    pub fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let lab = Self { _turn, loops_before: recirculation_loops() };
        lab.restore_nodes();
        let mut kinds = "service,endpointslice,pod,networkpolicy,egressservice".to_owned();
        // Under kubelets, the chart is yet to bring that kind.
        if !form_has("KUBELET=on") {
            kinds += ",externalippool";
        }
        lab.kubectl(&format!("delete {kinds} -A -l test --grace-period 0 --force"));
        let rows = "ovn-nbctl --bare --columns name list Load_Balancer";
        becomes(String::new(), || {
            in_zones(&format!("{rows} | grep -v default/kubernetes || true")).concat()
        });
        becomes("No resources found in default namespace.\n".to_owned(), || {
            try_in("outside", "kubectl get endpointslice").err
        });
        sh(
            "outside",
            "ip route flush proto static; ip -6 route flush proto static; ip neigh flush dev lan",
        );
        // A reused source port would follow an entry that an earlier test has left.
        flush_datapath_conntrack();
        lab.forget_connections();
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
        let objects =
            objects.into_iter().map(|object| Object(object).label("test", "").0).collect_vec();
        let statuses =
            objects.iter().filter(|object| object.get("status").is_some()).map(|object| {
                let (kind, name) = (&object["kind"], &object["metadata"]["name"]);
                let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
                format!(
                    "; kubectl patch -n {namespace} {kind} {name} --subresource status --type merge -p '{}'",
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

    /// Cuts a node off from everything, silently. A guest is cut off in its container.
    pub fn cut_off(&self, node: &str) {
        self.drop_packets(node, "", "");
    }

    pub fn drop_packets(&self, node: &str, incoming: &str, outgoing: &str) {
        let rules = format!(
            "add table inet cut
            add chain inet cut in {{ type filter hook input priority 0; iifname eth0 {incoming} drop; }}
            add chain inet cut out {{ type filter hook output priority 0; oifname eth0 {outgoing} drop; }}"
        );
        docker(&["exec", container(node), "nft", &rules]);
    }

    pub fn set_ready(&self, node: &str, is_ready: bool) {
        let status = if is_ready { "True" } else { "Unknown" };
        let patch = json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
        self.kubectl(&format!("patch node {node} --subresource status -p '{patch}'"));
    }

    /// Lets the nodes' switch pass everything again.
    pub fn join_nodes(&self) {
        sh("outside", "nft 'add table netdev cut; delete table netdev cut'");
    }

    /// Reconnects the nodes. If any has been ejected, it restarts the agents, which would otherwise
    /// take longer to readmit it with each test.
    pub fn restore_nodes(&self) {
        self.join_nodes();
        for_all(&node_names(), |node| self.reconnect(node));
        if !on_nodes("grep -s 'is ejected\\|is cut off' /var/log/node_agent.log || true")
            .concat()
            .is_empty()
            || self.kubectl("get nodes").contains("NotReady") && !form_has("KUBELET=on")
        {
            for_all(&node_names(), |node| self.set_ready(node, true));
            on_nodes(
                "/sandbox/start.sh stop node_agent; : >/var/log/node_agent.log; /sandbox/start.sh start node_agent",
            );
            let is_up =
                "curl -sf 127.0.0.1:9480/readyz && grep 'may announce' /var/log/node_agent.log";
            for_all(&node_names(), |node| until(node, || try_in(node, is_up).code == Some(0)));
            docker(&["restart", container("agent"), container("agent2")]);
        }
    }

    pub fn reconnect(&self, node: &str) {
        docker(&["exec", container(node), "nft", "add table inet cut; delete table inet cut"]);
    }

    /// Waits until every chassis has what NB has.
    pub fn sync(&self) {
        in_zones("ovn-nbctl --wait=hv --timeout 120 sync");
    }

    /// Waits until each NB has what the cluster asks for, and each node has that. Warm-ups aside, no row changes later.
    pub fn settle(&self) {
        let is_right = |zone: &str| try_in(zone, "ovn-nb-agent check").code == Some(0);
        for_all(&zones(), |zone| until("check", || is_right(zone)));
        self.sync();
    }

    /// Empties the kernels' connection tables, and what they know of paths' MTUs.
    pub fn forget_connections(&self) {
        let forget_mtus = "sh -c 'ip route flush cache; ip -6 route flush cache'";
        on_nodes(&format!("conntrack -F; {forget_mtus}; ip -all netns exec {forget_mtus}"));
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let crash = "ovs-appctl version >/dev/null || { echo ovs-vswitchd has died; tail /var/log/vswitchd.log; }";
            node_names().iter().for_each(|node| eprint!("{}", try_in(node, crash).out));
            print_warnings();
        } else {
            let is_chaos =
                std::thread::current().name().is_some_and(|name| name.starts_with("chaos::"));
            let complaint =
                "grep 'cannot update the nftables\\|conntrack' /var/log/node_agent.log || true";
            let complaints = on_nodes(complaint).join("\n");
            // The chaos tests kill Open vSwitch, which the agent is right to report.
            let is_expected = |line: &str| is_chaos && line.contains("Open vSwitch's conntrack");
            assert_eq!(complaints.lines().filter(|line| !is_expected(line)).join(""), "");
            assert_eq!(recirculation_loops(), self.loops_before);
        }
    }
}

/// The agents' last warnings, which name a node that they took for dead.
fn print_warnings() {
    let of_node_agents =
        node_names().into_iter().map(|node| try_in(&node, "cat /var/log/node_agent.log").out);
    let of_agents = ["agent", "agent2"]
        .map(|name| run(Command::new("docker").args(["logs", container(name)]), b"").err);
    for log in of_node_agents.chain(of_agents) {
        eprintln!("{}", log.lines().filter(|line| line.contains("WARN")).tail(3).join("\n"));
    }
}

/// For each node, how often the userspace datapath has dropped a packet that went round in circles.
fn recirculation_loops() -> Vec<String> {
    on_nodes("grep -c 'Max recirculation depth' /var/log/vswitchd.log || true")
}

pub fn docker(arguments: &[&str]) {
    run(Command::new("docker").args(arguments), b"").ok();
}

/// With cgroup v1, runc sometimes gives up freezing a busy container, and leaves it running.
pub fn pause(name: &str) {
    until(&format!("{name} to be paused"), || {
        let ran = run(Command::new("docker").args(["pause", container(name)]), b"");
        if ran.err.contains("unable to freeze") {
            return false;
        }
        ran.ok();
        true
    });
}

/// One of an agent's metrics, without the prefix.
pub fn metric(place: &str, name: &str) -> u64 {
    let (metrics, start) =
        (sh(place, "curl -s 127.0.0.1:9480/metrics"), format!("ovn_nb_agent_{name} "));
    metrics.lines().find_map(|line| line.strip_prefix(&start)).expect(name).parse().unwrap()
}

/// Containers that stand still until this is dropped.
pub struct Paused<'a>(&'a [&'a str]);

impl<'a> Paused<'a> {
    pub fn all(names: &'a [&'a str]) -> Self {
        names.iter().for_each(|name| pause(name));
        Self(names)
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| docker(&["unpause", container(name)]));
    }
}

/// A command that runs in a place when this is dropped, even after a failure.
pub struct Undo(pub &'static str, pub String);

impl Drop for Undo {
    fn drop(&mut self) {
        try_in(self.0, &self.1);
    }
}

/// Runs a function of the sandbox's scripts on a node, such as `stop node_agent`.
pub fn control(node: &str, line: &str) {
    sh(node, &format!("/sandbox/start.sh {line}"));
}

/// An agent that restarts later has these flags too.
pub fn restart_node_agent_with(node: &str, flags: &str) {
    sh("outside", &format!("echo {flags} >/shared/flags"));
    control(node, "stop node_agent; /sandbox/start.sh start node_agent");
    until(node, || try_in(node, "curl -sf 127.0.0.1:9480/readyz").code == Some(0));
}

pub fn restart_node_agents_with(flags: &str) {
    for node in node_names() {
        restart_node_agent_with(&node, flags);
    }
}

/// Runs `act` while a node's agent is stopped by a signal.
pub fn with_node_agent_paused<R>(node: &str, act: impl FnOnce() -> R) -> R {
    with_paused(node, "node_agent", act)
}

/// The same for any part of a node, such as `controller`.
pub fn with_paused<R>(node: &str, part: &str, act: impl FnOnce() -> R) -> R {
    struct Resume<'a>(&'a str, &'a str);
    impl Drop for Resume<'_> {
        fn drop(&mut self) {
            sh(self.0, &format!("kill -CONT $(cat /run/{}.pid)", self.1));
        }
    }
    sh(node, &format!("kill -STOP $(cat /run/{part}.pid)"));
    let _resume = Resume(node, part);
    act()
}

/// Waits until a UDP client that keeps its port gets answers that start with `wanted`.
#[track_caller]
pub fn expect_from_one_socket(place: &str, family: Family, target: &str, wanted: &str) {
    let question = format!("udp {target} 1 {}", family.at(&addresses(place), 5000));
    becomes(wanted.to_owned(), || {
        let answer = answers(place, &question).pop_first().unwrap();
        if answer.starts_with(wanted) { wanted.into() } else { answer }
    });
}

/// The dual-stack Service `web`, with TCP and UDP port 80, for the Pods from [`pods`].
pub fn web() -> Object {
    let port = |name, protocol| json!({"name": name, "protocol": protocol, "port": 80, "targetPort": 8080});
    service("web", CLUSTER_IPS)
        .handed_over()
        .set("spec.ports", json!([port("t", "TCP"), port("u", "UDP")]))
        .set("spec.selector.app", "web")
}

pub const CLUSTER_IPS: &str = "10.96.0.10 fd96::10";

/// Earlier connections stay in conntrack with their backends, even lost ones, and their ports will be used again.
pub fn flush_datapath_conntrack() {
    on_nodes("ovs-appctl dpctl/flush-conntrack");
}

/// Pod objects for these network namespaces, named `web-` and then as those are.
pub fn pods(names: &[&str]) -> Vec<Value> {
    let one = |name: &&str| {
        pod(&format!("web-{name}"), name[1..2].parse().unwrap(), name.as_bytes()[2] - b'a' + 3)
            .label("app", "web")
            .0
    };
    names.iter().map(one).collect()
}

/// A host-network Pod of n1 on the addresses of `place`, labelled `pod=PLACE`.
pub fn host_pod(place: &str) -> Object {
    let [v4, v6] = FAMILIES.map(|family| family.of(place));
    (pod(place, 1, 0).label("pod", place).set("spec.hostNetwork", true))
        .set("status.podIP", &*v4)
        .set("status.podIPs", json!([{"ip": v4}, {"ip": v6}]))
}
