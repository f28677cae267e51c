//! Applies news to the state, and says what really changed.

use std::collections::HashSet;

use itertools::chain;

use super::changed::Changed;
use super::liveness::Liveness;
use super::query::{State, has_unknown_claims};
use crate::base::{Name, Text};
use crate::k8s::frr::FrrConfiguration;
use crate::k8s::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, IpAddressPool, L2Advertisement,
    MetalLbPod, Resource,
};
use crate::k8s::object::Kind;
use crate::k8s::store::Delta;
use crate::k8s::{
    Claim, EgressService, Endpoint, EndpointSlice, ExternalIpPool, FrontendKind, MovingService,
    Namespace, NetworkAttachment, Node, Object, PasswordSecret, Pod, Service, UninstallStep,
};

macro_rules! updates {
    ($($name:ident($kind:ty),)*) => {
        /// News of one kind of object.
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

            /// The kind, and whether the API server lacks it.
            fn kind(&self) -> (&'static str, bool) {
                match self {$(Self::$name(event) => (<$kind>::KIND, matches!(event, Delta::Missing)),)*}
            }

            /// The news that an object exists, or that it is gone.
            #[cfg(test)]
            pub fn of(object: &serde_json::Value, exists: bool) -> Self {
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

impl Changed {
    fn note<K: Kind>(&mut self, object: &Object<K>, is_new: bool) {
        if let (Err(why), true) = (&object.value, is_new) {
            self.complaints.push(format!("{} {} is skipped: {why}", K::KIND, object.name));
        }
    }
}

impl State {
    pub(in crate::k8s) fn forget_pods_of(&mut self, namespace: &str) {
        self.apply_pods(
            Delta::Listed { namespace: Some(namespace.into()), objects: Vec::new(), revision: 0 },
            &mut Changed::default(),
        );
        self.pod_namespaces.remove(namespace);
    }

    pub fn apply(&mut self, update: Update, changed: &mut Changed) {
        let (kind, is_missing) = update.kind();
        if is_missing {
            self.missing_kinds.insert(kind);
            if kind == NetworkAttachment::KIND {
                changed.services.extend(
                    self.services.names().filter(|name| self.awaits_network_of(name)).cloned(),
                );
            }
            return;
        }
        if self.missing_kinds.remove(kind) && kind == EgressService::KIND {
            changed.services.extend(self.egress_names.iter().cloned());
        }
        let (metallb, pools) = (&mut self.metallb, &mut changed.pools);
        match update {
            Update::Service(event) => self.apply_services(event, changed),
            Update::EndpointSlice(event) => self.apply_slices(event, changed),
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
            Update::Namespace(event) => {
                if self.namespaces.take_in(event) {
                    self.refresh_networks(false, changed);
                }
            }
            Update::NetworkAttachment(event) => {
                let is_first = !std::mem::replace(&mut self.networks.is_listed, true);
                if self.networks.attachments.take_in(event) || is_first {
                    self.refresh_networks(is_first, changed);
                }
            }
            Update::MovingService(event) => _ = self.moving_services.take_in(event),
            Update::UninstallStep(event) => _ = self.uninstall.take_in(event),
            Update::ExternalIpPool(event) => *pools |= self.pools.take_in(event.map(|it| it.0)),
            Update::IpAddressPool(event) => *pools |= self.pools.take_in(event.map(|it| it.0)),
            Update::L2Advertisement(event) => *pools |= metallb.l2_advertisements.update(event),
            Update::BgpAdvertisement(event) => *pools |= metallb.bgp_advertisements.update(event),
            Update::BgpPeer(event) => *pools |= metallb.peers.update(event),
            Update::BfdProfile(event) => *pools |= metallb.bfd_profiles.update(event),
            Update::Community(event) => *pools |= metallb.communities.update(event),
            Update::Secret(event) => *pools |= metallb.secrets.take_in(event),
            Update::MetalLbPod(event) => *pools |= metallb.pods.take_in(event),
            Update::FrrConfiguration(event) => *pools |= metallb.frr_configurations.take_in(event),
        }
    }

    /// An ejection counts as a change of endpoints, for the Services that have some on that node and
    /// for those whose egress host may move.
    pub fn set_liveness(&mut self, liveness: Liveness, changed: &mut Changed) {
        let (old, new) = (std::mem::replace(&mut self.liveness, liveness), &self.liveness);
        changed.liveness = true;
        let may_have_other_standby = old.troubled != new.troubled && !new.passed_over.is_empty();
        if old.ejected == new.ejected
            && old.passed_over == new.passed_over
            && old.ejected_by == new.ejected_by
            && !may_have_other_standby
        {
            return;
        }
        let has_changed =
            |node: &Text| old.ejected.contains_key(node) != new.ejected.contains_key(node);
        let on_those = self.with_endpoint(|it| it.node.as_ref().is_some_and(has_changed));
        for name in chain(on_those, self.egress_names()) {
            changed.endpoints.entry(name.clone()).or_default();
        }
    }

    fn with_endpoint(&self, test: impl Fn(&Endpoint) -> bool) -> impl Iterator<Item = &Name> {
        let endpoints = |name| self.slices_of(name).flat_map(|slice| &slice.endpoints);
        self.services.names().filter(move |name| endpoints(name).any(&test))
    }

    /// Adds the Services whose claims may come out differently after a run of updates.
    pub fn add_contenders(&self, changed: &mut Changed) {
        let contested = std::mem::take(&mut changed.contested);
        let all = self.exposed().map(|(name, _)| name);
        let mut names: Vec<_> = if contested.everything { all.collect() } else { Vec::new() };
        names
            .extend(contested.external_ips.then(|| self.with_external_ips()).into_iter().flatten());
        names.extend(contested.addresses.into_iter().flat_map(|it| self.services_at(it)));
        names.extend(contested.affinity.iter().flat_map(|it| self.with_affinity_in(it)));
        for port in contested.ports {
            names.extend(self.claims.on(port).map(|claim| &claim.service));
            if port.address.is_none() {
                let on_nodes =
                    (self.claims.on_number(port.protocol, port.number)).filter(|(other, _)| {
                        other.address.is_some_and(|it| self.node_at(it).is_some())
                    });
                names.extend(on_nodes.map(|(_, claim)| &claim.service));
            }
        }
        changed.services.extend(names.into_iter().cloned());
    }

    /// After the first list, even a network that is still unknown is so for another reason.
    fn refresh_networks(&mut self, is_first_list: bool, changed: &mut Changed) {
        let mut namespaces = self.networks.refresh(&self.namespaces);
        let own = self.namespaces.iter().filter(|(_, it)| is_first_list && it.has_own_network());
        namespaces.extend(own.map(|(name, _)| name.name.clone()));
        (changed.networks, changed.pools) = (changed.networks || !namespaces.is_empty(), true);
        let services = namespaces.iter().flat_map(|namespace| self.services.iter_in(namespace));
        changed.services.extend(services.map(|(name, _)| name.clone()));
    }

    fn apply_slices(&mut self, event: Delta<EndpointSlice>, changed: &mut Changed) {
        self.slices.apply(event, |slice, is_new| {
            changed.note(slice, is_new);
            let Some(service) = &slice.service else { return };
            let name = Name::new(&slice.name.namespace, service);
            self.slices_by_service.set(name.clone(), &slice.name.name, is_new);
            let may_use_pool = |it: &Service| it.is_assigned() || it.ingress.is_empty();
            changed.pools |= self.pool_users.contains(&name)
                && self.services.get(&name).is_some_and(may_use_pool);
            changed.endpoints.insert(name, slice.triggered.filter(|_| is_new));
        });
    }

    fn apply_pods(&mut self, event: Delta<Pod>, changed: &mut Changed) {
        if let Delta::Listed { namespace: Some(namespace), .. } = &event {
            self.pod_namespaces.insert(namespace.into());
            changed.pod_lists.insert(namespace.into());
        }
        self.pods.apply(event, |object, is_new| {
            changed.note(object, is_new);
            for &address in object.value.iter().flat_map(|pod| &pod.addresses) {
                self.pods_by_address.set(address, &object.name, is_new);
                changed.pods.insert((object.name.namespace.clone(), address));
            }
            for (key, value) in object.value.iter().flat_map(|pod| &pod.labels) {
                let label = (object.name.namespace.clone(), key.clone(), value.clone());
                self.pods_by_label.set(label, &object.name, is_new);
            }
        });
    }

    fn index_egress(&mut self, names: Vec<Name>, changed: &mut Changed) {
        for name in names {
            let is_marked =
                self.services.get(&name).is_some_and(|service| service.egress.is_some());
            changed.egress_names |= match is_marked || self.egress_services.object(&name).is_some()
            {
                true => self.egress_names.insert(name.clone()),
                false => self.egress_names.remove(&name),
            };
            changed.services.insert(name);
        }
    }

    fn apply_nodes(&mut self, event: Delta<Node>, changed: &mut Changed) {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        self.nodes.apply(event, |object, is_new| {
            changed.note(object, is_new);
            changed.nodes = true;
            let Ok(node) = &object.value else { return };
            for &address in &node.addresses {
                self.nodes_by_address.set(address, &object.name.name, is_new);
            }
            let side = if is_new { &mut after } else { &mut before };
            side.push((object.name.name.clone(), node.addresses.clone(), node.pod_subnets.clone()));
        });
        if before == after {
            return;
        }
        let (nodes, addresses): (HashSet<_>, Vec<_>) =
            chain(before, after).map(|(name, addresses, _)| (name, addresses)).unzip();
        let addresses: HashSet<_> = addresses.into_iter().flatten().collect();
        // These tell a pod's endpoint from a host's.
        let on_those = self.with_endpoint(|it| {
            addresses.contains(&it.address) || it.node.as_ref().is_some_and(|it| nodes.contains(it))
        });
        changed.services.extend(on_those.cloned());
        changed.contested.addresses.extend(addresses);
        changed.contested.external_ips = true;
    }

    fn apply_services(&mut self, event: Delta<Service>, changed: &mut Changed) {
        let (mut egress, mut crossed) = (Vec::new(), HashSet::new());
        let mut local_affinity = HashSet::new();
        self.services.apply(event, |object, is_new| {
            let name = &object.name;
            changed.note(object, is_new);
            changed.services.insert(name.clone());
            let is_unknown = has_unknown_claims(object);
            // A Service that is so both before and after cancels out.
            if is_unknown && !crossed.remove(name) {
                crossed.insert(name.clone());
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
                match is_new {
                    true => self.pool_users.insert(name.clone()),
                    false => self.pool_users.remove(name),
                };
            }
            if service.affinity.is_some() && service.is_exposed() {
                if is_new {
                    self.with_affinity.insert(name.clone());
                } else {
                    self.with_affinity.remove(name);
                }
                if service.keeps_client_address() {
                    let addresses: Vec<_> = service.exposed_addresses().collect();
                    let selector = service.affinity_selector.clone();
                    let traits = (name.clone(), selector, addresses, service.has_node_ports());
                    // What is the same before and after cancels out.
                    if !local_affinity.remove(&traits) {
                        local_affinity.insert(traits);
                    }
                }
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
            let addresses = service.cluster_ips.iter().chain(&service.external_ips);
            changed.pools |= (addresses.copied())
                .any(|address| self.pools.iter().any(|(_, pool)| pool.contains(address)));
            let frontends = service.frontends().take_while(|_| !is_unknown);
            for frontend in frontends.filter(|frontend| frontend.kind != FrontendKind::ClusterIp) {
                let (port, claim) = (frontend.claimed_port(), Claim::new(name, service, &frontend));
                if self.claims.set(port, service.proxy, claim, is_new) {
                    changed.contested.ports.insert(port);
                }
            }
        });
        self.index_egress(egress, changed);
        changed
            .contested
            .affinity
            .extend(local_affinity.into_iter().map(|(name, ..)| name.namespace));
        // Anyone may have lost to the rows of a Service whose claims are unknown.
        changed.unknown_claims |= !crossed.is_empty();
        changed.contested.everything |= !crossed.is_empty();
    }
}
