//! The real kube-proxy as an oracle: on seeded random Services, each frontend must give each kind
//! of client the same backends with the same affinity, and admit the same sources. docs/services.md lists the differences that are allowed for here.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod nftables;
mod workload;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use fastrand::Rng;
use itertools::Itertools;

use self::nftables::{Client, Outcome, Table, lists};
use self::workload::{CLIENTS, Frontend, NODES, Workload, node_address};
use crate::support::*;

/// What the agent has made for one node.
struct Ours<'a> {
    node: usize,
    rows: &'a Rows,
    node_agent: Table,
}

impl Ours<'_> {
    fn row(&self, router: bool, target: SocketAddr, protocol: &str) -> Option<Outcome> {
        let datapath = format!("{}n{}", if router { "GR_" } else { "" }, self.node);
        let found = self.rows.serving(&datapath, &format!("{target}/{protocol}"));
        let (row, backends) = found.iter().at_most_one().expect("several rows serve it")?;
        let [v4, v6] = [false, true].map(|v6| node_address(self.node, v6).to_string());
        let backends = backends.replace("169.254.169.2", &v4).replace("fd69::2", &v6);
        let backends =
            backends.split_terminator(',').map(|backend| backend.parse().unwrap()).collect();
        let affinity = row.option("affinity_timeout").map(|seconds| seconds.parse().unwrap());
        Some(Outcome { backends, keeps_source: row.option("skip_snat").is_some(), affinity })
    }

    /// Through the host's rules, and on through the row that they lead to.
    fn through_host(&self, origin: &str, frontend: &Frontend) -> Option<Outcome> {
        let Frontend { target, protocol, cluster_ip, .. } = *frontend;
        match self.node_agent.in_node_agent(origin, target, protocol) {
            Some(first) if first.backends == [cluster_ip].into() => {
                Some(Outcome { keeps_source: false, ..self.row(true, cluster_ip, protocol)? })
            }
            None if target == cluster_ip => self.row(
                !self.node_agent.has("via_management_port", target, protocol),
                target,
                protocol,
            ),
            direct => direct,
        }
    }

    /// Each way of ours beside what kube-proxy does, where the two differ.
    fn compare(&self, frontend: &Frontend, theirs: &Table, pairs: &mut usize) -> Vec<String> {
        let Frontend { target, protocol, cluster_ip, .. } = *frontend;
        let is_node_port = target.ip() == node_address(self.node, target.is_ipv6());
        let ask = |client| theirs.in_kube_proxy(client, target, protocol, is_node_port);
        let without_source = |outcome: Outcome| {
            (outcome.backends.first().and(outcome.affinity), outcome.backends, None)
        };
        let backends = |outcome: Option<Outcome>| outcome.map(without_source);
        let with_source = |outcome: Option<Outcome>| {
            outcome.map(|outcome| {
                (
                    outcome.backends.first().and(outcome.affinity),
                    outcome.backends.clone(),
                    outcome.backends.first().map(|_| outcome.keeps_source),
                )
            })
        };
        let mut ways = vec![
            ("a pod", backends(self.row(false, target, protocol)), backends(ask(Client::Pod))),
            (
                "the node",
                backends(self.through_host("host", frontend)),
                backends(ask(Client::Node)),
            ),
        ];
        if target != cluster_ip {
            let outside = ask(Client::Outside);
            let (by_host, by_router) =
                (self.through_host("outside", frontend), self.row(true, target, protocol));
            ways.push(("outside, by the host", with_source(by_host), with_source(outside.clone())));
            let may_lack_row = is_node_port && by_router.is_none();
            let share = outside.and_then(|outside| self.routers_share(outside, may_lack_row));
            // The hosts pass no client to a row that leaves out its Service's affinity.
            let rows =
                self.rows.serving(&format!("GR_n{}", self.node), &format!("{target}/{protocol}"));
            let is_stateless = rows.iter().any(|(row, _)| row.text("name").contains("_stateless"));
            let share =
                share.map(
                    |share| if is_stateless { Outcome { affinity: None, ..share } } else { share },
                );
            ways.push(("outside, by the router", with_source(by_router), with_source(share)));
        }
        *pairs += ways.len();
        let differing = ways.into_iter().filter(|(_, ours, theirs)| ours != theirs);
        let describe = |(client, ours, theirs)| {
            format!(
                "{target}/{protocol} on n{} for {client}: {ours:?}, and under kube-proxy {theirs:?}",
                self.node
            )
        };
        differing.map(describe).collect()
    }

    /// The clients whom the ACLs or the host treat otherwise than kube-proxy does.
    fn compare_sources(
        &self,
        frontend: &Frontend,
        theirs: &Table,
        pairs: &mut usize,
    ) -> Vec<String> {
        let Frontend { target, protocol, is_closed, .. } = *frontend;
        let (destination, port) =
            (format!(".dst == {} && {protocol}.dst", target.ip()), target.port().to_string());
        let acls = self
            .rows
            .table("ACL")
            .into_iter()
            .map(|acl| acl.text("match"))
            .filter(|acl| acl.contains(&destination));
        let acls = acls
            .filter(|acl| {
                acl.split("&&").nth(1).unwrap().split([' ', ',', '{', '}']).contains(&&*port)
            })
            .collect_vec();
        let mut differences = Vec::new();
        for client in CLIENTS
            .map(|client| client.parse::<IpAddr>().unwrap())
            .into_iter()
            .filter(|client| client.is_ipv6() == target.is_ipv6())
        {
            let is_dropped = |acl: &String| {
                acl.split_once(".src").is_none_or(|(_, barred)| lists(barred, client))
            };
            let ours = [
                !acls.iter().any(is_dropped),
                self.node_agent.node_agent_admits(client, target, protocol),
            ];
            let wanted = theirs.kube_proxy_admits(client, target, protocol) && !is_closed;
            *pairs += 1;
            if ours != [wanted; 2] {
                differences.push(format!(
                    "{target}/{protocol} admits {client} by its ACLs and on the host: {ours:?}"
                ));
            }
        }
        differences
    }

    /// Under `Local` a router leaves to the node agent its own node's host-network endpoints. The
    /// refusal of a NodePort may be the node agent's alone.
    fn routers_share(&self, all: Outcome, may_lack_row: bool) -> Option<Outcome> {
        let is_pod =
            |backend: &&SocketAddr| backend.ip() != node_address(self.node, backend.is_ipv6());
        let pods: BTreeSet<_> = all.backends.iter().filter(is_pod).copied().collect();
        match (all.keeps_source, pods.is_empty()) {
            (false, _) => Some(all),
            (true, false) => Some(Outcome { backends: pods, ..all }),
            (true, true) if may_lack_row && all.backends.is_empty() => None,
            (true, true) => Some(Outcome { keeps_source: false, ..all }),
        }
    }
}

const KUBE_PROXY_TABLES: [&str; 2] = ["ip kube-proxy", "ip6 kube-proxy"];
const NODE_AGENT_TABLES: [&str; 1] = ["inet ovn_nb_agent"];

fn nft(line: &str) -> Ran {
    run(&mut command(&format!("nft {line}")), b"")
}

fn list_tables(tables: &[&str]) -> String {
    tables.iter().map(|table| nft(&format!("list table {table}")).out).join("")
}

/// Starts a proxy, and waits until its tables have the last Service in both families.
fn start_proxy(program: std::process::Command, folder: &Path, tables: &[&str]) -> Daemon {
    nft("flush ruleset").ok();
    let daemon = Daemon::start(program, folder, "agent");
    until("the proxy's rules", || {
        let listing = list_tables(tables);
        workload::MARKERS.iter().all(|address| listing.contains(address))
    });
    daemon
}

/// kube-proxy's rules on a node in this zone.
///
/// The node gets its zone only once kube-proxy runs. Version 1.34 can miss for good the zone that a node has at its
/// start: `NodeTopologyConfig` hears of the node before the proxier is registered with it, and then reports only changes.
fn kube_proxy_rules(kube: &Kube, node: usize, zone: &str) -> Table {
    let set_zone = |zone| {
        kube.kubectl(&format!("label node n{node} --overwrite {ZONE_LABEL}={zone}"), "").ok()
    };
    let kubeconfig = kube.kubeconfig("admin");
    let kube_proxy = command(&format!(
        "kube-proxy --proxy-mode nftables --kubeconfig {kubeconfig} --hostname-override n{node} \
         --cluster-cidr 10.244.0.0/16,fd00::/16 --oom-score-adj 0 --conntrack-max-per-core 0 \
         --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
         --healthz-bind-address 127.0.0.1:10256"
    ));
    set_zone("");
    let folder = tempfile::tempdir().unwrap();
    let _daemon = start_proxy(kube_proxy, folder.path(), &KUBE_PROXY_TABLES);
    if !zone.is_empty() {
        set_zone(zone);
        until("kube-proxy to follow its zone", || {
            let listing = list_tables(&KUBE_PROXY_TABLES);
            !workload::IN_NO_ZONE.iter().any(|backend| listing.contains(backend))
        });
    }
    Table::parse(&list_tables(&KUBE_PROXY_TABLES))
}

fn node_agent_rules(kube: &Kube, node: usize, flags: &[&str]) -> Table {
    let mut node_agent = program();
    node_agent
        .args(["node", "--node-name", &format!("n{node}")])
        .args(["--kubeconfig", &kube.kubeconfig("admin")])
        .args(flags)
        .env("PATH", std::env::var_os("PATH").unwrap());
    let folder = tempfile::tempdir().unwrap();
    let _daemon = start_proxy(node_agent, folder.path(), &NODE_AGENT_TABLES);
    Table::parse(&list_tables(&NODE_AGENT_TABLES))
}

/// The differences in one round, with the agent under these flags.
fn round(kube: &Kube, random: &mut Rng, flags: &[&str], pairs: &mut usize) -> Vec<String> {
    let workload = Workload::random(random);
    kube.kubectl("delete services,endpointslices -l workload --wait=false", "").ok();
    kube.put_all(workload.objects.clone());
    let nb = Nb::with_nodes(NODES);
    Agent::start(kube, &nb.remote(), &[&["--role", "nb"], flags].concat()).ready();
    let (rows, mut differences) = (nb.rows(), Vec::new());
    for node in 1..=NODES {
        let theirs = kube_proxy_rules(kube, node, workload.zone(node));
        let ours = Ours { node, rows: &rows, node_agent: node_agent_rules(kube, node, flags) };
        for frontend in workload.frontends(node) {
            differences.extend(ours.compare(&frontend, &theirs, pairs));
            differences.extend(ours.compare_sources(&frontend, &theirs, pairs));
        }
    }
    differences
}

#[test]
fn every_client_gets_kube_proxys_backends_and_a_broken_rule_is_noticed() {
    let links = nix::ifaddrs::getifaddrs()
        .unwrap()
        .filter(|link| link.flags.contains(nix::net::if_::InterfaceFlags::IFF_UP));
    assert_eq!(links.count(), 0, "this needs a new network namespace; use make test-kube-proxy");
    run(&mut command("ip link set lo up"), b"").ok();
    let (kube, mut random, mut pairs) = (Kube::start(), Rng::with_seed(seed(1)), 0);
    for _ in 0..setting("ROUNDS", 1) {
        let differences = round(&kube, &mut random, &[], &mut pairs);
        assert!(
            differences.is_empty(),
            "{} differ:\n{}",
            differences.len(),
            differences.iter().take(20).join("\n")
        );
    }
    println!("{pairs} pairs of a frontend and a client agree");

    let no_hints = ["--feature-gates", "ServiceTrafficDistribution=false"];
    let noticed = round(&kube, &mut random, &no_hints, &mut 0).len();
    println!("{noticed} differ when the agent ignores hints");
    assert!(noticed > 0);
}
