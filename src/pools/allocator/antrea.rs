//! Chooses among `ExternalIPPool`s. Each family is served by itself.

use std::net::IpAddr;

use itertools::Itertools;

use super::pools::{Named, Pools};
use super::refusal::Refusal;
use super::user::User;
use crate::pools::api::{Pool, PoolApi};
use crate::util::Text;
use crate::util::net::Family;

/// Gives at most one address for each of the Service's families, and the pool to record as the one that it named.
pub fn grant<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    refusals: &mut Vec<Refusal>,
) -> (Vec<IpAddr>, Option<&'a Text>) {
    let User { service, annotations, .. } = user;
    let mut addresses = Vec::new();
    let mut is_still_moving = false;
    for family in user.families() {
        let refusal = match choose(pools, user, family) {
            Ok(address) => {
                addresses.push(address);
                continue;
            }
            Err(refusal) => refusal,
        };
        // A request that cannot be met costs no address.
        if let Some(held) = pools.held(user, family)
            && annotations.is_assigned()
        {
            is_still_moving |= has_changed_pool(pools, user, held);
            pools.keep_despite(user, held, &refusal);
            addresses.push(held);
        }
        refusals.push(refusal);
    }
    if annotations.needs_both_families && addresses.len() < service.cluster_ips.len() {
        // The Service gets no new address without the other family, and so keeps the one that it would have left.
        addresses.retain(|address| service.ingress_ips().contains(address));
        for family in user.families() {
            if let Some(held) = pools.held(user, family)
                && annotations.is_assigned()
                && !addresses.contains(&held)
            {
                is_still_moving |= has_changed_pool(pools, user, held);
                addresses.push(held);
            }
        }
    } else if !addresses.is_empty() {
        refusals.retain(|refusal| !matches!(refusal, Refusal::NoRange(..)));
    }
    for address in user.requested() {
        if !service.has_family(Family::of(address)) {
            refusals.push(Refusal::WrongFamily(address));
        }
    }
    refusals.dedup();

    let recorded = annotations.grant.as_ref().and_then(|grant| grant.pool.as_ref());
    let pool = if is_still_moving { recorded } else { user.request.pool.as_ref() };
    (addresses, pool)
}

/// Whether a holder now names another pool than it did when it got this address.
fn has_changed_pool(pools: &Pools, user: User, held: IpAddr) -> bool {
    let Some(named) = &user.request.pool else { return false };
    let Some(grant) = &user.annotations.grant else { return false };
    if grant.addresses.is_empty() {
        // The record is of an earlier format, which does not say what the Service named.
        return pools.state.pools.containing(held).is_some_and(|(pool, _)| pool.name != named);
    }
    grant.api != PoolApi::Antrea || grant.pool.as_ref() != Some(named)
}

fn choose<'a>(pools: &mut Pools<'a>, user: User<'a>, family: Family) -> Result<IpAddr, Refusal> {
    if let Err(why) = &user.request.addresses {
        return Err(Refusal::Invalid(why.clone()));
    }
    let named = &user.request.pool;
    let requested = user.requested_in(family);
    let held = pools.held(user, family);
    let held = held.filter(|&held| requested.is_none_or(|requested| requested == held));
    let is_candidate = |(name, pool): Named| {
        pool.api == PoolApi::Antrea && named.as_ref().is_none_or(|named| name.name == named)
    };
    // Most Services end here, without a look at the other pools.
    if let Some(held) = held
        && pools.state.pools.all_containing(held).any(is_candidate)
    {
        return Ok(held);
    }

    let candidates = match named {
        Some(named) => Vec::from_iter(pools.state.pools.named(PoolApi::Antrea, named)),
        None => pools.with_api(PoolApi::Antrea).collect(),
    };
    let unknown = |named: &Text| Refusal::UnknownPool("ExternalIPPool", named.clone());
    // The address's pool was edited, split, renamed or deleted. Moving the Service would break its clients for
    // someone else's doing.
    if let Some(held) = held
        && user.annotations.is_assigned()
        && !has_changed_pool(pools, user, held)
    {
        let former = candidates.iter().find(|(_, pool)| named.is_some() || pool.auto_assign);
        return Err(match (former, named) {
            (Some(&(name, _)), _) => Refusal::Outside(held, name.clone()),
            (None, Some(named)) => unknown(named),
            (None, None) => Refusal::NoPool(family),
        });
    }
    if let Some(named) = named {
        let Some(&pool) = candidates.first() else { return Err(unknown(named)) };
        return take(pools, user, pool, family);
    }

    let has_lost_address = |pool: &Pool| user.lost().iter().any(|&lost| pool.contains(lost));
    let offering = candidates
        .into_iter()
        .filter(|(_, pool)| {
            pool.auto_assign && requested.is_none_or(|address| pool.contains(address))
        })
        .sorted_by_key(|&(_, pool)| !has_lost_address(pool));
    let mut first_refusal = None;
    for pool in offering {
        match take(pools, user, pool, family) {
            Ok(address) => return Ok(address),
            Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
        }
    }
    Err(first_refusal.unwrap_or(Refusal::NoPool(family)))
}

fn take<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    pool: Named<'a>,
    family: Family,
) -> Result<IpAddr, Refusal> {
    pools.admit(user, pool)?;
    let Some(address) = user.requested_in(family) else { return pools.first(user, pool, family) };
    pools.allow(user, pool, address)?;
    Ok(address)
}
