//! Reads an address's announcer back from its holders.

use std::net::IpAddr;

use crate::k8s::State;

/// Sharers' annotations are written one by one, so they may disagree for a moment. The oldest
/// sharer's counts, and every node finds the same.
pub fn announcer_of(address: IpAddr, state: &State) -> Option<&str> {
    let recorded = state.exposed_at(address).iter().filter_map(|name| {
        let service = state.services.get(name)?;
        let holds = service.is_assigned() && service.ingress_ips().any(|it| it == address);
        Some((service.created, name, service.announcer().filter(|_| holds)?))
    });
    recorded.min().map(|(.., announcer)| announcer)
}
