//! Turns allocations into patches for Services and pools.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use futures::future::OptionFuture;
use tokio::time::Instant;

use super::address_probe::AddressProbe;
use super::corrections::Corrections;
use super::decision::{Decision, DecisionInputs};
use super::fencing::Fencing;
use super::filters::{Filters, Waiting};
use super::{patches, pool_status};
use crate::cluster::{Service, State};
use crate::kube::ObjectEvent;
use crate::pools::allocator::{self, Assignment, Refusal, Unavailable};
use crate::pools::api::metallb::Component;
use crate::pools::api::{PoolApi, SpeakerNodes};
use crate::pools::resource_warnings;
use crate::services::nodes_bypassing_ranges;
use crate::settings::Settings;
use crate::util::text::some_of;
use crate::util::{Name, Text};

/// How many nodes a warning names.
const MAX_NODES_NAMED: usize = 5;

pub struct Addresses {
    fencing: Fencing,
    /// Whether MetalLB's controller ran at the last decision.
    has_given_way: bool,
    /// The probe for new addresses that some host already uses, or `None` if probing is off.
    probe: Option<AddressProbe>,
    pub filters: Filters,
    /// The granted addresses that waited for the nodes' filters at the last decision.
    pub unfiltered: Waiting,
    corrections: Corrections,
    /// The Services whose status another controller had overwritten at the last decision, each with its version.
    overwritten: HashMap<Name, Text>,
    /// Where MetalLB's speakers ran. It is kept here to outlast the pools that record it, as when the only pool
    /// is renamed.
    speaker_nodes: Option<SpeakerNodes>,
}

impl Addresses {
    pub fn new(term: i32, may_probe: bool) -> Self {
        Self {
            fencing: Fencing::new(term),
            has_given_way: false,
            probe: if may_probe { Some(AddressProbe::default()) } else { None },
            filters: Filters::default(),
            unfiltered: Waiting::new(),
            corrections: Corrections::default(),
            overwritten: HashMap::new(),
            speaker_nodes: None,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.corrections.deadline()
    }

    /// Waits until a probe or the nodes' answers call for another decision. Safe to cancel.
    pub async fn wait(&mut self) {
        tokio::select! {
            Some(()) = OptionFuture::from(self.probe.as_mut().map(AddressProbe::wait)) => {}
            () = self.filters.wait() => {}
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.fencing.is_under_way()
    }

    pub fn allocate(&mut self, inputs: DecisionInputs, decision: &mut Decision) {
        let DecisionInputs { state, settings, metrics, pending, .. } = inputs;
        self.corrections.expire();
        if !state.knows_pools() {
            return;
        }
        let controller = state.metallb.pod(Component::Controller);
        let has_controller_stopped = self.has_given_way && controller.is_none();
        self.has_given_way = controller.is_some();
        if has_controller_stopped {
            self.fencing.start_over();
        }
        let unavailable = Unavailable {
            unseen: pending.unseen_grants().collect(),
            answered: self.probe.as_ref().map(|probe| probe.answered.clone()).unwrap_or_default(),
        };
        let mut allocation = allocator::allocate(state, unavailable, settings);
        if controller.is_some() {
            let is_metallbs =
                |assignment: &mut Assignment| assignment.api == Some(PoolApi::MetalLb);
            for Assignment { name, service, .. } in
                allocation.assignments.extract_if(.., is_metallbs)
            {
                // MetalLB has taken the Service back and moved it.
                if overwritten_with(service).is_some()
                    && let Some(patch) = patches::release_patch(name, service)
                {
                    decision.patches.push(patch);
                }
            }
        }
        if !self.fencing.advance(&allocation, inputs, decision) {
            return;
        }
        let pools = || state.pools.iter().map(|(name, pool)| (name, pool, allocation.used[name]));
        metrics.set_pools(pools().map(|(name, pool, [v4, v6])| (name, pool.total(), v4 + v6)));
        self.speaker_nodes = state.speaker_nodes().or(self.speaker_nodes.take());
        // With no speaker left, only a new pool gets the record, so that operators can edit it.
        let has_speakers = state.metallb.pod(Component::Speaker).is_some();
        for (name, pool, used) in pools() {
            let may_record = has_speakers || pool.speaker_nodes.is_none();
            let speakers = if may_record { self.speaker_nodes.as_ref() } else { None };
            if let Some(patch) = pool_status::metadata_patch(name, pool, speakers) {
                decision.patches.push(patch);
            }
            if let Some(warning) = pool_status::off_link_warning(name, pool, state) {
                decision.warnings.push(warning);
            }
            if pool.api == PoolApi::MetalLb
                && let Some(controller) = controller
            {
                let message = format_args!(
                    "the agent allocates nothing while MetalLB's controller {controller} runs"
                );
                let warning = ObjectEvent::warning_on_pool(name, state, "MetalLBRunning", message);
                decision.warnings.push(warning);
            } else if let Some(patch) = pool_status::usage_patch(name, pool, used) {
                decision.patches.push(patch);
            }
        }
        self.write_statuses(&allocation.assignments, state, settings, decision);
        decision.warnings.extend(allocation.pool_warnings(state).chain(resource_warnings(state)));
    }

    fn write_statuses(
        &mut self,
        assignments: &[Assignment],
        state: &State,
        settings: &Settings,
        decision: &mut Decision,
    ) {
        let new = assignments.iter().flat_map(Assignment::new_addresses).collect();
        let is_refused = assignments.iter().any(|assignment| !assignment.refusals.is_empty());
        let unprobed = match &mut self.probe {
            Some(probe) => probe.check(new, is_refused, state),
            None => HashSet::new(),
        };
        let overwritten_before = std::mem::take(&mut self.overwritten);
        for assignment in assignments {
            let Assignment { name, service, refusals, .. } = assignment;
            let warning = |why: &Refusal| ObjectEvent::warning(name, state, why.reason(), why);
            decision.warnings.extend(refusals.iter().map(warning));
            if let Some(warning) = bypass_warning(name, service, state, settings) {
                decision.warnings.push(warning);
            }
            if assignment.new_addresses().any(|address| unprobed.contains(&address)) {
                continue;
            }
            let withheld = self.withheld_addresses(assignment, state, settings, decision);
            let is_overwritten = overwritten_with(service).is_some()
                && !assignment.changes_addresses()
                && withheld.is_empty();
            if let Some(object) = state.services.object(name)
                && (is_overwritten || assignment.restores_grant())
            {
                if self.corrections.is_paused(name) {
                    let message = "another controller keeps overwriting its ingress IPs; \
                                   the agent goes on serving and announcing those that it granted";
                    let warning = ObjectEvent::warning(name, state, "AddressContested", message);
                    decision.warnings.push(warning);
                    // No node announces an address without the record of its grant, so that is always restored.
                    if is_overwritten {
                        continue;
                    }
                } else if overwritten_before.get(name) != Some(&object.version) {
                    self.corrections.note(name);
                }
                self.overwritten.insert(object.name.clone(), object.version.clone());
            }
            if let Some(patch) = patches::status_patch(assignment, &withheld, state) {
                decision.patches.push(patch);
            }
        }
    }

    /// The addresses that a Service's status must not show yet, because some node does not filter them.
    fn withheld_addresses(
        &mut self,
        assignment: &Assignment,
        state: &State,
        settings: &Settings,
        decision: &mut Decision,
    ) -> Vec<IpAddr> {
        let name = assignment.name;
        let unpublished = assignment.unpublished_addresses(settings);
        // The nodes write their filters only once the grant is recorded.
        if unpublished.is_empty() || assignment.changes_addresses() {
            return unpublished;
        }
        self.unfiltered.insert(name.clone(), unpublished.clone());
        if self.filters.is_confirmed(name, &unpublished) {
            return Vec::new();
        }
        if let Some(obstacle) = self.filters.obstacle(name) {
            let message = format_args!(
                "its address waits until the nodes enforce its source ranges; {obstacle}"
            );
            let warning = ObjectEvent::warning(name, state, "SourceRangesPending", message);
            decision.warnings.push(warning);
        }
        unpublished
    }
}

fn bypass_warning(
    name: &Name,
    service: &Service,
    state: &State,
    settings: &Settings,
) -> Option<ObjectEvent> {
    let nodes = nodes_bypassing_ranges(name, service, state, settings);
    if nodes.is_empty() {
        return None;
    }
    let message = format_args!(
        "its address is not announced from {}, where ovnkube would pass any client to its \
         host-network endpoint; hand the Service over",
        some_of(nodes, MAX_NODES_NAMED)
    );
    Some(ObjectEvent::warning(name, state, "SourceRangesBypassed", message))
}

fn overwritten_with(service: &Service) -> Option<&[IpAddr]> {
    service.pool.as_ref()?.overwritten_with.as_deref()
}
