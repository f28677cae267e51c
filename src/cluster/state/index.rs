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
    /// The values under `key`, in sorted order.
    pub fn get(&self, key: &K) -> &[V] {
        self.0.get(key).map_or(&[], |values| values)
    }

    /// Adds `value` under `key` if it is to be `present`, and removes it otherwise.
    pub fn set(&mut self, key: K, value: &V, present: bool) {
        let values = self.0.entry(key.clone()).or_default();
        match values.binary_search(value) {
            Err(at) if present => values.insert(at, value.clone()),
            Ok(at) if !present => {
                values.remove(at);
            }
            _ => {}
        }
        if values.is_empty() {
            self.0.remove(&key);
        }
    }
}
