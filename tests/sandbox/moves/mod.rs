//! Open connections while their address moves: drains, and direct server return.

pub mod direct;
pub mod drains;

use std::collections::BTreeMap;

use itertools::{Itertools, iproduct};

use crate::lab::*;
use crate::pools::{FIRST, on_link, reaches};
use crate::support::*;

pub const DRAINING: &str = "ovn-nb-agent/draining";

/// Open connections from outside. Half of them are idle, and half send all the time.
pub struct Held(Vec<Client>);

struct Client {
    /// Which connections the client has, such as "idle to 192.0.2.100:80".
    label: String,
    process: Background,
}

impl Held {
    /// Opens 100 connections to port 80 of an address of each family.
    pub fn to(both: &str) -> Self {
        Self::open(&FAMILIES.map(|family| family.at(both, 80)), 25)
    }

    /// Opens so many idle connections to each target, and as many busy ones.
    pub fn open(targets: &[String], each: usize) -> Self {
        let pace = if form_has("DATAPATH=kernel") { "PACE_MS=2000" } else { "PACE_MS=100" };
        let mut clients = Vec::new();
        for (target, (kind, pace)) in iproduct!(targets, [("idle", ""), ("busy", pace)]) {
            let line = format!("{pace} peer hold {}", vec![&**target; each].join(" "));
            let process = Background::start("outside", &line);
            clients.push(Client { label: format!("{kind} to {target}"), process });
        }
        clients.iter_mut().for_each(|client| assert_eq!(client.process.line(), "open"));
        Self(clients)
    }

    /// Uses and closes each connection. Gives its label and its answer.
    pub fn answers(mut self) -> Vec<(String, String)> {
        self.0.iter_mut().for_each(|client| client.process.stop());
        let mut answers = Vec::new();
        for Client { label, process } in self.0 {
            answers.extend(process.finish().into_iter().map(|answer| (label.clone(), answer)));
        }
        answers
    }

    /// Uses and closes each connection. Counts them by their servers, or as `lost`.
    pub fn finish(self) -> BTreeMap<String, usize> {
        let answers = self.answers().into_iter();
        let servers = answers.map(|(_, answer)| server_in(&answer).unwrap_or("lost").to_owned());
        servers.counts().into_iter().collect()
    }

    pub fn lost(self) -> usize {
        self.finish().get("lost").copied().unwrap_or(0)
    }
}

pub fn lab() -> Lab {
    let lab = Lab::new();
    flush_datapath_conntrack();
    lab
}

/// The families in which `far` can get a large reply. The userspace datapath loses ICMPv6 errors under any proxy.
fn families_with_path_mtu() -> &'static [Family] {
    if form_has("DATAPATH=kernel") { &FAMILIES } else { &FAMILIES[..1] }
}

/// Uncordons all nodes when it is dropped.
pub fn uncordoning() -> Undo {
    let nodes = node_names().join(" ");
    Undo(
        "outside",
        format!("kubectl uncordon {nodes}; kubectl label nodes {nodes} ovn-nb-agent/drained-"),
    )
}

/// The node to which the outside sends the packets for both of [`FIRST`], or nothing while the two differ.
pub fn entry_node() -> String {
    let in_family = |family: Family| {
        let address = family.pick(FIRST);
        let entry = sh(
            "outside",
            &format!("peer ask tcp {} 1 >/dev/null; ip neigh show {address}", family.at(FIRST, 80)),
        );
        let (_, rest) = entry.split_once("02:00:00:00:00:1")?;
        Some(format!("n{}", &rest[..1]))
    };
    FAMILIES.map(in_family).into_iter().all_equal_value().ok().flatten().unwrap_or_default()
}

/// Waits until the outside sends to another node than these, and returns that node.
pub fn moved_from(former: &[&str]) -> String {
    let mut node = String::new();
    until("the address to move", || {
        node = entry_node();
        !node.is_empty() && !former.contains(&&*node)
    });
    node
}

pub fn reaches_in_both_families(both: &str, pod: &str) {
    FAMILIES.into_iter().for_each(|family| reaches("tcp", &family.at(both, 80), pod));
}

/// Makes a Service with the addresses [`FIRST`], and returns its announcer.
fn announce(lab: &Lab, service: Object, objects: Vec<serde_json::Value>) -> String {
    lab.apply(all![on_link(), service.in_pool("lan"), objects]);
    reaches_in_both_families(FIRST, "p");
    moved_from(&[])
}

/// The nodes that have the table for passing.
fn passing_nodes() -> String {
    let has_table = |node: &&String| sh(node, "nft list tables").contains("ovn-nb-agent-passing");
    node_names().iter().filter(has_table).join(" ")
}
