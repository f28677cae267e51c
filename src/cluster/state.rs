//! Everything known of the cluster, with the indexes that the deciders need.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use smallvec::SmallVec;

use super::object::Kind;
use super::store::{Event, Store};
use super::{Name, Node, Object, Service, Slice};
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
updates!(Service, Slice, Node);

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
    /// Objects that have become malformed, each with the cause.
    pub complaints: Vec<String>,
}

#[derive(Debug, Default)]
pub struct State {
    pub services: Store<Service>,
    pub nodes: Store<Node>,
    slices: Store<Slice>,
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

    pub fn apply(&mut self, update: Update, changed: &mut Changed) {
        match update {
            Update::Service(event) => self.apply_services(event, changed),
            Update::Slice(event) => self.slices.apply(event, |slice, is_new| {
                changed.note(slice, is_new);
                if let Some(service) = &slice.service {
                    let service = Name::new(&slice.name.namespace, service);
                    self.slices_by_service.set(service.clone(), &slice.name.name, is_new);
                    changed.endpoints.insert(service, slice.triggered.filter(|_| is_new));
                }
            }),
            Update::Node(event) => self.apply_nodes(event, changed),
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
        let (mut addresses, mut node_ports) = (HashSet::new(), HashSet::new());
        self.services.apply(event, |object, is_new| {
            changed.note(object, is_new);
            changed.services.insert(object.name.clone());
            let Ok(service) = &object.value else { return };
            for address in service.addresses() {
                self.services_by_address.set(address, &object.name, is_new);
                addresses.insert(address);
            }
            for port in service.node_ports() {
                self.services_by_node_port.set(port, &object.name, is_new);
                node_ports.insert(port);
            }
        });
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
