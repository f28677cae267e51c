//! What a command is about to do to each Service.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use super::api::Direction;
use super::gate::Verdict;
use crate::util::Name;
use crate::util::text::{Escaped, count};

#[derive(Debug, Serialize)]
pub struct Plan {
    #[serde(skip)]
    pub direction: Direction,
    pub moves: Vec<Move>,
    pub skipped: Vec<Skipped>,
    unchanged: usize,
}

#[derive(Debug, Serialize)]
pub struct Move {
    pub service: Name,
    /// What is different under the agent than under ovnkube.
    differences: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    service: Name,
    reason: String,
}

impl Plan {
    pub fn new<'a>(
        names: impl Iterator<Item = &'a Name>,
        direction: Direction,
        verdict: impl Fn(&Name) -> Verdict,
    ) -> Self {
        let mut plan = Self { direction, moves: Vec::new(), skipped: Vec::new(), unchanged: 0 };
        for service in names.sorted().dedup().cloned() {
            match verdict(&service) {
                Verdict::Go(differences) => plan.moves.push(Move { service, differences }),
                Verdict::Skip(reason) => plan.skipped.push(Skipped { service, reason }),
                Verdict::Done => plan.unchanged += 1,
            }
        }
        plan
    }

    /// The direction as messages name it: "over" or "back".
    pub fn way(&self) -> &'static str {
        match self.direction {
            Direction::Over => "over",
            Direction::Back => "back",
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let tense = match self.direction {
            Direction::Over => "from now on",
            Direction::Back => "no longer holds",
        };
        let new_proxy = match self.direction {
            Direction::Over => "the agent",
            Direction::Back => "ovnkube",
        };
        for Move { service, differences } in &self.moves {
            writeln!(f, "{service}: {new_proxy} will serve it")?;
            for difference in differences {
                writeln!(f, "{service}: {tense}: {}", Escaped(difference))?;
            }
        }
        for Skipped { service, reason } in &self.skipped {
            writeln!(f, "{service}: skipped: {}", Escaped(reason))?;
        }
        writeln!(
            f,
            "{} to hand {}, {} skipped, {} with nothing to do.",
            count(self.moves.len(), "Service"),
            self.way(),
            self.skipped.len(),
            self.unchanged
        )?;
        if !self.moves.is_empty() {
            writeln!(f, "Open connections to them may be reset.")?;
        }
        Ok(())
    }
}
