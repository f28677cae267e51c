//! What each Service needs of a node.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::rc::Rc;

use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::advertised::Advertised;
use super::eligibility::{Eligibility, Rejection};
use super::preference::{BestWeights, Preference};
use super::verdict::Verdict;
use crate::cluster::{Node, Service, State};
use crate::egress::{self, EgressServices};
use crate::failover::drains::why_move_resets;
use crate::kube::Selector;
use crate::pools::api::PoolApi;
use crate::services::{Endpoints, is_frozen_for_addresses};
use crate::settings::Settings;
use crate::util::net::{Family, Protocol};
use crate::util::{Name, Text};

/// Announcing goes first, so that an egress selector which no node meets takes no address down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Announcer,
    EgressHost,
}

/// One Service's need of a node.
pub struct Request<'a> {
    pub name: &'a Name,
    pub role: Role,
    pub current: Option<&'a str>,
    pub failover_order: &'a [Text],
    pub(super) created: i64,
    pub(super) addresses: Vec<IpAddr>,
    /// A frozen Service keeps its node while that works, and then follows its sharers.
    pub(super) is_frozen: bool,
    /// Whether open connections are reset if the role leaves its current node.
    pub(super) move_resets: bool,
    /// A node must match one selector of each list.
    selectors: Vec<Vec<&'a Selector>>,
    /// A label that every node counts as having.
    host_label: Option<String>,
    eligibility: Rc<Eligibility<'a>>,
    /// The kind of pool that the addresses are from, if the node must be able to announce them.
    announces: Option<PoolApi>,
    /// Whether the pool or the advertisements that say which nodes may announce are missing.
    pub(super) lacks_selectors: bool,
    /// The address by which MetalLB's speakers would rank the nodes.
    ranked_by: Option<IpAddr>,
    pub(super) preference: Preference<'a>,
    /// For a `Local` Service, the nodes with an endpoint.
    pub(super) endpoints: Option<BTreeSet<&'a str>>,
}

impl<'a> Request<'a> {
    pub fn all(state: &'a State, egress: &'a EgressServices, settings: &'a Settings) -> Vec<Self> {
        let eligibility = &Rc::new(Eligibility::new(state, settings));
        let mut requests: Vec<Self> = Vec::new();
        for (name, model) in egress.models() {
            if let Some(request) = Self::for_egress(name, model, state, settings, eligibility) {
                requests.push(request);
            }
        }
        if !state.knows_pools() {
            return requests;
        }
        let hosted: BTreeSet<_> = requests.iter().map(|request| request.name).collect();
        let best_weights = &mut BestWeights::default();
        for (name, service) in state.pool_users() {
            let is_hosted = hosted.contains(name);
            if let Some(request) = Self::for_holder(
                name,
                service,
                is_hosted,
                state,
                settings,
                eligibility,
                best_weights,
            ) {
                requests.push(request);
            }
        }
        requests
    }

    /// Where only BGP draws the replies to an address, the host must be able to advertise it.
    fn for_egress(
        name: &'a Name,
        model: &'a egress::Model,
        state: &'a State,
        settings: &'a Settings,
        eligibility: &Rc<Eligibility<'a>>,
    ) -> Option<Self> {
        if !model.needs_host() {
            return None;
        }
        let service = state.services.get(name)?;
        let routed = Advertised::find(name, service, state, settings).filter(|advertised| {
            service.is_assigned() && advertised.l2.is_empty() && !advertised.bgp.is_empty()
        });
        let mut selectors = vec![vec![&model.spec.node_selector]];
        if let Some(Advertised { bgp, .. }) = &routed {
            let targets = bgp.iter().map(|&(_, advertisement)| &advertisement.targets);
            selectors
                .push(targets.flat_map(|targets| targets.node_selectors.alternatives()).collect());
            let peers = state.metallb.peers.specs().filter(|(peer, _)| {
                bgp.iter().any(|(_, advertisement)| advertisement.is_for(&peer.name))
            });
            selectors
                .push(peers.flat_map(|(_, peer)| peer.node_selectors.alternatives()).collect());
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
            // The source translation of the connections is on the host.
            move_resets: model.recorded_host.is_some(),
            selectors,
            eligibility: eligibility.clone(),
            announces: if routed.is_some() { Some(PoolApi::MetalLb) } else { None },
            lacks_selectors: false,
            host_label: routed.and_then(|advertised| advertised.host_label),
            ranked_by: None,
            preference: Preference::default(),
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
        eligibility: &Rc<Eligibility<'a>>,
        best_weights: &mut BestWeights<'a>,
    ) -> Option<Self> {
        if !service.is_assigned() || service.ingress.is_empty() {
            return None;
        }
        let is_frozen = is_frozen_for_addresses(name, state, settings);
        if is_frozen && service.announcer().is_none() {
            return None;
        }
        let addresses = service.ingress_ips().collect_vec();
        let advertised = Advertised::find(name, service, state, settings);
        let (selectors, lacks_selectors) = match &advertised {
            None => {
                let pools = addresses.iter().filter_map(|&address| state.pools.containing(address));
                let selectors = pools.map(|(_, pool)| vec![&pool.node_selector]).collect_vec();
                let lacks_pool = selectors.is_empty() && !service.failover_order.is_empty();
                (selectors, lacks_pool)
            }
            Some(_)
                if !is_frozen
                    && !is_hosted
                    && !Endpoints::as_served(name, service, state, settings).expects_clients() =>
            {
                return None;
            }
            Some(advertised) if advertised.l2.is_empty() => {
                if !advertised.may_lack_l2 || service.announcer().is_none() {
                    return None;
                }
                (Vec::new(), true)
            }
            Some(advertised) => {
                let targets = advertised.l2.iter().map(|(_, advertisement)| &advertisement.targets);
                let alternatives =
                    targets.flat_map(|targets| targets.node_selectors.alternatives());
                (vec![alternatives.collect()], false)
            }
        };
        let l2 = advertised.as_ref().map_or(&[][..], |advertised| &advertised.l2);
        let egress_host = egress::ovnkubes_host(name, state, settings);
        Some(Self {
            name,
            preference: Preference::new(l2, egress_host, state, best_weights),
            role: Role::Announcer,
            current: service.announcer(),
            failover_order: &service.failover_order,
            created: service.created,
            is_frozen,
            move_resets: new_announcer_resets(service, state, settings),
            selectors,
            lacks_selectors,
            eligibility: eligibility.clone(),
            announces: Some(if advertised.is_some() { PoolApi::MetalLb } else { PoolApi::Antrea }),
            ranked_by: if advertised.is_some() { Some(addresses[0]) } else { None },
            host_label: egress::host_label(name, state, settings),
            endpoints: eligibility.serving(name).cloned(),
            addresses,
        })
    }

    /// A node's rank as MetalLB's speakers have it, so that both choose the same announcer.
    pub(super) fn metallb_rank(&self, node: &str) -> Option<[u8; 32]> {
        let address = self.ranked_by?;
        Some(Sha256::digest(format!("{node}#{address}")).into())
    }

    /// The first reason why a node cannot meet this request, if there is one.
    pub(super) fn rejection(&self, name: &str, node: &Node, verdict: Verdict) -> Option<Rejection> {
        let eligibility = &self.eligibility;
        if !node.ready {
            return Some(Rejection::NotReady);
        }
        if let Some(api) = self.announces
            && let Some(why) = eligibility.unfitness(name, node, api)
        {
            return Some(why);
        }
        let matches =
            |selector: &&Selector| selector.matches_with(&node.labels, self.host_label.as_deref());
        if !self.selectors.iter().all(|alternatives| alternatives.iter().any(matches)) {
            return Some(Rejection::NotSelected);
        }
        let mut families = self.addresses.iter().map(|&address| Family::of(address));
        if let Some(family) = families.find(|&family| node.management_address(family).is_none()) {
            return Some(Rejection::NoAddress(family));
        }
        if self.endpoints.as_ref().is_some_and(|nodes| !nodes.contains(name)) {
            return Some(Rejection::NoEndpoint);
        }
        if self.announces.is_some()
            && self.addresses.iter().any(|&address| eligibility.bypasses_ranges(name, address))
        {
            return Some(Rejection::BypassesRanges);
        }
        if !self.addresses.iter().all(|&address| eligibility.serves_every_holder(name, address)) {
            let has_ready_endpoint =
                eligibility.serving(self.name).is_none_or(|nodes| nodes.contains(name));
            return Some(if has_ready_endpoint {
                Rejection::Sharing
            } else {
                Rejection::NoEndpoint
            });
        }
        if verdict == Verdict::Dead {
            return Some(Rejection::Unreachable);
        }
        None
    }
}

fn new_announcer_resets(service: &Service, state: &State, settings: &Settings) -> bool {
    let Some(announcer) = service.announcer().and_then(|name| state.node(name)) else {
        return false;
    };
    // The nodes pass only TCP to each other. A UDP flow goes on through the new node, but an association does not.
    let has_sctp = service.ports.iter().any(|port| port.protocol == Protocol::Sctp);
    has_sctp || why_move_resets(service, announcer, settings).is_some()
}

/// How much the requests that need one node prefer this one.
pub(super) fn preference(requests: &[Request], name: &str, node: &Node) -> u64 {
    requests.iter().map(|request| request.preference.weight(name, node)).sum()
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Announcer => "announcer",
            Self::EgressHost => "egress host",
        })
    }
}
