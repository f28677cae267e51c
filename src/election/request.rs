//! What each Service needs of a node.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::advertised::Advertised;
use super::reachability::{Reachability, Verdict};
use crate::base::net::Family;
use crate::base::settings::Settings;
use crate::base::{Name, Text};
use crate::egress::{self, EgressServices};
use crate::k8s::{EXCLUDE_LABEL, Node, Selector, Service, State};
use crate::services::{Endpoints, frozen_reason};

/// Announcing goes first, so that an egress selector which no node meets takes no address down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Announcer,
    EgressHost,
}

/// One Service's need of a node.
#[derive(Debug)]
pub struct Request<'a> {
    pub name: &'a Name,
    pub role: Role,
    pub current: Option<&'a str>,
    pub failover_order: &'a [Text],
    pub(super) created: i64,
    pub(super) addresses: Vec<IpAddr>,
    /// A frozen Service keeps its node while that works, and then follows its sharers.
    pub(super) is_frozen: bool,
    /// A node must match one selector of each list.
    selectors: Vec<Vec<&'a Selector>>,
    /// A label that every node counts as having.
    host_label: Option<String>,
    /// Present if the node must be able to announce the addresses.
    announcing: Option<&'a Settings>,
    /// The address by which MetalLB's speakers would rank the nodes.
    ranked_by: Option<IpAddr>,
    /// For a `Local` Service, the nodes with an endpoint.
    pub(super) endpoints: Option<BTreeSet<&'a str>>,
}

/// Why a node cannot take a role.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Rejection {
    #[error("not Ready")]
    NotReady,
    #[error("NetworkUnavailable")]
    NetworkUnavailable,
    #[error("excluded from external load balancers by its label")]
    Excluded,
    #[error("not matched by the node selector")]
    NotSelected,
    #[error("no {0} management address")]
    NoAddress(Family),
    #[error("no endpoint, which externalTrafficPolicy: Local needs")]
    NoEndpoint,
    #[error("the Service has no serving endpoint")]
    NotServed,
    #[error("no session with a BGPPeer of the advertisement, in that family")]
    NoPeer,
    #[error("not the egress host")]
    NotEgressHost,
    #[error("the Service is frozen, and was not advertised from there")]
    Frozen,
    #[error("not answering probes")]
    Unreachable,
    #[error("its helper has not answered a probe yet")]
    Unprobed,
    #[error("not usable by all that share the address")]
    Sharing,
    #[error("ejected")]
    Ejected,
    #[error("cordoned")]
    Cordoned,
    #[error("no such Node")]
    Gone,
}

/// Why a node announces no address at all, by ARP, NDP or BGP.
pub fn unfit_to_announce(node: &Node, settings: &Settings) -> Option<Rejection> {
    let is_excluded = !settings.ignore_exclude_lb && node.labels.contains_key(EXCLUDE_LABEL);
    (node.network_unavailable.then_some(Rejection::NetworkUnavailable))
        .or(is_excluded.then_some(Rejection::Excluded))
}

impl<'a> Request<'a> {
    pub fn all(state: &'a State, egress: &'a EgressServices, settings: &'a Settings) -> Vec<Self> {
        let mut requests = (egress.models())
            .filter_map(|(name, model)| Self::for_egress(name, model, state, settings))
            .collect_vec();
        let hosted: BTreeSet<_> = requests.iter().map(|request| request.name).collect();
        for (name, service) in state.pool_users().filter(|_| state.knows_pools()) {
            requests.extend(Self::for_holder(
                name,
                service,
                hosted.contains(name),
                state,
                settings,
            ));
        }
        requests
    }

    /// Where only BGP draws the replies to an address, the host must be able to advertise it.
    fn for_egress(
        name: &'a Name,
        model: &'a egress::Model,
        state: &'a State,
        settings: &'a Settings,
    ) -> Option<Self> {
        let service = state.services.get(name).filter(|_| model.needs_host())?;
        let routed = Advertised::of(name, service, state, settings)
            .filter(|it| service.is_assigned() && it.l2.is_empty() && !it.bgp.is_empty());
        let mut selectors = vec![vec![&model.spec.node_selector]];
        if let Some(Advertised { bgp, .. }) = &routed {
            let peers = (state.metallb.peers.specs())
                .filter(|(peer, _)| bgp.iter().any(|(_, it)| it.is_for(&peer.name)));
            selectors.push(
                bgp.iter().flat_map(|it| it.1.targets.node_selectors.alternatives()).collect(),
            );
            selectors.push(peers.flat_map(|(_, it)| it.node_selectors.alternatives()).collect());
            // With no peer, no host is better than another.
            selectors.retain(|alternatives| !alternatives.is_empty());
        }
        Some(Self {
            name,
            role: Role::EgressHost,
            current: model.recorded_host.as_deref(),
            failover_order: &service.failover_order,
            created: service.created,
            addresses: model.sources.clone(),
            is_frozen: false,
            selectors,
            announcing: routed.is_some().then_some(settings),
            host_label: routed.and_then(|it| it.host_label),
            ranked_by: None,
            endpoints: model.possible_hosts(),
        })
    }

    /// An address from an `IPAddressPool` needs an `L2Advertisement`, and an endpoint or an egress host.
    fn for_holder(
        name: &'a Name,
        service: &'a Service,
        is_hosted: bool,
        state: &'a State,
        settings: &'a Settings,
    ) -> Option<Self> {
        if !service.is_assigned() || service.ingress.is_empty() {
            return None;
        }
        let is_frozen = frozen_reason(name, state).is_some();
        let addresses = service.ingress_ips().collect_vec();
        let endpoints = || Endpoints::new(name, service, state, settings.gates);
        let advertised = Advertised::of(name, service, state, settings);
        let selectors = match &advertised {
            Some(it)
                if it.l2.is_empty() || !(is_frozen || is_hosted || endpoints().any_serves()) =>
            {
                return None;
            }
            Some(it) => vec![
                it.l2.iter().flat_map(|it| it.1.targets.node_selectors.alternatives()).collect(),
            ],
            None => {
                let pools = addresses.iter().filter_map(|&address| state.pool_of(address));
                pools.map(|(_, pool)| vec![&pool.node_selector]).collect()
            }
        };
        (!is_frozen || service.announcer().is_some()).then(|| Self {
            name,
            role: Role::Announcer,
            current: service.announcer(),
            failover_order: &service.failover_order,
            created: service.created,
            is_frozen,
            selectors,
            announcing: Some(settings),
            ranked_by: advertised.is_some().then(|| addresses[0]),
            host_label: advertised.and_then(|it| it.host_label),
            endpoints: if is_frozen { None } else { endpoints().entry_nodes(service) },
            addresses: addresses.clone(),
        })
    }

    /// A node's rank as MetalLB's speakers have it, so that both choose the same announcer.
    pub(super) fn metallb_rank(&self, node: &str) -> Option<[u8; 32]> {
        Some(Sha256::digest(format!("{node}#{}", self.ranked_by?)).into())
    }

    pub(super) fn rejection(
        &self,
        name: &str,
        node: &Node,
        reachability: &Reachability,
    ) -> Option<Rejection> {
        let mut families = self.addresses.iter().map(|&address| Family::of(address));
        let matches = |it: &&Selector| it.matches_with(&node.labels, self.host_label.as_deref());
        if !node.ready {
            Some(Rejection::NotReady)
        } else if let Some(why) = self.announcing.and_then(|it| unfit_to_announce(node, it)) {
            Some(why)
        } else if !self.selectors.iter().all(|alternatives| alternatives.iter().any(matches)) {
            Some(Rejection::NotSelected)
        } else if let Some(family) = families.find(|&it| node.management_address(it).is_none()) {
            Some(Rejection::NoAddress(family))
        } else if self.endpoints.as_ref().is_some_and(|nodes| !nodes.contains(name)) {
            Some(Rejection::NoEndpoint)
        } else {
            (reachability.verdict(name) == Verdict::Dead).then_some(Rejection::Unreachable)
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::Announcer { "announcer" } else { "egress host" })
    }
}
