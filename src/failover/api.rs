//! What a process has learnt of the nodes from the nodes themselves, and not from the API server.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;

use crate::util::Text;
use crate::util::net::Mac;

/// The interfaces on which each node announces, with their MAC addresses.
pub type MacsByNode = BTreeMap<Text, Vec<(Text, Mac)>>;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Liveness {
    /// The name of this process's host, if it takes part.
    pub observer: Option<Text>,
    /// Whether the process has just started, and has yet to hear which nodes are dead.
    pub is_starting: bool,
    /// The nodes whose endpoints get no new connections, each with the time since when.
    pub ejected: BTreeMap<Text, Timestamp>,
    /// The ejected nodes that answer again, and are waiting out their return. Other processes may have let them return
    /// already, so they may have connections.
    pub returning: BTreeSet<Text>,
    /// The nodes that were ejected with their watchers' agreement, and whose standbys act for them.
    pub passed_over: BTreeSet<Text>,
    /// The nodes that do not answer this process, or did not a moment ago.
    pub unreachable: BTreeSet<Text>,
    /// The unreachable nodes that a watcher takes for dead too, or that stay silent while too few are left to watch.
    pub suspected: BTreeSet<Text>,
    /// The nodes that their watchers agree are dead, whatever this process finds.
    pub reported_dead: BTreeSet<Text>,
    /// Whether nodes that this process reaches take each other for dead.
    pub is_split: bool,
    /// The sides of a split, as far as the watchers' reports show them.
    pub sides: Vec<Sides>,
    /// The nodes that have ejected this one, each with all the nodes that it would act in place of.
    pub ejected_by: BTreeMap<Text, BTreeSet<Text>>,
    /// The nodes whose agents have never told this process their status.
    pub unheard: BTreeSet<Text>,
    /// The nodes that live, but whose agents do not do all that they should.
    pub troubled: BTreeMap<Text, Trouble>,
    /// The nodes of which this one is a watcher.
    pub watched: BTreeSet<Text>,
    /// The nodes in whose name this one may have to answer.
    pub macs: MacsByNode,
    /// How often each node's agent has had to restore its nftables rules, if ever.
    pub restorations: BTreeMap<Text, u32>,
    /// Whether this node must announce nothing.
    pub is_fenced: bool,
    /// The addresses whose announcers have changed, each with the `resourceVersion` that shows it.
    pub superseded: BTreeMap<IpAddr, u64>,
}

/// Two sets of living nodes that have lost each other.
#[derive(Debug, Clone, PartialEq)]
pub struct Sides(pub [BTreeSet<Text>; 2]);

/// What a living node's agent does not do.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Trouble {
    /// Whether the agent has crashed, is restarting or is paused.
    pub is_silent: bool,
    /// Whether the agent has been silent, or without its rules or its NB, for longer than a restart takes.
    pub is_lasting: bool,
    /// The MAC address of each of the node's interfaces, if the agent answers no ARP or NDP on them.
    pub unanswered: Vec<(Text, Mac)>,
}

impl Liveness {
    /// Whether a node is ejected and does not answer, so that no connection is looked for there.
    pub fn is_down(&self, node: &str) -> bool {
        self.ejected.contains_key(node) && !self.returning.contains(node)
    }

    /// Whether a node's standbys act in its place, here or elsewhere.
    pub fn is_replaced(&self, node: &str) -> bool {
        self.passed_over.contains(node) || self.reported_dead.contains(node)
    }

    /// Whether two nodes that this process reaches are on opposite sides of a split.
    pub fn are_apart(&self, one: &str, other: &str) -> bool {
        self.sides.iter().any(|Sides([near, far])| {
            (near.contains(one) && far.contains(other))
                || (far.contains(one) && near.contains(other))
        })
    }

    /// Whether two nodes are known to be on the same side of a split.
    pub fn are_together(&self, one: &str, other: &str) -> bool {
        let mut sides = self.sides.iter().flat_map(|Sides(sides)| sides);
        sides.any(|side| side.contains(one) && side.contains(other))
    }

    /// The node of a succession that announces its address and hosts its egress now.
    ///
    /// A standby acts once it has passed over all the nodes before it, and it tells them so. If several
    /// do, the last of them counts, because every other one hears of it.
    ///
    /// In a split, a node can serve only the endpoints on its own side. So it gives way to a standby on the other
    /// side, if that one has an endpoint and no node of the succession on its own side has.
    pub fn acting<'a>(
        &self,
        succession: &[&'a str],
        has_endpoint: impl Fn(&str) -> bool,
    ) -> Option<&'a str> {
        let can_act = |place: usize| {
            let node = succession[place];
            // A standby with no agent could not set up the address's egress.
            let has_no_agent = self.unheard.contains(node)
                || self.troubled.get(node).is_some_and(|trouble| trouble.is_silent);
            let is_useless = place > 0 && has_no_agent;
            !self.is_gone(node) && !is_useless
        };
        let says_it_acts = |place: usize| {
            let Some(replaced) = self.ejected_by.get(succession[place]) else { return false };
            succession[..place].iter().all(|&earlier| replaced.contains(earlier))
        };
        let first_that_can = (0..succession.len()).find(|&place| can_act(place));
        let last_that_says_so = (1..succession.len()).rfind(|&place| says_it_acts(place));
        let place = first_that_can.max(last_that_says_so).unwrap_or(0);
        let chosen = *succession.get(place)?;

        let is_on_same_side = |node: &str| self.is_split_off(node) == self.is_split_off(chosen);
        if succession.iter().all(|node| is_on_same_side(node)) {
            return Some(chosen);
        }
        let able = (place..succession.len()).filter(|&place| can_act(place));
        let serving = able.map(|place| succession[place]).filter(|node| has_endpoint(node));
        let serving = serving.collect_vec();
        if serving.iter().any(|node| is_on_same_side(node)) {
            return Some(chosen);
        }
        Some(serving.first().copied().unwrap_or(chosen))
    }

    /// Whether some node and this one have ejected each other.
    pub fn has_split_off_node(&self) -> bool {
        self.ejected_by.keys().any(|node| self.is_split_off(node))
    }

    /// Whether a node and this one have ejected each other, which shows that both live.
    fn is_split_off(&self, node: &str) -> bool {
        self.passed_over.contains(node) && self.ejected_by.contains_key(node)
    }

    fn is_gone(&self, node: &str) -> bool {
        self.passed_over.contains(node) && !self.is_split_off(node)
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
        let on_n1 = |by: &str, replaced: &[&str]| Liveness {
            observer: Some("n1".into()),
            ejected_by: [(by.into(), replaced.iter().map(Text::new).collect())].into(),
            ..Liveness::default()
        };
        let without_agent = |node: &str, liveness| Liveness {
            troubled: [(node.into(), Trouble { is_silent: true, ..Trouble::default() })].into(),
            ..liveness
        };
        let mutual =
            Liveness { ejected_by: [("n1".into(), [].into())].into(), ..ejecting(&["n1"]) };
        let alone = Liveness { passed_over: BTreeSet::new(), ..ejecting(&["n1"]) };
        for (case, liveness, expected) in [
            ("all live", ejecting(&[]), "n1"),
            ("a standby is dead", ejecting(&["n2"]), "n1"),
            ("the first is dead", ejecting(&["n1"]), "n2"),
            ("so is its standby", ejecting(&["n1", "n2"]), "n3"),
            ("all are dead", ejecting(&["n1", "n2", "n3"]), "n1"),
            ("only this process cannot reach it", alone, "n1"),
            ("a standby has ejected this node", on_n1("n2", &["n1"]), "n2"),
            ("only the second has", on_n1("n3", &["n1"]), "n1"),
            ("the second has ejected the first too", on_n1("n3", &["n1", "n2"]), "n3"),
            ("another node has", on_n1("n4", &["n1", "n2"]), "n1"),
            ("the first is across a cut, and says so", mutual, "n1"),
            ("the first has no agent", without_agent("n1", ejecting(&[])), "n1"),
            (
                "its agent was gone before this process started",
                Liveness { unheard: ["n2".into()].into(), ..ejecting(&["n1"]) },
                "n3",
            ),
            ("a dead node's standby has none", without_agent("n2", ejecting(&["n1"])), "n3"),
        ] {
            assert_eq!(liveness.acting(&["n1", "n2", "n3"], |_| false), Some(expected), "{case}");
        }
    }

    #[test]
    fn both_sides_of_a_split_choose_the_same_node() {
        let split_from = |others: &[&str]| Liveness {
            ejected_by: others.iter().map(|&other| (other.into(), [].into())).collect(),
            ..ejecting(others)
        };
        for (case, with_endpoint, expected) in [
            ("no node has an endpoint", &[][..], "n1"),
            ("the first has one", &["n1", "n2"], "n1"),
            ("only the other side has", &["n2"], "n2"),
            ("a standby on the first's side has", &["n2", "n3"], "n1"),
        ] {
            for liveness in [split_from(&["n2"]), split_from(&["n1", "n3"])] {
                let acting =
                    liveness.acting(&["n1", "n2", "n3"], |node| with_endpoint.contains(&node));
                assert_eq!(acting, Some(expected), "{case}");
            }
        }
        let without_split = ejecting(&["n3"]).acting(&["n1", "n2", "n3"], |node| node == "n2");
        assert_eq!(without_split, Some("n1"));
    }
}
