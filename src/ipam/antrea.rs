//! Chooses among `ExternalIPPool`s. Each family is served by itself.

use std::net::IpAddr;

use itertools::Itertools;

use super::pools::{Named, Pools};
use super::refusal::Refusal;
use super::user::User;
use crate::base::Text;
use crate::base::net::Family;
use crate::k8s::PoolApi;

/// At most one address for each of its families, and the pool to record as the one that it named.
pub fn grant<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    refusals: &mut Vec<Refusal>,
) -> (Vec<IpAddr>, Option<&'a Text>) {
    let mut is_still_moving = false;
    let (User { service, annotations, .. }, mut addresses) = (user, Vec::new());
    for family in user.families() {
        let refusal = match choose(pools, user, family) {
            Ok(address) => {
                addresses.push(address);
                continue;
            }
            Err(refusal) => refusal,
        };
        // A request that cannot be met costs no address.
        let kept = pools.held(user, family).filter(|_| annotations.is_assigned());
        if let Some(held) = kept {
            is_still_moving |= has_changed_pool(pools, user, held);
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
    let recorded = annotations.grant.as_ref().and_then(|grant| grant.pool.as_ref());
    (addresses, if is_still_moving { recorded } else { user.request.pool.as_ref() })
}

/// Whether a holder now names another pool than it did when it got this address.
fn has_changed_pool(pools: &Pools, user: User, held: IpAddr) -> bool {
    let (Some(named), Some(grant)) = (&user.request.pool, &user.annotations.grant) else {
        return false;
    };
    if grant.addresses.is_empty() {
        // The record is of an earlier format, which does not say what the Service named.
        return pools.state.pool_of(held).is_some_and(|(pool, _)| pool.name != named);
    }
    grant.api != PoolApi::Antrea || grant.pool.as_ref() != Some(named)
}

fn choose<'a>(pools: &mut Pools<'a>, user: User<'a>, family: Family) -> Result<IpAddr, Refusal> {
    let (named, wanted) = (&user.request.pool, user.wanted(family));
    user.request.addresses.as_ref().map_err(|why| Refusal::Invalid(why.clone()))?;
    let candidates = (pools.of(PoolApi::Antrea))
        .filter(|(pool, _)| named.as_ref().is_none_or(|named| pool.name == named))
        .collect_vec();
    let unknown = |named: &Text| Refusal::UnknownPool("ExternalIPPool", named.clone());
    if let Some(held) = pools.held(user, family).filter(|&held| wanted.is_none_or(|it| it == held))
    {
        if candidates.iter().any(|(_, pool)| pool.contains(held)) {
            return Ok(held);
        }
        // Its pool was edited, split, renamed or deleted. Moving it would break its clients for
        // someone else's doing.
        if user.annotations.is_assigned() && !has_changed_pool(pools, user, held) {
            let former = candidates.iter().find(|(_, pool)| named.is_some() || pool.auto_assign);
            return Err(match (former, named) {
                (Some(&(name, _)), _) => Refusal::Outside(held, name.clone()),
                (None, Some(named)) => unknown(named),
                (None, None) => Refusal::NoPool(family),
            });
        }
    }
    if let Some(named) = named {
        return take(pools, user, *candidates.first().ok_or_else(|| unknown(named))?, family);
    }
    let offering = (candidates.into_iter())
        .filter(|(_, pool)| pool.auto_assign && wanted.is_none_or(|it| pool.contains(it)))
        .sorted_by_key(|(_, pool)| !user.lost().iter().any(|&lost| pool.contains(lost)));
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
