//! Values that Services put under keys, with a record of what has changed.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeFrom;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::base::Name;

/// A frozen Service keeps its entries, so two Services may have one key. The first by name counts.
#[derive(Debug)]
pub struct Keyed<K, V> {
    entries: BTreeMap<K, SmallVec<[(Name, V); 1]>>,
    keys: HashMap<Name, SmallVec<[K; 1]>>,
    changes: Before<K, V>,
}

/// What each changed key had.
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
        self.entries.iter().map(|(&key, values)| (key, &values[0].1))
    }

    pub fn range(&self, keys: RangeFrom<K>) -> impl Iterator<Item = (K, &V)> {
        self.entries.range(keys).map(|(&key, values)| (key, &values[0].1))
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
            values.remove(values.partition_point(|(owner, _)| owner < service));
            if values.is_empty() {
                self.entries.remove(&key);
            }
        }
        for (key, value) in entries {
            let values = self.about_to_change(key);
            values.insert(
                values.partition_point(|(owner, _)| owner < service),
                (service.clone(), value),
            );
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

    fn about_to_change(&mut self, key: K) -> &mut SmallVec<[(Name, V); 1]> {
        let values = self.entries.entry(key).or_default();
        self.changes.entry(key).or_insert_with(|| values.first().map(|(_, value)| value.clone()));
        values
    }
}

/// It is stored as a list of key, Service and value.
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
