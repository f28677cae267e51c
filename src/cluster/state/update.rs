//! Applies news to the state, and says what really changed.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;

use super::{State, names_in};
use crate::cluster::object::Kind;
use crate::cluster::store::Event;
use crate::cluster::{EgressService, Name, Namespace, Node, Object, Pod, Pool, Service, Slice};
use crate::nbdb::Text;

macro_rules! updates {
    ($($kind:ident),*) => {
        /// News of one kind of object.
        #[derive(Debug)]
        pub enum Update {$($kind(Event<$kind>),)*}

        $(impl From<Event<$kind>> for Update {
            fn from(event: Event<$kind>) -> Self {
                Self::$kind(event)
            }
        })*
    };
}
updates!(Service, Slice, Node, EgressService, Pod, Pool, Namespace);

/// What some updates really changed.
#[derive(Debug, Default)]
pub struct Changed {
    /// Services that changed, and those that may compete with them for an address.
    pub services: HashSet<Name>,
    /// Services whose endpoints changed, each with when the cause of that happened.
    pub endpoints: HashMap<Name, Option<Timestamp>>,
    pub nodes: bool,
    /// Whether a node's addresses or pod subnets changed.
    pub node_addresses: bool,
    /// The namespaces in which an egress service, or a Pod that one may steer, changed.
    pub egress: HashSet<Text>,
    /// Whether a pool changed, or a Service that may use one.
    pub pools: bool,
    /// Objects that have become malformed, each with the cause.
    pub complaints: Vec<String>,
}

impl Changed {
    /// Whether elections or allocations may come out differently.
    pub fn bears_on_hosts(&self, state: &State) -> bool {
        let is_announced = |name| state.services.get(name).is_some_and(Service::is_assigned);
        self.nodes
            || self.pools
            || !self.egress.is_empty()
            || self.endpoints.keys().any(is_announced)
    }

    fn note<K: Kind>(&mut self, object: &Object<K>, is_new: bool) {
        if let (Err(why), true) = (&object.value, is_new) {
            self.complaints.push(format!("{} {} is skipped: {why}", K::KIND, object.name));
        }
    }
}

impl State {
    pub(in crate::cluster) fn forget_pods_of(&mut self, namespace: &str) {
        self.apply_pods(
            Event::Listed { namespace: Some(namespace.into()), objects: Vec::new() },
            &mut Changed::default(),
        );
        self.pod_namespaces.remove(namespace);
    }

    pub fn apply(&mut self, update: Update, changed: &mut Changed) {
        match update {
            Update::Service(event) => self.apply_services(event, changed),
            Update::Slice(event) => self.apply_slices(event, changed),
            Update::Node(event) => self.apply_nodes(event, changed),
            Update::Pod(event) => self.apply_pods(event, changed),
            Update::EgressService(event) => {
                let mut names = Vec::new();
                self.egress_services.apply(event, |object, is_new| {
                    changed.note(object, is_new);
                    names.push(object.name.clone());
                });
                self.index_egress(names, changed);
            }
            Update::Pool(event) => {
                changed.pools |= !std::mem::replace(&mut self.pools_listed, true);
                self.pools.apply(event, |object, is_new| {
                    changed.note(object, is_new);
                    changed.pools = true;
                });
            }
            Update::Namespace(event) => self.namespaces.apply(event, |object, _| {
                let services = self.services.iter_in(&object.name.name);
                changed.services.extend(services.map(|(name, _)| name.clone()));
                changed.egress.insert(object.name.name.clone());
            }),
        }
    }

    fn apply_slices(&mut self, event: Event<Slice>, changed: &mut Changed) {
        self.slices.apply(event, |slice, is_new| {
            changed.note(slice, is_new);
            let Some(service) = &slice.service else { return };
            let name = Name::new(&slice.name.namespace, service);
            self.slices_by_service.set(name.clone(), &slice.name.name, is_new);
            if bears_on_egress(&name, || self.services.get(&name), &self.egress_names) {
                changed.egress.insert(name.namespace.clone());
            }
            changed.endpoints.insert(name, slice.triggered.filter(|_| is_new));
        });
    }

    fn apply_pods(&mut self, event: Event<Pod>, changed: &mut Changed) {
        if let Event::Listed { namespace: Some(namespace), .. } = &event {
            self.pod_namespaces.insert(namespace.into());
            changed.egress.insert(namespace.into());
        }
        self.pods.apply(event, |object, is_new| {
            changed.note(object, is_new);
            changed.egress.insert(object.name.namespace.clone());
            for &address in object.value.iter().flat_map(|pod| &pod.addresses) {
                self.pods_by_address.set(address, &object.name, is_new);
            }
        });
    }

    fn index_egress(&mut self, names: Vec<Name>, changed: &mut Changed) {
        for name in names {
            let is_marked =
                self.services.get(&name).is_some_and(|service| service.egress.is_some());
            match is_marked || self.egress_services.object(&name).is_some() {
                true => self.egress_names.insert(name.clone()),
                false => self.egress_names.remove(&name),
            };
            changed.egress.insert(name.namespace);
        }
    }

    fn apply_nodes(&mut self, event: Event<Node>, changed: &mut Changed) {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        self.nodes.apply(event, |object, is_new| {
            changed.note(object, is_new);
            changed.nodes = true;
            let Ok(node) = &object.value else { return };
            for &address in &node.addresses {
                self.nodes_by_address.set(address, &object.name.name, is_new);
            }
            let side = if is_new { &mut after } else { &mut before };
            side.push((node.addresses.clone(), node.pod_subnets.clone()));
        });
        changed.node_addresses |= before != after;
    }

    fn apply_services(&mut self, event: Event<Service>, changed: &mut Changed) {
        let (mut addresses, mut node_ports, mut egress) =
            (HashSet::new(), HashSet::new(), Vec::new());
        let malformed_before = self.malformed_services;
        self.services.apply(event, |object, is_new| {
            changed.note(object, is_new);
            changed.services.insert(object.name.clone());
            let Ok(service) = &object.value else {
                self.malformed_services += if is_new { 1 } else { -1 };
                return;
            };
            if service.egress.is_some()
                || bears_on_egress(&object.name, || Some(service), &self.egress_names)
            {
                egress.push(object.name.clone());
            }
            if service.pool.is_some() {
                changed.pools = true;
                match is_new {
                    true => self.pool_users.insert(object.name.clone()),
                    false => self.pool_users.remove(&object.name),
                };
            }
            for address in service.addresses() {
                self.services_by_address.set(address, &object.name, is_new);
                addresses.insert(address);
            }
            for port in service.node_ports() {
                self.services_by_node_port.set(port, &object.name, is_new);
                node_ports.insert(port);
            }
        });
        self.index_egress(egress, changed);
        // A malformed Service's addresses are unknown, so anyone may have been its rival.
        if self.malformed_services < malformed_before {
            changed.services.extend(self.exposed().map(|(name, _)| name.clone()));
        }
        if !node_ports.is_empty() {
            addresses.extend(self.nodes_by_address.0.keys());
        }
        let by_address = addresses.iter().flat_map(|address| self.services_by_address.get(address));
        let by_port = node_ports.iter().flat_map(|port| self.services_by_node_port.get(port));
        changed.services.extend(by_address.chain(by_port).cloned());
    }
}

/// Whether a Service is an egress service, or may share pods with one that exempts its replies.
/// `service` is looked up only in a namespace that has an egress service.
fn bears_on_egress<'a>(
    name: &Name,
    service: impl FnOnce() -> Option<&'a Service>,
    egress_names: &BTreeSet<Name>,
) -> bool {
    names_in(egress_names, &name.namespace).next().is_some()
        && (egress_names.contains(name) || service().is_some_and(Service::shows_outside_clients))
}
