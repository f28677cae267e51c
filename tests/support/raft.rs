//! A northbound database that is a cluster of three.

use itertools::Itertools;
use tempfile::TempDir;

use super::{Database, NB_SCHEMA, Rows, command, nbctl, node_commands, run, until};

pub struct Raft {
    pub members: Vec<Database>,
}

impl Raft {
    pub fn start(nodes: usize) -> Self {
        let mut members: Vec<Database> = Vec::new();
        for _ in 0..3 {
            let folder = TempDir::new().unwrap();
            let dir = folder.path().display();
            let how = match members.first() {
                None => format!("create-cluster {dir}/db {NB_SCHEMA} unix:{dir}/raft"),
                Some(first) => format!(
                    "join-cluster {dir}/db OVN_Northbound unix:{dir}/raft unix:{}/raft",
                    first.folder.path().display()
                ),
            };
            run(&mut command(&format!("ovsdb-tool {how}")), b"").ok();
            members.push(Database::serve(folder, ""));
            until("the member to join", || {
                status(members.last().unwrap()).contains("Status: cluster member")
            });
        }
        let raft = Self { members };
        raft.ctl(&format!("lr-add ovn_cluster_router {}", (1..=nodes).map(node_commands).join("")));
        raft
    }

    pub fn remotes(&self) -> String {
        self.members.iter().rev().map(Database::remote).join(",")
    }

    pub fn leader(&self) -> usize {
        let mut leaders = Vec::new();
        until("one leader", || {
            leaders = self
                .members
                .iter()
                .map(status)
                .positions(|status| {
                    status.contains("Role: leader") && status.contains("cluster member")
                })
                .collect();
            leaders.len() == 1
        });
        leaders[0]
    }

    pub fn ctl(&self, line: &str) {
        nbctl(&self.remotes(), line).ok();
    }

    pub fn rows(&self) -> Rows {
        Rows::read(&self.members[self.leader()].remote())
    }
}

fn status(member: &Database) -> String {
    member.appctl("cluster/status OVN_Northbound").out
}
