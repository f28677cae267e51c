//! Values by a key that need not be unique.

use std::hash::Hash;

use foldhash::HashMap;
use smallvec::SmallVec;

#[derive(Debug)]
pub struct Index<K, V>(HashMap<K, SmallVec<[V; 1]>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq + Clone, V: Ord + Clone> Index<K, V> {
    /// In order.
    pub fn get(&self, key: &K) -> &[V] {
        self.0.get(key).map_or(&[], |values| values)
    }

    pub fn set(&mut self, key: K, value: &V, present: bool) {
        let values = self.0.entry(key.clone()).or_default();
        match (values.binary_search(value), present) {
            (Err(at), true) => values.insert(at, value.clone()),
            (Ok(at), false) => drop(values.remove(at)),
            _ => {}
        }
        if values.is_empty() {
            self.0.remove(&key);
        }
    }
}
