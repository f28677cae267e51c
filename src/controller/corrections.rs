//! Keeps the leader out of an endless fight with another controller over one field.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::util::Name;

/// A field that has had to be corrected this often within the window is left alone until that has passed.
const MAX_CORRECTIONS: usize = 6;
const WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Corrections(HashMap<Name, Vec<Instant>>);

impl Corrections {
    pub fn note(&mut self, service: &Name) {
        self.0.entry(service.clone()).or_default().push(Instant::now());
    }

    pub fn forget(&mut self, service: &Name) {
        self.0.remove(service);
    }

    pub fn expire(&mut self) {
        self.0.retain(|_, times| {
            times.retain(|time| time.elapsed() < WINDOW);
            !times.is_empty()
        });
    }

    pub fn is_paused(&self, service: &Name) -> bool {
        self.0.get(service).is_some_and(|times| times.len() >= MAX_CORRECTIONS)
    }

    /// When the first pause ends.
    pub fn deadline(&self) -> Option<Instant> {
        let paused = self.0.values().filter(|times| times.len() >= MAX_CORRECTIONS);
        paused.map(|times| times[0] + WINDOW).min()
    }
}
