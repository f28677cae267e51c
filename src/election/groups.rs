//! Elects one node for each group of requests that addresses tie together.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::{Itertools, chain};

use super::outcome::Outcome;
use super::reachability::{Reachability, Verdict};
use super::request::{Request, Role};
use crate::base::Name;
use crate::k8s::{Node, State};

/// A host stays while it remains a candidate, unless it is cordoned and another is not. A vacancy
/// goes to the candidate with the fewest groups, and then by name.
pub fn elect<'a>(
    requests: Vec<Request<'a>>,
    state: &'a State,
    reachability: &Reachability,
) -> Vec<Outcome<'a>> {
    let groups =
        group(requests).into_iter().map(|requests| Group::new(requests, state, reachability));
    let mut groups = groups.collect_vec();
    let mut load: HashMap<&str, usize> = groups.iter().filter_map(|group| group.host).counts();
    for group in groups.iter_mut().filter(|group| group.host.is_none()) {
        let alive = group
            .candidates
            .iter()
            .filter(|(name, _)| reachability.verdict(name) == Verdict::Alive);
        let best = alive.min_by_key(|(name, node)| (node.cordoned, load.get(name).copied(), *name));
        group.host =
            best.map(|(name, _)| *name).inspect(|host| *load.entry(host).or_default() += 1);
    }
    let outcomes = |Group { met, unmet, host, .. }: Group<'a>| {
        let met = met.into_iter().map(move |request| Outcome { request, host });
        chain(met, unmet.into_iter().map(|request| Outcome { request, host: None }))
    };
    groups.into_iter().flat_map(outcomes).collect()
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
    fn new(requests: Vec<Request<'a>>, state: &'a State, reachability: &Reachability) -> Self {
        // Most hosts stay, and that needs no look at the other nodes.
        let suits_all = |host: &&str| {
            let node = state.node(host).filter(|node| !node.cordoned);
            node.is_some_and(|node| {
                requests.iter().all(|it| it.rejection(host, node, reachability).is_none())
            })
        };
        let first = incumbents(&requests).next();
        if let Some(host) = first.filter(suits_all) {
            return Self { met: requests, host: Some(host), ..Self::default() };
        }

        let mut group = Self::narrow(requests, state, reachability);
        let may_leave_cordoned = !group.met.iter().any(|request| request.is_frozen)
            && (group.candidates.iter())
                .any(|(name, node)| !node.cordoned && reachability.verdict(name) == Verdict::Alive);
        let stays = |host: &&str| {
            let mut candidates = group.candidates.iter();
            candidates.any(|(name, node)| name == host && !(node.cordoned && may_leave_cordoned))
                || state.nodes.is_malformed(&Name::global(host))
        };
        let host = incumbents(&group.met).unique().find(stays);
        group.host = host;
        group
    }

    /// Meets each request in turn, unless that would leave no candidate.
    fn narrow(requests: Vec<Request<'a>>, state: &'a State, reachability: &Reachability) -> Self {
        let candidates =
            state.nodes.iter().map(|(name, node)| (name.name.as_str(), node)).collect();
        let mut group = Self { candidates, ..Self::default() };
        for request in requests {
            let mut fit = group.candidates.clone();
            fit.retain(|(name, node)| request.rejection(name, node, reachability).is_none());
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
        group.met.extend(group.unmet.extract_if(.., |it| it.is_frozen || hosted.contains(it.name)));
        group
    }
}

/// An egress host goes first, since moving it loses every connection.
fn incumbents<'a>(requests: &[Request<'a>]) -> impl Iterator<Item = &'a str> {
    let with_role = |role| requests.iter().filter(move |request| request.role == role);
    chain(with_role(Role::EgressHost), with_role(Role::Announcer)).filter_map(|it| it.current)
}

fn group(mut requests: Vec<Request>) -> Vec<Vec<Request>> {
    requests
        .sort_by_key(|request| (request.is_frozen, request.role, request.created, request.name));
    let mut sharers = (requests.iter().enumerate())
        .flat_map(|(at, request)| request.addresses.iter().map(move |&address| (address, at)))
        .into_group_map();
    let count = requests.len();
    let mut waiting = requests.into_iter().map(Some).collect_vec();
    let gather = |first: usize| {
        let (mut group, mut next) = (BTreeMap::new(), vec![first]);
        while let Some(at) = next.pop() {
            if let Some(request) = waiting[at].take() {
                next.extend(request.addresses.iter().filter_map(|it| sharers.remove(it)).flatten());
                group.insert(at, request);
            }
        }
        (!group.is_empty()).then(|| group.into_values().collect())
    };
    (0..count).filter_map(gather).collect()
}
