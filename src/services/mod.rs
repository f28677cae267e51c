//! Decides where each Service's traffic goes, and which rows make it so.
//!
//! [`frontends`] settles which addresses a Service gets, [`backends`] whom a node sends them to,
//! [`routes`] joins the two over the topology, and [`rows`] writes the result as load balancers.

pub mod backends;
mod claims;
pub mod frontends;
mod guard;
pub mod routes;
mod rows;
mod warning;

use compact_str::ToCompactString;

use self::frontends::Frontends;
use self::routes::Route;
pub use self::warning::Warning;
use crate::cluster::{Name, Service, State};
use crate::nbdb::diff::Wanted;
use crate::nbdb::{Cache, Owner};
use crate::settings::Settings;
use crate::topology::Topology;

/// The `ovn-nb-agent/kind` of a Service's rows.
pub const KIND: &str = "Service";

pub fn owner(name: &Name) -> Owner {
    Owner { kind: KIND.into(), name: name.to_compact_string() }
}

/// A Service that this agent serves, with what its decisions depend on.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    pub state: &'a State,
    pub settings: &'a Settings,
}

impl<'a> Subject<'a> {
    /// Gives nothing for a Service that is absent, has no cluster IP, or is not the agent's to
    /// serve.
    pub fn served(name: &'a Name, state: &'a State, settings: &'a Settings) -> Option<Self> {
        let service = state.services.get(name)?;
        (settings.serves(service)
            && !service.cluster_ips.is_empty()
            && !state.has_own_network(name))
        .then_some(Self { name, service, state, settings })
    }

    /// What the Service's owner should hear of, as far as Kubernetes alone can tell.
    pub fn warnings_of(name: &Name, state: &State, settings: &Settings) -> Vec<Warning> {
        let Some(subject) = Subject::served(name, state, settings) else {
            let refused = state
                .services
                .get(name)
                .is_some_and(|service| settings.serves(service) && state.has_own_network(name));
            return refused.then_some(Warning::OwnNetwork).into_iter().collect();
        };
        let Frontends { mut warnings, .. } = Frontends::of(subject, None);
        warnings.extend(warning::general(subject));
        warnings
    }

    pub fn decide(self, topology: &Topology, cache: &Cache) -> Decision<'a> {
        let Frontends { granted, mut warnings } = Frontends::of(self, Some(cache));
        let routes = routes::plan(self, &granted, topology);
        warnings.extend(warning::general(self));
        warnings.extend(warning::of_routes(&routes, topology));
        Decision { subject: self, routes, warnings }
    }
}

pub struct Decision<'a> {
    subject: Subject<'a>,
    /// For each frontend, routes that cover every datapath once.
    pub routes: Vec<Route<'a>>,
    pub warnings: Vec<Warning>,
}

impl Decision<'_> {
    pub fn rows(&self, topology: &Topology, cache: &Cache) -> Wanted {
        Wanted {
            load_balancers: rows::load_balancers(self.subject, &self.routes, topology, cache),
            acls: guard::acls(self.subject, &self.routes, topology),
            ..Wanted::default()
        }
    }
}
