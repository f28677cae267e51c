//! The state, and what can be asked of it.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::chain;

use super::claims::Claims;
use super::index::Index;
use super::liveness::Liveness;
use super::metallb::MetalLb;
use super::networks::Networks;
use crate::base::settings::Settings;
use crate::base::{Name, Text};
use crate::k8s::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, Component, Resource,
};
use crate::k8s::object::Kind;
use crate::k8s::store::Store;
use crate::k8s::{
    EgressService, EndpointSlice, Labels, MovingService, Namespace, Node, Object, Pod, Pool,
    Service, SpeakerNodes, UninstallStep,
};

/// How much of the cluster the state has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Completeness {
    /// All that has been listed from the API server.
    #[default]
    Live,
    /// From files that give every Service, though perhaps not every Node.
    AllServices,
    /// From files that may leave out anything.
    Partial,
}

#[derive(Debug, Default)]
pub struct State {
    pub completeness: Completeness,
    pub services: Store<Service>,
    pub nodes: Store<Node>,
    pub egress_services: Store<EgressService>,
    /// Antrea's have no namespace, and MetalLB's have one.
    pub pools: Store<Pool>,
    pub metallb: MetalLb,
    pub networks: Networks,
    pub claims: Claims,
    pub liveness: Liveness,
    /// Services whose slices may have been in an unreadable part of the input.
    pub in_unreadable_input: BTreeSet<Name>,
    pub(super) moving_services: Store<MovingService>,
    pub(super) uninstall: Store<UninstallStep>,
    pub(super) slices: Store<EndpointSlice>,
    pub(super) pods: Store<Pod>,
    pub(super) namespaces: Store<Namespace>,
    /// The Services that have egress annotations or an `EgressService`.
    pub(super) egress_names: BTreeSet<Name>,
    pub(super) pool_users: BTreeSet<Name>,
    /// The exposed Services that have affinity.
    pub(super) with_affinity: BTreeSet<Name>,
    /// The kinds that the API server has lacked since this process started.
    pub(in crate::k8s) missing_kinds: HashSet<&'static str>,
    /// The namespaces whose Pods have been listed.
    pub(super) pod_namespaces: HashSet<Text>,
    /// Whether all that allocations and elections depend on has been listed.
    pub pools_listed: bool,
    /// Whether Services and slices without the agent's label are missing.
    pub(in crate::k8s) has_only_labelled: bool,
    pub(super) pods_by_address: Index<IpAddr, Name>,
    /// By namespace, key and value.
    pub(super) pods_by_label: Index<(Text, Text, Text), Name>,
    pub(super) slices_by_service: Index<Name, Text>,
    pub(super) services_by_cluster_ip: Index<IpAddr, Name>,
    pub(super) services_by_exposed_address: Index<IpAddr, Name>,
    pub(super) nodes_by_address: Index<IpAddr, Text>,
}

impl State {
    /// On a user-defined network, only the mirrors for that network count.
    pub fn slices_of(&self, service: &Name) -> impl Iterator<Item = &EndpointSlice> {
        let network = self.networks.of(service).map(|it| it.map_or("", |it| it.name.as_str()));
        let slices = self.slice_objects(service).filter_map(|object| object.value.as_ref().ok());
        slices.filter(move |slice| slice.network.as_deref() == network)
    }

    /// A Service's slices, malformed ones too.
    pub fn slice_objects(&self, service: &Name) -> impl Iterator<Item = &Object<EndpointSlice>> {
        let slices = self.slices_by_service.get(service).iter();
        slices.filter_map(|slice| self.slices.object(&Name::new(&service.namespace, slice)))
    }

    pub fn with_cluster_ip(&self, address: IpAddr) -> &[Name] {
        self.services_by_cluster_ip.get(&address)
    }

    /// The Services that have this ingress IP or external IP.
    pub fn exposed_at(&self, address: IpAddr) -> &[Name] {
        self.services_by_exposed_address.get(&address)
    }

    /// The Services that mention an address.
    pub fn services_at(&self, address: IpAddr) -> impl Iterator<Item = &Name> {
        chain(self.with_cluster_ip(address), self.exposed_at(address))
    }

    /// Whether a Service may have rows for addresses and ports that [`Self::claims`] lacks.
    pub fn has_unknown_claims(&self, service: &Name) -> bool {
        match self.services.object(service) {
            Some(object) => has_unknown_claims(object),
            None => self.completeness == Completeness::Partial,
        }
    }

    /// The node that has this address.
    pub fn node_at(&self, address: IpAddr) -> Option<&str> {
        self.nodes_by_address.get(&address).first().map(Text::as_str)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(&Name::global(name))
    }

    /// The nodes that need an agent, malformed ones too.
    pub fn linux_nodes(&self) -> impl Iterator<Item = &str> {
        self.nodes
            .names()
            .filter(move |name| !self.nodes.get(name).is_some_and(Node::is_windows))
            .map(|it| it.name.as_str())
    }

    /// Those that the nodes declare, and then those that the operator gave.
    pub fn pod_subnets<'a>(&'a self, settings: &'a Settings) -> impl Iterator<Item = IpNet> {
        let declared = self.nodes.iter().flat_map(|(_, node)| &node.pod_subnets);
        chain(&settings.cluster_subnets, declared).copied()
    }

    pub fn exposed(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.services.iter().filter(|(_, service)| service.is_exposed())
    }

    pub fn with_external_ips(&self) -> impl Iterator<Item = &Name> {
        self.services.iter().filter(|(_, it)| !it.external_ips.is_empty()).map(|(name, _)| name)
    }

    pub fn egress_names(&self) -> impl Iterator<Item = &Name> {
        self.egress_names.iter()
    }

    pub fn egress_names_in(&self, namespace: &str) -> impl Iterator<Item = &Name> {
        let from = self.egress_names.range(Name::new(namespace, "")..);
        from.take_while(move |name| name.namespace == namespace)
    }

    /// The exposed Services of a namespace that have affinity.
    pub fn with_affinity_in(&self, namespace: &str) -> impl Iterator<Item = &Name> + use<'_> {
        let first = Name::new(namespace, "");
        self.with_affinity
            .range(first.clone()..)
            .take_while(move |name| name.namespace == first.namespace)
    }

    pub fn is_egress_name(&self, name: &Name) -> bool {
        self.egress_names.contains(name)
    }

    /// The Services that have [`Service::pool`].
    pub fn pool_users(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.pool_users.iter().filter_map(|name| Some((name, self.services.get(name)?)))
    }

    /// The pool that an address is from. Of overlapping pools, the one with precedence counts.
    pub fn pool_of(&self, address: IpAddr) -> Option<(&Name, &Pool)> {
        let pools = self.pools.iter().filter(|(_, pool)| pool.contains(address));
        pools.min_by_key(|(name, pool)| pool.precedence(name))
    }

    /// The Pod of this namespace that holds an address. A kubelet's report beats an annotation.
    pub fn pod_at(&self, namespace: &str, address: IpAddr) -> Option<&Pod> {
        let names = self.pods_by_address.get(&address).iter();
        let holders = names.filter_map(|name| Some((name, self.pods.get(name)?)));
        let (_, pod) = holders.clone().find(|(name, _)| name.namespace == namespace)?;
        if pod.is_reported {
            return Some(pod);
        }
        let node = self.node(pod.node.as_ref()?)?;
        let is_on_its_node = node.pod_subnets.iter().any(|subnet| subnet.contains(&address));
        let is_anothers =
            holders.clone().any(|(name, it)| it.is_reported && name.namespace != namespace);
        (is_on_its_node && !is_anothers).then_some(pod)
    }

    /// The Pods of a namespace that a Service's selector matches. An empty one matches none.
    pub fn pods_selected(&self, namespace: &Text, selector: &Labels) -> impl Iterator<Item = &Pod> {
        let with_label = |(key, value): (&Text, &Text)| {
            self.pods_by_label.get(&(namespace.clone(), key.clone(), value.clone()))
        };
        let fewest = selector.iter().map(with_label).min_by_key(|names| names.len());
        let pods = fewest.into_iter().flatten().filter_map(|name| self.pods.get(name));
        pods.filter(|pod| pod.is_selected_by(selector))
    }

    /// Whether the API server lacks a kind, so that nothing is known of its objects.
    pub fn is_missing<K: Kind>(&self) -> bool {
        self.missing_kinds.contains(K::KIND)
    }

    /// Whether a kind is missing without which the nodes would lose sessions or routes.
    pub fn lacks_bgp_kind(&self) -> bool {
        let MetalLb { peers, bgp_advertisements, .. } = &self.metallb;
        let uses_bfd = peers.specs().any(|(_, peer)| peer.bfd_profile.is_some());
        let uses_aliases = (bgp_advertisements.specs().flat_map(|(_, it)| &it.communities))
            .any(|community| !community.contains(':'));
        self.is_missing::<Resource<BgpPeer>>()
            || self.is_missing::<Resource<BgpAdvertisement>>()
            || (uses_bfd && self.is_missing::<Resource<BfdTimers>>())
            || (uses_aliases && self.is_missing::<Resource<CommunityAliases>>())
    }

    /// Where MetalLB's speakers run, or last ran. Nothing, if none has been seen.
    pub fn speaker_nodes(&self) -> Option<SpeakerNodes> {
        let recorded = self.pools.iter().filter(|(_, pool)| pool.speaker_nodes.is_some());
        let recorded = recorded.min_by_key(|(name, pool)| pool.precedence(name));
        let recorded = recorded.and_then(|(_, pool)| pool.speaker_nodes.as_ref());
        let nodes = self.nodes.iter().map(|(name, node)| (&name.name, &node.labels));
        let speakers =
            self.metallb.pods.iter().filter(|(_, pod)| pod.component == Component::Speaker);
        let placed = speakers.filter_map(|(_, pod)| Some((pod.node.as_ref()?, &pod.node_selector)));
        SpeakerNodes::of(&placed.collect::<Vec<_>>(), nodes, recorded)
    }

    pub fn knows_pods_of(&self, namespace: &str) -> bool {
        match self.completeness {
            Completeness::Live => self.pod_namespaces.contains(namespace),
            Completeness::AllServices => true,
            Completeness::Partial => self.pods.iter_in(namespace).next().is_some(),
        }
    }

    pub fn uninstall_step(&self) -> Option<UninstallStep> {
        self.uninstall.iter().next().map(|(_, &step)| step)
    }

    pub fn knows_pools(&self) -> bool {
        self.completeness != Completeness::Live || self.pools_listed
    }

    pub fn labels_of(&self, namespace: &str) -> &Labels {
        static NONE: Labels = Labels::new();
        self.namespaces.get(&Name::global(namespace)).map_or(&NONE, |it| &it.labels)
    }

    /// Whether a network that it lacks does not exist.
    pub fn knows_all_networks(&self) -> bool {
        match self.completeness {
            Completeness::Live => self.networks.is_listed || self.networks.is_empty(),
            other => other == Completeness::AllServices,
        }
    }

    /// Whether the object is on a user-defined network, and those are yet to be listed.
    pub fn awaits_network_of(&self, name: &Name) -> bool {
        let is_listed = self.completeness != Completeness::Live || self.networks.is_listed;
        !is_listed && self.networks.of(name).is_some()
    }
}

pub(super) fn has_unknown_claims(service: &Object<Service>) -> bool {
    !service.value.as_ref().is_ok_and(|it| it.frontend_count() <= Service::MOST_FRONTENDS)
}
