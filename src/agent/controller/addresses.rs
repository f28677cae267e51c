//! Writes allocations, once no earlier leader's can still land.

use std::collections::HashMap;

use itertools::Itertools;

use super::patches::{self, Decision};
use crate::base::Name;
use crate::base::Text;
use crate::base::metrics::Metrics;
use crate::base::settings::Settings;
use crate::ipam::{self, Allocation, Refusal};
use crate::k8s::{ObjectEvent, Patcher, Pool, Service, State, Target, Watches};
use crate::services::frozen_reason;

pub struct Addresses {
    term: i32,
    stage: Stage,
}

enum Stage {
    /// No pool has been seen in this term.
    Idle,
    /// The Services are being listed anew, so that all that earlier leaders wrote is seen.
    Listing,
    /// These Services, at these versions, may have an earlier leader's patch on its way.
    Fencing(HashMap<Name, Text>),
    Allocating,
}

impl Addresses {
    pub fn new(term: i32) -> Self {
        Self { term, stage: Stage::Idle }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Listing | Stage::Fencing(_))
    }

    pub fn allocate(
        &mut self,
        state: &State,
        settings: &Settings,
        watches: &mut Watches,
        patcher: &Patcher,
        metrics: &Metrics,
        decision: &mut Decision,
    ) {
        if !state.knows_pools() {
            return;
        }
        let allocation = ipam::allocate(state, &patcher.unseen_grants().collect_vec(), settings);
        if !self.is_safe(&allocation, state, watches, patcher, decision) {
            return;
        }
        metrics.set_pools(&allocation.usage);
        for (name, pool) in state.pools.iter() {
            decision.patches.extend(patches::pool_patches(
                name,
                pool,
                allocation.usage[name],
                state,
            ));
        }
        for assignment in &allocation.assignments {
            decision.patches.extend(patches::status_patch(assignment, state));
            let warning =
                |why: &Refusal| ObjectEvent::warning(assignment.name, state, why.reason(), why);
            decision.warnings.extend(assignment.refusals.iter().map(warning));
        }
        for (name, why) in &allocation.invalid_pools {
            let uid = state.pools.object(name).map(|pool| pool.uid.clone()).unwrap_or_default();
            let message = format_args!("it gives out no address: {why}");
            decision.warnings.push(ObjectEvent::warning_on::<Pool>(
                name,
                uid,
                "InvalidPool",
                message,
            ));
        }
    }

    fn is_safe(
        &mut self,
        allocation: &Allocation,
        state: &State,
        watches: &mut Watches,
        patcher: &Patcher,
        decision: &mut Decision,
    ) -> bool {
        let version =
            |name: &Name| state.services.object(name).map(|object| object.version.clone());
        loop {
            self.stage = match &mut self.stage {
                Stage::Idle if allocation.usage.is_empty() => return true,
                Stage::Idle => {
                    watches.watch::<Service>();
                    Stage::Listing
                }
                Stage::Listing if !watches.have_loaded::<Service>() => return false,
                Stage::Listing => {
                    let waiting = (allocation.assignments.iter()).filter(|it| {
                        !it.refusals.is_empty() || patches::status_patch(it, state).is_some()
                    });
                    let frozen = state
                        .pool_users()
                        .map(|(name, _)| name)
                        .filter(|it| frozen_reason(it, state).is_some());
                    let names = waiting.map(|it| it.name).chain(frozen);
                    Stage::Fencing(
                        names.filter_map(|it| Some((it.clone(), version(it)?))).collect(),
                    )
                }
                Stage::Fencing(open) => {
                    open.retain(|name, listed| {
                        version(name).as_ref() == Some(listed)
                            && !patcher.is_refused(&Target::Service(name.clone()))
                    });
                    decision
                        .patches
                        .extend(open.keys().map(|name| patches::fence(name, self.term)));
                    if !open.is_empty() {
                        return false;
                    }
                    Stage::Allocating
                }
                Stage::Allocating => return true,
            };
        }
    }
}
