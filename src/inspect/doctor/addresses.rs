//! Whether each Service that asks for an address or an egress host has it.

use itertools::{Itertools, chain};

use super::causes::by_cause;
use crate::cluster::State;
use crate::egress::EgressServices;
use crate::failover::election::reachability::Reachability;
use crate::failover::election::{Request, elect};
use crate::inspect::announcement::Announcement;
use crate::pools::allocator::allocate;
use crate::pools::api::metallb::Component;
use crate::pools::bgp::Bgp;
use crate::services::Endpoints;
use crate::settings::Settings;

pub fn pools(state: &State, settings: &Settings) -> Vec<String> {
    let allocation = allocate(state, Default::default(), settings);
    let mut refused = Vec::new();
    for assignment in &allocation.assignments {
        refused.extend(assignment.refusals.iter().map(|refusal| (assignment.name, refusal)));
    }
    chain(
        allocation.pool_warnings(state).map(|warning| warning.to_string()),
        by_cause(refused.into_iter()),
    )
    .collect()
}

/// The announcers, routes and egress hosts that are missing.
pub fn vacancies(state: &State, settings: &Settings) -> Vec<String> {
    let egress = &EgressServices::new(state, settings);
    let reachability = &Reachability::default();
    let mut vacancies = Vec::new();
    for outcome in elect(Request::all(state, egress, settings), state, reachability) {
        let Request { name, role, current, .. } = outcome.request;
        if outcome.host.is_none() {
            vacancies.push((
                name,
                format!("no node can be its {role}: {}", outcome.rejected(state, reachability)),
            ));
        } else if current.is_none() {
            vacancies.push((name, format!("the cluster role has not chosen its {role}")));
        }
    }
    // MetalLB's own speakers may announce, and a Service without pods is rightly not announced.
    if state.metallb.pod(Component::Speaker).is_none()
        && let Some(mut bgp) = Bgp::as_recorded(state, settings, egress)
    {
        let is_served = |&(name, service): &_| {
            Endpoints::as_served(name, service, state, settings).expects_clients()
        };
        for (name, _) in state.pool_users().filter(is_served).collect_vec() {
            let why = Announcement::new(name, &mut bgp, state, settings)
                .and_then(|found| found.not_announced);
            vacancies.extend(why.map(|why| (name, format!("it is not announced: {why}"))));
        }
    }
    by_cause(vacancies.into_iter())
}
