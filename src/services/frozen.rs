//! When a Service's input is too bad to act on. It then keeps all that it has, in every output.

use crate::base::Name;
use crate::k8s::{Invalid, Service, State};

/// The most frontends times endpoints and source ranges that a Service may have.
const MOST_ENTRIES: usize = 5_000_000;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Frozen {
    #[error("it is malformed: {0}")]
    Malformed(Invalid),
    #[error("its EndpointSlice {0} is malformed: {1}")]
    MalformedSlice(Name, Invalid),
    #[error("an unreadable document names it")]
    Unreadable,
    #[error("its addresses times its ports, {0}, pass the limit of {limit}", limit = Service::MOST_FRONTENDS)]
    TooManyFrontends(usize),
    #[error(
        "its {frontends} frontends times its {entries} endpoints and source ranges \
         pass the limit of {MOST_ENTRIES}"
    )]
    TooManyEntries { frontends: usize, entries: usize },
}

impl Frozen {
    pub fn is_limit(&self) -> bool {
        matches!(self, Self::TooManyFrontends(_) | Self::TooManyEntries { .. })
    }

    /// The `reason` of its Event.
    pub fn reason(&self) -> &'static str {
        if self.is_limit() { "LimitExceeded" } else { "Malformed" }
    }
}

pub fn frozen_reason(name: &Name, state: &State) -> Option<Frozen> {
    let service = match &state.services.object(name)?.value {
        Ok(service) => service,
        Err(why) => return Some(Frozen::Malformed(Invalid::clone(why))),
    };
    let (frontends, mut entries) = (service.frontend_count(), service.source_ranges.valid.len());
    for slice in state.slice_objects(name) {
        match &slice.value {
            Ok(slice) => entries += slice.endpoints.len(),
            Err(why) => {
                return Some(Frozen::MalformedSlice(slice.name.clone(), Invalid::clone(why)));
            }
        }
    }
    if frontends > Service::MOST_FRONTENDS {
        Some(Frozen::TooManyFrontends(frontends))
    } else if frontends * entries > MOST_ENTRIES {
        Some(Frozen::TooManyEntries { frontends, entries })
    } else {
        state.in_unreadable_input.contains(name).then_some(Frozen::Unreadable)
    }
}
