//! When Services may have the same address, and who then has which port.

use std::net::IpAddr;

use itertools::Itertools;

use super::{Applicant, Refusal};
use crate::cluster::{Ingress, Pool, SHARE_ACROSS_ANNOTATION, ServicePort, TrafficPolicy};

/// Lets a newcomer join the `holders` of an address, if every one of them allows it.
pub fn admit<'a>(
    newcomer: Applicant,
    address: IpAddr,
    pool: &Pool,
    mut holders: impl Iterator<Item = Applicant<'a>>,
) -> Result<(), Refusal> {
    holders.try_for_each(|holder| match objection(newcomer, holder, address, pool) {
        Some(why) => Err(Refusal::Taken { address, holder: holder.name.clone(), why }),
        None => Ok(()),
    })
}

fn objection(
    newcomer: Applicant,
    holder: Applicant,
    address: IpAddr,
    pool: &Pool,
) -> Option<String> {
    let both = [newcomer, holder];
    let strangers = newcomer.name.namespace != holder.name.namespace;
    let both_local = both.iter().all(|one| one.service.external_policy == TrafficPolicy::Local);
    let clash = newcomer.service.ports.iter().find(|port| has_port(holder, port));
    Some(if let Some(unwilling) = both.iter().find(|one| !one.marks.allows_sharing) {
        format!("{} does not allow sharing", unwilling.name)
    } else if !holder.requested().contains(&address) || holder.marks.pool != newcomer.marks.pool {
        "sharers must ask for the same address from the same pool".into()
    } else if strangers && !pool.shares_across_namespaces {
        format!("sharing across namespaces needs {SHARE_ACROSS_ANNOTATION} on the pool")
    } else if let Some(ServicePort { port, protocol, .. }) = clash {
        format!("both have port {port}/{protocol}")
    } else if both_local && (strangers || newcomer.marks.selector != holder.marks.selector) {
        "both have externalTrafficPolicy: Local but select different pods, \
                 so one node could not serve both"
            .into()
    } else {
        return None;
    })
}

fn has_port(holder: Applicant, port: &ServicePort) -> bool {
    holder.service.ports.iter().any(|own| (own.protocol, own.port) == (port.protocol, port.port))
}

/// A holder's status entry. A port that a sharer had first is marked as refused.
pub fn entry<'a>(
    holder: Applicant<'a>,
    address: IpAddr,
    sharers: impl Iterator<Item = Applicant<'a>>,
    refusals: &mut Vec<Refusal>,
) -> Ingress {
    let sharers = sharers.collect_vec();
    let status = |port: &ServicePort| {
        let rank = |one: &Applicant<'a>| {
            (
                !one.service.has_accepted(address, port.protocol, port.port),
                one.service.created,
                one.name,
            )
        };
        let owner = sharers
            .iter()
            .filter(|other| has_port(**other, port) && rank(other) < rank(&holder))
            .min_by_key(|other| rank(other));
        refusals.extend(owner.map(|owner| Refusal::PortInUse {
            address,
            port: format!("{}/{}", port.port, port.protocol),
            holder: owner.name.clone(),
        }));
        (port.protocol, port.port, owner.is_none())
    };
    Ingress { address, proxied: false, ports: holder.service.ports.iter().map(status).collect() }
}
