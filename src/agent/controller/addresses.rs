//! Writes allocations, once no earlier leader's can still land.

use std::collections::HashMap;

use itertools::Itertools;

use super::patches;
use crate::cluster::{Name, Outbox, Pool, Remark, Service, State, Target, Watches};
use crate::ipam::{self, Allocation};
use crate::metrics::Metrics;
use crate::nbdb::Text;
use crate::settings::Settings;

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

    pub fn settle(
        &mut self,
        state: &State,
        settings: &Settings,
        watches: &mut Watches,
        outbox: &mut Outbox,
        metrics: &Metrics,
    ) -> Vec<Remark> {
        if !state.knows_pools() {
            return Vec::new();
        }
        let unseen =
            outbox.unseen_grants().map(|(name, address)| (name.clone(), address)).collect_vec();
        let allocation = ipam::allocate(
            state,
            &unseen.iter().map(|(name, address)| (name, *address)).collect_vec(),
            settings,
        );
        if !self.is_safe(&allocation, state, watches, outbox) {
            return Vec::new();
        }
        metrics.set_pools(&allocation.usage);
        let pools = state
            .pools
            .iter()
            .flat_map(|(name, pool)| patches::pool_writes(name, pool, &allocation));
        for write in pools.chain(allocation.verdicts.iter().filter_map(patches::service_write)) {
            outbox.send(write, state);
        }
        let refusals = allocation.verdicts.iter().flat_map(|verdict| {
            verdict.refusals.iter().map(|why| Remark::new(verdict.name, state, why.reason(), why))
        });
        let flaws = allocation.flaws.iter().filter_map(|(name, why)| {
            Some(Remark::on::<Pool>(
                name,
                state.pools.object(name)?.uid.clone(),
                "InvalidPool",
                format_args!("it gives out no address: {why}"),
            ))
        });
        refusals.chain(flaws).collect()
    }

    fn is_safe(
        &mut self,
        allocation: &Allocation,
        state: &State,
        watches: &mut Watches,
        outbox: &mut Outbox,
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
                    let unsettled = allocation.verdicts.iter().filter(|verdict| {
                        !verdict.refusals.is_empty() || patches::service_write(verdict).is_some()
                    });
                    Stage::Fencing(
                        unsettled
                            .filter_map(|verdict| {
                                Some((verdict.name.clone(), version(verdict.name)?))
                            })
                            .collect(),
                    )
                }
                Stage::Fencing(open) => {
                    open.retain(|name, listed| {
                        version(name).as_ref() == Some(listed)
                            && !outbox.is_refused(&Target::Service(name.clone()))
                    });
                    for name in open.keys() {
                        outbox.send(patches::fence(name, self.term), state);
                    }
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
