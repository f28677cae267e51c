//! What a process has learnt of the nodes from the nodes themselves, and not from the API server.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;

use crate::base::Text;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Liveness {
    /// The name of this process's host, if it takes part.
    pub observer: Option<Text>,
    /// The nodes whose endpoints get no new connections, each with the time since when.
    pub ejected: BTreeMap<Text, Timestamp>,
    /// The nodes that were ejected with their watchers' agreement, and whose standbys act for them.
    pub passed_over: BTreeSet<Text>,
    /// The nodes that do not answer this process, or did not a moment ago.
    pub unreachable: BTreeSet<Text>,
    /// The nodes that their watchers agree are dead, whatever this process finds.
    pub reported_dead: BTreeSet<Text>,
    /// The nodes that have ejected this one, and so act in its place where they are its standbys.
    pub ejected_by: BTreeSet<Text>,
    /// Whether this node must announce nothing.
    pub is_fenced: bool,
    /// The addresses whose announcers have changed, each with the `resourceVersion` that shows it.
    pub superseded: BTreeMap<IpAddr, u64>,
}

impl Liveness {
    /// Whether a node's standbys act in its place, here or elsewhere.
    pub fn is_replaced(&self, node: &str) -> bool {
        self.passed_over.contains(node) || self.reported_dead.contains(node)
    }

    /// The first of a succession that lives, or its very first if none does. This node itself steps
    /// aside while the next that lives has ejected it.
    pub fn acting<'a>(&self, succession: &[&'a str]) -> Option<&'a str> {
        let is_taken_over = |standbys: &[&str]| {
            let next = standbys
                .iter()
                .find(|&&it| self.ejected_by.contains(it) || !self.unreachable.contains(it));
            next.is_some_and(|&it| self.ejected_by.contains(it))
        };
        let lives = |&(at, &node): &(usize, &&str)| match self.observer.as_deref() == Some(node) {
            true => !is_taken_over(&succession[at + 1..]),
            false => !self.passed_over.contains(node),
        };
        let first = succession.iter().enumerate().find(lives).map(|(_, node)| node);
        first.or(succession.first()).copied()
    }
}

/// A recorded announcer or egress host, and then its standbys. The two may be written one after the
/// other, which is why the failover order names the first too.
pub fn succession<'a>(recorded: &'a str, failover_order: &'a [Text]) -> Vec<&'a str> {
    chain([recorded], failover_order.iter().map(Text::as_str)).unique().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ejecting;

    #[test]
    fn the_first_that_lives_acts() {
        let on_n1 = |by: &str| Liveness {
            observer: Some("n1".into()),
            ejected_by: [by.into()].into(),
            ..Liveness::default()
        };
        let alone = Liveness { passed_over: BTreeSet::new(), ..ejecting(&["n1"]) };
        for (case, liveness, wanted) in [
            ("all live", ejecting(&[]), "n1"),
            ("a standby is dead", ejecting(&["n2"]), "n1"),
            ("the first is dead", ejecting(&["n1"]), "n2"),
            ("so is its standby", ejecting(&["n1", "n2"]), "n3"),
            ("all are dead", ejecting(&["n1", "n2", "n3"]), "n1"),
            ("only this process cannot reach it", alone, "n1"),
            ("a standby has ejected this node", on_n1("n2"), "n2"),
            ("only the second has", on_n1("n3"), "n1"),
            ("another node has", on_n1("n4"), "n1"),
        ] {
            assert_eq!(liveness.acting(&["n1", "n2", "n3"]), Some(wanted), "{case}");
        }
    }
}
