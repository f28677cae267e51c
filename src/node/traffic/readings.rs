//! Remembers what each counter last said, and so turns new readings into increments.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::flows::{Action, Filter, Flow, FlowKey, Stage};
use crate::node::nft::counters::{Counter, CounterKey};
use crate::rpc::traffic::Counts;
use crate::util::net::Destination;
use crate::util::pairs;

/// Only the counters that have counted something are here, so an unused Service costs no memory.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Readings {
    #[serde(with = "pairs")]
    pub flows: BTreeMap<FlowKey, Flow>,
    #[serde(with = "pairs")]
    host: BTreeMap<CounterKey, HostReading>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct HostReading {
    counter: Counter,
    /// Whether the last read lacked the counter. The kernel can skip an element of a set that is growing.
    was_missing: bool,
}

/// Whether a flow has been replaced, and its count does not tell how.
///
/// ovn-controller usually deletes a flow and adds its successor, which starts at zero. After a recompute it overwrites
/// the flow instead, and the count goes on. Only then can the flow have counted more than its new group.
pub fn is_in_doubt(earlier: &Flow, flow: &Flow) -> bool {
    earlier.cookie != flow.cookie && (1..=flow.packets).contains(&earlier.packets)
}

/// The groups that have counted all that their flows have, so that those flows started at zero with them.
fn groups_that_explain(
    flows: &BTreeMap<FlowKey, Flow>,
    buckets: &BTreeMap<u32, Vec<u64>>,
) -> BTreeSet<u32> {
    let mut of_flows = BTreeMap::<u32, u64>::new();
    for flow in flows.values() {
        if let Action::Group(id) = flow.action
            && buckets.contains_key(&id)
        {
            *of_flows.entry(id).or_default() += flow.packets;
        }
    }
    of_flows.retain(|id, packets| *packets <= buckets[id].iter().sum());
    of_flows.into_keys().collect()
}

impl Readings {
    /// Whether a flow needs a reading. The successor of a used flow does even while it is unused.
    pub fn needs(&self, key: &FlowKey, flow: &Flow) -> bool {
        flow.packets > 0 || self.flows.contains_key(key)
    }

    /// The flows that a read with `filters` shows to be gone.
    pub fn gone(&self, filters: &[Filter], found: &BTreeMap<FlowKey, Flow>) -> Vec<FlowKey> {
        let searches =
            filters.iter().filter(|filter| !matches!(filter, Filter::Cookie(_))).collect_vec();
        if searches.is_empty() {
            return Vec::new();
        }
        let is_gone = |key: &&FlowKey| {
            searches.iter().any(|filter| filter.proves_gone(key)) && !found.contains_key(key)
        };
        self.flows.keys().filter(is_gone).copied().collect()
    }

    /// Takes in the flows that a read has found, and returns what each has counted since the last.
    /// `buckets` has the groups of the flows that are [in doubt](is_in_doubt).
    pub fn update_flows(
        &mut self,
        found: &BTreeMap<FlowKey, Flow>,
        buckets: &BTreeMap<u32, Vec<u64>>,
    ) -> Vec<(FlowKey, Counts)> {
        let restarted_groups = groups_that_explain(found, buckets);
        let mut increments = Vec::new();
        // A VIP's affinity check sorts before its balancing flow.
        for (&key, &flow) in found {
            let has_restarted = |earlier: &Flow| match flow.action {
                Action::Group(id) if is_in_doubt(earlier, &flow) => restarted_groups.contains(&id),
                Action::Group(_) | Action::Reject | Action::Other => flow.packets < earlier.packets,
            };
            let earlier = self.flows.insert(key, flow).filter(|earlier| !has_restarted(earlier));
            let packets = flow.packets - earlier.map_or(0, |earlier| earlier.packets);
            let bytes = flow.bytes.saturating_sub(earlier.map_or(0, |earlier| earlier.bytes));
            let counts = match key.stage {
                Stage::Packets => Counts { packets, bytes, ..Counts::default() },
                Stage::AffinityCheck => Counts { connections: packets, ..Counts::default() },
                Stage::Balancing => Counts {
                    connections: if self.has_affinity(&key) { 0 } else { packets },
                    rejected: if flow.action == Action::Reject { packets } else { 0 },
                    ..Counts::default()
                },
            };
            increments.push((key, counts));
        }
        increments
    }

    pub fn has_affinity(&self, key: &FlowKey) -> bool {
        self.flows.contains_key(&FlowKey { stage: Stage::AffinityCheck, ..*key })
    }

    pub fn flows_to(&self, destination: Destination) -> impl Iterator<Item = (&FlowKey, &Flow)> {
        let first = FlowKey { destination, datapath: 0, stage: Stage::Packets };
        self.flows.range(first..).take_while(move |(key, _)| key.destination == destination)
    }

    /// Takes in all of the host's counters, and returns what each has counted since the last read.
    pub fn update_host(
        &mut self,
        found: BTreeMap<CounterKey, Counter>,
    ) -> Vec<(CounterKey, Counter)> {
        self.host.retain(|key, reading| {
            let is_kept = found.contains_key(key) || !reading.was_missing;
            reading.was_missing |= !found.contains_key(key);
            is_kept
        });
        let mut increments = Vec::new();
        for (key, counter) in found {
            let earlier = match self.host.insert(key, HostReading { counter, was_missing: false }) {
                // The element has expired, and this is a new one.
                Some(earlier)
                    if earlier.was_missing && counter.packets < earlier.counter.packets =>
                {
                    Counter::default()
                }
                Some(earlier) => earlier.counter,
                None => Counter::default(),
            };
            // A counter falls back a little when it is copied to a new table, and must not be counted again then.
            let packets = counter.packets.saturating_sub(earlier.packets);
            if packets > 0 {
                let bytes = counter.bytes.saturating_sub(earlier.bytes);
                increments.push((key, Counter { packets, bytes }));
            }
        }
        increments
    }
}
