//! Gives the changes that each reconcile key needs now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use itertools::chain;

use super::groups::Groups;
use super::keys::ReconcileKey;
use super::networks::NetworkRows;
use super::{acls, frozen, load_balancers, placements, shared};
use crate::cluster::{Completeness, State};
use crate::egress::{self, EgressServices, adoption, policies};
use crate::nbdb::diff::{self, Desired};
use crate::nbdb::{Cache, Changes};
use crate::services::hand_over::is_ovnkubes;
use crate::services::{self, Inputs, Resolved, StillAsked};
use crate::settings::{Served, Settings};
use crate::topology::stored::{EGRESS_KIND, egress_owner, service_owner, shared_egress_owner};
use crate::topology::{ForeignVips, Topology};
use crate::util::net::Destination;
use crate::util::{Name, Text};

/// Stands in for a network that is unknown. It has no datapaths and no groups.
static UNKNOWN_NETWORK: LazyLock<NetworkRows> = LazyLock::new(NetworkRows::default);

/// The result of reconciling one key.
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

/// What is worked out from the state and the cache once, for all reconcile keys.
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
    pub fn new(state: &State, cache: &Cache, settings: &Settings) -> Self {
        let topology = Topology::discover(state, cache, settings);
        Self {
            groups: Groups::choose(&topology, cache, settings.services),
            networks: NetworkRows::discover_all(state, cache, &topology),
            egress: EgressServices::new(state, settings),
            foreign: ForeignVips::discover(cache, state),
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
    /// The topology and the groups are the default network's, unless [`Self::on_network_of`] has replaced them.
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

    /// This view with the topology and the groups of a Service's own network.
    pub fn on_network_of(self, name: &Name) -> Self {
        let Some(network) = self.state.networks.primary_network(name) else { return self };
        let rows = network
            .ok()
            .and_then(|network| self.networks.get(&network.name))
            .unwrap_or(&UNKNOWN_NETWORK);
        Self { topology: &rows.topology, groups: &rows.groups, ..self }
    }

    /// Whether the rows that egress services need before their own are in place.
    pub fn may_reroute(self) -> bool {
        self.settings.egress.is_none()
            || self.topology.cluster_router.is_none()
            || policies::are_shared_in_place(self.cache)
    }

    /// The keys for the Services in the state and for the shared rows.
    pub fn given_keys(self) -> impl Iterator<Item = ReconcileKey> {
        let serves_egress = self.settings.egress.is_some();
        let egress = if serves_egress { Some(self.state.egress_names()) } else { None };
        let egress = egress.into_iter().flatten().cloned().map(ReconcileKey::Egress);
        // A Service that no longer asks for egress may still have rows for it.
        let with_egress_rows = self.cache.address_sets.owners().map(ReconcileKey::from_owner);
        let former_egress = with_egress_rows.filter(move |key| {
            serves_egress
                && key.service().is_some_and(|name| self.state.services.object(name).is_some())
        });
        let services = self.state.services.names().cloned().map(ReconcileKey::Service);
        let networks = self.networks.keys().cloned().map(ReconcileKey::Network);
        chain!(ReconcileKey::SHARED, networks, egress, former_egress, services)
    }

    /// The [`Self::given_keys`], and the keys of whatever else has rows.
    pub fn all_keys(self) -> BTreeSet<ReconcileKey> {
        self.given_keys()
            .chain(self.cache.owners().into_iter().map(ReconcileKey::from_owner))
            .collect()
    }

    pub fn step(self, key: &ReconcileKey) -> Step {
        let Self { cache, topology, groups, .. } = self;
        match key {
            ReconcileKey::Groups => shared::groups(topology, groups, cache).into(),
            ReconcileKey::Nodes => shared::nodes(topology, cache).into(),
            ReconcileKey::NoReroute => self.no_reroute(),
            ReconcileKey::Network(name) => self.network(name).into(),
            ReconcileKey::Egress(_) if self.adopt && !self.adoption().is_empty() => Step::default(),
            ReconcileKey::Egress(name) => self.egress(name),
            ReconcileKey::Service(name) => self.service(name),
            ReconcileKey::Stray(owner) => diff::owned(cache, owner, Desired::default()).into(),
            ReconcileKey::Sweep => shared::sweep(topology, groups, cache).into(),
        }
    }

    /// The removal of ovnkube's policies, if they are being adopted.
    pub fn adoption(self) -> Changes {
        if !self.adopt {
            return Changes::default();
        }
        adoption::removal(self.state, self.cache, self.topology, self.settings)
    }

    /// An adoption brings every egress service's rows along, so that all is one transaction.
    fn no_reroute(self) -> Step {
        let Self { state, cache, topology, settings, .. } = self;
        let in_use = cache.address_sets.owners().any(|owner| owner.kind == EGRESS_KIND);
        if settings.egress.is_none() && in_use {
            return Step::default();
        }
        let desired = policies::shared(state, cache, topology, settings);
        let mut step = Step::from(diff::owned(cache, &shared_egress_owner(), desired));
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
            for name in state.egress_names() {
                step.changes.append(self.egress(name).changes);
            }
        }
        step
    }

    fn network(self, name: &Text) -> Changes {
        match self.networks.get(name) {
            Some(rows) => rows.shared(name, self.cache),
            None if self.state.knows_all_networks() => UNKNOWN_NETWORK.shared(name, self.cache),
            None => Changes::default(),
        }
    }

    fn egress(self, name: &Name) -> Step {
        let Self { state, cache, topology, .. } = self;
        let mut notes = Vec::new();
        let desired = match self.egress.resolve(name, state) {
            egress::Resolved::Absent => Desired::default(),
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
                Desired::default()
            }
            egress::Resolved::Served(model) => match egress::reroutes(model, state, topology) {
                Some(reroutes) => policies::for_service(name, model, reroutes, topology, cache),
                None => return Step::default(),
            },
        };
        Step { changes: diff::owned(cache, &egress_owner(name), desired), notes }
    }

    fn service(self, name: &Name) -> Step {
        let (desired, notes) = self.service_rows(name);
        let changes = match desired {
            Some(desired) => diff::owned(self.cache, &service_owner(name), desired),
            // The Service is frozen, so it loses only what it is known to have given up.
            None => match StillAsked::new(name, self.state) {
                Some(asked) => frozen::release(name, &asked, self.cache),
                None => Changes::default(),
            },
        };
        Step { changes, notes }
    }

    /// The rows that a Service should have, unless it is frozen, and its warnings.
    pub fn service_rows(self, name: &'a Name) -> (Option<Desired>, Vec<String>) {
        let Self { topology, groups, settings, .. } = self.on_network_of(name);
        let resolved = self.resolve(name);
        let mut notes: Vec<_> = resolved.warnings().iter().map(ToString::to_string).collect();
        let mut desired = match &resolved {
            Resolved::Absent(_) => {
                let restricted = services::restricted_for_other_proxy(name, self.state, settings);
                Some(Desired {
                    acls: acls::for_source_ranges(name, restricted, groups),
                    ..Desired::default()
                })
            }
            Resolved::Frozen(why) => {
                if why.is_limit() {
                    notes.push(format!("its rows are left as they are, because {why}"));
                }
                None
            }
            Resolved::Served(model) if model.network.is_some() && topology.all.is_empty() => {
                if topology.is_switch_shared {
                    notes.push(topology.why_empty().into());
                }
                Some(Desired::default())
            }
            Resolved::Served(model) => {
                let placements = placements::place(model, topology);
                for warning in placements::warnings(&placements, topology) {
                    notes.push(warning.to_string());
                }
                let rows = load_balancers::render(
                    model,
                    &placements,
                    topology,
                    groups,
                    settings.selection_method,
                );
                Some(Desired {
                    acls: acls::for_source_ranges(name, model.restricted(), groups),
                    ..rows
                })
            }
        };
        if let Some(desired) = &mut desired
            && !self.unpublished.contains(name)
        {
            desired.acls.extend(acls::for_freed_ports(name, &self.freed_ports(name), groups));
        }
        (desired, notes)
    }
}
