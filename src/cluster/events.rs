//! Builds Kubernetes Events for objects that are in the state.

use std::fmt::Display;

use super::state::State;
use crate::kube::{Kind, ObjectEvent, Store};
use crate::pools::api::ExternalIpPool;
use crate::pools::api::metallb::IpAddressPool;
use crate::util::Name;

impl ObjectEvent {
    /// A warning on a Service.
    pub fn warning(
        name: &Name,
        state: &State,
        reason: &'static str,
        message: impl Display,
    ) -> Self {
        Self::warning_in(&state.services, name, reason, message)
    }

    /// A warning on one of MetalLB's resources that cannot be used as it is.
    pub fn invalid<K: Kind>(store: &Store<K>, name: &Name, message: impl Display) -> Self {
        Self::warning_in(store, name, "InvalidResource", message)
    }

    /// A warning on a pool. Antrea's pools have no namespace, and MetalLB's have one.
    pub fn warning_on_pool(
        name: &Name,
        state: &State,
        reason: &'static str,
        message: impl Display,
    ) -> Self {
        let uid = state.pools.uid(name);
        if name.namespace.is_empty() {
            Self::warning_on::<ExternalIpPool>(name, uid, reason, message)
        } else {
            Self::warning_on::<IpAddressPool>(name, uid, reason, message)
        }
    }

    /// A `Normal` Event on a Service.
    pub fn normal(name: &Name, state: &State, reason: &'static str, message: impl Display) -> Self {
        let mut event = Self::warning(name, state, reason, message);
        event.is_warning = false;
        event
    }
}
