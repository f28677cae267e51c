//! Who may reach a Service's ingress IPs, by `loadBalancerSourceRanges`.

use std::rc::Rc;

use ipnet::IpNet;

use super::frozen::MAX_SOURCE_RANGES;
use crate::base::Name;
use crate::base::net::{Family, complement};
use crate::base::settings::Settings;
use crate::k8s::{Frontend, FrontendKind, Service, State};

/// A frontend, with the only clients that may use it.
pub type Restricted<'a> = (Frontend<'a>, Rc<[IpNet]>);

/// The only clients that are allowed in a family, or nothing if all are. A family with no range is closed,
/// unlike under kube-proxy, because whoever lists ranges has asked for a restriction.
pub fn allowed_sources(service: &Service, family: Family) -> Option<Rc<[IpNet]>> {
    let ranges = &service.source_ranges;
    if ranges.valid.is_empty() && ranges.invalid.is_empty() {
        return None;
    }
    // Only another proxy's Service comes here with so many, since ours is frozen then.
    if ranges.valid.len() > MAX_SOURCE_RANGES {
        return Some([].into());
    }
    let allowed = ranges.valid.iter().copied().filter(|range| family.has(range.addr()));
    let allowed = IpNet::aggregate(&allowed.collect());
    if complement(family.everything(), &allowed).is_empty() {
        return None;
    }
    Some(allowed.into())
}

/// The restricted frontends of a Service that another proxy serves at an address from the agent's pools.
/// ovnkube ignores source ranges, and it is the agent that publishes the address, so it enforces them.
pub fn restricted_for_other_proxy<'a>(
    name: &Name,
    state: &'a State,
    settings: &Settings,
) -> Vec<Restricted<'a>> {
    let service = state.services.get(name);
    let Some(service) = service.filter(|it| it.is_assigned() && !it.is_agents(settings.services))
    else {
        return Vec::new();
    };
    let mut restricted = Vec::new();
    for ingress in &service.ingress {
        let Some(sources) = allowed_sources(service, Family::of(ingress.address)) else { continue };
        for frontend in
            service.frontends_at(FrontendKind::IngressIp, ingress.address, Some(ingress))
        {
            let is_a_sharers =
                ingress.ports.get(&(frontend.protocol(), frontend.port)) == Some(&false);
            if !is_a_sharers {
                restricted.push((frontend, sources.clone()));
            }
        }
    }
    restricted
}
