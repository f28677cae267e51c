//! Keeps one Service's affinity from costing another its clients' addresses.
//!
//! ovn-northd's flows for a known client (`build_lb_affinity_lr_flows`) match the VIP's address and the
//! backend, but not the VIP's port. So if a `Local` and a `Cluster` Service with affinity share an address
//! and a pod, a gateway router has two flows that match alike, and only one of them keeps the source.

use super::slots;
use crate::cluster::{Frontend, FrontendKind, Service, State, TrafficPolicy};
use crate::util::Name;

/// The `Local` Services whose affinity flows this Service's own could replace.
///
/// Selectors decide that, and not endpoints, so that the answer does not change while pods come and go.
pub fn local_rivals<'a>(name: &Name, service: &Service, state: &'a State) -> Vec<&'a Service> {
    let remembers_clients = service.affinity.is_some() && slots::consistent_hash(service).is_none();
    if !remembers_clients || service.external_policy == TrafficPolicy::Local {
        return Vec::new();
    }
    let with_affinity = state.with_affinity_in(&name.namespace);
    let others = with_affinity.filter_map(|other| state.services.get(other));
    others.filter(|other| other.is_externally_local() && may_share_pods(service, other)).collect()
}

/// Two Services may select the same pod unless their selectors demand different values of one label.
fn may_share_pods(a: &Service, b: &Service) -> bool {
    let (Some(a), Some(b)) = (&a.affinity_selector, &b.affinity_selector) else { return true };
    a.iter().all(|(key, value)| b.get(key).is_none_or(|other| other == value))
}

/// Whether another Service has a VIP at a frontend's address.
pub fn shares_address(frontend: &Frontend, other: &Service, state: &State) -> bool {
    let has_node_ports = other.has_node_ports();
    let is_on_node = |address| state.node_at(address).is_some();
    match frontend.kind {
        FrontendKind::ClusterIp => false,
        FrontendKind::NodePort => has_node_ports || other.exposed_addresses().any(is_on_node),
        FrontendKind::IngressIp | FrontendKind::ExternalIp => {
            let Some(own) = frontend.address else { return false };
            other.exposed_addresses().any(|address| address == own)
                || (has_node_ports && is_on_node(own))
        }
    }
}
