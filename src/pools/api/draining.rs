//! The leader's record of the nodes that may have connections to a Service's addresses after a planned move.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use crate::kube::object::Metadata;
use crate::util::{Text, is_name};

pub const DRAINING_ANNOTATION: &str = "ovn-nb-agent/draining";

/// The most nodes that a packet visits in search of its connection.
pub const MAX_RING: usize = 8;

const JOINING: &str = "joining";
const EVERY_NODE: &str = "*";

/// The value of [`DRAINING_ANNOTATION`], as in `n1=2030-01-01T12:10:00Z,n2=joining,can-wait`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Draining {
    /// The nodes that pass packets to each other, each with the end of its drain time.
    pub ring: BTreeMap<Text, Timestamp>,
    /// The nodes that are about to draw the traffic. They pass packets into the ring, but no node passes any to them.
    pub joining: BTreeSet<Text>,
    /// Whether the nodes that now draw the traffic were too many to name, so that every node passes packets into
    /// the ring.
    pub is_for_every_node: bool,
    /// This is set until the move has been made.
    pub pending_move: Option<Haste>,
}

/// How soon a move must be made, from the least urgent to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Haste {
    /// The nodes that draw the traffic still serve it, so waiting for a slow node costs nothing.
    CanWait,
    /// New connections may fail until the move is made.
    Urgent,
}

impl Haste {
    fn keyword(self) -> &'static str {
        match self {
            Self::CanWait => "can-wait",
            Self::Urgent => "urgent",
        }
    }
}

impl Draining {
    pub(super) fn parse(metadata: &Metadata) -> Self {
        let entries = || metadata.list(DRAINING_ANNOTATION);
        let mut hastes = [Haste::CanWait, Haste::Urgent].into_iter();
        let mut record = Self {
            is_for_every_node: entries().contains(EVERY_NODE),
            pending_move: hastes.find(|haste| entries().contains(haste.keyword())),
            ..Self::default()
        };
        let named = entries().take(MAX_RING).filter_map(|entry| entry.split_once('='));
        for (node, value) in named.filter(|(node, _)| is_name(node)) {
            if value == JOINING {
                record.joining.insert(node.into());
            } else if let Ok(end) = value.parse() {
                record.ring.insert(node.into(), end);
            }
        }
        record
    }

    pub fn is_empty(&self) -> bool {
        self.ring.is_empty()
    }
}

impl fmt::Display for Draining {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut entries =
            self.ring.iter().map(|(node, end)| format!("{node}={end:.0}")).collect_vec();
        entries.extend(self.joining.iter().map(|node| format!("{node}={JOINING}")));
        if self.is_for_every_node {
            entries.push(EVERY_NODE.into());
        }
        entries.extend(self.pending_move.map(|haste| haste.keyword().into()));
        f.write_str(&entries.join(","))
    }
}
