//! Decides who may reach a Service's ingress IPs, by `loadBalancerSourceRanges`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::rc::Rc;

use ipnet::IpNet;

use crate::cluster::{FrontendKind, Proxy, Service, State};
use crate::settings::Settings;
use crate::util::Name;
use crate::util::net::{Destination, Family, complement};

/// Further ranges allow nobody.
pub(super) const MAX_SOURCE_RANGES: usize = 10_000;

/// A port at an ingress IP, with the only clients that may use it.
pub type Restricted = (Destination, Rc<[IpNet]>);

/// The only clients that are allowed in a family, or `None` if all are. A family with no range is closed,
/// unlike under kube-proxy, because whoever lists ranges has asked for a restriction.
pub fn allowed_sources(service: &Service, family: Family) -> Option<Rc<[IpNet]>> {
    let ranges = &service.source_ranges;
    if ranges.valid.is_empty() && ranges.invalid.is_empty() {
        return None;
    }
    let counted = ranges.valid.iter().take(MAX_SOURCE_RANGES);
    let allowed = counted.copied().filter(|range| family.has(range.addr()));
    let allowed = IpNet::aggregate(&allowed.collect());
    if complement(family.everything(), &allowed).is_empty() {
        return None;
    }
    Some(allowed.into())
}

/// The restricted frontends of a Service that another proxy serves at an address from the agent's pools.
/// ovnkube ignores source ranges, and it is the agent that publishes the address, so it enforces them.
pub fn restricted_for_other_proxy(
    name: &Name,
    state: &State,
    settings: &Settings,
) -> Vec<Restricted> {
    let Some(service) = state.services.get(name) else { return Vec::new() };
    if !service.is_assigned() || service.is_served_by_agent(settings.services) {
        return Vec::new();
    }
    let mut restricted = Vec::new();
    for ingress in &service.ingress {
        let Some(sources) = allowed_sources(service, Family::of(ingress.address)) else { continue };
        for frontend in
            service.frontends_at(FrontendKind::IngressIp, ingress.address, Some(ingress))
        {
            let belongs_to_sharer =
                ingress.ports.get(&(frontend.protocol(), frontend.port)) == Some(&false);
            if !belongs_to_sharer {
                let socket = SocketAddr::new(ingress.address, frontend.port);
                restricted
                    .push((Destination { socket, protocol: frontend.protocol() }, sources.clone()));
            }
        }
    }
    restricted
}

/// The nodes on which a restricted Service that ovnkube serves is open to everyone, whatever the agent does.
///
/// For a `Local` Service with a host-network endpoint, ovnkube translates the address in the gateway
/// bridge (`createLbAndExternalSvcFlows`). Neither OVN's ACLs nor nftables ever see it there.
pub fn nodes_bypassing_ranges<'a>(
    name: &Name,
    service: &Service,
    state: &'a State,
    settings: &Settings,
) -> BTreeSet<&'a str> {
    let is_ovnkubes = service.proxy == Proxy::Default && !service.proxy.is_agent(settings.services);
    let is_restricted = |address| allowed_sources(service, Family::of(address)).is_some();
    if !is_ovnkubes
        || !service.is_assigned()
        || !service.is_externally_local()
        || !service.ingress_ips().any(is_restricted)
    {
        return BTreeSet::new();
    }
    let endpoints = state.own_slices_of(name).flat_map(|slice| &slice.endpoints);
    endpoints.filter_map(|endpoint| state.node_at(endpoint.address)).collect()
}
