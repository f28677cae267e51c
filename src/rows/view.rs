//! The changes that each unit of work needs now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use itertools::chain;

use super::groups::Groups;
use super::networks::NetworkRows;
use super::work::{EGRESS_KIND, Work, egress_owner, service_owner, shared_egress_owner};
use super::{acls, frozen, legacy, load_balancers, policies, routes, shared};
use crate::base::net::Destination;
use crate::base::settings::{Served, Settings};
use crate::base::{Name, Text};
use crate::egress::{self, EgressServices};
use crate::k8s::{Completeness, State};
use crate::nbdb::diff::{self, Wanted};
use crate::nbdb::{Cache, Changes};
use crate::services::hand_over::is_ovnkubes;
use crate::services::{self, Inputs, Resolved, StillAsked};
use crate::topology::{ForeignVips, Topology};

/// A network that is unknown.
static NOWHERE: LazyLock<NetworkRows> = LazyLock::new(NetworkRows::default);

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

/// What is worked out from the state and the cache once, for all units of work.
#[derive(Default)]
pub struct Derived {
    pub topology: Topology,
    pub groups: Groups,
    pub networks: BTreeMap<Text, NetworkRows>,
    pub egress: EgressServices,
    pub foreign: ForeignVips,
    /// The Services that ovnkube has been seen to serve again, while they still have rows.
    pub taken_back: BTreeSet<Name>,
    /// The Services whose freed ports have been seen to be in none of ovnkube's rows, while they still have ACLs.
    pub unpublished: BTreeSet<Name>,
}

impl Derived {
    pub fn of(state: &State, cache: &Cache, settings: &Settings) -> Self {
        let topology = Topology::discover(state, cache, settings);
        Self {
            groups: Groups::choose(&topology, cache, settings.services),
            networks: NetworkRows::of_all(state, cache, &topology),
            egress: EgressServices::of(state, settings),
            foreign: ForeignVips::of(cache, state),
            taken_back: BTreeSet::new(),
            unpublished: BTreeSet::new(),
            topology,
        }
    }

    pub fn view<'a>(
        &'a self,
        state: &'a State,
        cache: &'a Cache,
        settings: &'a Settings,
    ) -> View<'a> {
        let Self { topology, groups, networks, egress, foreign, taken_back, unpublished } = self;
        View {
            state,
            cache,
            topology,
            groups,
            networks,
            egress,
            foreign,
            taken_back,
            unpublished,
            settings,
            adopt: false,
        }
    }
}

/// Everything that rows are made from.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub state: &'a State,
    pub cache: &'a Cache,
    /// These two are the default network's, but for [`Self::on_network_of`].
    pub topology: &'a Topology,
    pub groups: &'a Groups,
    pub networks: &'a BTreeMap<Text, NetworkRows>,
    pub egress: &'a EgressServices,
    pub foreign: &'a ForeignVips,
    pub taken_back: &'a BTreeSet<Name>,
    pub unpublished: &'a BTreeSet<Name>,
    pub settings: &'a Settings,
    /// Whether to replace ovnkube's egress service policies with the agent's.
    pub adopt: bool,
}

impl<'a> View<'a> {
    pub fn resolve(self, name: &'a Name) -> Resolved<'a> {
        let Self { state, settings, foreign, .. } = self;
        let inputs = Inputs { state, settings, foreign };
        if self.is_returning(name) && !self.taken_back.contains(name) {
            return services::resolve_as_ours(name, inputs);
        }
        services::resolve(name, inputs)
    }

    pub fn has_rows(self, name: &Name) -> bool {
        self.cache.load_balancers.owned_by(&service_owner(name)).next().is_some()
    }

    /// Whether a Service is ovnkube's again and still has rows of the agent's. Those rows are the
    /// only record of that, so it outlasts a restart.
    pub fn is_returning(self, name: &Name) -> bool {
        is_ovnkubes(name, self.state, self.settings) && self.has_rows(name)
    }

    /// The ports that a Service's ACLs restrict, and that no Service has any more. ovnkube may be late to
    /// delete its rows for those, so they stay closed until it has.
    pub fn freed_ports(self, name: &Name) -> BTreeSet<Destination> {
        if self.settings.services != Served::Labelled
            || self.state.completeness != Completeness::Live
            || self.state.has_unknown_claims(name)
        {
            return BTreeSet::new();
        }
        let owner = service_owner(name);
        let restricted =
            self.cache.acls.owned_by(&owner).filter_map(|(_, acl)| acls::destinations_of(acl));
        restricted.flatten().filter(|&port| !self.state.claims.contains(port)).collect()
    }

    /// With the topology and the groups of a Service's own network, and no others.
    pub fn on_network_of(self, name: &Name) -> Self {
        let Some(network) = self.state.networks.of(name) else { return self };
        let rows = network.ok().and_then(|it| self.networks.get(&it.name)).unwrap_or(&NOWHERE);
        Self { topology: &rows.topology, groups: &rows.groups, ..self }
    }

    /// Whether the rows that egress services need before their own are in place.
    pub fn may_reroute(self) -> bool {
        self.settings.egress.is_none()
            || self.topology.cluster_router.is_none()
            || policies::are_shared_in_place(self.cache)
    }

    /// The work for the Services in the state and for the shared rows.
    pub fn given_work(self) -> impl Iterator<Item = Work> {
        let egress = self.state.egress_names().filter(move |_| self.settings.egress.is_some());
        let former = self.cache.address_sets.owners().map(Work::of).filter(move |work| {
            self.settings.egress.is_some()
                && work.service().is_some_and(|name| self.state.services.object(name).is_some())
        });
        let services = self.state.services.names().cloned().map(Work::Service);
        let networks = self.networks.keys().cloned().map(Work::Network);
        chain!(Work::SHARED, networks, egress.cloned().map(Work::Egress), former, services)
    }

    /// That, and the work for whatever else has rows.
    pub fn all_work(self) -> BTreeSet<Work> {
        self.given_work().chain(self.cache.owners().into_iter().map(Work::of)).collect()
    }

    pub fn step(self, work: &Work) -> Step {
        let Self { cache, topology, groups, .. } = self;
        match work {
            Work::Groups => shared::groups(topology, groups, cache).into(),
            Work::Nodes => shared::nodes(topology, cache).into(),
            Work::NoReroute => self.no_reroute(),
            Work::Network(name) => self.network(name).into(),
            Work::Egress(_) if self.adopt && !self.adoption().is_empty() => Step::default(),
            Work::Egress(name) => self.egress(name),
            Work::Service(name) => self.service(name),
            Work::Stray(owner) => diff::owned(cache, owner, Wanted::default()).into(),
            Work::Sweep => shared::sweep(topology, groups, cache).into(),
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
        let in_use = cache.address_sets.owners().any(|owner| owner.kind == EGRESS_KIND);
        if settings.egress.is_none() && in_use {
            return Step::default();
        }
        let mut step = Step::from(diff::owned(
            cache,
            &shared_egress_owner(),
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

    fn network(self, name: &Text) -> Changes {
        match self.networks.get(name) {
            None if !self.state.knows_all_networks() => Changes::default(),
            rows => rows.unwrap_or(&NOWHERE).shared(name, self.cache),
        }
    }

    fn egress(self, name: &Name) -> Step {
        let Self { state, cache, topology, .. } = self;
        let mut notes = Vec::new();
        let wanted = match self.egress.resolve(name, state) {
            egress::Resolved::Absent => Wanted::default(),
            egress::Resolved::Frozen(egress::Frozen::Invalid(why)) => {
                let notes = vec![format!("its rows are left as they are: {why}")];
                return Step { notes, ..Step::default() };
            }
            egress::Resolved::Frozen(_) => return Step::default(),
            egress::Resolved::Served(_)
                if !self.adopt
                    && topology.rerouted_by_ovnkube.contains(name.to_string().as_str()) =>
            {
                notes.push(
                    "ovnkube reroutes it, so the agent does not; \
                     run ovnkube without --enable-egress-service, then the agent with --adopt"
                        .into(),
                );
                Wanted::default()
            }
            egress::Resolved::Served(model) => match egress::reroutes(model, state, topology) {
                Some(reroutes) => policies::of(name, model, reroutes, topology, cache),
                None => return Step::default(),
            },
        };
        Step { changes: diff::owned(cache, &egress_owner(name), wanted), notes }
    }

    fn service(self, name: &Name) -> Step {
        let (wanted, notes) = self.service_rows(name);
        let changes = wanted.map(|wanted| diff::owned(self.cache, &service_owner(name), wanted));
        let released =
            || Some(frozen::release(name, &StillAsked::of(name, self.state)?, self.cache));
        Step { changes: changes.or_else(released).unwrap_or_default(), notes }
    }

    /// The rows that a Service should have, unless it is frozen, and its warnings.
    pub fn service_rows(self, name: &'a Name) -> (Option<Wanted>, Vec<String>) {
        let Self { topology, groups, settings, .. } = self.on_network_of(name);
        let resolved = self.resolve(name);
        let mut notes: Vec<_> = resolved.warnings().iter().map(ToString::to_string).collect();
        let mut wanted = match &resolved {
            Resolved::Absent(_) => {
                let restricted = services::restricted_for_other_proxy(name, self.state, settings);
                Some(Wanted { acls: acls::of(name, restricted, groups), ..Wanted::default() })
            }
            Resolved::Frozen(why) => {
                notes.extend(
                    why.is_limit().then(|| format!("its rows are left as they are, because {why}")),
                );
                None
            }
            Resolved::Served(model) if model.network.is_some() && topology.all.is_empty() => {
                notes.extend(topology.is_switch_shared.then(|| topology.why_empty().into()));
                Some(Wanted::default())
            }
            Resolved::Served(model) => {
                let routes = routes::of(model, topology);
                notes.extend(routes::warnings(&routes, topology).map(|it| it.to_string()));
                let rows =
                    load_balancers::of(model, &routes, topology, groups, settings.selection_method);
                Some(Wanted { acls: acls::of(name, model.restricted(), groups), ..rows })
            }
        };
        if let Some(wanted) = &mut wanted
            && !self.unpublished.contains(name)
        {
            wanted.acls.extend(acls::for_freed_ports(name, &self.freed_ports(name), groups));
        }
        (wanted, notes)
    }
}
