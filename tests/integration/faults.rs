//! Faults of every kind under steady churn. `FAULTS=200` makes the long run.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde_json::json;

use crate::churn::{Churn, NODES};
use crate::support::*;

const KINDS: [&str; 10] = [
    "kill leader",
    "partition leader",
    "lose reply",
    "wipe",
    "restore",
    "convert",
    "restart API",
    "expire watch",
    "kill agent",
    "stop agent",
];
const CHURN_PACE: Duration = Duration::from_millis(40);

struct Rig {
    raft: Raft,
    /// One before each member.
    nb_relays: Vec<Relay>,
    api_relay: Relay,
    agents: [Agent; 2],
    /// Backups of the bare topology, and from early in the run.
    backups: [tempfile::NamedTempFile; 2],
}

impl Rig {
    /// Runs `ovsdb-client` on the leader. A backup on its input must be a file, not a pipe.
    fn client(&self, verb: &str, rest: &str) {
        let leader = self.raft.members[self.raft.leader()].remote();
        run(command("sh -c").arg(format!("ovsdb-client {verb} {leader} {rest}")), b"").ok();
    }

    fn writer(&self) -> usize {
        until("a writer", || {
            self.agents.iter().any(|agent| agent.sample("writer") == Some(1) && agent.is_ready())
        });
        usize::from(self.agents[0].metric("writer") == 0)
    }

    fn strike(&mut self, kind: &str, kube: &Kube, round: usize) {
        let (leader, writer) = (self.raft.leader(), self.writer());
        let others_lead = |raft: &Raft| {
            (0..3).any(|at| {
                at != leader
                    && raft.members[at]
                        .appctl("cluster/status OVN_Northbound")
                        .out
                        .contains("Role: leader")
            })
        };
        match kind {
            "kill leader" => self.raft.members[leader].restart(),
            "partition leader" => {
                self.raft.members[leader].appctl("cluster/failure-test stop-raft-rpc").ok();
                until("another leader", || others_lead(&self.raft));
                self.raft.members[leader].appctl("cluster/failure-test clear").ok();
            }
            "lose reply" => {
                self.nb_relays.iter().for_each(|relay| relay.cause(Fault::LoseReply("transact")));
                until("a reply to be lost", || self.nb_relays.iter().any(Relay::has_struck));
                self.nb_relays.iter().for_each(Relay::release);
            }
            "wipe" | "restore" => self.client(
                "restore",
                &format!(
                    "--force < {}",
                    self.backups[usize::from(kind == "restore")].path().display()
                ),
            ),
            "convert" => {
                let schema = edited_schema(|schema| {
                    schema["tables"]["Load_Balancer"]["columns"][format!("extra{round}")] =
                        json!({"type": "string"})
                });
                self.client("convert", &schema.path().display().to_string());
            }
            "restart API" => kube.restart(),
            "expire watch" => {
                self.api_relay.cause(Fault::Down);
                kube.put(slice("expired", &[format!("10.244.1.{}", round % 200 + 1)]));
                kube.restart();
                self.api_relay.release();
            }
            "kill agent" => self.agents[writer].process.restart(),
            _ => {
                self.agents[writer].process.signal(Signal::SIGSTOP);
                until("the standby to take over", || {
                    self.agents[1 - writer].sample("writer") == Some(1)
                });
                self.agents[writer].process.signal(Signal::SIGCONT);
            }
        }
    }
}

#[test]
fn after_every_fault_nb_equals_a_fresh_sync_and_a_steady_service_kept_its_rows() {
    let (kube, raft, mut churn) = (Kube::start(), Raft::start(NODES), Churn::new(seed(1)));
    kube.put_all(all![
        nodes(NODES),
        service("steady", "10.96.1.1"),
        slice("steady", &["10.244.1.3"])
    ]);
    let (nb_relays, api_relay) = (
        raft.members.iter().map(|member| Relay::to(&member.tcp)).collect_vec(),
        Relay::to(&format!("{}:6443", kube.host)),
    );
    let backup = |raft: &Raft| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let dump =
            run(command("ovsdb-client backup").arg(raft.members[raft.leader()].remote()), b"").ok();
        std::fs::write(&file, dump).map(|()| file).unwrap()
    };
    let (bare, config, remotes) = (
        backup(&raft),
        kube.kubeconfig_through(&api_relay.address, "admin"),
        nb_relays.iter().map(Relay::remote).join(","),
    );
    let agents =
        [(); 2].map(|()| Agent::with_kubeconfig(&config, &remotes, &["--role", "nb"]).ready());
    let mut rig = Rig { backups: [bare, backup(&raft)], raft, nb_relays, api_relay, agents };

    let (mut kinds, mut recoveries) = (KINDS, Vec::new());
    for round in 0..setting("FAULTS", KINDS.len()) {
        if round % KINDS.len() == 0 {
            churn.random.shuffle(&mut kinds);
        }
        let (kind, steady) = (kinds[round % KINDS.len()], |raft: &Raft| {
            let rows = raft.rows();
            (
                rows.of("steady").iter().map(|row| row.uuid.clone()).collect_vec(),
                rows.pod("n1", "10.96.1.1:80"),
            )
        });
        let (before, churning) = (steady(&rig.raft), AtomicBool::new(true));
        println!("fault {round}: {kind}");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while churning.load(Ordering::Relaxed) {
                    churn.try_to_change_cluster(&kube, true).ok();
                    std::thread::sleep(CHURN_PACE);
                }
            });
            let struck = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                rig.strike(kind, &kube, round)
            }));
            churning.store(false, Ordering::Relaxed);
            struck.unwrap();
        });
        let ended = Instant::now();
        becomes(fresh_sync(&kube, 1..=NODES, &[]), || rig.raft.rows().ours());
        recoveries.push((kind, ended.elapsed()));
        assert!(
            matches!(kind, "wipe" | "restore") || steady(&rig.raft) == before,
            "{kind} cost the steady Service its row"
        );
    }
    for (kind, times) in recoveries.into_iter().sorted().into_group_map() {
        println!(
            "{kind}: {} faults, right again after a median of {:.2?}, at most {:.2?}",
            times.len(),
            times[times.len() / 2],
            times[times.len() - 1]
        );
    }
}
