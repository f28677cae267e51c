//! Values that Services put under keys, with a record of what has changed.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeFrom;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::util::Name;

/// A map in which each entry belongs to a Service.
///
/// A frozen Service keeps its entries, so two Services may have one key. The first by name counts.
#[derive(Debug)]
pub struct Keyed<K, V> {
    entries: BTreeMap<K, Candidates<V>>,
    keys: HashMap<Name, SmallVec<[K; 1]>>,
    changes: Before<K, V>,
}

/// The values under one key, sorted by their Services. Between calls, no key is left with an empty list.
type Candidates<V> = SmallVec<[(Name, V); 1]>;

fn winner<V>(candidates: &[(Name, V)]) -> &V {
    let (_, value) = &candidates[0];
    value
}

/// The value that each changed key had before, or `None` if the key is new.
pub type Before<K, V> = BTreeMap<K, Option<V>>;

impl<K, V> Default for Keyed<K, V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), keys: HashMap::new(), changes: BTreeMap::new() }
    }
}

impl<K: Ord + Copy, V: Clone + PartialEq> Keyed<K, V> {
    pub fn get(&self, key: K) -> Option<&V> {
        self.entries.get(&key)?.first().map(|(_, value)| value)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.entries.iter().map(|(&key, values)| (key, winner(values.as_slice())))
    }

    pub fn range(&self, keys: RangeFrom<K>) -> impl Iterator<Item = (K, &V)> {
        self.entries.range(keys).map(|(&key, values)| (key, winner(values.as_slice())))
    }

    pub fn services(&self) -> impl Iterator<Item = &Name> {
        self.keys.keys()
    }

    pub fn keys_of(&self, service: &Name) -> &[K] {
        self.keys.get(service).map_or(&[], SmallVec::as_slice)
    }

    /// A Service's own entries, even where another's count.
    pub fn entries_of(&self, service: &Name) -> impl Iterator<Item = (K, &V)> {
        self.keys_of(service).iter().filter_map(move |&key| {
            let (_, value) = self.entries[&key].iter().find(|(owner, _)| owner == service)?;
            Some((key, value))
        })
    }

    /// Leaves a Service with exactly these entries.
    pub fn set(&mut self, service: &Name, entries: impl IntoIterator<Item = (K, V)>) {
        for key in self.keys.remove(service).unwrap_or_default() {
            let values = self.about_to_change(key);
            let position = values.partition_point(|(owner, _)| owner < service);
            values.remove(position);
            if values.is_empty() {
                self.entries.remove(&key);
            }
        }
        for (key, value) in entries {
            let values = self.about_to_change(key);
            let position = values.partition_point(|(owner, _)| owner < service);
            values.insert(position, (service.clone(), value));
            self.keys.entry(service.clone()).or_default().push(key);
        }
    }

    /// Leaves a Service with those of its entries that pass a test.
    pub fn retain(&mut self, service: &Name, test: impl Fn(K) -> bool) {
        let kept = self.entries_of(service).filter(|&(key, _)| test(key));
        let kept: Vec<_> = kept.map(|(key, value)| (key, value.clone())).collect();
        self.set(service, kept);
    }

    /// The keys that have changed since the last call.
    pub fn take_changes(&mut self) -> Before<K, V> {
        let mut changes = std::mem::take(&mut self.changes);
        changes.retain(|&key, before| before.as_ref() != self.get(key));
        changes
    }

    /// Records the key's present value, unless an earlier one is recorded, and returns its values for editing.
    fn about_to_change(&mut self, key: K) -> &mut Candidates<V> {
        let values = self.entries.entry(key).or_default();
        self.changes.entry(key).or_insert_with(|| values.first().map(|(_, value)| value.clone()));
        values
    }
}

/// The map is stored as a list of key, Service and value.
impl<K: Serialize, V: Serialize> Serialize for Keyed<K, V> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.entries.iter().flat_map(|(key, values)| {
            values.iter().map(move |(service, value)| (key, service, value))
        }))
    }
}

impl<'de, K, V> Deserialize<'de> for Keyed<K, V>
where
    K: Deserialize<'de> + Ord + Copy,
    V: Deserialize<'de> + Clone + PartialEq,
{
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut by_service = BTreeMap::<Name, BTreeMap<K, V>>::new();
        for (key, service, value) in Vec::deserialize(from)? {
            by_service.entry(service).or_default().insert(key, value);
        }
        let mut keyed = Self::default();
        for (service, entries) in by_service {
            keyed.set(&service, entries);
        }
        Ok(keyed)
    }
}
