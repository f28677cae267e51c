//! The leader's record of the nodes that may have connections to a Service's addresses after a planned move.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use crate::kube::object::Metadata;
use crate::util::{Text, is_name};

pub const DRAINING_ANNOTATION: &str = "ovn-nb-agent/draining";

/// The most nodes that a packet visits in search of its connection.
pub const MAX_RING: usize = 8;

/// The value of [`DRAINING_ANNOTATION`], as in `n1=2030-01-01T12:10:00Z,n2=2030-01-01T12:10:00Z`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Draining {
    /// The nodes that pass packets to each other, each with the end of its drain time.
    pub ring: BTreeMap<Text, Timestamp>,
    /// Whether the nodes that now draw the traffic were too many to name, so that every node passes packets into
    /// the ring. This is written as a last entry `*`.
    pub is_for_every_node: bool,
}

impl Draining {
    pub(super) fn parse(metadata: &Metadata) -> Self {
        let parse_entry = |entry: &str| {
            let (node, end) = entry.split_once('=').filter(|(node, _)| is_name(node))?;
            Some((Text::from(node), end.parse().ok()?))
        };
        Self {
            ring: metadata
                .list(DRAINING_ANNOTATION)
                .take(MAX_RING)
                .filter_map(parse_entry)
                .collect(),
            is_for_every_node: metadata.list(DRAINING_ANNOTATION).contains("*"),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ring.is_empty()
    }
}

impl fmt::Display for Draining {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{}",
            self.ring.iter().map(|(node, end)| format!("{node}={end:.0}")).format(",")
        )?;
        if self.is_for_every_node {
            f.write_str(",*")?;
        }
        Ok(())
    }
}
