//! Turns weights and consistent hashing into a list of slots.
//!
//! OVN and nftables can only pick evenly from a list. So a backend with a larger weight gets more slots. Both pick a
//! slot by its position, so a flow moves only if its own slot gets another backend.

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::api::Algorithm;
use super::backend::Backend;
use crate::cluster::{Service, State};
use crate::util::Name;

/// `ovs-ofctl dump-groups` aborts ovs-vswitchd on a group of 1,000 buckets, so lists stay well below that.
/// The number is prime, which [`Preferences`] needs.
pub const MAX_SLOTS: usize = 509;

/// Under consistent hashing, a backend may have this much less or more than an even part. Exactly even parts would
/// make slots move between backends that stay.
const MIN_LOAD: f64 = 0.7;
const MAX_LOAD: f64 = 1.14;

/// What a consistent hash is taken of.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum HashOf {
    /// The client's address and port.
    Flow,
    /// The client's address alone.
    Client,
}

/// A backend, with all that decides its part.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Weighted {
    pub backend: Backend,
    /// The position of the backend's Service among the shares, and that Service's weight.
    pub share: usize,
    pub share_weight: u16,
    /// The backend's weight among those of its Service.
    pub weight: u16,
}

/// The backends that have one share and one weight, and so equal parts.
struct Class {
    backends: Vec<Backend>,
    /// The part of all connections that they get together, from 0 to 1.
    part: f64,
}

/// What a Service's backends are picked by, or `None` if they need not be picked consistently.
///
/// OVN remembers a client for each port, which would part a call's signalling from its media. So a Service with
/// affinity and port ranges hashes the client too.
pub fn consistent_hash(service: &Service) -> Option<HashOf> {
    let is_maglev = service.controls().algorithm == Algorithm::Maglev;
    if service.affinity.is_some() && (is_maglev || service.has_port_ranges()) {
        return Some(HashOf::Client);
    }
    if is_maglev { Some(HashOf::Flow) } else { None }
}

/// Whether a Service has shares, or a slice with a weight.
pub fn is_weighted(name: &Name, state: &State) -> bool {
    if !state.is_controlled(name) {
        return false;
    }
    let has_shares = state.controls_of(name).is_some_and(|controls| !controls.shares.is_empty());
    has_shares || state.own_slices_of(name).any(|slice| slice.weight.is_some())
}

/// The slots for some sorted backends, none with a weight of 0. Returns `None` if each needs just one slot.
pub fn slots(backends: &[Weighted], hash: Option<HashOf>) -> Option<Vec<Backend>> {
    let is_one_class = backends.iter().map(|member| (member.share, member.weight)).all_equal();
    if backends.iter().map(|member| member.backend).all_equal() || (is_one_class && hash.is_none())
    {
        return None;
    }
    let classes = classes(backends);
    if hash.is_some() {
        return Some(consistent_slots(&classes));
    }
    let length = exact_length(&classes).unwrap_or(MAX_SLOTS);
    let mut slots = Vec::with_capacity(length);
    for (class, quota) in classes.iter().zip(quotas(&classes, length)) {
        slots.extend(class.backends.iter().cycle().take(quota));
    }
    slots.sort();
    Some(slots)
}

/// Divides the connections among the shares that have a backend, and each share by its backends' weights.
fn classes(backends: &[Weighted]) -> Vec<Class> {
    let mut share_weights = BTreeMap::<usize, f64>::new();
    let mut weight_in_share = BTreeMap::<usize, f64>::new();
    for member in backends {
        share_weights.insert(member.share, member.share_weight.into());
        *weight_in_share.entry(member.share).or_default() += f64::from(member.weight);
    }
    let total: f64 = share_weights.values().sum();

    let mut classes = BTreeMap::<(usize, u16), Class>::new();
    for &Weighted { backend, share, weight, .. } in backends {
        let class =
            classes.entry((share, weight)).or_insert(Class { backends: Vec::new(), part: 0.0 });
        class.backends.push(backend);
        class.part += share_weights[&share] / total * f64::from(weight) / weight_in_share[&share];
    }
    classes.into_values().collect()
}

/// The length of the shortest list that gives every backend exactly its part, if one is short enough.
fn exact_length(classes: &[Class]) -> Option<usize> {
    const ROUNDING_ERROR: f64 = 1e-9;
    (1..=MAX_SLOTS).find(|&length| {
        classes.iter().all(|class| {
            let slots_each = class.part * length as f64 / class.backends.len() as f64;
            slots_each > 0.5 && (slots_each - slots_each.round()).abs() < ROUNDING_ERROR
        })
    })
}

/// How many of `length` slots each class gets. A tiny part gets one slot, so that a small canary is not left out.
fn quotas(classes: &[Class], length: usize) -> Vec<usize> {
    let mut quotas = vec![0; classes.len()];
    for _ in 0..length {
        let need = |&position: &usize| {
            let has_none = quotas[position] == 0;
            (has_none, classes[position].part * length as f64 - quotas[position] as f64)
        };
        let neediest = (0..classes.len())
            .reduce(|best, other| if need(&other) > need(&best) { other } else { best });
        quotas[neediest.unwrap_or_default()] += 1;
    }
    quotas
}

/// The order in which a backend asks for the slots, as in Maglev (NSDI 2016, section 3.4). It does not depend on the
/// port, so all nodes, all releases and all ports of a Service have the same order.
#[derive(Clone, Copy)]
struct Preferences([Stride; 2]);

/// Visits each slot once, since their number is prime.
#[derive(Clone, Copy)]
struct Stride {
    offset: usize,
    skip: usize,
}

impl Preferences {
    /// `occurrence` tells apart the backends that have one address.
    fn new(address: IpAddr, occurrence: usize) -> Self {
        let digest = Sha256::digest(format!("{address} {occurrence}"));
        let number = |at: usize| usize::from(u16::from_be_bytes([digest[at], digest[at + 1]]));
        let stride = |at: usize| Stride {
            offset: number(at) % MAX_SLOTS,
            skip: number(at + 2) % (MAX_SLOTS - 1) + 1,
        };
        Self([stride(0), stride(4)])
    }

    /// With one stride, two backends that drew the same skip would contend for slot after slot. Cubing between two
    /// strides breaks that up. It is a permutation too, because 3 does not divide `MAX_SLOTS - 1`.
    fn slot(self, rank: usize) -> usize {
        let [first, second] = self.0;
        second.at(first.at(rank).pow(3) % MAX_SLOTS)
    }
}

impl Stride {
    fn at(self, step: usize) -> usize {
        (self.offset + step * self.skip) % MAX_SLOTS
    }
}

/// A backend that is collecting slots.
struct Taker {
    backend: Backend,
    preferences: Preferences,
    class: usize,
    taken: usize,
    min: usize,
    max: usize,
}

/// Gives each slot to the backend that ranks it highest, among those that still have room.
///
/// In Maglev a backend that finds its slot taken tries its next one at once. In a list this short, that moves a
/// quarter more flows when a backend leaves. Here it loses its turn instead.
fn consistent_slots(classes: &[Class]) -> Vec<Backend> {
    let mut takers = Vec::new();
    let mut occurrences = BTreeMap::<IpAddr, usize>::new();
    // For each class, the slots of its quota that are beyond its backends' minimums.
    let mut spare = Vec::new();
    for (class, (Class { backends, .. }, quota)) in
        classes.iter().zip(quotas(classes, MAX_SLOTS)).enumerate()
    {
        let even = quota as f64 / backends.len() as f64;
        let min = if even < 1.0 { 0 } else { ((even * MIN_LOAD) as usize).max(1) };
        let max = (even * MAX_LOAD).ceil() as usize;
        spare.push(quota - min * backends.len());
        for &backend in backends {
            let occurrence = occurrences.entry(backend.address).or_default();
            *occurrence += 1;
            let preferences = Preferences::new(backend.address, *occurrence);
            takers.push(Taker { backend, preferences, class, taken: 0, min, max });
        }
    }
    // A tie goes to the lowest address, whatever the weights are.
    takers.sort_by_key(|taker| taker.backend);

    let mut slots = [None; MAX_SLOTS];
    for rank in 0..MAX_SLOTS {
        takers.retain_mut(|taker| {
            let needs_spare = taker.taken >= taker.min;
            if taker.taken == taker.max || (needs_spare && spare[taker.class] == 0) {
                return false;
            }
            let slot = &mut slots[taker.preferences.slot(rank)];
            if slot.is_none() {
                *slot = Some(taker.backend);
                taker.taken += 1;
                spare[taker.class] -= usize::from(needs_spare);
            }
            true
        });
    }
    slots.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests;
