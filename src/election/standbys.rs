//! Chooses the nodes that take over from a host that dies, with no leader to ask.

use std::collections::HashMap;

use itertools::{Itertools, chain};

use super::request::Request;
use super::verdict::Verdict;
use crate::k8s::{Node, State};

const STANDBYS: usize = 2;

/// The host and then its standbys, or nothing if it has none. A standby stays while it is a
/// candidate. A new one is in another zone if can be, and has the least `load`. A node that is back from
/// an ejection, and is waiting out its return, is better than no standby.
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
            && requests.iter().all(|it| it.rejection(name, node, verdict(name)).is_none())
    };
    let named = |name: &'a str| Some((name, state.node(name)?));
    let former = requests.iter().flat_map(|it| it.failover_order).map(|name| name.as_str());
    let former = former.unique().filter(|&name| name != host).collect_vec();
    let kept = former.iter().copied().filter(|name| verdict(name).keeps_addresses());
    let kept = kept.filter_map(named).filter(suits);
    let mut order = chain(named(host), kept.take(STANDBYS)).collect_vec();
    let knows_candidates = requests.iter().all(|request| !request.lacks_selectors);
    while knows_candidates && (1..=STANDBYS).contains(&order.len()) {
        let pool = match requests.iter().find_map(|it| it.endpoints.as_ref()) {
            Some(with_endpoints) => with_endpoints.iter().copied().filter_map(named).collect_vec(),
            None => state.nodes.iter().map(|(name, node)| (name.name.as_str(), node)).collect(),
        };
        let others = pool.into_iter().filter(|(name, _)| {
            order.iter().all(|(taken, _)| taken != name)
                && (verdict(name) == Verdict::Serving || is_returning(name))
        });
        let rank = |&(name, node): &(&'a str, &Node)| {
            let neighbours = order.iter().filter(|(_, other)| other.zone() == node.zone()).count();
            // Returning nodes keep their order, or each decision could name another.
            let place = former.iter().position(|&other| other == name).unwrap_or(usize::MAX);
            (is_returning(name).then_some(place), neighbours, load.get(name).copied(), name)
        };
        let Some(best) = others.filter(suits).min_by_key(rank) else { break };
        *load.entry(best.0).or_default() += usize::from(order.len() == 1);
        order.push(best);
    }
    order.iter().map(|(name, _)| *name).filter(|_| order.len() > 1).collect()
}
