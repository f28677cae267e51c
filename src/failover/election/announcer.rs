//! Reads an address's announcer and standbys back from its holders.

use std::net::IpAddr;

use crate::cluster::State;
use crate::failover::api::succession;

/// The announcer of an address and then its standbys, with the `resourceVersion` of the Service that records them.
///
/// Sharers' annotations are written one by one, so they may disagree for a moment. Those of the oldest
/// sharer count, so that every node finds the same.
pub fn announcers_of(address: IpAddr, state: &State) -> Option<(Vec<&str>, u64)> {
    let recorded = state.exposed_at(address).iter().filter_map(|name| {
        let service = state.services.get(name)?;
        let holds = service.is_assigned() && service.ingress_ips().any(|held| held == address);
        if !holds {
            return None;
        }
        Some((service.created, name, service.announcer()?))
    });
    let (_, oldest, announcer) = recorded.min()?;
    let order = &state.services.get(oldest)?.failover_order;
    let revision = state.services.object(oldest)?.revision();
    Some((succession(announcer, order), revision))
}

/// Whether a node is an address's recorded announcer, and not one of its standbys.
pub fn is_announcer(node: &str, address: IpAddr, state: &State) -> bool {
    announcers_of(address, state).is_some_and(|(nodes, _)| nodes[0] == node)
}
