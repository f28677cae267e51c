//! Keeps a new leader from granting an address while an earlier leader's patch could still land.
//!
//! Every patch names the version of the Service that it was decided on. So the new leader lists the
//! Services again, and then moves each one that the earlier leader may have patched to a new version.

use std::collections::HashMap;

use itertools::chain;
use serde_json::json;

use super::decision::{Decision, DecisionInputs};
use super::patcher::{Patch, Target};
use crate::cluster::State;
use crate::pools::allocator::Allocation;
use crate::services::is_frozen_for_addresses;
use crate::util::{Name, Text};

pub const FENCE_ANNOTATION: &str = "ovn-nb-agent/fence";

pub struct Fencing {
    term: i32,
    stage: Stage,
}

enum Stage {
    /// No pool has been seen in this term.
    Idle,
    /// The Services are being listed again, so that all that earlier leaders wrote is seen.
    Listing,
    /// These Services, at these versions, may have an earlier leader's patch on its way.
    Patching(HashMap<Name, Text>),
    Done,
}

impl Fencing {
    pub fn new(term: i32) -> Self {
        Self { term, stage: Stage::Idle }
    }

    /// Call it when another allocator, such as MetalLB's controller, has just stopped.
    pub fn start_over(&mut self) {
        self.stage = Stage::Idle;
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.stage, Stage::Listing | Stage::Patching(_))
    }

    /// Goes through as many stages as it can, and says whether the allocation may be written.
    pub fn advance(
        &mut self,
        allocation: &Allocation,
        inputs: DecisionInputs,
        decision: &mut Decision,
    ) -> bool {
        loop {
            match &mut self.stage {
                Stage::Idle if allocation.used.is_empty() => return true,
                Stage::Idle => {
                    decision.needs_fresh_services = true;
                    self.stage = Stage::Listing;
                    return false;
                }
                Stage::Listing if !inputs.has_listed_services => return false,
                Stage::Listing => self.stage = Stage::Patching(unsettled(allocation, inputs)),
                Stage::Patching(services) => {
                    services.retain(|name, listed_version| {
                        let is_refused = inputs.pending.is_refused(&Target::Service(name.clone()));
                        version_of(name, inputs.state) == Some(listed_version) && !is_refused
                    });
                    if !services.is_empty() {
                        let patches = services.keys().map(|name| fence_patch(name, self.term));
                        decision.patches.extend(patches);
                        return false;
                    }
                    self.stage = Stage::Done;
                }
                Stage::Done => return true,
            }
        }
    }
}

/// The Services to which an earlier leader may have been giving an address, with their versions.
fn unsettled(allocation: &Allocation, inputs: DecisionInputs) -> HashMap<Name, Text> {
    let DecisionInputs { state, settings, .. } = inputs;
    let waiting = allocation
        .assignments
        .iter()
        .filter(|assignment| !assignment.refusals.is_empty() || assignment.changes_addresses())
        .map(|assignment| assignment.name);
    let frozen = state
        .pool_users()
        .map(|(name, _)| name)
        .filter(|name| is_frozen_for_addresses(name, state, settings));
    chain(waiting, frozen)
        .filter_map(|name| Some((name.clone(), version_of(name, state)?.clone())))
        .collect()
}

fn version_of<'a>(service: &Name, state: &'a State) -> Option<&'a Text> {
    Some(&state.services.object(service)?.version)
}

/// A patch whose only effect is a new `resourceVersion`.
fn fence_patch(service: &Name, term: i32) -> Patch {
    let mark = format!("{term}-{:08x}", fastrand::u32(..));
    let body = json!({"metadata": {"annotations": {FENCE_ANNOTATION: mark}}});
    Patch::new(Target::Service(service.clone()), body)
}
