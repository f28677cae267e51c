//! Everything known of the cluster, with the indexes that the deciders need.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use smallvec::SmallVec;

use super::object::Kind;
use super::store::{Event, Store};
use super::{EgressService, Name, Namespace, Node, Object, Pod, Pool, Service, Slice};
use crate::nbdb::Text;
use crate::net::Protocol;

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

#[derive(Debug, Default)]
pub struct State {
    pub services: Store<Service>,
    pub nodes: Store<Node>,
    pub egress_services: Store<EgressService>,
    pub pools: Store<Pool>,
    slices: Store<Slice>,
    pods: Store<Pod>,
    namespaces: Store<Namespace>,
    /// The Services that have egress annotations or an `EgressService`.
    egress_names: BTreeSet<Name>,
    pool_users: BTreeSet<Name>,
    pods_by_address: Index<IpAddr, Name>,
    /// The namespaces whose Pods have been listed.
    pod_namespaces: HashSet<Text>,
    pools_listed: bool,
    malformed_services: isize,
    /// Whether the state came from files, and so will not grow.
    pub(super) is_final: bool,
    /// Whether the cluster may have objects that the files do not give.
    pub is_excerpt: bool,
    slices_by_service: Index<Name, Text>,
    services_by_address: Index<IpAddr, Name>,
    services_by_node_port: Index<(Protocol, u16), Name>,
    nodes_by_address: Index<IpAddr, Text>,
    /// Services whose slices may have been in an unreadable part of the input.
    pub(super) doubtful: BTreeSet<Name>,
}

impl State {
    pub fn slices_of(&self, service: &Name) -> impl Iterator<Item = &Slice> {
        self.slice_objects(service).filter_map(|object| object.value.as_ref().ok())
    }

    /// Why too little is known of a Service to touch its rows, if so.
    pub fn doubt(&self, service: &Name) -> Option<String> {
        if let Some(Err(why)) = self.services.object(service).map(|object| &object.value) {
            return Some(format!("it is malformed: {why}"));
        }
        self.services.object(service)?;
        let malformed = |slice: &Object<Slice>| {
            Some(format!(
                "its EndpointSlice {} is malformed: {}",
                slice.name,
                slice.value.as_ref().err()?
            ))
        };
        let unreadable =
            || self.doubtful.contains(service).then(|| "an unreadable document names it".into());
        self.slice_objects(service).find_map(malformed).or_else(unreadable)
    }

    /// The Services that mention an address.
    pub fn services_at(&self, address: IpAddr) -> impl Iterator<Item = (&Name, &Service)> {
        self.resolve(self.services_by_address.get(&address))
    }

    pub fn services_on_node_port(
        &self,
        protocol: Protocol,
        port: u16,
    ) -> impl Iterator<Item = (&Name, &Service)> {
        self.resolve(self.services_by_node_port.get(&(protocol, port)))
    }

    /// The node that has this address.
    pub fn node_at(&self, address: IpAddr) -> Option<&str> {
        self.nodes_by_address.get(&address).iter().map(Text::as_str).min()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(&Name::global(name))
    }

    /// Whether some Services may have rows although their addresses are not known.
    pub fn may_omit_services(&self) -> bool {
        self.is_excerpt || self.malformed_services > 0
    }

    pub fn exposed(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.services.iter().filter(|(_, service)| service.is_exposed())
    }

    pub fn egress_names(&self) -> impl Iterator<Item = &Name> {
        self.egress_names.iter()
    }

    pub fn egress_names_in(&self, namespace: &str) -> impl Iterator<Item = &Name> {
        self.egress_names
            .range(Name::new(namespace, "")..)
            .take_while(move |name| name.namespace == namespace)
    }

    /// The Services that have [`Service::pool`].
    pub fn pool_users(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.pool_users.iter().filter_map(|name| Some((name, self.services.get(name)?)))
    }

    /// The Pod of this namespace that holds an address.
    pub fn pod_at(&self, namespace: &str, address: IpAddr) -> Option<&Pod> {
        self.pods.get(
            self.pods_by_address
                .get(&address)
                .iter()
                .filter(|name| name.namespace == namespace)
                .min()?,
        )
    }

    pub fn knows_pods_of(&self, namespace: &str) -> bool {
        let has_some = || self.pods.names().any(|pod| pod.namespace == namespace);
        self.pod_namespaces.contains(namespace)
            || (self.is_final && (!self.is_excerpt || has_some()))
    }

    pub fn knows_pools(&self) -> bool {
        self.is_final || self.pools_listed
    }

    /// Whether the object's namespace is on a user-defined network, with switches of its own.
    pub fn has_own_network(&self, name: &Name) -> bool {
        self.namespaces
            .get(&Name::global(&name.namespace))
            .is_some_and(|namespace| namespace.has_own_network)
    }

    pub(super) fn forget_pods_of(&mut self, namespace: &str) {
        self.apply_pods(
            Event::Listed { namespace: Some(namespace.into()), objects: Vec::new() },
            &mut Changed::default(),
        );
        self.pod_namespaces.remove(namespace);
    }

    pub fn apply(&mut self, update: Update, changed: &mut Changed) {
        match update {
            Update::Service(event) => self.apply_services(event, changed),
            Update::Slice(event) => self.slices.apply(event, |slice, is_new| {
                changed.note(slice, is_new);
                if let Some(service) = &slice.service {
                    let service = Name::new(&slice.name.namespace, service);
                    self.slices_by_service.set(service.clone(), &slice.name.name, is_new);
                    if self.egress_names.contains(&service) {
                        changed.egress.insert(service.namespace.clone());
                    }
                    changed.endpoints.insert(service, slice.triggered.filter(|_| is_new));
                }
            }),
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
                changed.services.extend(
                    self.services
                        .names()
                        .filter(|name| name.namespace == object.name.name)
                        .cloned(),
                );
                changed.egress.insert(object.name.name.clone());
            }),
        }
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
        self.services.apply(event, |object, is_new| {
            changed.note(object, is_new);
            changed.services.insert(object.name.clone());
            let Ok(service) = &object.value else {
                self.malformed_services += if is_new { 1 } else { -1 };
                return;
            };
            if service.egress.is_some() || self.egress_names.contains(&object.name) {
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
        if !node_ports.is_empty() {
            addresses.extend(self.nodes_by_address.0.keys());
        }
        let by_address = addresses.iter().flat_map(|address| self.services_by_address.get(address));
        let by_port = node_ports.iter().flat_map(|port| self.services_by_node_port.get(port));
        changed.services.extend(by_address.chain(by_port).cloned());
    }

    fn slice_objects(&self, service: &Name) -> impl Iterator<Item = &Object<Slice>> {
        let slices = self.slices_by_service.get(service).iter();
        slices.filter_map(|slice| self.slices.object(&Name::new(&service.namespace, slice)))
    }

    fn resolve<'a>(&'a self, names: &'a [Name]) -> impl Iterator<Item = (&'a Name, &'a Service)> {
        names.iter().filter_map(|name| Some((name, self.services.get(name)?)))
    }
}

impl Changed {
    /// Whether elections or allocations may come out differently.
    pub fn bears_on_hosts(&self, state: &State) -> bool {
        let is_announced = |name| {
            state
                .services
                .get(name)
                .and_then(|service| service.pool.as_ref())
                .is_some_and(|marks| marks.assigned)
        };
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

#[derive(Debug)]
struct Index<K, V>(HashMap<K, SmallVec<[V; 1]>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq + Clone, V: PartialEq + Clone> Index<K, V> {
    fn get(&self, key: &K) -> &[V] {
        self.0.get(key).map_or(&[], |values| values)
    }

    fn set(&mut self, key: K, value: &V, present: bool) {
        let values = self.0.entry(key.clone()).or_default();
        values.retain(|other| other != value);
        if present {
            values.push(value.clone());
        } else if values.is_empty() {
            self.0.remove(&key);
        }
    }
}
