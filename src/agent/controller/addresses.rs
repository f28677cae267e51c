//! Writes allocations, once no earlier leader's can still land.

use std::collections::HashMap;

use itertools::Itertools;

use super::patches::{self, Decision};
use crate::base::Name;
use crate::base::Text;
use crate::base::metrics::Metrics;
use crate::base::settings::Settings;
use crate::ipam::{self, Allocation, Refusal};
use crate::k8s::metallb::MetalLbPod;
use crate::k8s::{
    ObjectEvent, Patcher, PoolApi, Service, State, Target, Watches, resource_warnings,
};
use crate::services::frozen_reason;

pub struct Addresses {
    term: i32,
    stage: Stage,
    /// Whether MetalLB's controller ran at the last decision.
    has_given_way: bool,
}

enum Stage {
    /// No pool has been seen in this term.
    Idle,
    /// The Services are being listed anew, so that all that earlier allocators wrote is seen.
    Listing,
    /// These Services, at these versions, may have an earlier leader's patch on its way.
    Fencing(HashMap<Name, Text>),
    Allocating,
}

impl Addresses {
    pub fn new(term: i32) -> Self {
        Self { term, stage: Stage::Idle, has_given_way: false }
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
        let controller = state.metallb.pod(MetalLbPod::Controller);
        if std::mem::replace(&mut self.has_given_way, controller.is_some()) && controller.is_none()
        {
            self.stage = Stage::Idle;
        }
        let mut allocation =
            ipam::allocate(state, &patcher.unseen_grants().collect_vec(), settings);
        allocation
            .assignments
            .retain(|it| controller.is_none() || it.api != Some(PoolApi::MetalLb));
        if !self.is_safe(&allocation, state, watches, patcher, decision) {
            return;
        }
        let pools = || state.pools.iter().map(|(name, pool)| (name, pool, allocation.used[name]));
        metrics.set_pools(pools().map(|(name, pool, [v4, v6])| (name, pool.total(), v4 + v6)));
        for (name, pool, used) in pools() {
            let Some(controller) = controller.filter(|_| pool.api == PoolApi::MetalLb) else {
                decision.patches.extend(patches::pool_patches(name, pool, used, state));
                continue;
            };
            let message = format_args!(
                "the agent allocates nothing while MetalLB's controller {controller} runs"
            );
            decision.warnings.push(ObjectEvent::warning_on_pool(
                name,
                state,
                "MetalLBRunning",
                message,
            ));
            decision.patches.extend(patches::finalizer_patch(name, pool, false));
        }
        for assignment in &allocation.assignments {
            decision.patches.extend(patches::status_patch(assignment, state));
            let warning =
                |why: &Refusal| ObjectEvent::warning(assignment.name, state, why.reason(), why);
            decision.warnings.extend(assignment.refusals.iter().map(warning));
        }
        decision.warnings.extend(allocation.pool_warnings(state).chain(resource_warnings(state)));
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
                Stage::Idle if allocation.used.is_empty() => return true,
                Stage::Idle => {
                    watches.watch::<Service>();
                    Stage::Listing
                }
                Stage::Listing if !watches.have_loaded::<Service>() => return false,
                Stage::Listing => {
                    let waiting = (allocation.assignments.iter())
                        .filter(|it| !it.refusals.is_empty() || it.changes_addresses());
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
