//! The units of work, and the changes that each needs now.

use std::collections::BTreeSet;
use std::fmt;

use itertools::chain;

use crate::cluster::{Name, State};
use crate::nbdb::diff::{self, Wanted};
use crate::nbdb::{Cache, Changes, Owner};
use crate::services::{self, Subject};
use crate::settings::Settings;
use crate::topology::{Topology, shared};

/// Rows that are decided and committed together, in the order in which a full sync takes them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Work {
    Groups,
    Nodes,
    Service(Name),
    /// Rows that are marked as the agent's, for an owner that cannot exist.
    Stray(Box<Owner>),
    Sweep,
}

impl Work {
    pub const SHARED: [Self; 3] = [Self::Groups, Self::Nodes, Self::Sweep];

    /// The work that keeps this owner's rows.
    pub fn of(owner: &Owner) -> Self {
        match (owner.kind.as_str(), owner.name.parse()) {
            (services::KIND, Ok(name)) => Self::Service(name),
            _ if *owner == shared::owner() => Self::Nodes,
            _ => Self::Stray(Box::new(owner.clone())),
        }
    }

    /// The Service that it is for.
    pub fn service(&self) -> Option<&Name> {
        match self {
            Self::Service(name) => Some(name),
            _ => None,
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Groups => f.write_str("Shared groups"),
            Self::Nodes => f.write_str("Rows of nodes"),
            Self::Service(name) => write!(f, "Service {name}"),
            Self::Stray(owner) => write!(f, "Rows marked {:?}", owner.to_string()),
            Self::Sweep => f.write_str("Unused groups"),
        }
    }
}

/// What one unit of work comes to.
#[derive(Debug, Default)]
pub struct Step {
    pub changes: Changes,
    /// Lasting conditions that an operator should know of.
    pub notes: Vec<String>,
}

impl From<Changes> for Step {
    fn from(changes: Changes) -> Self {
        Self { changes, notes: Vec::new() }
    }
}

/// Everything that decisions are made from.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub state: &'a State,
    pub cache: &'a Cache,
    pub topology: &'a Topology,
    pub settings: &'a Settings,
}

impl View<'_> {
    /// The work for the Services in the state and for the shared rows.
    pub fn given_work(self) -> impl Iterator<Item = Work> {
        chain(Work::SHARED, self.state.services.names().cloned().map(Work::Service))
    }

    /// That, and the work for whatever else has rows.
    pub fn all_work(self) -> BTreeSet<Work> {
        self.given_work().chain(self.cache.owners().into_iter().map(Work::of)).collect()
    }

    pub fn step(self, work: &Work) -> Step {
        let Self { cache, topology, .. } = self;
        match work {
            Work::Groups => shared::groups(topology, cache).into(),
            Work::Nodes => shared::nodes(topology, cache).into(),
            Work::Service(name) => self.service(name),
            Work::Stray(owner) => diff::owned(cache, owner, Wanted::default()).into(),
            Work::Sweep => shared::sweep(topology, cache).into(),
        }
    }

    fn service(self, name: &Name) -> Step {
        let Self { state, cache, topology, settings } = self;
        if state.doubt(name).is_some() {
            return Step::default();
        }
        let (wanted, notes) = match Subject::served(name, state, settings) {
            Some(subject) => {
                let decision = subject.decide(topology, cache);
                (
                    decision.rows(topology, cache),
                    decision.warnings.iter().map(ToString::to_string).collect(),
                )
            }
            None => Default::default(),
        };
        Step { changes: diff::owned(cache, &services::owner(name), wanted), notes }
    }
}
