//! The one verdict on each node, which elections, standbys and BGP all go by.
//!
//! It has three sources: the probes of the node's peers, the leader's own probe, and what the node's
//! agent says of itself. Moving an address from a node that seems dead resets its connections, so where the peers can judge, the
//! leader's probe alone moves nothing. It only keeps a node from new work.

use super::reachability::{Finding, Reachability};
use crate::failover::api::Liveness;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Serving,
    /// The leader's probe has had no answer yet.
    Unprobed,
    /// The node's agent is restarting, is paused, is behind its peers, or has lost its rules or its NB.
    Faltering,
    /// That has lasted so long that the node's rows and rules may be stale.
    OutOfService,
    /// The node's peers have ejected it, though the leader's probe does not find it dead.
    Ejected,
    Dead,
}

impl Verdict {
    pub fn for_node(node: &str, liveness: &Liveness, reachability: &Reachability) -> Self {
        let finding = reachability.finding(node);
        if liveness.is_replaced(node) {
            return if finding == Finding::Silent { Self::Dead } else { Self::Ejected };
        }
        let peers_can_judge = liveness.observer.is_some() && !liveness.unheard.contains(node);
        let trouble = liveness.troubled.get(node);
        match finding {
            Finding::Silent if !peers_can_judge || liveness.suspected.contains(node) => Self::Dead,
            Finding::LongUnready => Self::OutOfService,
            _ if trouble.is_some_and(|trouble| trouble.is_lasting) => Self::OutOfService,
            Finding::Silent | Finding::Unready => Self::Faltering,
            _ if trouble.is_some() => Self::Faltering,
            Finding::Unknown => Self::Unprobed,
            Finding::Alive => Self::Serving,
        }
    }

    /// Whether the node keeps the addresses that it has, even if another could take them.
    pub fn keeps_addresses(self) -> bool {
        match self {
            Self::Serving | Self::Unprobed | Self::Faltering => true,
            Self::OutOfService | Self::Ejected | Self::Dead => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;
    use crate::failover::api::Trouble;
    use crate::failover::election::reachability::Answer;
    use crate::testing::ejecting;

    #[test]
    fn the_leaders_probe_alone_moves_nothing_where_peers_can_judge() {
        let well = || ejecting(&[]);
        let only = |node: &str| [node.into()].into();
        let troubled = |is_lasting| Liveness {
            troubled: [("a".into(), Trouble { is_lasting, ..Trouble::default() })].into(),
            ..well()
        };
        let alive = (Answer::Alive, 1);
        let silent = (Answer::Silent, 300);
        for (case, liveness, (answer, rounds), expected) in [
            ("all is well", well(), alive, Serving),
            ("before the first probe", well(), (Answer::Alive, 0), Unprobed),
            ("frames are lost, or its agent is paused", well(), silent, Faltering),
            (
                "only the leader's link is cut",
                Liveness { unreachable: only("a"), ..well() },
                silent,
                Faltering,
            ),
            ("a watcher agrees", Liveness { suspected: only("a"), ..well() }, silent, Dead),
            ("its watchers agree", ejecting(&["a"]), silent, Dead),
            ("only the leader reaches it", ejecting(&["a"]), alive, Ejected),
            ("there is no cluster key", Liveness::default(), silent, Dead),
            ("its messages are blocked", Liveness { unheard: only("a"), ..well() }, silent, Dead),
            ("it says that it has lost NB", troubled(false), alive, Faltering),
            ("it has said so for long", troubled(true), alive, OutOfService),
            ("its agent restarts", well(), (Answer::Unready, 10), Faltering),
            ("its agent stays away", well(), (Answer::Unready, 75), OutOfService),
        ] {
            let mut reachability = Reachability::probed(3);
            for _ in 0..rounds {
                reachability.record(&[("a".into(), answer), ("b".into(), Answer::Alive)]);
            }
            assert_eq!(Verdict::for_node("a", &liveness, &reachability), expected, "{case}");
        }
    }
}
