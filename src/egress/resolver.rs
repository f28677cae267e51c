//! Keeps every egress service's model up to date, resolving only those that a change concerns.

use std::collections::{BTreeMap, BTreeSet};

use super::model::{Frozen, Model};
use super::pod_index::{Listing, PodIndex};
use super::request::Request;
use crate::base::Name;
use crate::base::settings::{EgressSettings, Settings};
use crate::k8s::{Changed, Service, State};
use crate::services;

pub enum Resolved<'a> {
    /// It has nothing in any output.
    Absent,
    /// It keeps what it has in every output.
    Frozen(Frozen),
    Served(&'a Model),
}

type Entry = (Request, Result<Model, Frozen>);

#[derive(Debug, Default, PartialEq)]
pub struct EgressServices {
    entries: BTreeMap<Name, Entry>,
    index: PodIndex,
}

impl EgressServices {
    pub fn of(state: &State, settings: &Settings) -> Self {
        let mut all = Self::default();
        if let Some(settings) = &settings.egress {
            let dirty = all.index_services(state.services.names(), state, settings);
            all.resolve_all(dirty, state, settings);
        }
        all
    }

    /// Returns the egress services that are not as they were.
    pub fn update(&mut self, changed: &Changed, state: &State, settings: &Settings) -> Vec<Name> {
        let Some(settings) = &settings.egress else { return Vec::new() };
        let mut dirty = self.index_services(changed.dirty_services(), state, settings);
        let owners = changed.pods.iter().filter_map(|(space, pod)| self.index.owner(space, *pod));
        let waiting = changed.pod_lists.iter().flat_map(|space| state.egress_names_in(space));
        dirty.extend(owners.chain(waiting).cloned());
        self.resolve_all(dirty, state, settings)
    }

    pub fn resolve(&self, name: &Name, state: &State) -> Resolved<'_> {
        match (self.entries.get(name), state.services.object(name).map(|object| &object.value)) {
            (Some((_, Ok(model))), _) => Resolved::Served(model),
            (Some((_, Err(why))), _) => Resolved::Frozen(why.clone()),
            // Whether a malformed Service asks for one cannot be told.
            (None, Some(Err(why))) => {
                Resolved::Frozen(Frozen::Service(services::Frozen::Malformed(*why.clone())))
            }
            (None, _) => Resolved::Absent,
        }
    }

    pub fn request(&self, name: &Name) -> Option<&Request> {
        self.entries.get(name).map(|(request, _)| request)
    }

    pub fn requests(&self) -> impl Iterator<Item = (&Name, &Request)> {
        self.entries.iter().map(|(name, (request, _))| (name, request))
    }

    /// Those that are not frozen.
    pub fn models(&self) -> impl Iterator<Item = (&Name, &Model)> {
        self.entries.iter().filter_map(|(name, (_, model))| Some((name, model.as_ref().ok()?)))
    }

    /// Returns the egress services that these Services concern.
    fn index_services<'a>(
        &mut self,
        names: impl Iterator<Item = &'a Name>,
        state: &State,
        settings: &EgressSettings,
    ) -> BTreeSet<Name> {
        let mut dirty = BTreeSet::new();
        for name in names {
            let request = Request::of(name, state, settings);
            if request.is_some() || self.entries.contains_key(name) {
                dirty.insert(name.clone());
            }
            if self.index.has(name) && services::frozen_reason(name, state).is_some() {
                continue;
            }
            let egress_since = request.filter(|it| it.spec.is_some()).map(|it| it.created);
            let shows_clients = state.services.get(name).is_some_and(Service::keeps_client_address);
            let listing = (egress_since.is_some() || shows_clients).then(|| {
                let endpoints = state.slices_of(name).flat_map(|slice| &slice.endpoints);
                let addresses = endpoints.map(|endpoint| endpoint.address).collect();
                Listing { addresses, egress_since, shows_clients }
            });
            dirty.extend(self.index.set(name, listing));
        }
        dirty
    }

    fn resolve_all(
        &mut self,
        names: BTreeSet<Name>,
        state: &State,
        settings: &EgressSettings,
    ) -> Vec<Name> {
        let differs = |name: &Name| {
            let old = self.entries.remove(name);
            if let Some(request) = Request::of(name, state, settings) {
                let model = Model::of(name, &request, &self.index, state, settings);
                self.entries.insert(name.clone(), (request, model));
            }
            old.as_ref() != self.entries.get(name)
        };
        names.into_iter().filter(differs).collect()
    }
}
