//! Holds a planned move back until the nodes have their rules for passing. A node without them would reset the other
//! nodes' connections.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use crate::pools::api::Draining;
use crate::util::{Name, Text};

/// How long a move that [can wait](Haste::CanWait) does so, before it counts as urgent.
const MAX_PATIENT_HOLD: Duration = Duration::from_secs(20);
/// How long an urgent move waits, from when its Service has the record.
const MAX_URGENT_HOLD: Duration = Duration::from_secs(3);

/// For each node, a `resourceVersion` of the Services.
pub type Revisions = BTreeMap<Text, u64>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Haste {
    /// The nodes that draw the traffic still serve it, so waiting costs nothing.
    CanWait,
    /// New connections may fail until the move is made.
    Urgent,
    /// A node that drew the traffic has died. Nothing is waited for.
    Failover,
}

pub struct Holds {
    /// Whether the leader may ask nodes. If probing is off, each move just waits as long as an urgent one.
    can_ask: bool,
    by_service: HashMap<Name, Hold>,
    /// The revision that each node's rules are known to follow.
    pub confirmed: Revisions,
    /// The nodes to ask, each with the latest revision that a move waits for.
    pub awaited: Revisions,
    /// When the last decision began. That decision has dealt with all earlier deadlines.
    decided: Instant,
}

struct Hold {
    /// The nodes that are to draw the traffic.
    desired: BTreeSet<Text>,
    started: Instant,
    /// The record that the nodes must follow, and a revision that has it.
    recorded: Option<(Draining, u64)>,
    urgent_since: Option<Instant>,
    /// A move under BGP takes several patches, and is not stopped halfway.
    is_released: bool,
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
            confirmed: Revisions::new(),
            awaited: Revisions::new(),
            decided: Instant::now(),
        }
    }

    /// Begins a decision, with each moving Service and the nodes that are to draw its traffic.
    pub fn follow<'a>(&mut self, moves: impl Iterator<Item = (&'a Name, &'a BTreeSet<&'a str>)>) {
        let mut former = std::mem::take(&mut self.by_service);
        for (name, nodes) in moves {
            let desired = nodes.iter().copied().map(Text::from).collect();
            let hold = match former.remove(name) {
                // A move that keeps changing its target must not wait for ever.
                Some(hold) if !hold.is_released || hold.desired == desired => {
                    Hold { desired, ..hold }
                }
                Some(_) | None => Hold {
                    desired,
                    started: Instant::now(),
                    recorded: None,
                    urgent_since: None,
                    is_released: false,
                },
            };
            self.by_service.insert(name.clone(), hold);
        }
        self.decided = Instant::now();
        self.awaited.clear();
        if self.by_service.is_empty() {
            self.confirmed.clear();
        }
    }

    pub fn is_out_of_patience(&self, name: &Name) -> bool {
        let has_waited = |hold: &Hold| hold.started.elapsed() >= MAX_PATIENT_HOLD;
        !self.can_ask || self.by_service.get(name).is_some_and(has_waited)
    }

    pub fn release(&mut self, name: &Name) -> Progress<'static> {
        if let Some(hold) = self.by_service.get_mut(name) {
            hold.is_released = true;
        }
        Progress::Released
    }

    /// Says whether a move may be made. `recorded` is its record and the Service's revision, once the Service has that record.
    pub fn advance<'a>(
        &mut self,
        name: &Name,
        recorded: Option<(&Draining, u64)>,
        nodes: &BTreeSet<&'a str>,
    ) -> Progress<'a> {
        let Some(hold) = self.by_service.get_mut(name).filter(|hold| !hold.is_released) else {
            return Progress::Released;
        };
        let mut lagging = Vec::from_iter(nodes.iter().copied());
        if let Some((record, latest_revision)) = recorded {
            let revision = hold.note_record(record, latest_revision);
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
        let end = |hold: &Hold| match hold.urgent_since {
            Some(since) => since + MAX_URGENT_HOLD,
            None => hold.started + MAX_PATIENT_HOLD,
        };
        self.by_service
            .values()
            .filter(|hold| !hold.is_released)
            .map(end)
            .filter(|&end| end > self.decided)
            .min()
    }
}

impl Hold {
    /// Returns the revision that the nodes must confirm. Later changes to the Service that leave the record do not raise it.
    fn note_record(&mut self, record: &Draining, latest_revision: u64) -> u64 {
        if !record.can_wait {
            self.urgent_since.get_or_insert_with(Instant::now);
        }
        match &self.recorded {
            Some((known, revision)) if known == record => *revision,
            Some(_) | None => self.recorded.insert((record.clone(), latest_revision)).1,
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::testing::name;

    /// One decision about a move from n1. `facts` may have `urgent`, `unrecorded`, and the target `n2` or `n3`.
    fn decide(holds: &mut Holds, facts: &str, revision: u64) -> String {
        let web = &name("web");
        let target = if facts.contains("n3") { "n3" } else { "n2" };
        holds.follow([(web, &[target].into())].into_iter());
        let can_wait = !facts.contains("urgent") && !holds.is_out_of_patience(web);
        let record = Draining { joining: [target.into()].into(), can_wait, ..Draining::default() };
        let recorded = if facts.contains("unrecorded") { None } else { Some((&record, revision)) };
        match holds.advance(web, recorded, &["n1", target].into()) {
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
            (0, "", "unrecorded", "held", Some(20)),
            (1, "", "", "held n1@2 n2@2", Some(19)),
            (1, "n1", "", "held n2@2", Some(18)),
            (1, "n2", "n3", "held n1@4 n3@4", Some(17)),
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
            (1, "", "unrecorded", "held", None),
            (9, "", "", "held n1@4 n2@4", Some(3)),
            (3, "n2", "", "without n1", None),
        ];
        run(true, &rows).await;
    }

    #[tokio::test(start_paused = true)]
    async fn an_urgent_move_waits_no_longer_for_changing_its_target() {
        let rows = [
            (0, "", "urgent", "held n1@1 n2@1", Some(3)),
            (2, "", "urgent n3", "held n1@2 n3@2", Some(1)),
            (1, "", "urgent unrecorded", "without n1 n2", None),
        ];
        run(true, &rows).await;
    }

    #[tokio::test(start_paused = true)]
    async fn without_probing_a_move_waits_and_nobody_is_asked() {
        run(false, &[(0, "", "", "held", Some(3)), (3, "", "", "released", None)]).await;
    }
}
