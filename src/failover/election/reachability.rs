//! Sums up the leader's own probes, which are one of the inputs of each node's verdict.

use std::collections::{BTreeMap, BTreeSet};

use crate::util::Text;

/// The gRPC health service on which the node agent reports.
pub const HEALTH_SERVICE: &str = "Service_Egress_IP";
/// The default port of that service. ovnkube-node has 9107.
pub const NODE_AGENT_PORT: u16 = 9481;

/// How many nodes that host nothing are probed in each round, in rotation.
const OTHERS_IN_A_ROUND: usize = 16;

/// A node agent that restarts leaves its rules in place, so this many `Unready` answers count as one miss.
const RESTART_GRACE: u32 = 25;

/// What one probe found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Alive,
    /// The node is alive, and is the one that the prober runs on.
    Own,
    /// The node is there, but its agent is not serving.
    Unready,
    Silent,
}

/// What the rounds so far have found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Unknown,
    Alive,
    /// The node's agent refuses, or says that it does not serve.
    Unready,
    /// That has lasted longer than a restart takes.
    LongUnready,
    Silent,
}

#[derive(Debug, Clone, Copy, Default)]
struct Record {
    is_serving: bool,
    misses: u32,
    unready: u32,
    last_round: u64,
}

#[derive(Debug, Clone, Default)]
pub struct Reachability {
    /// The misses in a row after which a node is dead. It is `None` if nodes are not probed.
    limit: Option<u32>,
    records: BTreeMap<Text, Record>,
    round: u64,
}

impl Reachability {
    pub fn probed(limit: u32) -> Self {
        Self { limit: Some(limit), ..Self::default() }
    }

    pub fn finding(&self, node: &str) -> Finding {
        let Some(limit) = self.limit else { return Finding::Alive };
        match self.records.get(node) {
            Some(record) if record.misses >= limit => Finding::Silent,
            Some(record) if record.unready / RESTART_GRACE >= limit => Finding::LongUnready,
            Some(record) if record.is_serving => Finding::Alive,
            Some(record) if record.unready > 0 => Finding::Unready,
            _ => Finding::Unknown,
        }
    }

    /// Whether enough rounds have passed for a node that has never answered to be worth reporting.
    pub fn has_warmed_up(&self) -> bool {
        self.limit.is_none_or(|limit| self.round > limit.into())
    }

    /// The nodes to probe next: the hosts, the suspects, and the others that have waited longest.
    pub fn due<'a>(&mut self, nodes: &BTreeSet<&'a str>, hosts: &BTreeSet<&str>) -> Vec<&'a str> {
        self.records.retain(|node, _| nodes.contains(node.as_str()));
        let is_suspect = |node| {
            self.records.get(node).is_none_or(|record| record.misses > 0 || record.unready > 0)
                && !matches!(self.finding(node), Finding::Silent | Finding::LongUnready)
        };
        let (mut due, mut rest): (Vec<_>, Vec<_>) =
            nodes.iter().partition(|&&node| hosts.contains(node) || is_suspect(node));
        rest.sort_by_key(|&node| self.records.get(node).map(|record| record.last_round));
        due.extend(rest.into_iter().take(OTHERS_IN_A_ROUND));
        due
    }

    /// Takes in a round, and returns the findings that changed. If nobody answered, the fault is
    /// more likely the prober's, and no miss is counted. The prober's own node always answers, so
    /// its answer counts only in a round of at most two nodes.
    pub fn record(&mut self, results: &[(Text, Answer)]) -> Vec<(Text, Finding)> {
        let prober_works = results.iter().any(|(_, answer)| {
            *answer == Answer::Alive || (*answer == Answer::Own && results.len() <= 2)
        });
        self.round += 1;
        let mut changed = Vec::new();
        for (node, answer) in results {
            let before = self.finding(node);
            let record = self.records.entry(node.clone()).or_default();
            record.last_round = self.round;
            match answer {
                Answer::Alive | Answer::Own => {
                    record.is_serving = true;
                    record.misses = 0;
                    record.unready = 0;
                }
                Answer::Unready => {
                    record.is_serving = false;
                    record.misses = 0;
                    if prober_works {
                        record.unready = record.unready.saturating_add(1);
                    }
                }
                Answer::Silent if prober_works => record.misses = record.misses.saturating_add(1),
                Answer::Silent => {}
            }
            let after = self.finding(node);
            if after != before {
                changed.push((node.clone(), after));
            }
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::Finding::*;
    use super::*;

    #[test]
    fn a_node_is_dead_only_after_misses_while_another_node_answered() {
        for (case, rounds, finding) in [
            ("never probed", "", Unknown),
            ("one lost probe", "ab b ab b b", Alive),
            ("three in a row", "ab b b b", Silent),
            ("dead from the start", "b b b", Silent),
            ("it returns", "ab b b b ab", Alive),
            ("everyone is silent", "ab - - - - - b", Alive),
            ("only the prober's own node answers", "ab c c c c", Alive),
            ("its agent restarts", "ab Ab Ab Ab Ab", Unready),
            ("its agent stays away", &"Ab ".repeat(75), LongUnready),
        ] {
            let mut reachability = Reachability::probed(3);
            for answered in rounds.split_whitespace() {
                let answer = |node: &str| match node {
                    "a" if answered.contains('A') => Answer::Unready,
                    _ if !answered.contains(node) => Answer::Silent,
                    "c" => Answer::Own,
                    _ => Answer::Alive,
                };
                reachability.record(&["a", "b", "c"].map(|node| (node.into(), answer(node))));
            }
            assert_eq!(reachability.finding("a"), finding, "{case}");
        }
    }

    #[test]
    fn hosts_are_probed_in_every_round_and_the_others_by_turns() {
        let names: Vec<_> = (0..40).map(|n| format!("n{n}")).collect();
        let nodes = names.iter().map(String::as_str).collect();
        let mut reachability = Reachability::probed(3);
        let mut round = || {
            let due = reachability.due(&nodes, &["n7"].into());
            reachability
                .record(&due.iter().map(|&node| (node.into(), Answer::Alive)).collect::<Vec<_>>());
            due
        };
        assert_eq!(round().len(), 40);
        let later = [round(), round(), round()];
        assert!(later.iter().all(|due| due.len() == 17 && due.contains(&"n7")));
        assert_eq!(BTreeSet::from_iter(later.concat()), nodes);
    }
}
