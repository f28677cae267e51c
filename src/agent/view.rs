//! The units of work, and the changes that each needs now.

use std::collections::BTreeSet;
use std::fmt;

use itertools::{Itertools, chain};

use crate::cluster::{Name, State};
use crate::egress::{self, EVERY_NODE, Egress, legacy, policies};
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
    NoReroute,
    Egress(Name),
    Service(Name),
    /// Rows that are marked as the agent's, for an owner that cannot exist.
    Stray(Box<Owner>),
    Sweep,
}

impl Work {
    pub const SHARED: [Self; 4] = [Self::Groups, Self::Nodes, Self::NoReroute, Self::Sweep];

    /// The work that keeps this owner's rows.
    pub fn of(owner: &Owner) -> Self {
        match (owner.kind.as_str(), owner.name.parse()) {
            (services::KIND, Ok(name)) => Self::Service(name),
            (egress::KIND, Ok(name)) => Self::Egress(name),
            _ if *owner == policies::shared_owner() => Self::NoReroute,
            _ if *owner == shared::owner() => Self::Nodes,
            _ => Self::Stray(Box::new(owner.clone())),
        }
    }

    /// The Service that it is for.
    pub fn service(&self) -> Option<&Name> {
        match self {
            Self::Service(name) | Self::Egress(name) => Some(name),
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
            Self::NoReroute => f.write_str("Shared egress policies"),
            Self::Egress(name) => write!(f, "Egress service {name}"),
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
    /// Whether to replace ovnkube's egress service policies with the agent's.
    pub adopt: bool,
}

impl View<'_> {
    /// The work for the Services in the state and for the shared rows.
    pub fn given_work(self) -> impl Iterator<Item = Work> {
        let egress = self.state.egress_names().filter(move |_| self.settings.egress.is_some());
        let former = self.cache.address_sets.owners().map(Work::of).filter(move |work| {
            self.settings.egress.is_some()
                && work.service().is_some_and(|name| self.state.services.object(name).is_some())
        });
        let services = self.state.services.names().cloned().map(Work::Service);
        chain!(Work::SHARED, egress.cloned().map(Work::Egress), former, services)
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
            Work::NoReroute => self.no_reroute(),
            Work::Egress(_) if !self.adoption().is_empty() => Step::default(),
            Work::Egress(name) => self.egress(name),
            Work::Service(name) => self.service(name),
            Work::Stray(owner) => diff::owned(cache, owner, Wanted::default()).into(),
            Work::Sweep => shared::sweep(topology, cache).into(),
        }
    }

    /// The removal of ovnkube's policies, if they are being adopted.
    pub fn adoption(self) -> Changes {
        match self.adopt {
            true => legacy::removal(self.state, self.cache, self.topology, self.settings),
            false => Changes::default(),
        }
    }

    /// An adoption brings every egress service's rows along, so that all is one transaction.
    fn no_reroute(self) -> Step {
        let Self { state, cache, topology, settings, .. } = self;
        let in_use = cache.address_sets.owners().any(|owner| owner.kind == egress::KIND);
        if settings.egress.is_none() && in_use {
            return Step::default();
        }
        let mut step = Step::from(diff::owned(
            cache,
            &policies::shared_owner(),
            policies::shared(state, cache, topology, settings),
        ));
        if settings.egress.is_some() && topology.cluster_router.is_none() {
            step.notes.push(format!(
                "NB has no router {}; check --cluster-router",
                settings.names.cluster_router
            ));
        }
        let removal = self.adoption();
        if !removal.is_empty()
            && state.egress_names().all(|name| state.knows_pods_of(&name.namespace))
        {
            step.changes.append(removal);
            state.egress_names().for_each(|name| step.changes.append(self.egress(name).changes));
        }
        step
    }

    fn egress(self, name: &Name) -> Step {
        let Self { state, cache, topology, settings, adopt } = self;
        let (egress, mut notes) = (Egress::of(name, state, settings), Vec::new());
        let is_unknown = |host: &str| {
            let omitted = state.is_excerpt || topology.site(host).is_some();
            state.nodes.is_malformed(&Name::global(host))
                || (omitted && state.node(host).is_none() && !["", EVERY_NODE].contains(&host))
        };
        let wanted = match &egress {
            None if state.services.is_malformed(name) => return Step::default(),
            Some(egress) if egress.is_in_doubt(state) || egress.host.is_some_and(is_unknown) => {
                return Step {
                    notes: egress
                        .error
                        .iter()
                        .map(|why| format!("its rows are left as they are: {why}"))
                        .collect(),
                    ..Step::default()
                };
            }
            Some(_)
                if !adopt
                    && legacy::rerouted(cache, topology).contains(name.to_string().as_str()) =>
            {
                notes.push(
                    "ovnkube reroutes it, so the agent does not; \
                     run ovnkube without --enable-egress-service, then the agent with --adopt"
                        .into(),
                );
                Wanted::default()
            }
            Some(egress @ Egress { request: Some(request), .. }) => {
                policies::of(egress, request, state, topology, settings)
            }
            _ => Wanted::default(),
        };
        Step { changes: diff::owned(cache, &egress::owner(name), wanted), notes }
    }

    fn service(self, name: &Name) -> Step {
        let Self { state, cache, topology, settings, .. } = self;
        let subject = Subject::served(name, state, settings);
        if state.services.is_malformed(name) || (subject.is_some() && state.doubt(name).is_some()) {
            return Step::default();
        }
        let (wanted, notes) = match subject {
            Some(subject) => {
                let decision = subject.decide(topology, cache);
                (
                    decision.rows(topology, cache),
                    decision.warnings.iter().map(ToString::to_string).collect(),
                )
            }
            None => (
                Wanted::default(),
                Subject::warnings_of(name, state, settings)
                    .iter()
                    .map(ToString::to_string)
                    .collect(),
            ),
        };
        Step { changes: diff::owned(cache, &services::owner(name), wanted), notes }
    }
}
