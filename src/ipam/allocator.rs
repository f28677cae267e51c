//! Which address each Service gets.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;

use super::holders::Unavailable;
use super::pools::Pools;
use super::refusal::Refusal;
use super::user::User;
use super::{antrea, metallb, sharing, swap};
use crate::base::net::Family;
use crate::base::settings::Settings;
use crate::base::{Name, Text};
use crate::k8s::{GrantRecord, Ingress, ObjectEvent, Pool, PoolApi, Service, ServiceType, State};
use crate::services::is_frozen_for_addresses;

const MOST_REFUSALS: usize = 32;

/// What should become of every Service that uses, or has used, a pool.
#[derive(Debug, Default)]
pub struct Allocation<'a> {
    /// A frozen Service has none.
    pub assignments: Vec<Assignment<'a>>,
    /// How many IPv4 and IPv6 addresses of each pool are held.
    pub used: BTreeMap<&'a Name, [i64; 2]>,
    /// The pools that give out nothing, each with the reason.
    invalid_pools: BTreeMap<&'a Name, String>,
}

#[derive(Debug)]
pub struct Assignment<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    /// Whose pools it asks, if any.
    pub api: Option<PoolApi>,
    /// Its ingress entries, or nothing if they are not the agent's to write.
    pub ingress: Option<Vec<Ingress>>,
    /// The pool to record with those.
    pool: Option<&'a Text>,
    pub refusals: Vec<Refusal>,
    /// Whether it has no address, and yet MetalLB's annotation that names a pool, as a copy of a Service does.
    pub shows_stale_pool: bool,
}

impl Allocation<'_> {
    pub fn pool_warnings(&self, state: &State) -> impl Iterator<Item = ObjectEvent> {
        self.invalid_pools.iter().map(|(name, why)| {
            let message = format_args!("it gives out no address: {why}");
            ObjectEvent::warning_on_pool(name, state, "InvalidPool", message)
        })
    }
}

impl Assignment<'_> {
    /// The ingress IPs that it will have.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.ingress.as_deref().unwrap_or(&self.service.ingress).iter().map(|it| it.address)
    }

    /// What its status should record, if it has addresses of the agent's.
    pub fn grant(&self) -> Option<GrantRecord> {
        let addresses = self.ingress.iter().flatten().map(|entry| entry.address).collect_vec();
        let api = self.api.filter(|_| !addresses.is_empty())?;
        Some(GrantRecord { api, pool: self.pool.cloned(), addresses })
    }

    /// The addresses that it does not have yet.
    pub fn new_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses().filter(|address| !self.service.ingress_ips().contains(address))
    }

    /// The restricted addresses that its status must not show until the nodes filter them, because its
    /// proxy would then serve them to everyone.
    pub fn unpublished_addresses(&self, settings: &Settings) -> Vec<IpAddr> {
        let service = self.service;
        let Some(annotations) = &service.pool else { return Vec::new() };
        if !annotations.is_restricted || service.proxy.is_agent(settings.services) {
            return Vec::new();
        }
        let published = service.shown_ingress_ips();
        self.addresses().filter(|address| !published.contains(address)).collect()
    }

    /// Whether it gets back the addresses whose record another controller has removed.
    pub fn restores_grant(&self) -> bool {
        let Some(annotations) = &self.service.pool else { return false };
        !annotations.is_assigned()
            && self.grant().is_some_and(|grant| grant.addresses == annotations.last_granted)
    }

    pub fn changes_addresses(&self) -> bool {
        !self.addresses().eq(self.service.ingress_ips())
    }
}

/// Serves the Services from oldest to youngest. But those go first whose grant another controller has
/// removed, and then those that ask for a particular address, and of them first those that would free
/// one for a Service that has none.
pub fn allocate<'a>(
    state: &'a State,
    unavailable: Unavailable<'a>,
    settings: &'a Settings,
) -> Allocation<'a> {
    let mut pools = Pools::new(state, settings, unavailable);
    let users = state.pool_users().filter_map(|(name, _)| User::of(name, state, settings));
    let users = users.collect_vec();
    let lacking = |user: &User| {
        user.requested().filter(|&it| user.held(Family::of(it)).is_none()).collect_vec()
    };
    let awaited: HashSet<_> = users.iter().flat_map(lacking).collect();
    let users = users.into_iter().sorted_by_cached_key(|user| {
        let takes_any = user.requested().next().is_none();
        let is_awaited = !takes_any && user.service.ingress_ips().any(|it| awaited.contains(&it));
        (user.lost().is_empty(), takes_any, !is_awaited, user.service.created, user.name)
    });
    let mut assignments = users.filter_map(|user| serve(&mut pools, user)).collect_vec();
    start_swaps(&mut pools, &mut assignments);
    let used = |pool: &Pool| Family::BOTH.map(|family| pools.holders.used(pool, family));
    let used = state.pools.iter().map(|(name, pool)| (name, used(pool))).collect();
    Allocation { assignments, used, invalid_pools: pools.invalid }
}

fn serve<'a>(pools: &mut Pools<'a>, user: User<'a>) -> Option<Assignment<'a>> {
    let User { name, service, annotations, api, request } = user;
    let asks_in_vain = service.kind == ServiceType::LoadBalancer && api.is_none();
    let other_class = annotations.class.clone().filter(|_| asks_in_vain && request.pool.is_some());
    let mut refusals = Vec::from_iter(other_class.map(Refusal::OtherClass));
    let has_metallbs_class = pools
        .settings
        .metallb
        .as_ref()
        .is_some_and(|it| it.class.as_deref() == annotations.class.as_deref());
    let shows_stale_pool =
        has_metallbs_class && annotations.shown_pool.is_some() && service.ingress.is_empty();
    let is_concerned =
        shows_stale_pool || api.is_some() || annotations.is_assigned() || !refusals.is_empty();
    if !is_concerned || is_frozen_for_addresses(name, pools.state, pools.settings) {
        return None;
    }
    let (addresses, pool) = match api {
        Some(PoolApi::Antrea) => antrea::grant(pools, user, &mut refusals),
        Some(PoolApi::MetalLb) => metallb::grant(pools, user, &mut refusals)
            .map_or((Vec::new(), None), |grant| (grant.addresses, Some(grant.pool))),
        None => (Vec::new(), None),
    };
    let is_left_to_metallb = asks_in_vain && annotations.metallb_pool().is_some();
    let mut ingress = (annotations.is_assigned() && !is_left_to_metallb).then(Vec::new);
    for address in addresses {
        pools.holders.hold(address, name);
        let sharers = pools.holders.sharers(address, user);
        ingress.get_or_insert_default().push(sharing::entry(user, address, sharers, &mut refusals));
    }
    refusals.truncate(MOST_REFUSALS);
    Some(Assignment { name, service, api, ingress, pool, refusals, shows_stale_pool })
}

/// Of Services that wait for one another's addresses, the youngest lets go first, so that no
/// address ever has two holders.
fn start_swaps(Pools { waiting, holders, .. }: &mut Pools, assignments: &mut [Assignment]) {
    waiting.retain(|&held, (_, user)| holders.is_only_holder(held, user.name));
    let rings = swap::rings(waiting.iter().map(|(&held, &(to, _))| (held, to)).collect());
    let age = |held: &&IpAddr| (waiting[held].1.service.created, waiting[held].1.name);
    let released: HashSet<_> = rings.iter().filter_map(|it| it.iter().max_by_key(age)).collect();
    for ingress in assignments.iter_mut().filter_map(|it| it.ingress.as_mut()) {
        ingress.retain(|entry| !released.contains(&entry.address));
    }
}
