//! How much a Service wants each candidate as its announcer.

use std::collections::HashMap;

use crate::cluster::{Node, State};
use crate::pools::api::metallb::L2Advertisement;
use crate::util::Name;

/// This outweighs any sum of `preferredNodeSelectors`.
const EGRESS_HOST_WEIGHT: u64 = 1 << 32;

#[derive(Default)]
pub struct Preference<'a> {
    advertisements: Vec<&'a L2Advertisement>,
    /// The host of an egress service that ovnkube serves.
    egress_host: Option<&'a str>,
    /// No node's weight is higher than this.
    pub best: u64,
}

/// The highest weight of any node for each set of advertisements. Many Services have the same set.
#[derive(Default)]
pub struct BestWeights<'a>(HashMap<Vec<&'a Name>, u64>);

impl<'a> Preference<'a> {
    pub fn new(
        advertisements: &[(&'a Name, &'a L2Advertisement)],
        egress_host: Option<&'a str>,
        state: &State,
        best_weights: &mut BestWeights<'a>,
    ) -> Self {
        let (names, advertisements) = advertisements.iter().copied().unzip();
        let mut preference = Self { advertisements, egress_host, best: 0 };
        if let Some(host) = egress_host
            && let Some(node) = state.node(host)
        {
            preference.best = preference.weight(host, node);
            return preference;
        }
        let best =
            || state.nodes.iter().map(|(name, node)| preference.weight(&name.name, node)).max();
        preference.best = *best_weights.0.entry(names).or_insert_with(|| best().unwrap_or(0));
        preference
    }

    pub fn weight(&self, name: &str, node: &Node) -> u64 {
        let of_advertisements =
            self.advertisements.iter().map(|l2| l2.preference_for(&node.labels));
        let as_egress_host = if self.egress_host == Some(name) { EGRESS_HOST_WEIGHT } else { 0 };
        of_advertisements.map(u64::from).sum::<u64>() + as_egress_host
    }
}
