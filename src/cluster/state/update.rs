//! Applies watch events to the state, and says what really changed.

use std::collections::{BTreeSet, HashSet};
use std::hash::Hash;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::chain;

use super::changed::Changed;
use super::query::{State, has_unknown_claims};
use crate::cluster::{Claim, Endpoint, EndpointSlice, Namespace, Node, Pod, Service};
use crate::egress::api::EgressService;
use crate::failover::api::Liveness;
use crate::handover::api::{MovingService, UninstallStep};
use crate::kube::object::Kind;
use crate::kube::{Delta, Labels, Object};
use crate::ovnkube::NetworkAttachment;
use crate::pools::api::metallb::frr::FrrConfiguration;
use crate::pools::api::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, IpAddressPool, L2Advertisement,
    MetalLbPod, Resource,
};
use crate::pools::api::{ExternalIpPool, PasswordSecret};
use crate::util::{Name, Text};

macro_rules! updates {
    ($($name:ident($kind:ty),)*) => {
        /// A watch event for one kind of object.
        #[derive(Debug)]
        pub enum Update {$($name(Delta<$kind>),)*}

        $(impl From<Delta<$kind>> for Update {
            fn from(event: Delta<$kind>) -> Self {
                Self::$name(event)
            }
        })*

        impl Update {
            pub fn is_list(&self) -> bool {
                matches!(self, $(Self::$name(Delta::Listed { .. } | Delta::Missing))|*)
            }

            fn kind(&self) -> &'static str {
                match self {$(Self::$name(_) => <$kind>::KIND,)*}
            }

            /// Whether the event says that the API server lacks the kind.
            fn is_missing(&self) -> bool {
                matches!(self, $(Self::$name(Delta::Missing))|*)
            }

            /// The event that an object exists, or that it is gone.
            #[cfg(test)]
            pub fn from_json(object: &serde_json::Value, exists: bool) -> Self {
                let is_metallbs = object["metadata"]["namespace"] == "metallb-system";
                $(if object["kind"] == <$kind>::KIND && !(is_metallbs && stringify!($name) == "Pod") {
                    let parsed = Object::<$kind>::parse(serde_json::from_value(object.clone()).unwrap());
                    return if exists { Delta::Put(parsed.into()) } else { Delta::<$kind>::Deleted(parsed.name) }.into();
                })*
                panic!("{object} is of no known kind")
            }
        }
    };
}
updates! {
    Service(Service),
    EndpointSlice(EndpointSlice),
    Node(Node),
    EgressService(EgressService),
    Pod(Pod),
    Namespace(Namespace),
    NetworkAttachment(NetworkAttachment),
    ExternalIpPool(ExternalIpPool),
    IpAddressPool(IpAddressPool),
    L2Advertisement(Resource<L2Advertisement>),
    BgpAdvertisement(Resource<BgpAdvertisement>),
    BgpPeer(Resource<BgpPeer>),
    BfdProfile(Resource<BfdTimers>),
    Community(Resource<CommunityAliases>),
    Secret(PasswordSecret),
    MetalLbPod(MetalLbPod),
    FrrConfiguration(FrrConfiguration),
    MovingService(MovingService),
    UninstallStep(UninstallStep),
}

/// All that the resolution of Services reads of a node. Only a change in these resolves its endpoints' Services again.
#[derive(PartialEq)]
struct ResolutionInputs {
    name: Text,
    addresses: Vec<IpAddr>,
    pod_subnets: Vec<IpNet>,
}

/// What a `Local` Service with affinity means to the other Services of its namespace.
#[derive(PartialEq, Eq, Hash)]
struct LocalAffinity {
    service: Name,
    selector: Option<Box<Labels>>,
    addresses: Vec<IpAddr>,
    has_node_ports: bool,
}

impl Changed {
    /// Records an error if the new form of an object is malformed.
    fn note_if_malformed<K: Kind>(&mut self, object: &Object<K>, is_new: bool) {
        if is_new && let Err(why) = &object.value {
            self.errors.push(format!("{} {} is skipped: {why}", K::KIND, object.name));
        }
    }
}

impl State {
    pub(in crate::cluster) fn forget_pods_of(&mut self, namespace: &str) {
        self.apply_pods(
            Delta::Listed { namespace: Some(namespace.into()), objects: Vec::new(), revision: 0 },
            &mut Changed::default(),
        );
        self.pod_namespaces.remove(namespace);
    }

    pub fn apply(&mut self, update: Update, changed: &mut Changed) {
        let kind = update.kind();
        if update.is_missing() {
            self.missing_kinds.insert(kind);
            if kind == NetworkAttachment::KIND {
                let waiting = self.services.names().filter(|name| self.awaits_network_of(name));
                changed.services.extend(waiting.cloned());
            }
            return;
        }
        let was_missing = self.missing_kinds.remove(kind);
        if was_missing && kind == EgressService::KIND {
            changed.services.extend(self.egress_names.iter().cloned());
        }
        let metallb = &mut self.metallb;
        match update {
            Update::Service(event) => self.apply_services(event, changed),
            Update::EndpointSlice(event) => self.apply_slices(event, changed),
            Update::Node(event) => self.apply_nodes(event, changed),
            Update::Pod(event) => self.apply_pods(event, changed),
            Update::EgressService(event) => {
                let mut names = Vec::new();
                self.egress_services.apply(event, |object, is_new| {
                    changed.note_if_malformed(object, is_new);
                    names.push(object.name.clone());
                });
                self.index_egress(names, changed);
            }
            Update::Namespace(event) => {
                if self.namespaces.take_in(event) {
                    self.refresh_networks(changed);
                }
            }
            Update::NetworkAttachment(event) => {
                let is_first_list = !self.networks.is_listed;
                self.networks.is_listed = true;
                if self.networks.attachments.take_in(event) || is_first_list {
                    self.refresh_networks(changed);
                }
                if is_first_list {
                    // After the first list, even a network that is still unknown is so for another reason.
                    for (name, namespace) in self.namespaces.iter() {
                        if namespace.has_own_network() {
                            self.mark_network_changed(&name.name, changed);
                        }
                    }
                }
            }
            Update::MovingService(event) => {
                self.moving_services.take_in(event);
            }
            Update::UninstallStep(event) => {
                self.uninstall.take_in(event);
            }
            Update::ExternalIpPool(event) => {
                changed.pools |= self.pools.take_in(event.map(|wrapper| wrapper.0))
            }
            Update::IpAddressPool(event) => {
                changed.pools |= self.pools.take_in(event.map(|wrapper| wrapper.0))
            }
            Update::L2Advertisement(event) => {
                changed.pools |= metallb.l2_advertisements.update(event)
            }
            Update::BgpAdvertisement(event) => {
                changed.pools |= metallb.bgp_advertisements.update(event)
            }
            Update::BgpPeer(event) => changed.pools |= metallb.peers.update(event),
            Update::BfdProfile(event) => changed.pools |= metallb.bfd_profiles.update(event),
            Update::Community(event) => changed.pools |= metallb.communities.update(event),
            Update::Secret(event) => changed.pools |= metallb.secrets.take_in(event),
            Update::MetalLbPod(event) => changed.pools |= metallb.pods.take_in(event),
            Update::FrrConfiguration(event) => {
                changed.pools |= metallb.frr_configurations.take_in(event)
            }
        }
    }

    /// Replaces the liveness findings. An ejection counts as a change of endpoints, for the Services that have some
    /// on that node and for those whose egress host may move.
    pub fn set_liveness(&mut self, liveness: Liveness, changed: &mut Changed) {
        let old = std::mem::replace(&mut self.liveness, liveness);
        let new = &self.liveness;
        changed.liveness = true;
        let may_have_other_standby = old.troubled != new.troubled && !new.passed_over.is_empty();
        if old.ejected == new.ejected
            && old.returning == new.returning
            && old.passed_over == new.passed_over
            && old.ejected_by == new.ejected_by
            && !may_have_other_standby
        {
            return;
        }
        let has_changed = |node: &Text| {
            old.ejected.contains_key(node) != new.ejected.contains_key(node)
                || old.is_down(node) != new.is_down(node)
        };
        let affected =
            self.with_endpoint(|endpoint| endpoint.node.as_ref().is_some_and(has_changed));
        for name in chain(affected, self.egress_names()) {
            changed.endpoints.entry(name.clone()).or_default();
        }
    }

    fn with_endpoint(&self, test: impl Fn(&Endpoint) -> bool) -> impl Iterator<Item = &Name> {
        let endpoints = |name| self.slices_of(name).flat_map(|slice| &slice.endpoints);
        self.services.names().filter(move |name| endpoints(name).any(&test))
    }

    /// Adds the Services whose claims may come out differently after a run of updates.
    pub fn add_contenders(&self, changed: &mut Changed) {
        let mut contested = std::mem::take(&mut changed.contested);
        // Port ranges depend on every Service at their address, and on whether that asks for egress.
        let services = changed.services.iter().filter_map(|name| self.services.get(name));
        let exposed = chain(
            changed.exposed_addresses.iter().copied(),
            services.flat_map(Service::exposed_addresses),
        );
        contested
            .addresses
            .extend(exposed.filter(|&address| !self.with_ranges_at(address).is_empty()));
        let mut names: Vec<&Name> = Vec::new();
        if contested.everything {
            names.extend(self.exposed().map(|(name, _)| name));
        }
        if contested.external_ips {
            names.extend(self.with_external_ips());
        }
        for address in contested.addresses {
            names.extend(self.services_at(address));
        }
        for namespace in &contested.affinity {
            names.extend(self.with_affinity_in(namespace));
        }
        for port in contested.ports {
            names.extend(self.claims.on(port).map(|claim| &claim.service));
            let is_node_port = port.address.is_none();
            if is_node_port {
                // A NodePort also competes with the claims on the same number at a node's own address.
                for (other, claim) in self.claims.on_number(port.protocol, port.number) {
                    if other.address.is_some_and(|address| self.node_at(address).is_some()) {
                        names.push(&claim.service);
                    }
                }
            }
        }
        changed.services.extend(names.into_iter().cloned());
        self.add_givers_of_shares(changed);
        let is_any_controlled = changed.dirty_services().any(|name| self.is_controlled(name));
        changed.controls |= is_any_controlled;
        // In a split, the endpoints of all who share an address decide which node hosts its egress.
        if self.liveness.has_split_off_node() && !changed.endpoints.is_empty() {
            for name in self.egress_names() {
                changed.endpoints.entry(name.clone()).or_default();
            }
        }
    }

    /// A change to a Service is a change of endpoints for those that give it a share.
    fn add_givers_of_shares(&self, changed: &mut Changed) {
        let mut givers = Vec::new();
        for name in changed.dirty_services() {
            let triggered = changed.endpoints.get(name).copied().flatten();
            givers.extend(self.giving_share_to(name).iter().map(|giver| (giver, triggered)));
        }
        for (giver, triggered) in givers {
            changed.pools |= self.pool_users.contains(giver);
            changed.endpoints.entry(giver.clone()).or_insert(triggered);
        }
    }

    fn refresh_networks(&mut self, changed: &mut Changed) {
        changed.pools = true;
        let namespaces = self.networks.refresh(&self.namespaces);
        for namespace in &namespaces {
            self.mark_network_changed(namespace, changed);
        }
    }

    fn mark_network_changed(&self, namespace: &str, changed: &mut Changed) {
        changed.networks = true;
        changed.services.extend(self.services.iter_in(namespace).map(|(name, _)| name.clone()));
    }

    fn apply_slices(&mut self, event: Delta<EndpointSlice>, changed: &mut Changed) {
        self.slices.apply(event, |slice, is_new| {
            changed.note_if_malformed(slice, is_new);
            let Some(service) = &slice.parent else { return };
            let name = Name::new(&slice.name.namespace, service);
            self.slices_by_service.set(name.clone(), &slice.name.name, is_new);
            match &slice.value {
                Ok(slice) if is_new => changed.note_new_endpoints(&name, slice),
                Ok(slice) => changed.note_old_endpoints(&name, slice),
                Err(_) => {}
            }
            if slice.value.as_ref().is_ok_and(|slice| slice.weight.is_some()) {
                let entry = (name.clone(), slice.name.name.clone());
                changed.controls = true;
                set_membership(&mut self.weighted_slices, &entry, is_new);
            }
            let may_use_pool =
                |service: &Service| service.is_assigned() || service.ingress.is_empty();
            changed.pools |= self.pool_users.contains(&name)
                && self.services.get(&name).is_some_and(may_use_pool);
            let triggered = if is_new { slice.triggered } else { None };
            changed.endpoints.insert(name, triggered);
        });
    }

    fn apply_pods(&mut self, event: Delta<Pod>, changed: &mut Changed) {
        if let Delta::Listed { namespace: Some(namespace), .. } = &event {
            self.pod_namespaces.insert(namespace.into());
            changed.pod_lists.insert(namespace.into());
        }
        self.pods.apply(event, |object, is_new| {
            changed.note_if_malformed(object, is_new);
            let Ok(pod) = &object.value else { return };
            for &address in &pod.addresses {
                self.pods_by_address.set(address, &object.name, is_new);
                changed.pods.insert((object.name.namespace.clone(), address));
            }
            for (key, value) in &pod.labels {
                let label = (object.name.namespace.clone(), key.clone(), value.clone());
                self.pods_by_label.set(label, &object.name, is_new);
            }
        });
    }

    fn index_egress(&mut self, names: Vec<Name>, changed: &mut Changed) {
        for name in names {
            let is_annotated =
                self.services.get(&name).is_some_and(|service| service.egress.is_some());
            let is_egress = is_annotated || self.egress_services.object(&name).is_some();
            changed.egress_names |= set_membership(&mut self.egress_names, &name, is_egress);
            changed.services.insert(name);
        }
    }

    fn apply_nodes(&mut self, event: Delta<Node>, changed: &mut Changed) {
        let mut before = Vec::new();
        let mut after = Vec::new();
        self.nodes.apply(event, |object, is_new| {
            changed.note_if_malformed(object, is_new);
            changed.nodes = true;
            let Ok(node) = &object.value else { return };
            for &address in &node.addresses {
                self.nodes_by_address.set(address, &object.name.name, is_new);
            }
            let side = if is_new { &mut after } else { &mut before };
            side.push(ResolutionInputs {
                name: object.name.name.clone(),
                addresses: node.addresses.clone(),
                pod_subnets: node.pod_subnets.clone(),
            });
        });
        if before == after {
            return;
        }
        let mut nodes: HashSet<Text> = HashSet::new();
        let mut addresses: HashSet<IpAddr> = HashSet::new();
        for node in chain(before, after) {
            nodes.insert(node.name);
            addresses.extend(node.addresses);
        }
        // A node's addresses and pod subnets tell a pod's endpoint from a host's.
        let affected = self.with_endpoint(|endpoint| {
            addresses.contains(&endpoint.address)
                || endpoint.node.as_ref().is_some_and(|node| nodes.contains(node))
        });
        changed.services.extend(affected.cloned());
        changed.contested.addresses.extend(addresses);
        changed.contested.external_ips = true;
    }

    fn apply_services(&mut self, event: Delta<Service>, changed: &mut Changed) {
        changed.service_list |= matches!(event, Delta::Listed { .. });
        let mut egress = Vec::new();
        // The old and the new form of a Service each toggle their entry, so what is the same in both cancels out.
        let mut unknown_claims_changed: HashSet<Name> = HashSet::new();
        let mut local_affinity_changed: HashSet<LocalAffinity> = HashSet::new();
        self.services.apply(event, |object, is_new| {
            let name = &object.name;
            changed.note_if_malformed(object, is_new);
            changed.services.insert(name.clone());
            let is_unknown = has_unknown_claims(object);
            if is_unknown {
                toggle(&mut unknown_claims_changed, name.clone());
            }
            if self.egress_names.contains(name) {
                egress.push(name.clone());
            }
            let Ok(service) = &object.value else { return };
            if service.egress.is_some() {
                egress.push(name.clone());
            }
            if service.pool.is_some() {
                changed.pools = true;
                set_membership(&mut self.pool_users, name, is_new);
            }
            if service.idling.wakes_on_traffic() {
                set_membership(&mut self.idling, name, is_new);
            }
            if let Some(controls) = &service.controls {
                changed.controls = true;
                set_membership(&mut self.with_controls, name, is_new);
                for share in &controls.shares {
                    let named = Name::new(&name.namespace, &share.service);
                    self.services_by_share.set(named, name, is_new);
                }
            }
            if service.has_port_ranges() {
                for address in
                    chain(service.cluster_ips.iter().copied(), service.exposed_addresses())
                {
                    self.services_by_ranged_address.set(address, name, is_new);
                    changed.contested.addresses.insert(address);
                }
            }
            if service.affinity.is_some() && service.is_exposed() {
                set_membership(&mut self.with_affinity, name, is_new);
                if service.is_externally_local() {
                    let affinity = LocalAffinity {
                        service: name.clone(),
                        selector: service.affinity_selector.clone(),
                        addresses: service.exposed_addresses().collect(),
                        has_node_ports: service.has_node_ports(),
                    };
                    toggle(&mut local_affinity_changed, affinity);
                }
            }
            if !is_new {
                changed.former_cluster_ips.extend(&service.cluster_ips);
                changed
                    .former_node_ports
                    .extend(service.ports.iter().filter_map(|port| port.node_port));
            }
            for &address in &service.cluster_ips {
                self.services_by_cluster_ip.set(address, name, is_new);
                changed.contested.addresses.insert(address);
            }
            for address in service.exposed_addresses() {
                self.services_by_exposed_address.set(address, name, is_new);
                changed.exposed_addresses.insert(address);
                // A Service that is alone on an address has all of its ports.
                if self.services_by_exposed_address.get(&address).len() <= 2 {
                    changed.contested.addresses.insert(address);
                }
            }
            let is_in_pool = |&address: &IpAddr| self.pools.containing(address).is_some();
            changed.pools |= chain(&service.cluster_ips, &service.external_ips).any(is_in_pool);
            if is_unknown {
                return;
            }
            for frontend in service.frontends().filter(|frontend| !frontend.kind.is_internal()) {
                let port = frontend.claimed_port();
                let claim = Claim::new(name, service, &frontend);
                if self.claims.set(port, service.proxy, claim, is_new) {
                    changed.contested.ports.insert(port);
                }
            }
        });
        self.index_egress(egress, changed);
        for affinity in local_affinity_changed {
            changed.contested.affinity.insert(affinity.service.namespace);
        }
        // Any Service may have lost to the rows of one whose claims are unknown.
        if !unknown_claims_changed.is_empty() {
            changed.unknown_claims = true;
            changed.contested.everything = true;
        }
    }
}

/// Puts `value` into the set or takes it out, and returns whether the set changed.
fn set_membership<T: Ord + Clone>(set: &mut BTreeSet<T>, value: &T, is_member: bool) -> bool {
    if is_member { set.insert(value.clone()) } else { set.remove(value) }
}

/// Removes `value` if the set has it, and inserts it otherwise.
fn toggle<T: Eq + Hash>(set: &mut HashSet<T>, value: T) {
    if !set.remove(&value) {
        set.insert(value);
    }
}
