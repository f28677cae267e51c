//! Elects the node that hosts an egress service or announces an address.
//!
//! Whatever shares an address shares a node, so both kinds of duty are settled together.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::net::IpAddr;

use itertools::Itertools;

use crate::cluster::{Condition, Name, Node, Selector, Service, State, TrafficPolicy};
use crate::egress::Egress;
use crate::egress::reachability::{Reachability, Verdict};
use crate::net::Family;
use crate::settings::Settings;
use crate::text::some_of;

/// Announcing goes first, so that an egress selector which no node meets takes no address down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Duty {
    Announce,
    Egress,
}

/// One Service's need of a node.
#[derive(Debug)]
pub struct Demand<'a> {
    pub name: &'a Name,
    pub duty: Duty,
    pub current: Option<&'a str>,
    created: i64,
    addresses: Vec<IpAddr>,
    selectors: Vec<Selector>,
    /// For a `Local` Service, the nodes with an endpoint.
    endpoints: Option<BTreeSet<&'a str>>,
}

/// Why a node cannot take a duty.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Objection {
    #[error("not Ready")]
    NotReady,
    #[error("not matched by the node selector")]
    NotSelected,
    #[error("no {0} management address")]
    NoAddress(Family),
    #[error("no endpoint, which externalTrafficPolicy: Local needs")]
    NoEndpoint,
    #[error("not answering probes")]
    Unreachable,
    #[error("its helper has not answered a probe yet")]
    Unprobed,
    #[error("not usable by all that share the address")]
    Sharing,
}

#[derive(Debug)]
pub struct Outcome<'a> {
    pub demand: Demand<'a>,
    pub host: Option<&'a str>,
}

impl<'a> Demand<'a> {
    /// An egress service needs a host once it has a source address and a pod.
    pub fn of_egress(egress: &Egress<'a>, state: &'a State, settings: &Settings) -> Option<Self> {
        let (pods, request) = (egress.pods(state, settings), egress.request.as_ref()?);
        let addresses = egress.sources().collect_vec();
        (!pods.is_empty() && !addresses.is_empty() && !egress.leaves_from_every_node()).then(|| {
            Self {
                name: egress.name,
                duty: Duty::Egress,
                current: egress.host,
                created: egress.service.created,
                addresses,
                selectors: vec![request.node_selector.clone()],
                endpoints: is_local(egress.service).then(|| pods.into_values().flatten().collect()),
            }
        })
    }

    pub fn of_holder(name: &'a Name, service: &'a Service, state: &'a State) -> Option<Self> {
        if !service.is_assigned() || service.ingress.is_empty() {
            return None;
        }
        let addresses = service.ingress.iter().map(|ingress| ingress.address).collect_vec();
        let pools = addresses.iter().filter_map(|&address| crate::ipam::pool_of(address, state));
        let endpoints = || state.slices_of(name).flat_map(|slice| &slice.endpoints);
        let best = endpoints()
            .map(|endpoint| endpoint.condition)
            .min()
            .filter(|&best| best != Condition::Unready);
        let serving = endpoints().filter(|endpoint| Some(endpoint.condition) == best);
        Some(Self {
            name,
            duty: Duty::Announce,
            current: service.announcer(),
            created: service.created,
            selectors: pools.map(|(_, pool)| pool.node_selector.clone()).collect(),
            endpoints: is_local(service)
                .then(|| serving.filter_map(|endpoint| endpoint.node.as_deref()).collect()),
            addresses,
        })
    }

    /// Every demand, but for those of Services that are in doubt.
    pub fn all(state: &'a State, settings: &Settings) -> Vec<Self> {
        let egress = Egress::all(state, settings).filter(|egress| !egress.is_in_doubt(state));
        let holders = state
            .pool_users()
            .filter(|(name, _)| state.knows_pools() && state.doubt(name).is_none());
        let egress = egress.filter_map(|egress| Self::of_egress(&egress, state, settings));
        egress
            .chain(holders.filter_map(|(name, service)| Self::of_holder(name, service, state)))
            .collect()
    }

    fn objection(&self, name: &str, node: &Node, reachability: &Reachability) -> Option<Objection> {
        let lacking = self
            .addresses
            .iter()
            .map(|&address| Family::of(address))
            .find(|&family| node.management_address(family).is_none());
        let tests = [
            (!node.ready).then_some(Objection::NotReady),
            (!self.selectors.iter().all(|selector| selector.matches(&node.labels)))
                .then_some(Objection::NotSelected),
            lacking.map(Objection::NoAddress),
            self.endpoints
                .as_ref()
                .filter(|nodes| !nodes.contains(name))
                .map(|_| Objection::NoEndpoint),
            (reachability.verdict(name) == Verdict::Dead).then_some(Objection::Unreachable),
        ];
        tests.into_iter().flatten().next()
    }
}

fn is_local(service: &Service) -> bool {
    service.external_policy == TrafficPolicy::Local
}

/// A host stays while it remains a candidate, unless it is cordoned and another is not. A vacancy
/// goes to the candidate with the fewest duties, and then by name.
pub fn elect<'a>(
    demands: Vec<Demand<'a>>,
    state: &'a State,
    reachability: &Reachability,
) -> Vec<Outcome<'a>> {
    let mut races = groups(demands)
        .into_iter()
        .map(|group| Race::new(group, state, reachability))
        .collect_vec();
    let mut load: HashMap<&str, usize> = races.iter().filter_map(|race| race.host).counts();
    for race in races.iter_mut().filter(|race| race.host.is_none()) {
        let proven =
            race.candidates.iter().filter(|(name, _)| reachability.verdict(name) == Verdict::Alive);
        race.host = proven
            .min_by_key(|(name, node)| (node.cordoned, load.get(name).copied(), *name))
            .map(|(name, _)| *name);
        if let Some(host) = race.host {
            *load.entry(host).or_default() += 1;
        }
    }
    let outcomes = |Race { met, unmet, host, .. }: Race<'a>| {
        met.into_iter()
            .map(move |demand| Outcome { demand, host })
            .chain(unmet.into_iter().map(|demand| Outcome { demand, host: None }))
    };
    races.into_iter().flat_map(outcomes).collect()
}

/// The demands that addresses tie together, with the nodes that can meet as many as possible.
struct Race<'a> {
    met: Vec<Demand<'a>>,
    unmet: Vec<Demand<'a>>,
    candidates: Vec<(&'a str, &'a Node)>,
    host: Option<&'a str>,
}

impl<'a> Race<'a> {
    fn new(group: Vec<Demand<'a>>, state: &'a State, reachability: &Reachability) -> Self {
        let mut candidates =
            state.nodes.iter().map(|(name, node)| (name.name.as_str(), node)).collect_vec();
        let (mut met, mut unmet): (Vec<_>, Vec<_>) = group.into_iter().partition(|demand| {
            let fit = candidates
                .iter()
                .copied()
                .filter(|(name, node)| demand.objection(name, node, reachability).is_none())
                .collect_vec();
            let any = !fit.is_empty();
            if any {
                candidates = fit;
            }
            any
        });
        // Replies to an egress service need its address announced, even with no pod ready.
        let hosted = met.iter().filter(|demand| demand.duty == Duty::Egress);
        let hosted: BTreeSet<_> = hosted.map(|demand| demand.name).collect();
        met.extend(unmet.extract_if(.., |demand| hosted.contains(demand.name)));
        candidates.retain(|_| !met.is_empty());
        let has_relief = candidates
            .iter()
            .any(|(name, node)| !node.cordoned && reachability.verdict(name) == Verdict::Alive);
        let stays = |host: &&str| {
            candidates.iter().any(|(name, node)| name == host && !(node.cordoned && has_relief))
                || state.nodes.is_malformed(&Name::global(host))
        };
        let incumbents = met
            .iter()
            .sorted_by_key(|demand| demand.duty != Duty::Egress)
            .filter_map(|demand| demand.current);
        Self { host: incumbents.into_iter().find(stays), met, unmet, candidates }
    }
}

fn groups(mut demands: Vec<Demand>) -> Vec<Vec<Demand>> {
    demands.sort_by_key(|demand| (demand.duty, demand.created, demand.name));
    let sharing = demands
        .iter()
        .enumerate()
        .flat_map(|(at, demand)| demand.addresses.iter().map(move |&a| (a, at)))
        .into_group_map();
    let count = demands.len();
    let mut waiting = demands.into_iter().map(Some).collect_vec();
    let gather = |first: usize| {
        let (mut group, mut next) = (BTreeMap::new(), vec![first]);
        while let Some(at) = next.pop() {
            if let Some(demand) = waiting[at].take() {
                next.extend(demand.addresses.iter().flat_map(|address| &sharing[address]));
                group.insert(at, demand);
            }
        }
        (!group.is_empty()).then(|| group.into_values().collect())
    };
    (0..count).filter_map(gather).collect()
}

/// The nodes that could not take a duty, by the reason.
#[derive(Debug, Default)]
pub struct RuledOut<'a>(pub BTreeMap<Objection, Vec<&'a str>>);

impl<'a> Outcome<'a> {
    pub fn ruled_out(&self, state: &'a State, reachability: &Reachability) -> RuledOut<'a> {
        let mut ruled_out = RuledOut::default();
        for (Name { name, .. }, node) in state.nodes.iter() {
            let otherwise = if reachability.verdict(name) == Verdict::Unknown {
                Objection::Unprobed
            } else {
                Objection::Sharing
            };
            if let Some(why) = self
                .demand
                .objection(name, node, reachability)
                .or(self.host.is_none().then_some(otherwise))
            {
                ruled_out.0.entry(why).or_default().push(name);
            }
        }
        ruled_out
    }
}

impl fmt::Display for RuledOut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0.is_empty() {
            true => f.write_str("there are no nodes"),
            false => self
                .0
                .iter()
                .map(|(why, nodes)| format!("{}: {why}", some_of(nodes, 8)))
                .format("; ")
                .fmt(f),
        }
    }
}
