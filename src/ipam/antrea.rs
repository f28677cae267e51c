//! Chooses among `ExternalIPPool`s. Each family is served by itself.

use std::net::IpAddr;

use itertools::Itertools;

use super::pools::{Named, Pools};
use super::refusal::Refusal;
use super::user::User;
use crate::base::net::Family;
use crate::k8s::PoolApi;

/// At most one for each of its families.
pub fn addresses<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    refusals: &mut Vec<Refusal>,
) -> Vec<IpAddr> {
    let (User { service, annotations, .. }, mut addresses) = (user, Vec::new());
    for family in user.families() {
        let refusal = match choose(pools, user, family) {
            Ok(address) => {
                addresses.push(address);
                continue;
            }
            Err(refusal) => refusal,
        };
        // A request that cannot be met costs no address, unless that has lost its pool.
        let pool_is_gone = matches!(refusal, Refusal::UnknownPool(..) | Refusal::NoPool(_));
        let kept = (user.held(family).filter(|_| annotations.assigned))
            .filter(|&held| !pool_is_gone || pools.state.pool_of(held).is_some());
        if let Some(held) = kept {
            pools.keep_despite(user, held, &refusal);
        }
        addresses.extend(kept);
        refusals.push(refusal);
    }
    if annotations.needs_both_families && addresses.len() < service.cluster_ips.len() {
        addresses.retain(|address| service.ingress_ips().contains(address));
    } else if !addresses.is_empty() {
        refusals.retain(|refusal| !matches!(refusal, Refusal::NoRange(..)));
    }
    let strangers = user.requested().filter(|&it| !service.has_family(Family::of(it)));
    refusals.extend(strangers.map(Refusal::WrongFamily));
    refusals.dedup();
    addresses
}

fn choose<'a>(pools: &mut Pools<'a>, user: User<'a>, family: Family) -> Result<IpAddr, Refusal> {
    let (named, wanted) = (&user.request.pool, user.wanted(family));
    user.request.addresses.as_ref().map_err(|why| Refusal::Invalid(why.clone()))?;
    let candidates = (pools.of(PoolApi::Antrea))
        .filter(|(pool, _)| named.as_ref().is_none_or(|named| pool.name == named))
        .collect_vec();
    if let Some(held) = user.held(family).filter(|&held| wanted.is_none_or(|it| it == held)) {
        if candidates.iter().any(|(_, pool)| pool.contains(held)) {
            return Ok(held);
        }
        // Its range was edited away. Moving it would break its clients for someone else's doing.
        let is_stranded = user.annotations.assigned && pools.state.pool_of(held).is_none();
        let former = (candidates.iter().filter(|_| is_stranded))
            .find(|(_, it)| named.is_some() || it.auto_assign || it.error.is_some());
        if let Some(&(name, _)) = former {
            return Err(Refusal::Outside(held, name.clone()));
        }
    }
    if let Some(named) = named {
        let unknown = || Refusal::UnknownPool("ExternalIPPool", named.clone());
        return take(pools, user, *candidates.first().ok_or_else(unknown)?, family);
    }
    let offering = (candidates.into_iter())
        .filter(|(_, pool)| pool.auto_assign && wanted.is_none_or(|it| pool.contains(it)));
    let mut attempts = offering.map(|pool| take(pools, user, pool, family));
    let first = attempts.next().unwrap_or(Err(Refusal::NoPool(family)));
    first.or_else(|refusal| attempts.find(Result::is_ok).unwrap_or(Err(refusal)))
}

fn take<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    pool: Named<'a>,
    family: Family,
) -> Result<IpAddr, Refusal> {
    pools.admit(user, pool)?;
    match user.wanted(family) {
        Some(address) => pools.allow(user, pool, address).map(|()| address),
        None => pools.first(user, pool, family),
    }
}
