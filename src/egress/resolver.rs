//! Keeps every egress service's model up to date, resolving only those that a change concerns.

use std::collections::{BTreeMap, BTreeSet};

use super::model::{Frozen, Model, frozen_service};
use super::pod_index::{Listing, PodIndex};
use super::request::Request;
use crate::cluster::{Changed, State};
use crate::kube::Labels;
use crate::services;
use crate::settings::{EgressSettings, Settings};
use crate::util::Name;
use crate::util::net::Family;

pub enum Resolved<'a> {
    /// The egress service has nothing in any output.
    Absent,
    /// The egress service keeps what it has, but for the pods that are gone.
    Frozen(Frozen),
    Served(&'a Model),
}

#[derive(Debug, PartialEq)]
struct Entry {
    request: Request,
    model: Result<Model, Frozen>,
}

#[derive(Debug, Default, PartialEq)]
pub struct EgressServices {
    entries: BTreeMap<Name, Entry>,
    index: PodIndex,
}

impl EgressServices {
    pub fn new(state: &State, settings: &Settings) -> Self {
        let mut all = Self::default();
        if let Some(settings) = &settings.egress {
            let dirty = all.index_services(state.services.names(), state, settings);
            all.resolve_all(dirty, state, settings);
        }
        all
    }

    /// Takes in the cluster's changes, and returns the egress services that are not as they were.
    pub fn update(&mut self, changed: &Changed, state: &State, settings: &Settings) -> Vec<Name> {
        let Some(settings) = &settings.egress else { return Vec::new() };
        let mut concerned: BTreeSet<_> = changed.dirty_services().collect();
        for namespace in changed.pod_lists.iter() {
            concerned.extend(state.egress_names_in(namespace));
        }
        for (namespace, address) in &changed.pods {
            if changed.pod_lists.contains(namespace) {
                continue;
            }
            let pod = state.pod_at(namespace, *address);
            let selects = |name: &Name| match (pod, selector_of(name, state)) {
                (Some(pod), Some(selector)) => pod.is_selected_by(selector),
                _ => false,
            };
            for name in state.egress_names_in(namespace) {
                if self.index.lists(name, *address) || selects(name) || self.is_frozen(name) {
                    concerned.insert(name);
                }
            }
        }
        let dirty = self.index_services(concerned.into_iter(), state, settings);
        self.resolve_all(dirty, state, settings)
    }

    pub fn resolve(&self, name: &Name, state: &State) -> Resolved<'_> {
        if let Some(entry) = self.entries.get(name) {
            return match &entry.model {
                Ok(model) => Resolved::Served(model),
                Err(why) => Resolved::Frozen(why.clone()),
            };
        }
        match state.services.object(name).map(|object| &object.value) {
            // Nobody can tell whether a malformed Service asks for egress.
            Some(Err(why)) => {
                Resolved::Frozen(Frozen::Service(services::Frozen::Malformed(*why.clone())))
            }
            Some(Ok(_)) | None => Resolved::Absent,
        }
    }

    pub fn request(&self, name: &Name) -> Option<&Request> {
        self.entries.get(name).map(|entry| &entry.request)
    }

    pub fn requests(&self) -> impl Iterator<Item = (&Name, &Request)> {
        self.entries.iter().map(|(name, entry)| (name, &entry.request))
    }

    /// The models of the egress services that are not frozen.
    pub fn models(&self) -> impl Iterator<Item = (&Name, &Model)> {
        self.entries.iter().filter_map(|(name, entry)| Some((name, entry.model.as_ref().ok()?)))
    }

    fn is_frozen(&self, name: &Name) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.model.is_err())
    }

    /// Indexes these Services again, and returns the egress services that this concerns.
    fn index_services<'a>(
        &mut self,
        names: impl Iterator<Item = &'a Name>,
        state: &State,
        settings: &EgressSettings,
    ) -> BTreeSet<Name> {
        let mut dirty = BTreeSet::new();
        for name in names {
            let request = Request::from_service(name, state, settings);
            if request.is_some() || self.entries.contains_key(name) {
                dirty.insert(name.clone());
            }
            // A frozen egress service keeps its pods, so no younger one may take them.
            let is_invalid = request.as_ref().is_some_and(|request| request.spec.is_none());
            if self.index.has(name) && (is_invalid || frozen_service(name, state).is_some()) {
                continue;
            }
            let listing = listing_of(name, request.as_ref(), state);
            dirty.extend(self.index.set(name, listing));
        }
        dirty
    }

    /// Resolves these egress services again, and returns those that have changed.
    fn resolve_all(
        &mut self,
        names: BTreeSet<Name>,
        state: &State,
        settings: &EgressSettings,
    ) -> Vec<Name> {
        let mut changed = Vec::new();
        for name in names {
            let old = self.entries.remove(&name);
            if let Some(request) = Request::from_service(&name, state, settings) {
                let model = Model::new(&name, &request, &self.index, state, settings);
                self.entries.insert(name.clone(), Entry { request, model });
            }
            // A frozen one has no model that would show its pods going.
            if old.as_ref() != self.entries.get(&name) || self.is_frozen(&name) {
                changed.push(name);
            }
        }
        changed
    }
}

fn selector_of<'a>(name: &Name, state: &'a State) -> Option<&'a Labels> {
    Some(&state.services.get(name)?.pool.as_ref()?.selector)
}

/// A pod is in a slice only some time after it can send, so an egress service's selector counts too.
fn listing_of(name: &Name, request: Option<&Request>, state: &State) -> Option<Listing> {
    let service = state.services.get(name)?;
    let endpoints = state.slices_of(name).flat_map(|slice| &slice.endpoints);
    let endpoints = endpoints.map(|endpoint| endpoint.address);
    let shows_clients = service.is_externally_local() || service.asks_for_direct_return();
    let Some(Request { created, spec: Some(spec), .. }) = request else {
        if !shows_clients {
            return None;
        }
        return Some(Listing {
            addresses: endpoints.collect(),
            shows_clients,
            ..Listing::default()
        });
    };
    let mut addresses: BTreeSet<_> = endpoints.collect();
    let mut pods = Vec::new();
    if spec.fail_closed {
        pods.extend(addresses.iter().filter_map(|&address| state.pod_at(&name.namespace, address)));
    }
    if let Some(selector) = selector_of(name, state) {
        pods.extend(state.pods_selected(&name.namespace, selector));
    }
    let mut in_other_family = BTreeSet::new();
    for &address in pods.into_iter().flat_map(|pod| &pod.addresses) {
        if service.has_family(Family::of(address)) {
            addresses.insert(address);
        } else if spec.fail_closed {
            addresses.insert(address);
            in_other_family.insert(address);
        }
    }
    Some(Listing { addresses, in_other_family, egress_since: Some(*created), shows_clients })
}
