//! Decides when a Service's input is too bad to act on. The Service then gains nothing in any output, and keeps
//! what `still_asked.rs` allows.

use itertools::{Itertools, chain};

use super::slots::{self, MAX_SLOTS};
use crate::cluster::{Service, State, TrafficPolicy};
use crate::kube::Invalid;
use crate::ovnkube::NetworkAttachment;
use crate::settings::Settings;
use crate::util::Name;
use crate::util::net::Family;

/// The most frontends times endpoints that a Service may have.
const MAX_ENTRIES: usize = 500_000;
/// The most frontends times slots, where each node or zone may have slots of its own. A node's NB has only that node's,
/// so this bounds just the model. It admits twenty frontends with endpoints on 500 nodes.
const MAX_SLOT_ENTRIES: usize = 5_200_000;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Frozen {
    #[error("it is malformed: {0}")]
    Malformed(Invalid),
    #[error("its EndpointSlice {0} is malformed: {1}")]
    MalformedSlice(Name, Invalid),
    #[error("the user-defined networks have not been listed yet")]
    NetworksUnlisted,
    #[error(
        "its namespace has a network of its own, and the API server has no NetworkAttachmentDefinitions"
    )]
    NetworkKindMissing,
    #[error("it needs objects that lack the label which --watch labelled asks for")]
    AwaitsUnlabelled,
    #[error("an unreadable document names it")]
    Unreadable,
    #[error("its addresses times its ports, {0}, pass the limit of {limit}", limit = Service::MAX_FRONTENDS)]
    TooManyFrontends(usize),
    #[error(
        "its {frontends} frontends times its {entries} endpoints pass the limit of {MAX_ENTRIES}"
    )]
    TooManyEntries { frontends: usize, entries: usize },
    #[error(
        "its {frontends} frontends times the {slots} slots of all its nodes and zones pass the limit of {MAX_SLOT_ENTRIES}"
    )]
    TooManySlots { frontends: usize, slots: usize },
}

impl Frozen {
    pub fn is_limit(&self) -> bool {
        matches!(
            self,
            Self::TooManyFrontends(_) | Self::TooManyEntries { .. } | Self::TooManySlots { .. }
        )
    }

    pub fn only_awaits_list(&self) -> bool {
        self.reason().is_none()
    }

    /// The `reason` of the Event. A Service that only waits for a list gets no Event.
    pub fn reason(&self) -> Option<&'static str> {
        match self {
            Self::NetworksUnlisted | Self::AwaitsUnlabelled => None,
            Self::NetworkKindMissing => Some("HandOverRefused"),
            Self::TooManyFrontends(_) | Self::TooManyEntries { .. } | Self::TooManySlots { .. } => {
                Some("LimitExceeded")
            }
            Self::Malformed(_) | Self::MalformedSlice(..) | Self::Unreadable => Some("Malformed"),
        }
    }
}

/// Whether a Service must keep its addresses and their announcers as they are. The agent's limits do
/// not concern a Service that another proxy serves.
pub fn is_frozen_for_addresses(name: &Name, state: &State, settings: &Settings) -> bool {
    let is_served_by_agent =
        state.services.get(name).is_some_and(|service| service.proxy.is_agent(settings.services));
    frozen_reason(name, state).is_some_and(|why| is_served_by_agent || !why.is_limit())
}

/// How many lists of slots a frontend may need: one for all, and one for each node or zone with several endpoints
/// of its own.
fn slot_lists(name: &Name, service: &Service, state: &State) -> usize {
    let has_local_set = [service.internal_policy, service.external_policy]
        .contains(&TrafficPolicy::Local)
        || service.asks_for_direct_return();
    let mut places = Vec::new();
    for endpoint in state.slices_of(name).flat_map(|slice| &slice.endpoints) {
        let own_node = if has_local_set { endpoint.node.as_slice() } else { &[] };
        let family = Family::of(endpoint.address);
        places.extend(
            chain!(own_node, endpoint.for_nodes(), endpoint.for_zones())
                .map(|place| (place, family)),
        );
    }
    let counts = places.into_iter().counts();
    let in_family =
        |family| counts.iter().filter(|&(&(_, of), &count)| of == family && count > 1).count();
    1 + Family::BOTH.into_iter().map(in_family).max().unwrap_or(0)
}

pub fn frozen_reason(name: &Name, state: &State) -> Option<Frozen> {
    let service = match &state.services.object(name)?.value {
        Ok(service) => service,
        Err(why) => return Some(Frozen::Malformed(Invalid::clone(why))),
    };
    let frontends = service.frontend_count();
    let mut entries = 0;
    let mut slots = 0;
    for slice in state.backing_services(name).flat_map(|backing| state.slice_objects(backing)) {
        match &slice.value {
            Ok(slice) => entries += slice.endpoints.len(),
            Err(why) => {
                return Some(Frozen::MalformedSlice(slice.name.clone(), Invalid::clone(why)));
            }
        }
    }
    if entries > 1 && (slots::consistent_hash(service).is_some() || slots::is_weighted(name, state))
    {
        entries = entries.max(MAX_SLOTS);
        slots = MAX_SLOTS * slot_lists(name, service, state);
    }
    if state.awaits_network_of(name) && state.is_missing::<NetworkAttachment>() {
        Some(Frozen::NetworkKindMissing)
    } else if state.awaits_network_of(name) {
        Some(Frozen::NetworksUnlisted)
    } else if state.awaits_unlabelled(name) {
        Some(Frozen::AwaitsUnlabelled)
    } else if frontends > Service::MAX_FRONTENDS {
        Some(Frozen::TooManyFrontends(frontends))
    } else if frontends * entries > MAX_ENTRIES {
        Some(Frozen::TooManyEntries { frontends, entries })
    } else if frontends * slots > MAX_SLOT_ENTRIES {
        Some(Frozen::TooManySlots { frontends, slots })
    } else if state.in_unreadable_input.contains(name) {
        Some(Frozen::Unreadable)
    } else {
        None
    }
}
