//! Everything known of the cluster, with the indexes that the deciders need.

mod update;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::net::IpAddr;

use smallvec::SmallVec;

pub use self::update::{Changed, Update};
use super::store::Store;
use super::{EgressService, Name, Namespace, Node, Object, Pod, Pool, Service, Slice};
use crate::nbdb::Text;
use crate::net::Protocol;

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
        names_in(&self.egress_names, namespace)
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
        let has_some = || self.pods.iter_in(namespace).next().is_some();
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

    fn slice_objects(&self, service: &Name) -> impl Iterator<Item = &Object<Slice>> {
        let slices = self.slices_by_service.get(service).iter();
        slices.filter_map(|slice| self.slices.object(&Name::new(&service.namespace, slice)))
    }

    fn resolve<'a>(&'a self, names: &'a [Name]) -> impl Iterator<Item = (&'a Name, &'a Service)> {
        names.iter().filter_map(|name| Some((name, self.services.get(name)?)))
    }
}

fn names_in<'a>(names: &'a BTreeSet<Name>, namespace: &str) -> impl Iterator<Item = &'a Name> {
    names.range(Name::new(namespace, "")..).take_while(move |name| name.namespace == namespace)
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
