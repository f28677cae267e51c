//! Records on each Service what every agent must agree on: its last valid controls, and its failing endpoints.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use itertools::Itertools;
use serde_json::{Map, json};

use super::decision::Decision;
use super::patcher::{self, Patch};
use crate::active_checks::Verdict;
use crate::cluster::State;
use crate::kube::ObjectEvent;
use crate::services::api::{FAILING_ANNOTATION, LAST_VALID_ANNOTATION, LastValid, TrafficControls};
use crate::services::frozen_reason;
use crate::services::health::{Target, all_targets, are_endpoints_used};
use crate::settings::Settings;
use crate::util::Name;
use crate::util::text::some_of;

/// How many endpoints an Event lists.
const MAX_NAMED: usize = 5;

#[derive(Default)]
pub struct Checks {
    /// The targets of the last decision.
    pub targets: BTreeSet<Target>,
    pub verdicts: HashMap<Target, Verdict>,
}

impl Checks {
    pub fn record(&mut self, state: &State, settings: &Settings, decision: &mut Decision) {
        let mut failing_by_service = BTreeMap::new();
        self.targets.clear();
        for (name, targets) in all_targets(state, settings) {
            match targets {
                Ok(targets) => {
                    failing_by_service.insert(name, self.failing(name, &targets, state));
                    decision.warnings.extend(self.unheard(name, &targets, state));
                    self.targets.extend(targets);
                }
                Err(why) => {
                    decision.warnings.push(ObjectEvent::warning(
                        name,
                        state,
                        "NotChecked",
                        why.message(),
                    ));
                }
            }
        }
        self.verdicts.retain(|target, _| self.targets.contains(target));

        for name in state.controlled() {
            // Some of a frozen Service's slices may be unreadable, and their records must not be lost.
            if frozen_reason(name, state).is_none() {
                let failing = failing_by_service.remove(name).unwrap_or_default();
                decision.patches.extend(patch(name, &failing, state, settings));
            }
        }
    }

    /// The addresses that fail, sorted. An endpoint without a verdict stays as it is recorded, so that a new leader
    /// or a restarting node agent changes nothing.
    fn failing(&self, name: &Name, targets: &BTreeSet<Target>, state: &State) -> Vec<IpAddr> {
        let is_recorded =
            |address| state.controls_of(name).is_some_and(|controls| controls.is_failing(address));
        let failing = targets.iter().filter(|target| match self.verdicts.get(target) {
            Some(Verdict::Passing) => false,
            Some(Verdict::Failing) => true,
            Some(Verdict::Unheard) | None => is_recorded(target.socket.ip()),
        });
        failing.map(|target| target.socket.ip()).sorted().dedup().collect()
    }

    fn unheard(
        &self,
        name: &Name,
        targets: &BTreeSet<Target>,
        state: &State,
    ) -> Option<ObjectEvent> {
        let unheard =
            targets.iter().filter(|target| self.verdicts.get(target) == Some(&Verdict::Unheard));
        let nodes: BTreeSet<_> = unheard.filter_map(|target| target.node.as_ref()).collect();
        if nodes.is_empty() {
            return None;
        }
        let nodes = some_of(nodes, MAX_NAMED);
        let message = format_args!(
            "its endpoints on {nodes} keep their last verdicts, because the node agent there gives none on its probe port"
        );
        Some(ObjectEvent::warning(name, state, "NotChecked", message))
    }
}

fn patch(name: &Name, failing: &[IpAddr], state: &State, settings: &Settings) -> Option<Patch> {
    let controls = state.services.get(name)?.controls();
    let mut last_valid = LastValid::default();
    if are_endpoints_used(name, state, settings) {
        last_valid = values_in_force(name, controls, state);
    }
    // A null removes an annotation.
    let mut changes = Map::new();
    let mut events = Vec::new();
    if last_valid != controls.recorded {
        let text = if last_valid == LastValid::default() {
            None
        } else {
            Some(json!(last_valid).to_string())
        };
        changes.insert(LAST_VALID_ANNOTATION.into(), json!(text));
    }
    if failing != controls.failing {
        let text = if failing.is_empty() { None } else { Some(failing.iter().join(",")) };
        changes.insert(FAILING_ANNOTATION.into(), json!(text));
        events = health_events(name, &controls.failing, failing, state);
    }
    if changes.is_empty() {
        return None;
    }
    let body = json!({"metadata": {"annotations": changes}});
    Some(Patch { events, ..Patch::new(patcher::Target::Service(name.clone()), body) })
}

fn values_in_force(name: &Name, controls: &TrafficControls, state: &State) -> LastValid {
    let weights = state.own_slices_of(name).filter_map(|slice| {
        let weight = slice.weight.as_ref()?;
        Some((weight.slice.clone(), weight.in_force(&controls.recorded)?))
    });
    LastValid { annotations: controls.in_force.clone(), weights: weights.collect() }
}

fn health_events(
    name: &Name,
    before: &[IpAddr],
    now: &[IpAddr],
    state: &State,
) -> Vec<ObjectEvent> {
    let only_in = |list: &[IpAddr], other: &[IpAddr]| {
        some_of(list.iter().filter(|address| other.binary_search(address).is_err()), MAX_NAMED)
    };
    let mut events = Vec::new();
    let failed = only_in(now, before);
    if !failed.is_empty() {
        let message = format_args!("its health check fails at {failed}");
        events.push(ObjectEvent::warning(name, state, "EndpointFailing", message));
    }
    let cleared = only_in(before, now);
    if !cleared.is_empty() {
        let message = format_args!("its health check passes, or is no longer made, at {cleared}");
        events.push(ObjectEvent::normal(name, state, "EndpointCleared", message));
    }
    events
}
