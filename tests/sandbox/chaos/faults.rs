//! What operators and networks do, and how each is undone.

use fastrand::Rng;
use itertools::Itertools;
use serde_json::json;

use super::workload::{NODES, POOL_RANGES, Service, node_of};
use crate::lab::*;
use crate::support::*;

/// A program on a node.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Part {
    Agent,
    Nb,
    Northd,
    Controller,
    Vswitchd,
    Ovnkube,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Kill(Part, usize),
    Pause(Part, usize),
    /// The agent is killed, and then its tables are flushed.
    FlushWithoutAgent(usize),
    CutOff(usize),
    LoseApiServer(usize),
    /// A fifth of the node's frames is lost, each way.
    LoseFrames(usize),
    /// Two nodes lose the others and the API server, and keep their gateway.
    Split([usize; 2]),
    /// Two nodes and the others lose only each other.
    Racks([usize; 2]),
    Cordon(usize),
    /// As the `drain` command does, and as it does with `--spread`.
    Drain(usize),
    Spread(usize),
    /// The pool's selector leaves the node out.
    Deselect(usize),
    Unready(&'static str),

    KillClusterRole(&'static str),
    PauseClusterRole(&'static str),
    StopApiServer,
    StopEtcd,
    /// It runs for a tenth of each second.
    SlowApiServer,
    KillApiServer,

    /// The API server answers 404 for pools.
    LosePoolKind,
    DeletePool,
    RenamePool,
    /// The pool loses the ranges that its holders are in.
    ShrinkPool,
    /// Another pool gets those.
    SplitPool,
    HandBack(Service),
    AddPassingService,

    // These are over at once.
    RestartAgent(usize),
    Flush(usize),
    /// Another controller writes a node's addresses into the status.
    OverwriteStatus(Service),
}

/// What the API server says while another controller has overwritten a status.
pub const FOREIGN_ADDRESSES: &str = "192.0.2.11 2001:db8::11";

impl Fault {
    pub fn random(random: &mut Rng) -> Self {
        let node = random.usize(1..=NODES);
        let pair = [node, (node + random.usize(..NODES - 1)) % NODES + 1];
        let mut parts = vec![
            Part::Agent,
            Part::Agent,
            Part::Agent,
            Part::Nb,
            Part::Northd,
            Part::Controller,
            Part::Vswitchd,
        ];
        parts.extend(form_has("NETWORK=ovnkube").then_some(Part::Ovnkube));
        let part = random.choice(parts).unwrap();
        let service = random.choice(Service::LASTING).unwrap();
        let role = random.choice(["agent", "agent2"]).unwrap();
        let weighted = [
            (12, Self::Kill(part, node)),
            (10, Self::Pause(part, node)),
            (4, Self::FlushWithoutAgent(node)),
            (8, Self::CutOff(node)),
            (3, Self::LoseApiServer(node)),
            (4, Self::LoseFrames(node)),
            (4, Self::Split(pair)),
            (4, Self::Racks(pair)),
            (1, Self::Cordon(node)),
            (1, Self::Drain(node)),
            (1, Self::Spread(node)),
            (8, Self::Unready(random.choice(service.pods()).unwrap())),
            (3, Self::KillClusterRole(role)),
            (3, Self::PauseClusterRole(role)),
            (3, Self::StopApiServer),
            (1, Self::StopEtcd),
            (3, Self::SlowApiServer),
            (1, Self::KillApiServer),
            (2, Self::LosePoolKind),
            (2, Self::DeletePool),
            (2, Self::RenamePool),
            (2, Self::ShrinkPool),
            (2, Self::SplitPool),
            (5, Self::HandBack(service)),
            (4, Self::AddPassingService),
            (4, Self::RestartAgent(node)),
            (4, Self::Flush(node)),
            (3, Self::OverwriteStatus(service)),
        ];
        let faults =
            weighted.into_iter().flat_map(|(weight, fault)| std::iter::repeat_n(fault, weight));
        random.choice(faults.collect_vec()).unwrap()
    }

    /// Routine work on or around one of the `announcers`, which must cost no open connection.
    pub fn planned(random: &mut Rng, announcers: &[usize]) -> Self {
        let node = random.choice(announcers).copied().unwrap_or(1);
        let faults = [
            Self::Cordon(node),
            Self::Drain(node),
            Self::Spread(node),
            Self::Deselect(node),
            Self::Unready(random.choice(Service::Local.pods()).unwrap()),
            Self::Unready(random.choice(Service::Guarded.pods()).unwrap()),
            Self::RestartAgent(node),
        ];
        random.choice(faults).unwrap()
    }

    /// The nodes that it makes unable to announce an address, or to learn that they should.
    pub fn impaired_nodes(self) -> Vec<usize> {
        match self {
            Self::Kill(Part::Northd | Part::Controller | Part::Ovnkube, _) => Vec::new(),
            Self::Pause(Part::Northd | Part::Controller | Part::Ovnkube, _) => Vec::new(),
            Self::Kill(_, node) | Self::Pause(_, node) => vec![node],
            Self::FlushWithoutAgent(node) | Self::RestartAgent(node) => vec![node],
            Self::CutOff(node)
            | Self::LoseApiServer(node)
            | Self::LoseFrames(node)
            | Self::Cordon(node)
            | Self::Drain(node)
            | Self::Deselect(node) => vec![node],
            Self::Split(pair) | Self::Racks(pair) => pair.into(),
            _ => Vec::new(),
        }
    }

    /// The node that can carry no packet at all.
    pub fn dead_node(self) -> Option<usize> {
        match self {
            Self::CutOff(node)
            | Self::Kill(Part::Vswitchd, node)
            | Self::Pause(Part::Vswitchd, node) => Some(node),
            _ => None,
        }
    }

    /// The nodes that must not announce, because they have lost the cluster.
    pub fn lost_nodes(self) -> Vec<usize> {
        match self {
            Self::Split(pair) => pair.into(),
            _ => Vec::from_iter(self.dead_node()),
        }
    }

    pub fn node_without_agent(self) -> Option<usize> {
        match self {
            Self::Kill(Part::Agent, node) | Self::Pause(Part::Agent, node) => Some(node),
            Self::FlushWithoutAgent(node) | Self::RestartAgent(node) => Some(node),
            _ => None,
        }
    }

    /// The node that it takes from the `Local` Service's candidates.
    pub fn unready_local_node(self) -> Option<usize> {
        let Self::Unready(pod) = self else { return None };
        Service::Local.pods().contains(&pod).then(|| node_of(pod))
    }

    pub fn stops_api_server(self) -> bool {
        matches!(
            self,
            Self::StopApiServer | Self::StopEtcd | Self::SlowApiServer | Self::KillApiServer
        )
    }

    /// Whether the leader may be unable to name new standbys meanwhile.
    pub fn stops_elections(self) -> bool {
        self.stops_api_server()
            || self.edits_pool()
            || matches!(self, Self::KillClusterRole(_) | Self::PauseClusterRole(_))
    }

    fn edits_pool(self) -> bool {
        matches!(
            self,
            Self::LosePoolKind
                | Self::DeletePool
                | Self::RenamePool
                | Self::ShrinkPool
                | Self::SplitPool
                | Self::Deselect(_)
        )
    }

    pub fn needs_api_server(self) -> bool {
        self.edits_pool()
            || matches!(
                self,
                Self::Cordon(_)
                    | Self::Drain(_)
                    | Self::Spread(_)
                    | Self::Unready(_)
                    | Self::HandBack(_)
                    | Self::AddPassingService
                    | Self::OverwriteStatus(_)
            )
    }

    pub fn is_momentary(self) -> bool {
        matches!(self, Self::RestartAgent(_) | Self::Flush(_) | Self::OverwriteStatus(_))
    }

    /// Whether the two would undo each other.
    pub fn clashes_with(self, other: Self) -> bool {
        let part = |fault| match fault {
            Self::Kill(part, node) | Self::Pause(part, node) => Some((part, node)),
            _ => None,
        };
        self == other
            || part(self).is_some_and(|own| part(other) == Some(own))
            || (self.edits_pool() && other.edits_pool())
            || (self.stops_api_server() && other.stops_api_server())
            || self.impaired_nodes().iter().any(|node| other.impaired_nodes().contains(node))
            || matches!((self, other), (Self::KillClusterRole(a), Self::PauseClusterRole(b)) | (Self::PauseClusterRole(a), Self::KillClusterRole(b)) if a == b)
    }

    pub fn begin(self, lab: &Lab) {
        match self {
            Self::Kill(part, node) => signal("KILL", part, node),
            Self::Pause(part, node) => signal("STOP", part, node),
            Self::FlushWithoutAgent(node) => {
                signal("KILL", Part::Agent, node);
                flush(node);
            }
            Self::CutOff(node) => lab.cut_off(&name(node)),
            Self::LoseApiServer(node) => cut_from_api_server(lab, node),
            Self::LoseFrames(node) => {
                let lose = |hook| {
                    format!(
                        "add chain netdev loss{node} on_{hook} {{ type filter hook {hook} device wire1{node} priority 0; numgen random mod 5 0 drop; }}"
                    )
                };
                sh(
                    "outside",
                    &format!(
                        "nft 'add table netdev loss{node}; {}; {}'",
                        lose("ingress"),
                        lose("egress")
                    ),
                );
            }
            Self::Split(pair) => {
                separate(pair, true);
                for_all(&pair, |&node| cut_from_api_server(lab, node));
            }
            Self::Racks(pair) => separate(pair, false),
            Self::Cordon(node) => _ = lab.kubectl(&format!("cordon n{node}")),
            Self::Drain(node) => {
                _ = lab.kubectl(&format!(
                    "label --overwrite node n{node} ovn-nb-agent/drained=; kubectl cordon n{node}"
                ))
            }
            Self::Spread(node) => {
                _ = lab.kubectl(&format!("label node n{node} ovn-nb-agent/spreading="))
            }
            Self::Deselect(node) => {
                let others = json!([{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": [name(node)]}]);
                lab.apply(all![
                    pool("lan", &POOL_RANGES).set("spec.nodeSelector.matchExpressions", others)
                ]);
            }
            Self::Unready(pod) => set_ready(lab, pod, false),
            Self::KillClusterRole(role) => docker(&["kill", container(role)]),
            Self::PauseClusterRole(role) => pause(role),
            Self::StopApiServer => pause("apiserver"),
            Self::StopEtcd => pause("etcd"),
            Self::SlowApiServer => {
                let slow = "while [ -e /tmp/slow ]; do kill -STOP $pid; sleep 0.9; kill -CONT $pid; sleep 0.1; done";
                sh(
                    "apiserver",
                    &format!(
                        "touch /tmp/slow; pid=$(cat /run/apiserver.pid); ({slow}) >/dev/null 2>&1 &"
                    ),
                );
            }
            Self::KillApiServer => _ = sh("apiserver", "kill -KILL $(cat /run/apiserver.pid)"),
            Self::LosePoolKind => serve_pools(lab, false),
            Self::DeletePool => _ = lab.kubectl("delete externalippool lan"),
            Self::RenamePool => {
                lab.apply(all![pool("other", &POOL_RANGES)]);
                lab.kubectl("delete externalippool lan");
            }
            Self::ShrinkPool => lab.apply(all![pool("lan", &LOWER_RANGES)]),
            Self::SplitPool => {
                lab.apply(all![pool("lan", &LOWER_RANGES), pool("other", &UPPER_RANGES)])
            }
            Self::HandBack(service) => hand_over(lab, service, false),
            Self::AddPassingService => lab.apply(all![Service::Passing.object()]),
            Self::RestartAgent(node) => {
                control(&name(node), "stop node_agent; /sandbox/start.sh start node_agent")
            }
            Self::Flush(node) => flush(node),
            Self::OverwriteStatus(service) => {
                let entries = FOREIGN_ADDRESSES
                    .split(' ')
                    .map(|address| json!({"ip": address}))
                    .collect_vec();
                let patch = json!({"status": {"loadBalancer": {"ingress": entries}}});
                lab.kubectl(&format!(
                    "patch service {} --subresource status --type merge -p '{patch}'",
                    service.name()
                ));
            }
        }
    }

    pub fn end(self, lab: &Lab) {
        match self {
            Self::Kill(part, node) => start(part, node),
            Self::Pause(part, node) => signal("CONT", part, node),
            Self::FlushWithoutAgent(node) => start(Part::Agent, node),
            Self::CutOff(node) | Self::LoseApiServer(node) => lab.reconnect(&name(node)),
            Self::LoseFrames(node) => {
                _ = sh("outside", &format!("nft delete table netdev loss{node}"))
            }
            Self::Split(pair) | Self::Racks(pair) => {
                lab.join_nodes();
                for_all(&pair, |&node| lab.reconnect(&name(node)));
            }
            Self::Cordon(node) => _ = lab.kubectl(&format!("uncordon n{node}")),
            Self::Drain(node) => {
                _ = lab.kubectl(&format!(
                    "uncordon n{node}; kubectl label node n{node} ovn-nb-agent/drained-"
                ))
            }
            Self::Spread(node) => {
                _ = lab.kubectl(&format!("label node n{node} ovn-nb-agent/spreading-"))
            }
            Self::Unready(pod) => set_ready(lab, pod, true),
            Self::KillClusterRole(role) => docker(&["start", container(role)]),
            Self::PauseClusterRole(role) => docker(&["unpause", container(role)]),
            Self::StopApiServer => docker(&["unpause", container("apiserver")]),
            Self::StopEtcd => docker(&["unpause", container("etcd")]),
            Self::SlowApiServer => _ = sh("apiserver", "rm /tmp/slow"),
            Self::KillApiServer => {}
            Self::LosePoolKind => serve_pools(lab, true),
            Self::DeletePool | Self::ShrinkPool | Self::Deselect(_) => {
                lab.apply(all![pool("lan", &POOL_RANGES)])
            }
            Self::RenamePool | Self::SplitPool => {
                lab.apply(all![pool("lan", &POOL_RANGES)]);
                lab.kubectl("delete externalippool other");
            }
            Self::HandBack(service) => hand_over(lab, service, true),
            Self::AddPassingService => _ = lab.kubectl("delete service passing"),
            Self::RestartAgent(_) | Self::Flush(_) | Self::OverwriteStatus(_) => {}
        }
        if self.stops_api_server() {
            until("the API server", || {
                try_in("outside", "kubectl get --raw /readyz").code == Some(0)
            });
        }
    }
}

const LOWER_RANGES: [&str; 2] = ["192.0.2.100-192.0.2.109", "2001:db8::100-2001:db8::109"];
const UPPER_RANGES: [&str; 2] = ["192.0.2.110-192.0.2.119", "2001:db8::110-2001:db8::119"];

fn name(node: usize) -> String {
    format!("n{node}")
}

/// ovnkube exits when NB, Open vSwitch or the API server stays away, and relies on a kubelet to restart it.
pub fn revive_ovnkube(node: usize) {
    if form_has("NETWORK=ovnkube") {
        sh(&name(node), "kill -0 $(cat /run/ovnkube.pid) || /sandbox/start.sh start ovnkube");
    }
}

fn signal(signal: &str, part: Part, node: usize) {
    if part == Part::Ovnkube {
        revive_ovnkube(node);
    }
    let file = match part {
        Part::Agent => "node_agent",
        Part::Nb => "ovn/ovnnb_db",
        Part::Northd => "northd",
        Part::Controller => "controller",
        Part::Vswitchd => "vswitchd",
        Part::Ovnkube => "ovnkube",
    };
    sh(&name(node), &format!("kill -{signal} $(cat /run/{file}.pid)"));
}

fn start(part: Part, node: usize) {
    let line = match part {
        Part::Agent => "start node_agent",
        Part::Nb => "serve_database nb",
        Part::Northd => "start northd",
        Part::Controller => "start controller",
        Part::Vswitchd => "revive_open_vswitch",
        Part::Ovnkube => "start ovnkube",
    };
    control(&name(node), line);
}

/// The other tables stay, which is the harder case: ovnkube's rules go on forwarding.
fn flush(node: usize) {
    sh(&name(node), "nft list tables | grep 'ovn.nb.agent' | sed 's/^/delete /' | nft -f -");
}

fn cut_from_api_server(lab: &Lab, node: usize) {
    lab.drop_packets(&name(node), "ip saddr 198.18.0.5", "ip daddr 198.18.0.5");
}

/// Has the switch pass nothing between these nodes and the others, which may include the `cluster` role's hosts.
fn separate(pair: [usize; 2], from_cluster_role: bool) {
    let mac = |node: usize| format!("02:00:00:00:00:1{node}");
    let inside = pair.map(mac).join(", ");
    let others = (1..=NODES).filter(|node| !pair.contains(node));
    let mut ports = others.clone().map(|node| (10 + node, format!("{{ {inside} }}"))).collect_vec();
    let outside = if from_cluster_role {
        ports.extend([5, 7, 8].map(|port| (port, format!("{{ {inside} }}"))));
        format!("!= {{ 02:00:00:00:00:01, {inside} }}")
    } else {
        format!("{{ {} }}", others.map(mac).join(", "))
    };
    ports.extend(pair.map(|node| (10 + node, outside.clone())));
    let chain = |(port, sources): &(usize, String)| {
        format!(
            "add chain netdev cut to{port} {{ type filter hook egress device wire{port} priority 0; ether saddr {sources} drop; }}"
        )
    };
    sh("outside", &format!("nft 'add table netdev cut; {}'", ports.iter().map(chain).join("; ")));
}

fn set_ready(lab: &Lab, pod: &str, is_ready: bool) {
    let patch = json!({"status": {"conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]}});
    lab.kubectl(&format!("patch pod {pod} --subresource status -p '{patch}'"));
}

fn serve_pools(lab: &Lab, is_served: bool) {
    let patch = json!([{"op": "replace", "path": "/spec/versions/0/served", "value": is_served}]);
    lab.kubectl(&format!("patch crd externalippools.crd.antrea.io --type json -p '{patch}'"));
    if is_served {
        until("the kind", || try_in("outside", "kubectl get externalippool lan").code == Some(0));
    }
}

fn hand_over(lab: &Lab, service: Service, is_ours: bool) {
    lab.kubectl(&format!(
        "annotate --overwrite service {} ovn-nb-agent/hand-over={is_ours}",
        service.name()
    ));
}
