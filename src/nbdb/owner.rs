//! How a row says that it is the agent's, and on whose behalf.

use std::fmt;

use super::{Map, Text};

pub const KIND_KEY: &str = "ovn-nb-agent/kind";
const OWNER_KEY: &str = "ovn-nb-agent/owner";

/// How the names of the agent's load balancer groups start.
pub const GROUP_PREFIX: &str = "ovn-nb-agent_";

/// What a row of the agent's was made for.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner {
    /// The value of `ovn-nb-agent/kind`.
    pub kind: Text,
    /// The value of `ovn-nb-agent/owner`.
    pub name: Text,
}

impl Owner {
    /// The owner that `external_ids` names. A row that has lost one of its two keys is still ours.
    pub fn of(external_ids: &Map) -> Option<Self> {
        let kind = external_ids.get(KIND_KEY);
        let name = external_ids.get(OWNER_KEY);
        if kind.is_none() && name.is_none() {
            return None;
        }
        Some(Self { kind: kind.unwrap_or_default().into(), name: name.unwrap_or_default().into() })
    }

    /// The `external_ids` that mark a row as this owner's.
    pub fn external_ids(&self) -> Map {
        Map::from_iter([(KIND_KEY, self.kind.clone()), (OWNER_KEY, self.name.clone())])
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}
