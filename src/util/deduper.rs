//! Remembers lasting conditions, so that each is reported once and not at every sync.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

#[derive(Debug)]
pub struct Deduper<K, V>(HashMap<K, HashSet<V>>);

impl<K, V> Default for Deduper<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq + Clone, V: Hash + Eq + Clone> Deduper<K, V> {
    /// Takes all that holds for `subject` now, and returns what is new.
    pub fn fresh(&mut self, subject: &K, now: Vec<V>) -> Vec<V> {
        let before = self.0.remove(subject).unwrap_or_default();
        let fresh = now.iter().filter(|condition| !before.contains(condition)).cloned().collect();
        if !now.is_empty() {
            self.0.insert(subject.clone(), now.into_iter().collect());
        }
        fresh
    }
}
