//! Which nodes may draw an address's traffic, by ARP, NDP or BGP alike.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;

use crate::cluster::{EXCLUDE_LABEL, Node, Service, State};
use crate::pools::api::{PoolApi, SpeakerNodes};
use crate::services::{Endpoints, is_frozen_for_addresses, nodes_bypassing_ranges};
use crate::settings::Settings;
use crate::util::Name;
use crate::util::net::Family;

/// Why a node cannot take a role.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Rejection {
    #[error("not Ready")]
    NotReady,
    #[error("NetworkUnavailable")]
    NetworkUnavailable,
    #[error("excluded from external load balancers by its label")]
    Excluded,
    #[error("not one of the nodes of MetalLB's speakers")]
    NoSpeaker,
    #[error("not matched by the node selector")]
    NotSelected,
    #[error("no {0} management address")]
    NoAddress(Family),
    #[error("no endpoint, which externalTrafficPolicy: Local needs")]
    NoEndpoint,
    #[error(
        "ovnkube would pass any client to a host-network endpoint there, despite the source ranges"
    )]
    BypassesRanges,
    #[error("the Service has no serving endpoint")]
    NotServed,
    #[error("no session with a BGPPeer of the advertisement, in that family")]
    NoPeer,
    #[error("not the egress host")]
    NotEgressHost,
    #[error("the Service is frozen or its pool is missing, and it was not advertised from there")]
    Frozen,
    #[error("not answering probes")]
    Unreachable,
    #[error("its node agent has not answered a probe yet")]
    Unprobed,
    #[error("its node agent is not serving, or has lost NB")]
    NotServing,
    #[error("not usable by all that share the address")]
    Sharing,
    #[error("ejected")]
    Ejected,
    #[error("on the other side of a split than the endpoints")]
    SplitOff,
    #[error("cordoned")]
    Cordoned,
    #[error("drained")]
    Drained,
    #[error("its addresses are being spread")]
    Spreading,
    #[error("another is preferred, by preferredNodeSelectors or as ovnkube's egress host")]
    LessPreferred,
    #[error("no such Node")]
    Gone,
}

pub struct Eligibility<'a> {
    settings: &'a Settings,
    speakers: Option<SpeakerNodes>,
    /// For each `Local` holder, the nodes that serve it.
    by_service: HashMap<&'a Name, BTreeSet<&'a str>>,
    /// For each address with such a holder, the nodes that serve all of its holders.
    by_address: HashMap<IpAddr, BTreeSet<&'a str>>,
    /// The nodes on which an address's source ranges cannot be enforced.
    bypassing: HashSet<(IpAddr, &'a str)>,
}

impl<'a> Eligibility<'a> {
    pub fn new(state: &'a State, settings: &'a Settings) -> Self {
        let mut by_service = HashMap::new();
        let mut by_address = HashMap::<_, BTreeSet<_>>::new();
        let mut bypassing = HashSet::new();
        let is_holder = |&(name, service): &(&Name, &Service)| {
            (service.is_assigned() || state.is_egress_name(name))
                && !is_frozen_for_addresses(name, state, settings)
        };
        let holders = state.pool_users().filter(is_holder);
        for (name, service) in holders.sorted_by_key(|&(name, service)| (service.created, name)) {
            for node in nodes_bypassing_ranges(name, service, state, settings) {
                bypassing.extend(service.ingress_ips().map(|address| (address, node)));
            }
            let endpoints = Endpoints::as_served(name, service, state, settings);
            let Some(nodes) = endpoints.entry_nodes(service) else { continue };
            // A holder that no node serves together with the older ones must not take those down.
            if !nodes.is_empty() {
                for address in service.ingress_ips() {
                    let common = by_address.entry(address).or_insert_with(|| nodes.clone());
                    if !common.is_disjoint(&nodes) {
                        common.retain(|node| nodes.contains(node));
                    }
                }
            }
            by_service.insert(name, nodes);
        }
        Self { settings, speakers: state.speaker_nodes(), by_service, by_address, bypassing }
    }

    /// Why a node announces no address from this kind of pool.
    pub fn unfitness(&self, name: &str, node: &Node, api: PoolApi) -> Option<Rejection> {
        if node.network_unavailable {
            return Some(Rejection::NetworkUnavailable);
        }
        if !self.settings.ignore_exclude_lb && node.labels.contains_key(EXCLUDE_LABEL) {
            return Some(Rejection::Excluded);
        }
        if api == PoolApi::MetalLb
            && let Some(speakers) = &self.speakers
            && !speakers.contains(name, &node.labels)
        {
            return Some(Rejection::NoSpeaker);
        }
        None
    }

    /// The nodes that serve a Service's outside clients, or `None` if all do.
    pub fn serving(&self, service: &Name) -> Option<&BTreeSet<&'a str>> {
        self.by_service.get(service)
    }

    pub fn bypasses_ranges(&self, node: &str, address: IpAddr) -> bool {
        self.bypassing.contains(&(address, node))
    }

    pub fn serves_every_holder(&self, node: &str, address: IpAddr) -> bool {
        self.by_address.get(&address).is_none_or(|nodes| nodes.contains(node))
    }
}
