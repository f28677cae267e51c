//! Chooses among `IPAddressPool`s as MetalLB does. A Service's addresses are all from one pool.

use std::net::IpAddr;

use itertools::Itertools;

use super::pools::{Named, Pools};
use super::refusal::Refusal;
use super::user::User;
use crate::base::Text;
use crate::base::net::Family;
use crate::k8s::{PoolApi, State};

pub struct Grant<'a> {
    pub pool: &'a Text,
    pub addresses: Vec<IpAddr>,
}

/// Only a change of the pool or the addresses that it asks for moves a Service, and only if that
/// request can be met.
pub fn grant<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    refusals: &mut Vec<Refusal>,
) -> Option<Grant<'a>> {
    let present = present(pools, user);
    let was_never_granted = !user.annotations.is_assigned() && user.lost().is_empty();
    let first = user.service.ingress_ips().next();
    let foreign =
        first.filter(|&address| was_never_granted && pool_of(address, pools.state).is_none());
    let refusal = match (present, foreign) {
        (None, Some(address)) => Refusal::Foreign(address),
        (Some(present), _) if meets_request(&present, user) => {
            return Some(complete(pools, user, present, refusals));
        }
        (present, _) => {
            let refusal = match choose(pools, user) {
                Ok(grant) => return Some(grant),
                Err(refusal) => refusal,
            };
            for &held in present.iter().flat_map(|it| &it.addresses) {
                pools.keep_despite(user, held, &refusal);
            }
            refusals.push(refusal);
            return present;
        }
    };
    refusals.push(refusal);
    None
}

/// What its status has from an `IPAddressPool`, whether MetalLB or the agent wrote that.
fn present<'a>(pools: &mut Pools<'a>, user: User<'a>) -> Option<Grant<'a>> {
    let families = user.service.ingress_ips().map(Family::of).unique();
    let families = families.filter(|&family| user.service.has_family(family));
    let addresses = families.filter_map(|family| pools.held(user, family)).collect_vec();
    let now_in = pool_of(*addresses.first()?, pools.state).map(|(name, _)| &name.name);
    // It does not lose its address because the range has gone to another pool than it names.
    let recorded = user.annotations.metallb_pool();
    let named = recorded.filter(|&it| user.request.pool.as_ref() == Some(it));
    Some(Grant { pool: named.or(now_in).or(recorded)?, addresses })
}

fn meets_request(Grant { pool, addresses }: &Grant, user: User) -> bool {
    let is_as_asked = |asked: &Vec<IpAddr>| {
        asked.is_empty() || asked.iter().sorted().eq(addresses.iter().sorted())
    };
    user.request.pool.as_ref().is_none_or(|named| named == *pool)
        && user.request.addresses.as_ref().is_ok_and(is_as_asked)
}

/// Adds a missing family, and says what MetalLB would have taken the addresses away for.
fn complete<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    mut grant: Grant<'a>,
    refusals: &mut Vec<Refusal>,
) -> Grant<'a> {
    let pool = match named(pools, grant.pool) {
        Ok(pool) => pool,
        Err(gone) => {
            refusals.push(gone);
            return grant;
        }
    };
    for &address in &grant.addresses {
        let sharers = pools.holders.sharers(address, user);
        refusals.extend(sharers.and_then(|it| it.admit_by_key(user).err()));
        refusals
            .extend((!pool.1.contains(address)).then(|| Refusal::Outside(address, pool.0.clone())));
    }
    let takes_any = user.requested().next().is_none();
    if let Some(family) = user.families().find(|&it| takes_any && user.held(it).is_none()) {
        match pools.admit(user, pool).and_then(|()| pools.first(user, pool, family)) {
            Ok(address) => grant.addresses.push(address),
            Err(refusal) => {
                refusals.extend(user.annotations.needs_both_families.then_some(refusal))
            }
        }
    }
    grant
}

fn choose<'a>(pools: &mut Pools<'a>, user: User<'a>) -> Result<Grant<'a>, Refusal> {
    let requested = user.request.addresses.as_ref().map_err(|why| Refusal::Invalid(why.clone()))?;
    let named = user.request.pool.as_ref().map(|name| named(pools, name)).transpose()?;
    if let Some(&first) = requested.first() {
        if !requested.iter().map(|&it| Family::of(it)).sorted().eq(user.families().sorted()) {
            return Err(Refusal::OtherFamilies);
        }
        let pool = named.or(pool_of(first, pools.state)).ok_or(Refusal::InNoPool(first))?;
        pools.admit(user, pool)?;
        requested.iter().try_for_each(|&address| pools.allow(user, pool, address))?;
        return Ok(Grant { pool: &pool.0.name, addresses: requested.clone() });
    }
    if let Some(pool) = named {
        pools.admit(user, pool)?;
        return best_offer(pools, user, vec![pool]);
    }
    let former = user.lost().first().and_then(|&lost| pool_of(lost, pools.state));
    if let Some(pool) = former.filter(|&pool| pool.1.auto_assign && pools.admit(user, pool).is_ok())
        && let Ok(grant) = best_offer(pools, user, vec![pool])
    {
        return Ok(grant);
    }
    let open = (pools.of(PoolApi::MetalLb))
        .filter(|&pool| pool.1.auto_assign && pools.admit(user, pool).is_ok());
    let (mut reserved, common): (Vec<_>, _) = open.partition(|(_, it)| it.reserved_for.is_some());
    // Counting down from 0 puts it last.
    reserved.sort_by_key(|(_, it)| it.reserved_for.as_ref().map(|it| it.priority.wrapping_sub(1)));
    best_offer(pools, user, reserved).or_else(|_| best_offer(pools, user, common))
}

/// From the first pool that has all of its families. Failing that and if it can do with one, from
/// the first with its primary family, and then from the first with the other.
fn best_offer<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    candidates: Vec<Named<'a>>,
) -> Result<Grant<'a>, Refusal> {
    let (mut refusal, mut offers) = (None, Vec::new());
    for pool in candidates {
        let offer = user.families().map(|family| pools.first(user, pool, family)).collect_vec();
        let missing = offer.iter().map(Result::is_err).collect_vec();
        let (mut addresses, refusals): (Vec<_>, Vec<_>) = offer.into_iter().partition_result();
        if !addresses.is_empty() && (refusals.is_empty() || !user.annotations.needs_both_families) {
            addresses.sort();
            offers.push((missing, Grant { pool: &pool.0.name, addresses }));
        }
        refusal = refusal.or(refusals.into_iter().next());
    }
    let best = offers.into_iter().min_by(|a, b| a.0.cmp(&b.0)).map(|(_, grant)| grant);
    let primary = user.families().next().unwrap_or(Family::IPv4);
    best.ok_or_else(|| refusal.unwrap_or(Refusal::NoPool(primary)))
}

fn named<'a>(pools: &Pools<'a>, name: &Text) -> Result<Named<'a>, Refusal> {
    let pool = pools.of(PoolApi::MetalLb).find(|(its, _)| its.name == name);
    pool.ok_or_else(|| Refusal::UnknownPool("IPAddressPool", name.clone()))
}

fn pool_of(address: IpAddr, state: &State) -> Option<Named<'_>> {
    state.pool_of(address).filter(|(_, pool)| pool.api == PoolApi::MetalLb)
}
