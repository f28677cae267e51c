//! Elects one node for each group of requests that addresses tie together.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::{Itertools, chain};

use super::outcome::Outcome;
use super::reachability::Reachability;
use super::request::{Request, Role};
use super::standbys::failover_order;
use super::verdict::Verdict;
use crate::base::Name;
use crate::k8s::{Node, State};

/// A host stays while it remains a candidate, unless it is ejected, out of service or cordoned and
/// another is not.
/// A vacancy goes to the first standby, which may be acting already. Failing that, it goes to the
/// candidate that MetalLB would choose, or else to that with the fewest groups, and then by name.
pub fn elect<'a>(
    requests: Vec<Request<'a>>,
    state: &'a State,
    reachability: &Reachability,
) -> Vec<Outcome<'a>> {
    let verdict = &|node: &str| Verdict::of(node, &state.liveness, reachability);
    let groups = group(requests).into_iter().map(|requests| Group::new(requests, state, verdict));
    let mut groups = groups.collect_vec();
    let mut load: HashMap<&str, usize> = groups.iter().filter_map(|group| group.host).counts();
    for group in groups.iter_mut().filter(|group| group.host.is_none()) {
        let standbys = group.met.iter().flat_map(|it| it.failover_order).unique().collect_vec();
        let rank = |&(name, node): &(&'a str, &Node)| {
            let place = standbys.iter().position(|&standby| standby == name).unwrap_or(usize::MAX);
            let hash = group.met.iter().find_map(|request| request.metallb_rank(name));
            (drawback(node, verdict(name)), place, hash, load.get(name).copied(), name)
        };
        let best = group.usable(verdict).min_by_key(rank);
        group.host = best.map(|(name, _)| name).inspect(|host| *load.entry(host).or_default() += 1);
    }
    let outcomes = |Group { met, unmet, host, .. }: Group<'a>| {
        // Across a split, a standby would announce beside its host.
        let has_standbys = state.liveness.observer.is_some() && !state.liveness.is_split;
        let with_standbys = host.filter(|_| has_standbys);
        let order = with_standbys.map(|it| failover_order(it, &met, state, verdict, &mut load));
        let order = order.unwrap_or_default();
        let met = met.into_iter().map(move |request| Outcome {
            request,
            host,
            failover_order: order.clone(),
        });
        let vacant = |request| Outcome { request, host: None, failover_order: Vec::new() };
        chain(met, unmet.into_iter().map(vacant))
    };
    groups.into_iter().flat_map(outcomes).collect()
}

/// Why a candidate is used only for want of a better, from the least to the worst.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Drawback {
    None,
    Cordoned,
    Failed,
}

fn drawback(node: &Node, verdict: Verdict) -> Drawback {
    if !verdict.keeps_addresses() {
        Drawback::Failed
    } else if node.cordoned {
        Drawback::Cordoned
    } else {
        Drawback::None
    }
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
        let suits_all = |host: &&str| {
            let node =
                state.node(host).filter(|node| drawback(node, verdict(host)) == Drawback::None);
            node.is_some_and(|node| {
                requests.iter().all(|it| it.rejection(host, node, verdict(host)).is_none())
            })
        };
        let first = incumbents(&requests).next();
        if let Some(host) = first.filter(suits_all) {
            return Self { met: requests, host: Some(host), ..Self::default() };
        }

        let mut group = Self::narrow(requests, state, verdict);
        let best = group.usable(verdict).map(|(name, node)| drawback(node, verdict(name))).min();
        let is_frozen = group.met.iter().any(|request| request.is_frozen);
        let borne = best.unwrap_or(Drawback::Failed).max(if is_frozen {
            Drawback::Cordoned
        } else {
            Drawback::None
        });
        let stays = |host: &&str| {
            let mut candidates = group.candidates.iter();
            candidates.any(|(name, node)| name == host && drawback(node, verdict(name)) <= borne)
                || state.nodes.is_malformed(&Name::global(host))
        };
        let host = incumbents(&group.met).unique().find(stays);
        group.host = host;
        group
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
