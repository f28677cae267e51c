//! Remembers lasting conditions, so that each is told once and not at every sync.

use std::collections::HashMap;
use std::hash::Hash;

#[derive(Debug)]
pub struct Said<K, V>(HashMap<K, Vec<V>>);

impl<K, V> Default for Said<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq + Clone, V: PartialEq + Clone> Said<K, V> {
    /// Takes all that holds for `subject` now, and returns what is new.
    pub fn news(&mut self, subject: &K, now: Vec<V>) -> Vec<V> {
        let before = self.0.remove(subject).unwrap_or_default();
        let news = now.iter().filter(|condition| !before.contains(condition)).cloned().collect();
        if !now.is_empty() {
            self.0.insert(subject.clone(), now);
        }
        news
    }
}
