//! Holds a planned move back until the nodes have their rules for passing. A node without them would reset the other
//! nodes' connections.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::time::Instant;

use crate::pools::api::{Draining, Haste};
use crate::util::{Name, Text};

/// How long a move that [can wait](Haste::CanWait) does so, before it counts as urgent.
const MAX_PATIENT_HOLD: Duration = Duration::from_secs(20);
/// How long an urgent move waits, before it is made without the missing confirmations.
const MAX_URGENT_HOLD: Duration = Duration::from_secs(3);

/// For each node, a `resourceVersion` of the Services.
pub type Revisions = BTreeMap<Text, u64>;

pub struct Holds {
    /// Whether the leader may ask nodes. If probing is off, each move just waits as long as an urgent one.
    can_ask: bool,
    by_service: HashMap<Name, Hold>,
    hasher: RandomState,
    /// The revision that each node's rules are known to follow.
    pub confirmed: Revisions,
    /// The nodes to ask, each with the latest revision that a move waits for.
    pub awaited: Revisions,
    /// When the last decision began. That decision has dealt with all earlier deadlines.
    decided: Instant,
}

#[derive(Default)]
struct Hold {
    /// A hash of the nodes that are to draw the traffic. Under BGP they may be thousands.
    target: u64,
    /// The Service's revision when the move was first seen.
    first_revision: Option<u64>,
    /// The record that the nodes must follow, and a revision that has it.
    recorded: Option<(Draining, u64)>,
    /// When the wait began, and when it became urgent. See [`Hold::start_clocks`].
    since: Option<Instant>,
    urgent_since: Option<Instant>,
    /// A move under BGP takes several patches, and is not stopped halfway.
    is_released: bool,
}

/// The record that a move needs, and what has become of it.
pub struct Recording<'a> {
    pub record: &'a Draining,
    /// Whether the Service has the record.
    pub is_done: bool,
    /// Whether the Service's last patch has failed.
    pub has_failed: bool,
    /// The Service's latest revision.
    pub revision: u64,
}

#[derive(Debug, PartialEq)]
pub enum Progress<'a> {
    Held,
    Released,
    /// The move is released although these nodes have not confirmed.
    Unconfirmed(Vec<&'a str>),
}

impl Holds {
    pub fn new(can_ask: bool) -> Self {
        Self {
            can_ask,
            by_service: HashMap::new(),
            hasher: RandomState::new(),
            confirmed: Revisions::new(),
            awaited: Revisions::new(),
            decided: Instant::now(),
        }
    }

    /// Begins a decision, with each moving Service and the nodes that are to draw its traffic.
    pub fn follow<'a>(&mut self, moves: impl Iterator<Item = (&'a Name, &'a BTreeSet<&'a str>)>) {
        let mut former = std::mem::take(&mut self.by_service);
        for (name, nodes) in moves {
            let target = self.hasher.hash_one(nodes);
            // A move that changes its target while it is held keeps its time limits, or it could wait for ever.
            let is_same_move = |hold: &Hold| !hold.is_released || hold.target == target;
            let hold = former.remove(name).filter(is_same_move).unwrap_or_default();
            self.by_service.insert(name.clone(), Hold { target, ..hold });
        }
        self.decided = Instant::now();
        self.awaited.clear();
        if self.by_service.is_empty() {
            self.confirmed.clear();
        }
    }

    /// Whether a move counts as urgent although its old nodes may serve.
    pub fn is_out_of_patience(&self, name: &Name) -> bool {
        let Some(hold) = self.by_service.get(name) else { return false };
        if !self.can_ask || hold.urgent_since.is_some() {
            return true;
        }
        // A released move keeps its haste, because a change would cost its Service another patch.
        !hold.is_released && hold.since.is_some_and(|since| since.elapsed() >= MAX_PATIENT_HOLD)
    }

    pub fn has_urgent_move(&self) -> bool {
        self.by_service.values().any(|hold| !hold.is_released && hold.urgent_since.is_some())
    }

    pub fn release(&mut self, name: &Name) -> Progress<'static> {
        if let Some(hold) = self.by_service.get_mut(name) {
            hold.is_released = true;
        }
        Progress::Released
    }

    /// Says whether a move may be made, for which `nodes` need rules.
    pub fn advance<'a>(
        &mut self,
        name: &Name,
        recording: Recording,
        nodes: &BTreeSet<&'a str>,
    ) -> Progress<'a> {
        let Some(hold) = self.by_service.get_mut(name).filter(|hold| !hold.is_released) else {
            return Progress::Released;
        };
        hold.start_clocks(&recording);
        let mut lagging = Vec::from_iter(nodes.iter().copied());
        if recording.is_done {
            let revision = hold.revision_to_confirm(&recording);
            lagging.retain(|&node| self.confirmed.get(node).is_none_or(|&seen| seen < revision));
            if lagging.is_empty() {
                return self.release(name);
            }
            if self.can_ask {
                for &node in &lagging {
                    let awaited = self.awaited.entry(node.into()).or_default();
                    *awaited = revision.max(*awaited);
                }
            }
        }
        if hold.urgent_since.is_none_or(|since| since.elapsed() < MAX_URGENT_HOLD) {
            return Progress::Held;
        }
        hold.is_released = true;
        if self.can_ask { Progress::Unconfirmed(lagging) } else { Progress::Released }
    }

    /// When a move may go on although no node has confirmed.
    pub fn deadline(&self) -> Option<Instant> {
        let ends = self.by_service.values().filter_map(Hold::deadline);
        ends.filter(|&end| end > self.decided).min()
    }
}

impl Hold {
    /// The time does not run while the record's patch only waits its turn, as in the drain of a node with thousands of
    /// addresses. It does run if the patch fails, or loses to another writer.
    fn start_clocks(&mut self, recording: &Recording) {
        let is_unchanged =
            *self.first_revision.get_or_insert(recording.revision) == recording.revision;
        if is_unchanged && !recording.is_done && !recording.has_failed {
            return;
        }
        self.since.get_or_insert_with(Instant::now);
        if recording.record.pending_move == Some(Haste::Urgent) {
            self.urgent_since.get_or_insert_with(Instant::now);
        }
    }

    /// Later changes to the Service do not raise the revision, unless they change the record.
    fn revision_to_confirm(&mut self, recording: &Recording) -> u64 {
        if let Some((record, revision)) = &self.recorded
            && record == recording.record
        {
            return *revision;
        }
        self.recorded = Some((recording.record.clone(), recording.revision));
        recording.revision
    }

    fn deadline(&self) -> Option<Instant> {
        if self.is_released {
            return None;
        }
        match self.urgent_since {
            Some(since) => Some(since + MAX_URGENT_HOLD),
            None => Some(self.since? + MAX_PATIENT_HOLD),
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::testing::name;

    /// One decision about a move from n1. `facts` may have `urgent`, the target `n3` in place of n2, and why the Service
    /// lacks the record: its patch is `queued`, has `failed`, or has `lost` to another writer.
    fn decide(holds: &mut Holds, facts: &str, row: u64) -> String {
        let web = &name("web");
        let has = |fact| facts.contains(fact);
        let target = if has("n3") { "n3" } else { "n2" };
        holds.follow([(web, &[target].into())].into_iter());
        let is_urgent = has("urgent") || holds.is_out_of_patience(web);
        let record = &Draining {
            joining: [target.into()].into(),
            pending_move: Some(if is_urgent { Haste::Urgent } else { Haste::CanWait }),
            ..Draining::default()
        };
        let is_unchanged = has("queued") || has("failed");
        let recording = Recording {
            record,
            is_done: !is_unchanged && !has("lost"),
            has_failed: has("failed"),
            revision: if is_unchanged { 0 } else { row },
        };
        match holds.advance(web, recording, &["n1", target].into()) {
            Progress::Held => {
                let awaited = holds.awaited.iter().map(|(node, at)| format!(" {node}@{at}"));
                format!("held{}", awaited.format(""))
            }
            Progress::Released => "released".into(),
            Progress::Unconfirmed(nodes) => format!("without {}", nodes.iter().join(" ")),
        }
    }

    /// Each row has the seconds since the last, the nodes that confirm what they were asked, the facts of a decision,
    /// and its outcome with the seconds until its deadline. The Service's revision is the number of the row.
    async fn run(can_ask: bool, rows: &[(u64, &str, &str, &str, Option<u64>)]) {
        let mut holds = Holds::new(can_ask);
        for (revision, &(seconds, confirming, facts, expected, deadline)) in (1..).zip(rows) {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            for node in confirming.split_whitespace() {
                holds.confirmed.insert(node.into(), holds.awaited[node]);
            }
            assert_eq!(decide(&mut holds, facts, revision), expected, "row {revision}");
            let time_left = holds.deadline().map(|end| (end - Instant::now()).as_secs());
            assert_eq!(time_left, deadline, "row {revision}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_move_is_made_once_every_node_follows_its_latest_record() {
        let rows = [
            (0, "", "queued", "held", None),
            (1, "", "", "held n1@2 n2@2", Some(20)),
            (1, "n1", "", "held n2@2", Some(19)),
            (1, "n2", "n3", "held n1@4 n3@4", Some(18)),
            (1, "n1 n3", "n3", "released", None),
            (1, "", "n3 urgent", "released", None),
            (1, "", "n2", "held n1@7 n2@7", Some(20)),
        ];
        run(true, &rows).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_node_first_makes_a_move_urgent_and_is_then_left_behind() {
        let rows = [
            (0, "", "", "held n1@1 n2@1", Some(20)),
            (19, "n2", "", "held n1@1", Some(1)),
            (1, "", "lost", "held", Some(3)),
            (1, "", "", "held n1@4 n2@4", Some(2)),
            (2, "n2", "", "without n1", None),
        ];
        run(true, &rows).await;
    }

    #[tokio::test(start_paused = true)]
    async fn an_urgent_move_waits_no_longer_for_changing_its_target() {
        let rows = [
            (0, "", "urgent", "held n1@1 n2@1", Some(3)),
            (2, "", "urgent n3", "held n1@2 n3@2", Some(1)),
            (1, "", "urgent lost", "without n1 n2", None),
        ];
        run(true, &rows).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_record_that_is_not_taken_holds_a_move_for_the_usual_time() {
        for cause in ["urgent failed", "urgent lost"] {
            let rows = [
                (0, "", "urgent queued", "held", None),
                (60, "", "urgent queued", "held", None),
                (0, "", cause, "held", Some(3)),
                (3, "", cause, "without n1 n2", None),
            ];
            run(true, &rows).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn without_probing_a_move_waits_and_nobody_is_asked() {
        run(false, &[(0, "", "", "held", Some(3)), (3, "", "", "released", None)]).await;
    }
}
