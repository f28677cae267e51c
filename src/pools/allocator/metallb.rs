//! Chooses among `IPAddressPool`s as MetalLB does. A Service's addresses are all from one pool.

use std::net::IpAddr;

use itertools::Itertools;

use super::pools::{Named, Pools};
use super::refusal::Refusal;
use super::user::User;
use crate::cluster::State;
use crate::pools::api::PoolApi;
use crate::util::Text;
use crate::util::net::Family;

pub struct Grant<'a> {
    pub pool: &'a Text,
    pub addresses: Vec<IpAddr>,
}

/// Decides a Service's addresses. The Service moves only if it asks for another pool or other addresses, and only if
/// that request can be met.
pub fn grant<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    refusals: &mut Vec<Refusal>,
) -> Option<Grant<'a>> {
    let present = match present_grant(pools, user) {
        Some(grant) if meets_request(&grant, user) => {
            return Some(complete(pools, user, grant, refusals));
        }
        other => other,
    };
    if present.is_none()
        && let Some(address) = foreign_address(user, pools.state)
    {
        refusals.push(Refusal::Foreign(address));
        return None;
    }
    let refusal = match choose(pools, user) {
        Ok(grant) => return Some(grant),
        Err(refusal) => refusal,
    };
    if let Some(present) = &present
        && let Refusal::Taken { .. } = refusal
    {
        wait_for_swap(pools, user, present);
    }
    refusals.push(refusal);
    present
}

/// Offers the Service's addresses for a swap, if that would meet its whole request.
fn wait_for_swap<'a>(pools: &mut Pools<'a>, user: User<'a>, present: &Grant) {
    let mut waits = Vec::new();
    for address in user.requested() {
        let Some(pool) = pool_of(address, pools.state) else { return };
        let Err(refusal) = pools.allow(user, pool, address) else { continue };
        let held = present.addresses.iter().find(|&&held| Family::of(address).has(held));
        let (Refusal::Taken { .. }, Some(&held)) = (&refusal, held) else { return };
        waits.push((held, refusal));
    }
    for (held, refusal) in waits {
        pools.keep_despite(user, held, &refusal);
    }
}

/// The Service's first ingress IP, if the agent never granted it and no `IPAddressPool` has it.
fn foreign_address(user: User, state: &State) -> Option<IpAddr> {
    let was_granted = user.annotations.is_assigned() || !user.lost().is_empty();
    if was_granted {
        return None;
    }
    let first = user.service.ingress_ips().next();
    first.filter(|&address| pool_of(address, state).is_none())
}

/// What the Service's status has from an `IPAddressPool`, whether MetalLB or the agent wrote that.
fn present_grant<'a>(pools: &mut Pools<'a>, user: User<'a>) -> Option<Grant<'a>> {
    let families = user.service.ingress_ips().map(Family::of).unique();
    let families = families.filter(|&family| user.service.has_family(family));
    let addresses = families.filter_map(|family| pools.held(user, family)).collect_vec();
    let now_in = pool_of(*addresses.first()?, pools.state).map(|(name, _)| &name.name);
    // A Service does not lose its address just because the range has moved out of the pool that it names.
    let recorded = user.annotations.metallb_pool();
    let named = recorded.filter(|&pool| user.request.pool.as_ref() == Some(pool));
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
    let (pool_name, pool) = match pool_named(pools, grant.pool) {
        Ok(pool) => pool,
        Err(gone) => {
            refusals.push(gone);
            return grant;
        }
    };
    for &address in &grant.addresses {
        if let Some(sharers) = pools.holders.sharers(address, user)
            && let Err(refusal) = sharers.admit_by_key(user)
        {
            refusals.push(refusal);
        }
        if !pool.contains(address) {
            refusals.push(Refusal::Outside(address, pool_name.clone()));
        }
    }
    let takes_any = user.requested().next().is_none();
    if takes_any && let Some(missing) = user.families().find(|&family| user.held(family).is_none())
    {
        let named = (pool_name, pool);
        match pools.admit(user, named).and_then(|()| pools.first(user, named, missing)) {
            Ok(address) => grant.addresses.push(address),
            Err(refusal) if user.annotations.needs_both_families => refusals.push(refusal),
            Err(_) => {}
        }
    }
    grant
}

fn choose<'a>(pools: &mut Pools<'a>, user: User<'a>) -> Result<Grant<'a>, Refusal> {
    let requested = user.request.addresses.as_ref().map_err(|why| Refusal::Invalid(why.clone()))?;
    let named = user.request.pool.as_ref().map(|name| pool_named(pools, name)).transpose()?;
    if let Some(&first) = requested.first() {
        let requested_families = requested.iter().map(|&address| Family::of(address)).sorted();
        if !requested_families.eq(user.families().sorted()) {
            return Err(Refusal::OtherFamilies);
        }
        let pool = named.or(pool_of(first, pools.state)).ok_or(Refusal::InNoPool(first))?;
        pools.admit(user, pool)?;
        for &address in requested {
            pools.allow(user, pool, address)?;
        }
        let (pool_name, _) = pool;
        return Ok(Grant { pool: &pool_name.name, addresses: requested.clone() });
    }
    if let Some(pool) = named {
        pools.admit(user, pool)?;
        return best_offer(pools, user, vec![pool]);
    }
    choose_automatically(pools, user)
}

/// Chooses for a Service that names neither a pool nor an address. The pool of an address that the Service has lost
/// comes first, then the pools with a `serviceAllocation`, and then the others.
fn choose_automatically<'a>(pools: &mut Pools<'a>, user: User<'a>) -> Result<Grant<'a>, Refusal> {
    if let Some(&lost) = user.lost().first()
        && let Some(former) = pool_of(lost, pools.state)
        && assigns_unasked(pools, user, former)
        && let Ok(grant) = best_offer(pools, user, vec![former])
    {
        return Ok(grant);
    }
    let open = pools.with_api(PoolApi::MetalLb).filter(|&pool| assigns_unasked(pools, user, pool));
    let (mut reserved, common): (Vec<_>, Vec<_>) =
        open.partition(|(_, pool)| pool.reserved_for.is_some());
    // Priority 0 goes last, so it is wrapped round to the highest number.
    reserved.sort_by_key(|(_, pool)| {
        pool.reserved_for.as_ref().map(|allocation| allocation.priority.wrapping_sub(1))
    });
    best_offer(pools, user, reserved).or_else(|_| best_offer(pools, user, common))
}

fn assigns_unasked(pools: &Pools, user: User, (name, pool): Named) -> bool {
    pool.auto_assign && pools.admit(user, (name, pool)).is_ok()
}

/// Takes addresses from the first pool that has all of the Service's families. Failing that, a Service that can do with
/// one family gets the first pool with its primary family, or else the first with the other.
fn best_offer<'a>(
    pools: &mut Pools<'a>,
    user: User<'a>,
    candidates: Vec<Named<'a>>,
) -> Result<Grant<'a>, Refusal> {
    let mut first_refusal = None;
    let mut offers = Vec::new();
    for (name, pool) in candidates {
        let by_family =
            user.families().map(|family| pools.first(user, (name, pool), family)).collect_vec();
        // These lists are compared in the order of the Service's families, so the best offer has the least.
        let missing = by_family.iter().map(Result::is_err).collect_vec();
        let (mut addresses, refusals): (Vec<_>, Vec<_>) = by_family.into_iter().partition_result();
        let has_enough_families = refusals.is_empty() || !user.annotations.needs_both_families;
        if !addresses.is_empty() && has_enough_families {
            addresses.sort();
            offers.push((missing, Grant { pool: &name.name, addresses }));
        }
        first_refusal = first_refusal.or(refusals.into_iter().next());
    }
    let best =
        offers.into_iter().min_by(|(missing, _), (other_missing, _)| missing.cmp(other_missing));
    if let Some((_, grant)) = best {
        return Ok(grant);
    }
    let primary = user.families().next().unwrap_or(Family::IPv4);
    Err(first_refusal.unwrap_or(Refusal::NoPool(primary)))
}

fn pool_named<'a>(pools: &Pools<'a>, name: &Text) -> Result<Named<'a>, Refusal> {
    let pool = pools.state.pools.named(PoolApi::MetalLb, name);
    pool.ok_or_else(|| Refusal::UnknownPool("IPAddressPool", name.clone()))
}

fn pool_of(address: IpAddr, state: &State) -> Option<Named<'_>> {
    state.pools.containing(address).filter(|(_, pool)| pool.api == PoolApi::MetalLb)
}
