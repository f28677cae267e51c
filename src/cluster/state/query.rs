//! The state, and what can be asked of it.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::{Either, chain};

use super::claims::Claims;
use super::index::Index;
use super::networks::Networks;
use super::pools::PoolStore;
use crate::cluster::{Condition, Endpoint, EndpointSlice, Namespace, Node, Pod, Service};
use crate::egress::api::EgressService;
use crate::failover::api::Liveness;
use crate::handover::api::{MovingService, UninstallStep};
use crate::kube::object::Kind;
use crate::kube::{Labels, Object, Store};
use crate::pools::api::SpeakerNodes;
use crate::pools::api::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, Component, MetalLb, Resource,
};
use crate::services::api::TrafficControls;
use crate::settings::{Served, Settings};
use crate::util::{Name, Text};

/// How much of the cluster the state has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Completeness {
    /// The state has all that has been listed from the API server.
    #[default]
    Live,
    /// The state is from files that give every Service, though perhaps not every Node.
    AllServices,
    /// The state is from files that may leave out anything.
    Partial,
}

#[derive(Debug, Default)]
pub struct State {
    pub completeness: Completeness,
    pub services: Store<Service>,
    pub nodes: Store<Node>,
    pub egress_services: Store<EgressService>,
    pub pools: PoolStore,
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
    /// The Services that are idled or waking.
    pub(super) idling: BTreeSet<Name>,
    /// The Services that have traffic controls, or the leader's records of those.
    pub(super) with_controls: BTreeSet<Name>,
    /// The EndpointSlices that give a weight, each after its Service.
    pub(super) weighted_slices: BTreeSet<(Name, Text)>,
    /// The Services that give a share of their connections to each Service.
    pub(super) services_by_share: Index<Name, Name>,
    /// The Services that ask for port ranges at each address.
    pub(super) services_by_ranged_address: Index<IpAddr, Name>,
    /// The exposed Services that have affinity.
    pub(super) with_affinity: BTreeSet<Name>,
    /// The kinds that the API server has lacked since this process started.
    pub(in crate::cluster) missing_kinds: HashSet<&'static str>,
    /// The namespaces whose Pods have been listed.
    pub(super) pod_namespaces: HashSet<Text>,
    /// Whether all that allocations and elections depend on has been listed.
    pub pools_listed: bool,
    /// Whether Services and slices without the agent's label are missing.
    pub(in crate::cluster) has_only_labelled: bool,
    pub(super) pods_by_address: Index<IpAddr, Name>,
    /// The key is a namespace, a label's key and that label's value.
    pub(super) pods_by_label: Index<(Text, Text, Text), Name>,
    pub(super) slices_by_service: Index<Name, Text>,
    pub(super) services_by_cluster_ip: Index<IpAddr, Name>,
    pub(super) services_by_exposed_address: Index<IpAddr, Name>,
    pub(super) nodes_by_address: Index<IpAddr, Text>,
}

impl State {
    /// The Services whose endpoints serve a Service: those that its annotation gives shares to, or else itself.
    pub fn backing_services<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a Name> {
        let shares = match self.controls_of(name) {
            Some(controls) if !controls.shares.is_empty() => &controls.shares,
            _ => return Either::Left([name].into_iter()),
        };
        let names = shares.iter().map(|share| Name::new(&name.namespace, &share.service));
        Either::Right(names.filter_map(|named| Some(&self.services.object(&named)?.name)))
    }

    /// The Services that give this one a share of their connections.
    pub fn giving_share_to(&self, name: &Name) -> &[Name] {
        self.services_by_share.get(name)
    }

    /// A Service's traffic controls. Asking costs next to nothing while few Services have any.
    pub fn controls_of(&self, name: &Name) -> Option<&TrafficControls> {
        Some(self.services.get(self.with_controls.get(name)?)?.controls())
    }

    /// The Services that have traffic controls or a weighted slice.
    pub fn controlled(&self) -> BTreeSet<&Name> {
        chain(&self.with_controls, self.weighted_slices.iter().map(|(service, _)| service))
            .collect()
    }

    pub fn is_controlled(&self, name: &Name) -> bool {
        let next_slice = self.weighted_slices.range((name.clone(), Text::default())..).next();
        self.with_controls.contains(name) || next_slice.is_some_and(|(service, _)| service == name)
    }

    /// The Services that ask for port ranges at an address.
    pub fn with_ranges_at(&self, address: IpAddr) -> &[Name] {
        self.services_by_ranged_address.get(&address)
    }

    /// The well-formed slices of a Service's [`Self::backing_services`].
    pub fn slices_of<'a>(&'a self, service: &'a Name) -> impl Iterator<Item = &'a EndpointSlice> {
        self.backing_services(service).flat_map(|backing| self.own_slices_of(backing))
    }

    /// A Service's own well-formed slices, which are all that another proxy reads. On a user-defined network, only
    /// the mirrors for that network count.
    pub fn own_slices_of(&self, service: &Name) -> impl Iterator<Item = &EndpointSlice> {
        let network = match self.networks.primary_network(service) {
            None => None,
            Some(Ok(network)) => Some(network.name.as_str()),
            // The empty name stands for a network that is unknown, so that the default network's slices do not count.
            Some(Err(_)) => Some(""),
        };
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

    /// The node of a succession that announces an address, and hosts the egress that leaves with it.
    pub fn acting<'a>(&self, succession: &[&'a str], address: Option<IpAddr>) -> Option<&'a str> {
        let has_endpoint = |node: &str| {
            let holders = address.iter().flat_map(|&address| self.exposed_at(address));
            let mut endpoints = holders.flat_map(|name| self.serving_endpoints(name));
            endpoints.any(|endpoint| endpoint.node.as_deref() == Some(node))
        };
        self.liveness.acting(succession, has_endpoint)
    }

    /// Whether these Services have endpoints, and a split parts the node from all of them.
    pub fn is_split_from_endpoints<'a>(
        &'a self,
        node: &str,
        services: impl IntoIterator<Item = &'a Name>,
    ) -> bool {
        if self.liveness.sides.is_empty() {
            return false;
        }
        let mut nodes = self.living_endpoint_nodes(services).peekable();
        let is_across =
            |other: Option<&str>| other.is_some_and(|other| self.liveness.are_apart(node, other));
        nodes.peek().is_some() && nodes.all(is_across)
    }

    /// Whether the node is known to be on the same side of a split as an endpoint of these Services.
    pub fn is_beside_endpoint<'a>(
        &'a self,
        node: &str,
        services: impl IntoIterator<Item = &'a Name>,
    ) -> bool {
        if self.liveness.sides.is_empty() {
            return false;
        }
        self.living_endpoint_nodes(services)
            .flatten()
            .any(|other| self.liveness.are_together(node, other))
    }

    /// The node of each serving endpoint that is not on a dead node. An endpoint outside the cluster has none.
    fn living_endpoint_nodes<'a>(
        &'a self,
        services: impl IntoIterator<Item = &'a Name>,
    ) -> impl Iterator<Item = Option<&'a str>> {
        let endpoints = services.into_iter().flat_map(|name| self.serving_endpoints(name));
        let nodes = endpoints.map(|endpoint| endpoint.node.as_deref());
        nodes.filter(|node| !node.is_some_and(|node| self.liveness.is_replaced(node)))
    }

    pub fn serving_endpoints<'a>(
        &'a self,
        service: &'a Name,
    ) -> impl Iterator<Item = &'a Endpoint> {
        let endpoints = self.slices_of(service).flat_map(|slice| &slice.endpoints);
        endpoints.filter(|endpoint| endpoint.condition != Condition::Unready)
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
        let names = self.nodes.names();
        let linux = names.filter(move |name| !self.nodes.get(name).is_some_and(Node::is_windows));
        linux.map(|name| name.name.as_str())
    }

    /// The pod subnets that the operator gave, and then those that the nodes declare.
    pub fn pod_subnets<'a>(&'a self, settings: &'a Settings) -> impl Iterator<Item = IpNet> {
        let declared = self.nodes.iter().flat_map(|(_, node)| &node.pod_subnets);
        chain(&settings.cluster_subnets, declared).copied()
    }

    pub fn exposed(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.services.iter().filter(|(_, service)| service.is_exposed())
    }

    pub fn with_external_ips(&self) -> impl Iterator<Item = &Name> {
        let services = self.services.iter().filter(|(_, service)| !service.external_ips.is_empty());
        services.map(|(name, _)| name)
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

    /// The Services that are idled or waking.
    pub fn idling(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.idling.iter().filter_map(|name| Some((name, self.services.get(name)?)))
    }

    pub fn is_idling(&self, name: &Name) -> bool {
        self.idling.contains(name)
    }

    /// The Services that have [`Service::pool`].
    pub fn pool_users(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.pool_users.iter().filter_map(|name| Some((name, self.services.get(name)?)))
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
        let is_reported_elsewhere =
            holders.clone().any(|(name, other)| other.is_reported && name.namespace != namespace);
        if is_on_its_node && !is_reported_elsewhere { Some(pod) } else { None }
    }

    /// The Pods of a namespace that a Service's selector matches. An empty selector matches none.
    pub fn pods_selected(&self, namespace: &Text, selector: &Labels) -> impl Iterator<Item = &Pod> {
        let with_label = |(key, value): (&Text, &Text)| {
            self.pods_by_label.get(&(namespace.clone(), key.clone(), value.clone()))
        };
        let fewest = selector.iter().map(with_label).min_by_key(|names| names.len());
        let pods = fewest.into_iter().flatten().filter_map(|name| self.pods.get(name));
        pods.filter(|pod| pod.is_selected_by(selector))
    }

    /// Whether the Service exists, is well formed, and is the agent's to serve.
    pub fn is_served_by_agent(&self, name: &Name, served: Served) -> bool {
        self.services.get(name).is_some_and(|service| service.is_served_by_agent(served))
    }

    /// Whether the API server lacks a kind, so that nothing is known of its objects.
    pub fn is_missing<K: Kind>(&self) -> bool {
        self.missing_kinds.contains(K::KIND)
    }

    /// Whether a kind is missing without which the nodes would lose sessions or routes.
    pub fn lacks_bgp_kind(&self) -> bool {
        let MetalLb { peers, bgp_advertisements, .. } = &self.metallb;
        let uses_bfd = peers.specs().any(|(_, peer)| peer.bfd_profile.is_some());
        let mut communities =
            bgp_advertisements.specs().flat_map(|(_, advertisement)| &advertisement.communities);
        let uses_aliases = communities.any(|community| !community.contains(':'));
        self.is_missing::<Resource<BgpPeer>>()
            || self.is_missing::<Resource<BgpAdvertisement>>()
            || (uses_bfd && self.is_missing::<Resource<BfdTimers>>())
            || (uses_aliases && self.is_missing::<Resource<CommunityAliases>>())
    }

    /// Where MetalLB's speakers run, or last ran. The answer is `None` if no speaker has ever been seen.
    pub fn speaker_nodes(&self) -> Option<SpeakerNodes> {
        let recording_pools = self.pools.iter().filter(|(_, pool)| pool.speaker_nodes.is_some());
        let first_pool = recording_pools.min_by_key(|(name, pool)| pool.precedence(name));
        let recorded = first_pool.and_then(|(_, pool)| pool.speaker_nodes.as_ref());
        let nodes = self.nodes.iter().map(|(name, node)| (&name.name, &node.labels));
        let speakers =
            self.metallb.pods.iter().filter(|(_, pod)| pod.component == Component::Speaker);
        let placed = speakers.filter_map(|(_, pod)| Some((pod.node.as_ref()?, &pod.node_selector)));
        SpeakerNodes::from_speakers(&placed.collect::<Vec<_>>(), nodes, recorded)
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
        self.namespaces.get(&Name::global(namespace)).map_or(&NONE, |found| &found.labels)
    }

    /// Whether a network that the state lacks does not exist.
    pub fn knows_all_networks(&self) -> bool {
        match self.completeness {
            Completeness::Live => self.networks.is_listed || self.networks.is_empty(),
            Completeness::AllServices => true,
            Completeness::Partial => false,
        }
    }

    /// Whether the object is on a user-defined network, and those are yet to be listed.
    pub fn awaits_network_of(&self, name: &Name) -> bool {
        let is_listed = self.completeness != Completeness::Live || self.networks.is_listed;
        !is_listed && self.networks.primary_network(name).is_some()
    }
}

/// A Service's claims are unknown if it is malformed, or has too many frontends to index.
pub(super) fn has_unknown_claims(object: &Object<Service>) -> bool {
    match &object.value {
        Ok(service) => service.frontend_count() > Service::MAX_FRONTENDS,
        Err(_) => true,
    }
}
