//! Keeps [`WAKE_ANNOTATION`] on a Service from when it is idled until its first pod is ready.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::decision::Decision;
use super::patcher::{Patch, Target};
use crate::cluster::State;
use crate::idling::api::WAKE_ANNOTATION;
use crate::services::Endpoints;
use crate::settings::Settings;
use crate::util::Name;

/// How long clients wait for the first pod before they are rejected again. Linux repeats a SYN for about as long.
const MAX_WAKING_TIME: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Waking {
    /// For each Service that is no longer idled and has no pod yet, when its clients stop waiting.
    deadlines: HashMap<Name, Instant>,
    /// The first of those that was still ahead at the last decision.
    pub next_deadline: Option<Instant>,
}

impl Waking {
    pub fn mark(&mut self, state: &State, settings: &Settings, decision: &mut Decision) {
        let now = Instant::now();
        let former_deadlines = std::mem::take(&mut self.deadlines);
        for (name, service) in state.idling() {
            let needs_mark = if !service.is_served_by_agent(settings.services) {
                false
            } else if service.idling.is_idled {
                true
            } else if Endpoints::new(name, service, state, settings.gates).any_serves() {
                false
            } else {
                let deadline = former_deadlines.get(name).copied().unwrap_or(now + MAX_WAKING_TIME);
                self.deadlines.insert(name.clone(), deadline);
                now < deadline
            };
            if needs_mark != service.idling.is_marked {
                let value = if needs_mark { Some("true") } else { None };
                let body = json!({"metadata": {"annotations": {WAKE_ANNOTATION: value}}});
                decision.patches.push(Patch::new(Target::Service(name.clone()), body));
            }
        }
        self.next_deadline = self.deadlines.values().copied().filter(|&end| end > now).min();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[tokio::test(start_paused = true)]
    async fn a_service_whose_pods_never_come_rejects_its_clients_again() {
        let state = state(all![web().annotate(WAKE_ANNOTATION, "true")]);
        let mut waking = Waking::default();
        let mut patches = || {
            let mut decision = Decision::default();
            waking.mark(&state, &Settings::default(), &mut decision);
            let bodies: Vec<_> = decision.patches.into_iter().map(|patch| patch.body).collect();
            (bodies, waking.next_deadline)
        };
        let end = Instant::now() + MAX_WAKING_TIME;
        assert_eq!(patches(), (vec![], Some(end)));
        tokio::time::advance(MAX_WAKING_TIME).await;
        let removal = json!({"metadata": {"annotations": {WAKE_ANNOTATION: null}}});
        assert_eq!(patches(), (vec![removal], None));
    }
}
