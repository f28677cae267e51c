//! Chooses the nodes that take over from a host that dies, with no leader to ask.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::{Itertools, chain};

use super::request::{Request, preference};
use super::verdict::Verdict;
use crate::cluster::{Node, State};

const MAX_STANDBYS: usize = 2;

/// Gives the host and then its standbys, or an empty list if the host has no standby.
///
/// A standby stays while it is a candidate. A new one is the most preferred, in another zone if possible, and has
/// the least `load`.
/// A node that is back from an ejection, and is waiting out its return, is better than no standby.
pub fn failover_order<'a>(
    host: &'a str,
    requests: &[Request<'a>],
    state: &'a State,
    verdict: &impl Fn(&str) -> Verdict,
    load: &mut HashMap<&'a str, usize>,
) -> Vec<&'a str> {
    let liveness = &state.liveness;
    // A standby that has lost sight of a living host would announce beside it.
    let is_split_off =
        |name: &str| liveness.unreachable.contains(name) && !liveness.unreachable.contains(host);
    let is_returning = |name: &str| {
        verdict(name) == Verdict::Ejected
            && !liveness.unreachable.contains(name)
            && !liveness.reported_dead.contains(name)
            && !liveness.troubled.contains_key(name)
    };
    let suits = |&(name, node): &(&str, &Node)| {
        !node.cordoned
            && !is_split_off(name)
            && requests.iter().all(|request| request.rejection(name, node, verdict(name)).is_none())
    };
    let named = |name: &'a str| Some((name, state.node(name)?));
    let recorded =
        requests.iter().flat_map(|request| request.failover_order).map(|name| name.as_str());
    let former = recorded.unique().filter(|&name| name != host).collect_vec();
    let working = former.iter().copied().filter(|name| verdict(name).keeps_addresses());
    let kept = working.filter_map(named).filter(suits).take(MAX_STANDBYS);
    let mut order = chain(named(host), kept).collect_vec();

    let knows_candidates = requests.iter().all(|request| !request.lacks_selectors);
    while knows_candidates && (1..=MAX_STANDBYS).contains(&order.len()) {
        let nodes = match requests.iter().find_map(|request| request.endpoints.as_ref()) {
            Some(with_endpoints) => with_endpoints.iter().copied().filter_map(named).collect_vec(),
            None => state.nodes.iter().map(|(name, node)| (name.name.as_str(), node)).collect(),
        };
        let others = nodes.into_iter().filter(|(name, _)| {
            order.iter().all(|(taken, _)| taken != name)
                && (verdict(name) == Verdict::Serving || is_returning(name))
        });
        let rank = |&(name, node): &(&'a str, &Node)| {
            let in_same_zone =
                order.iter().filter(|(_, other)| other.zone() == node.zone()).count();
            // Returning nodes go last and keep their order, or each decision could name another.
            let place_if_returning = if is_returning(name) {
                Some(former.iter().position(|&other| other == name).unwrap_or(usize::MAX))
            } else {
                None
            };
            let preferred = Reverse(preference(requests, name, node));
            (place_if_returning, preferred, in_same_zone, load.get(name).copied(), name)
        };
        let Some((name, node)) = others.filter(suits).min_by_key(rank) else { break };
        let is_first_standby = order.len() == 1;
        *load.entry(name).or_default() += usize::from(is_first_standby);
        order.push((name, node));
    }
    if order.len() <= 1 {
        return Vec::new();
    }
    order.iter().map(|(name, _)| *name).collect()
}
