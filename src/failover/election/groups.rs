//! Elects one node for each group of requests that addresses tie together.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use itertools::{Itertools, chain};

use super::drawback::{Drawback, drawback};
use super::outcome::Outcome;
use super::reachability::Reachability;
use super::request::{Request, Role, preference};
use super::standbys::failover_order;
use super::verdict::Verdict;
use crate::cluster::{Node, State};
use crate::util::Name;

/// Gives each request its host and that host's standbys.
///
/// A host stays while it remains a candidate, unless it is ejected, out of service, drained or split from its
/// endpoints, and another is not. A cordoned host gives way if that resets no connection. An announcer also gives way
/// to a node that its advertisements prefer.
/// Among the most preferred candidates, a vacancy goes to the first standby, which may be acting already. Failing
/// that, it goes to the one that MetalLB would choose, or else to that with the fewest groups, and then by name.
pub fn elect<'a>(
    requests: Vec<Request<'a>>,
    state: &'a State,
    reachability: &Reachability,
) -> Vec<Outcome<'a>> {
    let verdict = &|node: &str| Verdict::for_node(node, &state.liveness, reachability);
    let mut groups = Vec::new();
    for sharers in group_by_address(requests) {
        groups.push(Group::new(sharers, state, verdict));
    }
    let mut load: HashMap<&str, usize> = groups.iter().filter_map(|group| group.host).counts();
    for group in groups.iter_mut().filter(|group| group.host.is_none()) {
        let standbys =
            group.met.iter().flat_map(|request| request.failover_order).unique().collect_vec();
        let rank = |&(name, node): &(&'a str, &Node)| {
            let place = standbys.iter().position(|&standby| standby == name).unwrap_or(usize::MAX);
            let hash = group.met.iter().find_map(|request| request.metallb_rank(name));
            let preferred = Reverse(preference(&group.met, name, node));
            (drawback(node, verdict(name)), preferred, place, hash, load.get(name).copied(), name)
        };
        let best = group.usable(verdict).min_by_key(rank);
        if let Some((host, _)) = best {
            group.host = Some(host);
            *load.entry(host).or_default() += 1;
        }
    }
    for group in &mut groups {
        group.spread(&mut load, state, verdict);
    }

    // Across a split, a standby would announce beside its host.
    let has_standbys = state.liveness.observer.is_some() && !state.liveness.is_split;
    let mut outcomes = Vec::new();
    for Group { met, unmet, host, .. } in groups {
        let order = match host {
            Some(host) if has_standbys => failover_order(host, &met, state, verdict, &mut load),
            _ => Vec::new(),
        };
        for request in met {
            outcomes.push(Outcome { request, host, failover_order: order.clone() });
        }
        for request in unmet {
            outcomes.push(Outcome { request, host: None, failover_order: Vec::new() });
        }
    }
    outcomes
}

/// Requests that need the same node, with the nodes that can meet as many as possible.
#[derive(Default)]
struct Group<'a> {
    met: Vec<Request<'a>>,
    unmet: Vec<Request<'a>>,
    candidates: Vec<(&'a str, &'a Node)>,
    host: Option<&'a str>,
}

impl<'a> Group<'a> {
    fn new(
        requests: Vec<Request<'a>>,
        state: &'a State,
        verdict: &impl Fn(&str) -> Verdict,
    ) -> Self {
        // Most hosts stay, and that needs no look at the other nodes.
        let best_preference: u64 = requests.iter().map(|request| request.preference.best).sum();
        let suits_all = |host: &str| {
            let Some(node) = state.node(host) else { return false };
            drawback(node, verdict(host)) == Drawback::None
                && !node.is_spreading()
                && !is_split_off(host, &requests, state)
                && (has_egress_host(&requests)
                    || preference(&requests, host, node) == best_preference)
                && requests
                    .iter()
                    .all(|request| request.rejection(host, node, verdict(host)).is_none())
        };
        let first = incumbents(&requests).next();
        if let Some(host) = first
            && suits_all(host)
        {
            return Self { met: requests, host: Some(host), ..Self::default() };
        }

        let mut group = Self::narrow(requests, state, verdict);
        if first.is_none_or(|host| is_split_off(host, &group.met, state)) {
            group.keep_side_of_endpoints(state, verdict);
        }
        let best = group.usable(verdict).map(|(name, node)| drawback(node, verdict(name))).min();
        let is_frozen = group.met.iter().any(|request| request.is_frozen);
        let always_tolerated = if is_frozen {
            Drawback::Drained
        } else if group.met.iter().any(|request| request.move_resets) {
            // A cordon only keeps new pods away, and the node may go on working for days.
            Drawback::Cordoned
        } else {
            Drawback::None
        };
        let tolerated = best.unwrap_or(Drawback::Failed).max(always_tolerated);
        let needed_preference = if is_frozen { 0 } else { group.preference_to_stay(verdict) };
        let stays = |host: &&str| {
            let mut candidates = group.candidates.iter();
            candidates.any(|(name, node)| {
                name == host
                    && drawback(node, verdict(name)) <= tolerated
                    && preference(&group.met, name, node) >= needed_preference
            }) || state.nodes.is_malformed(&Name::global(host))
        };
        let host = incumbents(&group.met).unique().find(stays);
        group.host = host;
        group
    }

    /// Moves the group from a spreading host to an equally good node, if that has at least two groups fewer.
    fn spread(
        &mut self,
        load: &mut HashMap<&'a str, usize>,
        state: &State,
        verdict: &impl Fn(&str) -> Verdict,
    ) {
        let Some(host) = self.host else { return };
        let Some(hosts_node) = state.node(host).filter(|node| node.is_spreading()) else { return };
        if has_egress_host(&self.met) || self.met.iter().any(|request| request.is_frozen) {
            return;
        }
        let is_as_good = |&(name, node): &(&str, &Node)| {
            drawback(node, verdict(name)) == Drawback::None
                && !is_split_off(name, &self.met, state)
                && preference(&self.met, name, node) >= preference(&self.met, host, hosts_node)
        };
        let load_of = |name: &str| load.get(name).copied().unwrap_or(0);
        let others = self.usable(verdict).filter(is_as_good).map(|(name, _)| name);
        if let Some(other) = others.min_by_key(|&name| load_of(name))
            && load_of(other) + 1 < load_of(host)
        {
            self.host = Some(other);
            *load.entry(other).or_default() += 1;
            *load.entry(host).or_default() -= 1;
        }
    }

    /// The preference below which a host gives way. An egress host never does, since moving it loses every connection.
    fn preference_to_stay(&self, verdict: &impl Fn(&str) -> Verdict) -> u64 {
        if has_egress_host(&self.met) {
            return 0;
        }
        let sound = self
            .usable(verdict)
            .filter(|(name, node)| drawback(node, verdict(name)) == Drawback::None);
        sound.map(|(name, node)| preference(&self.met, name, node)).max().unwrap_or(0)
    }

    /// In a split, drops all candidates but those on a side with an endpoint, if one of those can take the role.
    fn keep_side_of_endpoints(&mut self, state: &State, verdict: &impl Fn(&str) -> Verdict) {
        let services = || self.met.iter().map(|request| request.name);
        let is_beside = |name: &str| state.is_beside_endpoint(name, services());
        let can_serve = |name: &str| verdict(name) == Verdict::Serving && is_beside(name);
        if self.candidates.iter().any(|(name, _)| can_serve(name)) {
            self.candidates.retain(|(name, _)| is_beside(name));
        }
    }

    /// The candidates that may get a new role. An ejected one may only be waiting out its return.
    fn usable(
        &self,
        verdict: &impl Fn(&str) -> Verdict,
    ) -> impl Iterator<Item = (&'a str, &'a Node)> {
        self.candidates
            .iter()
            .copied()
            .filter(|(name, _)| matches!(verdict(name), Verdict::Serving | Verdict::Ejected))
    }

    /// Meets each request in turn, unless that would leave no candidate.
    fn narrow(
        requests: Vec<Request<'a>>,
        state: &'a State,
        verdict: &impl Fn(&str) -> Verdict,
    ) -> Self {
        let candidates =
            state.nodes.iter().map(|(name, node)| (name.name.as_str(), node)).collect();
        let mut group = Self { candidates, ..Self::default() };
        for request in requests {
            let mut fit = group.candidates.clone();
            fit.retain(|(name, node)| request.rejection(name, node, verdict(name)).is_none());
            if fit.is_empty() {
                group.unmet.push(request);
            } else {
                group.candidates = fit;
                group.met.push(request);
            }
        }
        if group.met.is_empty() {
            group.candidates.clear();
        }
        // Replies to an egress service need its address announced, even with no pod ready.
        let hosted = group.met.iter().filter(|request| request.role == Role::EgressHost);
        let hosted: BTreeSet<_> = hosted.map(|request| request.name).collect();
        let carried_along = group
            .unmet
            .extract_if(.., |request| request.is_frozen || hosted.contains(request.name));
        group.met.extend(carried_along);
        group
    }
}

fn has_egress_host(requests: &[Request]) -> bool {
    requests.iter().any(|request| request.role == Role::EgressHost)
}

/// Whether a split parts the node from all endpoints. A frozen Service may have endpoints that are not known.
fn is_split_off(node: &str, requests: &[Request], state: &State) -> bool {
    !requests.iter().any(|request| request.is_frozen)
        && state.is_split_from_endpoints(node, requests.iter().map(|request| request.name))
}

/// The nodes that have the roles now. An egress host goes first, since moving it loses every connection.
fn incumbents<'a>(requests: &[Request<'a>]) -> impl Iterator<Item = &'a str> {
    let with_role = |role| requests.iter().filter(move |request| request.role == role);
    chain(with_role(Role::EgressHost), with_role(Role::Announcer))
        .filter_map(|request| request.current)
}

/// Puts requests that share an address, directly or through others, into one group.
fn group_by_address(mut requests: Vec<Request>) -> Vec<Vec<Request>> {
    requests
        .sort_by_key(|request| (request.is_frozen, request.role, request.created, request.name));
    let mut sharers: HashMap<IpAddr, Vec<usize>> = HashMap::new();
    for (at, request) in requests.iter().enumerate() {
        for &address in &request.addresses {
            sharers.entry(address).or_default().push(at);
        }
    }
    let count = requests.len();
    let mut ungrouped = requests.into_iter().map(Some).collect_vec();
    let mut groups = Vec::new();
    for first in 0..count {
        let mut group = BTreeMap::new();
        let mut to_visit = vec![first];
        while let Some(at) = to_visit.pop() {
            let Some(request) = ungrouped[at].take() else { continue };
            for address in &request.addresses {
                to_visit.extend(sharers.remove(address).unwrap_or_default());
            }
            group.insert(at, request);
        }
        if !group.is_empty() {
            groups.push(group.into_values().collect());
        }
    }
    groups
}
