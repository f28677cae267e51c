//! Gives the changes that each reconcile key needs now.

use std::collections::BTreeSet;

use itertools::chain;

use super::keys::ReconcileKey;
use super::view::{UNKNOWN_NETWORK, View};
use super::warmth::Warmth;
use super::{acls, frozen, load_balancers, placements, range_acls, shared, trap_acls, wake_acls};
use crate::egress::{self, adoption, policies};
use crate::nbdb::Changes;
use crate::nbdb::diff::{self, Desired};
use crate::services::{self, Inputs, Resolved, StillAsked};
use crate::topology::stored::{EGRESS_KIND, egress_owner, service_owner, shared_egress_owner};
use crate::util::{Name, Text};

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

/// What a Service should have in NB.
pub struct ServiceRows {
    /// The rows, unless the Service is frozen.
    pub desired: Option<Desired>,
    /// `None` leaves the Service's traps as they are.
    warmth: Option<Warmth>,
    notes: Vec<String>,
}

impl<'a> View<'a> {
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
            .chain(self.on_each_network().flat_map(Self::orphaned_traps).map(ReconcileKey::Trap))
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
            ReconcileKey::Traps => trap_acls::shared(self).into(),
            ReconcileKey::Trap(trap) => self.orphan_removal(*trap).into(),
            ReconcileKey::Stray(owner) => diff::owned(cache, owner, Desired::default()).into(),
            ReconcileKey::Sweep => shared::sweep(topology, groups, cache).into(),
        }
    }

    /// The removal of ovnkube's policies, if they are being adopted.
    pub fn adoption(self) -> Changes {
        if !self.adopt || self.settings.is_egress_beside_ovnkube() {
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
        let Self { state, cache, topology, settings, .. } = self;
        let mut notes = Vec::new();
        let desired = match self.egress.resolve(name, state) {
            egress::Resolved::Absent => Desired::default(),
            egress::Resolved::Frozen(why) => {
                if let egress::Frozen::Invalid(why) = why {
                    notes.push(format!("it is frozen, because of {why}"));
                }
                return Step {
                    changes: policies::release_departed_pods(name, state, cache),
                    notes,
                };
            }
            egress::Resolved::Served(_)
                if !self.adopt
                    && !settings.is_egress_beside_ovnkube()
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
                Some(reroutes) => {
                    policies::for_service(name, model, reroutes, topology, cache, settings)
                }
                None => return Step::default(),
            },
        };
        Step { changes: diff::owned(cache, &egress_owner(name), desired), notes }
    }

    fn service(self, name: &Name) -> Step {
        let ServiceRows { desired, warmth, notes } = self.service_rows(name);
        let mut changes = match desired {
            Some(desired) => diff::owned(self.cache, &service_owner(name), desired),
            // The Service is frozen, so it loses only what it is known to have given up.
            None => self.release_while_frozen(name),
        };
        // Rows and traps change in one transaction, so a packet always meets one of them.
        if let Some(warmth) = warmth {
            changes.append(self.trap_changes(name, &warmth));
        }
        Step { changes, notes }
    }

    fn release_while_frozen(self, name: &Name) -> Changes {
        let Self { topology, groups, cache, state, settings, foreign, .. } =
            self.on_network_of(name);
        let mut changes = Changes::default();
        if state.networks.known(name).is_some() {
            changes = frozen::disconnect(name, groups, cache);
        }
        if let Some(asked) = StillAsked::new(name, Inputs { state, settings, foreign }) {
            changes.append(frozen::release(name, &asked, topology, groups, cache));
        }
        changes
    }

    pub fn service_rows(self, name: &'a Name) -> ServiceRows {
        let network = self.on_network_of(name);
        let Self { topology, groups, settings, .. } = network;
        let resolved = self.resolve(name);
        let mut warmth = Some(Warmth::NotOnDemand);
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
                    notes.push(format!("it is frozen, because {why}"));
                }
                warmth = self.warmth_while_frozen(name, why);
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
                warmth = Some(network.warmth(model));
                let mut rows = if warmth.as_ref().is_some_and(Warmth::is_cold) {
                    Desired::default()
                } else {
                    let method = settings.selection_method;
                    load_balancers::render(model, &placements, topology, groups, method)
                };
                rows.acls = acls::for_source_ranges(name, model.restricted(), groups);
                rows.acls.extend(range_acls::render(model, groups));
                wake_acls::add(model, network, &mut rows);
                Some(rows)
            }
        };
        if let Some(desired) = &mut desired
            && !self.unpublished.contains(name)
        {
            desired.acls.extend(acls::for_freed_ports(name, &self.freed_ports(name), groups));
        }
        ServiceRows { desired, warmth, notes }
    }
}
