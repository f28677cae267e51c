//! Which address each Service gets.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;

use super::holders::Holders;
use super::refusal::Refusal;
use super::user::User;
use super::{sharing, swap};
use crate::base::net::Family;
use crate::base::settings::Settings;
use crate::base::{AGENT, Name};
use crate::k8s::{FrontendKind, Ingress, Pool, Service, ServiceType, State};
use crate::services::frozen_reason;

const MOST_REFUSALS: usize = 32;

/// What should become of every Service that uses, or has used, a pool.
#[derive(Debug, Default)]
pub struct Allocation<'a> {
    /// A frozen Service has none.
    pub assignments: Vec<Assignment<'a>>,
    /// Each pool's total and used addresses.
    pub usage: BTreeMap<&'a Name, (i64, i64)>,
    /// The pools that give out nothing, each with the reason.
    pub invalid_pools: BTreeMap<&'a Name, String>,
}

#[derive(Debug)]
pub struct Assignment<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    /// Its ingress entries, or nothing if its status is not the agent's to write.
    pub ingress: Option<Vec<Ingress>>,
    pub refusals: Vec<Refusal>,
}

/// Serves the Services from oldest to youngest, but first those that ask for a particular address,
/// and of them first those that would free one for a Service that has none. `unseen` has the addresses that were written
/// to a status which the state does not show yet; nobody else gets those.
pub fn allocate<'a>(
    state: &'a State,
    unseen: &[(&'a Name, IpAddr)],
    settings: &'a Settings,
) -> Allocation<'a> {
    let invalid =
        state.pools.iter().filter_map(|(name, it)| Some((name, pool_error(name, it, state)?)));
    let mut allocator = Allocator {
        state,
        settings,
        invalid_pools: invalid.collect(),
        holders: Holders::new(state, settings, unseen),
        waiting: BTreeMap::new(),
    };
    let users = state.pool_users().filter_map(|(name, _)| User::of(name, state)).collect_vec();
    let lacking = |user: &User| {
        user.requested().filter(|&it| user.held(Family::of(it)).is_none()).collect_vec()
    };
    let awaited: HashSet<_> = users.iter().flat_map(lacking).collect();
    let users = users.into_iter().sorted_by_cached_key(|user| {
        let takes_any = user.requested().next().is_none();
        let is_awaited = !takes_any && user.service.ingress_ips().any(|it| awaited.contains(&it));
        (takes_any, !is_awaited, user.service.created, user.name)
    });
    let mut assignments = users.filter_map(|user| allocator.serve(user)).collect_vec();
    allocator.start_swaps(&mut assignments);
    let usage = |pool: &Pool| {
        let total = pool.ranges.iter().fold(0, |sum, range| range.size().saturating_add(sum));
        (total, allocator.holders.used(pool))
    };
    let usage = state.pools.iter().map(|(name, pool)| (name, usage(pool))).collect();
    Allocation { assignments, usage, invalid_pools: allocator.invalid_pools }
}

fn pool_error(name: &Name, pool: &Pool, state: &State) -> Option<String> {
    let mut older =
        state.pools.iter().filter(|(its, it)| (it.created, *its) < (pool.created, name));
    let overlap = |(other_name, other): (&Name, &Pool)| {
        let (ours, theirs) = pool.ranges.iter().find_map(|&it| Some((it, other.overlap(it)?)))?;
        Some(format!("its range {ours} overlaps {theirs} of the older pool {other_name}"))
    };
    pool.error.as_ref().map(ToString::to_string).or_else(|| older.find_map(overlap))
}

struct Allocator<'a> {
    state: &'a State,
    settings: &'a Settings,
    invalid_pools: BTreeMap<&'a Name, String>,
    holders: Holders<'a>,
    /// Addresses whose only holder waits for another's, each with that one and with the holder.
    waiting: BTreeMap<IpAddr, (IpAddr, User<'a>)>,
}

impl<'a> Allocator<'a> {
    fn serve(&mut self, user: User<'a>) -> Option<Assignment<'a>> {
        let User { name, service, annotations } = user;
        let (mut ingress, mut refusals) = (annotations.assigned.then(Vec::new), Vec::new());
        let asks = match (&annotations.class, &annotations.pool) {
            _ if service.kind != ServiceType::LoadBalancer => false,
            (Some(class), _) if class == AGENT => true,
            (Some(class), pool) => {
                refusals.extend(pool.as_ref().map(|_| Refusal::OtherClass(class.clone())));
                false
            }
            (None, pool) => pool.is_some() || self.settings.claim_classless,
        };
        let is_concerned = asks || annotations.assigned || !refusals.is_empty();
        if !is_concerned || frozen_reason(name, self.state).is_some() {
            return None;
        }
        let addresses = if asks { self.addresses(user, &mut refusals) } else { Vec::new() };
        for address in addresses {
            self.holders.hold(address, name);
            let entry =
                sharing::entry(user, address, self.holders.sharers(address, user), &mut refusals);
            ingress.get_or_insert_default().push(entry);
        }
        refusals.truncate(MOST_REFUSALS);
        Some(Assignment { name, service, ingress, refusals })
    }

    /// At most one for each of its families.
    fn addresses(&mut self, user: User<'a>, refusals: &mut Vec<Refusal>) -> Vec<IpAddr> {
        let (User { service, annotations, .. }, mut addresses) = (user, Vec::new());
        for family in service.cluster_ips.iter().map(|&address| Family::of(address)) {
            let refusal = match self.choose(user, family) {
                Ok(address) => {
                    addresses.push(address);
                    continue;
                }
                Err(refusal) => refusal,
            };
            // A request that cannot be met costs no address, unless that has lost its pool.
            let pool_is_gone = matches!(refusal, Refusal::UnknownPool(_) | Refusal::NoPool(_));
            let kept = (user.held(family).filter(|_| annotations.assigned))
                .filter(|&held| !pool_is_gone || self.state.pool_of(held).is_some());
            if let (Some(held), Refusal::Taken { address, .. }) = (kept, &refusal) {
                self.waiting.insert(held, (*address, user));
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

    fn choose(&mut self, user: User<'a>, family: Family) -> Result<IpAddr, Refusal> {
        let (annotations, wanted) = (user.annotations, user.wanted(family));
        annotations.addresses.as_ref().map_err(|why| Refusal::Invalid(why.clone()))?;
        let pools = (self.state.pools.iter())
            .filter(|(pool, _)| annotations.pool.as_ref().is_none_or(|named| pool.name == named))
            .collect_vec();
        if let Some(held) = user.held(family).filter(|&held| wanted.is_none_or(|it| it == held)) {
            if pools.iter().any(|(_, pool)| pool.contains(held)) {
                return Ok(held);
            }
            // Its range was edited away. Moving it would break its clients for someone else's doing.
            let is_stranded = annotations.assigned && self.state.pool_of(held).is_none();
            let former = (pools.iter().filter(|_| is_stranded))
                .find(|(_, it)| annotations.pool.is_some() || it.auto_assign || it.error.is_some());
            if let Some(&(name, _)) = former {
                return Err(Refusal::Outside(held, name.clone()));
            }
        }
        if let Some(named) = &annotations.pool {
            let &(name, pool) = pools.first().ok_or_else(|| Refusal::UnknownPool(named.clone()))?;
            return self.take(user, name, pool, family);
        }
        let offering = (pools.iter())
            .filter(|(_, pool)| pool.auto_assign && wanted.is_none_or(|it| pool.contains(it)));
        let mut attempts = offering.map(|&(name, pool)| self.take(user, name, pool, family));
        let first = attempts.next().unwrap_or(Err(Refusal::NoPool(family)));
        first.or_else(|refusal| attempts.find(Result::is_ok).unwrap_or(Err(refusal)))
    }

    fn take(
        &mut self,
        user: User<'a>,
        name: &'a Name,
        pool: &Pool,
        family: Family,
    ) -> Result<IpAddr, Refusal> {
        let closed = |why: &str| Err(Refusal::Closed(name.clone(), why.into()));
        if let Some(error) = self.invalid_pools.get(name) {
            return closed(error);
        } else if pool.deleting {
            return closed("it is being deleted");
        } else if !pool.namespaces.is_empty() && !pool.namespaces.contains(&user.name.namespace) {
            return closed("it is kept for other namespaces");
        }
        let Some(address) = user.wanted(family) else {
            if pool.ranges_of(family).is_empty() {
                return Err(Refusal::NoRange(name.clone(), family));
            }
            let free = self.holders.lowest_free(name, pool, family, user);
            return free.ok_or_else(|| Refusal::Full(name.clone(), family));
        };
        if let Some(node) = self.state.node_at(address) {
            return Err(Refusal::OfNode(address, node.into()));
        } else if !pool.contains(address) {
            return Err(Refusal::Outside(address, name.clone()));
        }
        if let Some((kind, holder)) = self.other_use(user, address) {
            return Err(Refusal::InUse { address, kind, holder: holder.clone() });
        }
        self.holders.sharers(address, user).map_or(Ok(()), |sharers| sharers.admit(user, pool))?;
        Ok(address)
    }

    /// A Service whose traffic `user` would take if it got this address.
    fn other_use(&self, user: User, address: IpAddr) -> Option<(FrontendKind, &'a Name)> {
        if let Some(holder) = self.state.with_cluster_ip(address).first() {
            return Some((FrontendKind::ClusterIp, holder));
        } else if !self.settings.allows_external_ip(address) {
            return None;
        }
        let frontends = user.service.frontends_at(FrontendKind::IngressIp, address, None);
        let claims = frontends.flat_map(|it| self.state.claims.best(it.claimed_port()));
        let mut external =
            claims.map(|(_, claim)| claim).filter(|it| it.kind == FrontendKind::ExternalIp);
        external.find(|claim| claim.service != *user.name).map(|claim| (claim.kind, &claim.service))
    }

    /// Of Services that wait for one another's addresses, the youngest lets go first, so that no
    /// address ever has two holders.
    fn start_swaps(&mut self, assignments: &mut [Assignment]) {
        self.waiting.retain(|&held, (_, user)| self.holders.is_only_holder(held, user.name));
        let rings = swap::rings(self.waiting.iter().map(|(&held, &(to, _))| (held, to)).collect());
        let age =
            |held: &&IpAddr| (self.waiting[held].1.service.created, self.waiting[held].1.name);
        let released = rings.iter().filter_map(|ring| ring.iter().max_by_key(age));
        let released: HashSet<_> = released.collect();
        for ingress in assignments.iter_mut().filter_map(|it| it.ingress.as_mut()) {
            ingress.retain(|entry| !released.contains(&entry.address));
        }
    }
}
