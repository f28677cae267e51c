//! All that rows are made from, and what can be asked of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use itertools::chain;

use super::acls;
use super::demand::Demand;
use super::groups::Groups;
use super::networks::NetworkRows;
use super::trap_sets::{Stage, TrapSets};
use crate::cluster::{Completeness, State};
use crate::egress::{EgressServices, policies};
use crate::nbdb::Cache;
use crate::services::hand_over::is_ovnkubes;
use crate::services::on_demand::Trap;
use crate::services::{self, Inputs, Resolved};
use crate::settings::{Served, Settings};
use crate::topology::stored::service_owner;
use crate::topology::{ForeignVips, Topology};
use crate::util::net::Destination;
use crate::util::{Name, Text};

/// Stands in for a network that is unknown. It has no datapaths and no groups.
pub(super) static UNKNOWN_NETWORK: LazyLock<NetworkRows> = LazyLock::new(NetworkRows::default);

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
    pub demand: Demand,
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
            demand: Demand::default(),
            topology,
        }
    }

    pub fn view<'a>(
        &'a self,
        state: &'a State,
        cache: &'a Cache,
        settings: &'a Settings,
    ) -> View<'a> {
        let Self { topology, groups, networks, egress, foreign, taken_back, unpublished, demand } =
            self;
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
            demand,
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
    pub demand: &'a Demand,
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

    /// Whether a Service is ovnkube's again and still has rows or traps of the agent's. Those are the
    /// only record of that, so it outlasts a restart.
    pub fn is_returning(self, name: &Name) -> bool {
        is_ovnkubes(name, self.state, self.settings) && (self.has_rows(name) || self.is_cold(name))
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
        self.on_network(rows)
    }

    pub fn on_network(self, rows: &'a NetworkRows) -> Self {
        Self { topology: &rows.topology, groups: &rows.groups, ..self }
    }

    /// Whether the rows that egress services need before their own are in place.
    pub fn may_reroute(self) -> bool {
        self.settings.egress.is_none()
            || self.topology.cluster_router.is_none()
            || policies::are_shared_in_place(self.cache)
    }

    /// Whether NB lists this Service as cold.
    pub fn is_cold(self, name: &Name) -> bool {
        let Some(service) = self.state.services.get(name) else { return false };
        let sets = self.on_network_of(name).trap_sets();
        service.cluster_ips.iter().any(|&address| sets.lists(Trap::Address(address), Stage::Cold))
    }

    /// This view, which must be the default network's, and then that of each user-defined network.
    pub fn on_each_network(self) -> impl Iterator<Item = Self> {
        chain([self], self.networks.values().map(move |rows| self.on_network(rows)))
    }

    pub fn trap_sets(self) -> TrapSets<'a> {
        TrapSets::new(self.topology, self.cache)
    }
}
