//! Reads an address's announcer and standbys back from its holders.

use std::net::IpAddr;

use crate::k8s::{State, succession};

/// Sharers' annotations are written one by one, so they may disagree for a moment. The oldest
/// sharer's count, and every node finds the same. With them goes that Service's `resourceVersion`.
pub fn announcers_of(address: IpAddr, state: &State) -> Option<(Vec<&str>, u64)> {
    let recorded = state.exposed_at(address).iter().filter_map(|name| {
        let service = state.services.get(name)?;
        let holds = service.is_assigned() && service.ingress_ips().any(|it| it == address);
        Some((service.created, name, service.announcer().filter(|_| holds)?))
    });
    let (_, name, announcer) = recorded.min()?;
    let order = &state.services.get(name)?.failover_order;
    Some((succession(announcer, order), state.services.object(name)?.revision()))
}
