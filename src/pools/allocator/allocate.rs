//! Which address each Service gets.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;

use super::holders::Unavailable;
use super::pools::Pools;
use super::refusal::Refusal;
use super::user::{User, has_metallbs_class};
use super::{antrea, metallb, sharing, swap};
use crate::cluster::{Ingress, Service, ServiceType, State};
use crate::kube::ObjectEvent;
use crate::pools::api::{GrantRecord, Pool, PoolApi};
use crate::services::is_frozen_for_addresses;
use crate::settings::Settings;
use crate::util::net::Family;
use crate::util::{Name, Text};

const MAX_REFUSALS: usize = 32;

/// What should become of every Service that uses, or has used, a pool.
#[derive(Debug, Default)]
pub struct Allocation<'a> {
    /// A frozen Service has no assignment, so that it stays as it is.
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
    /// The kind of pool that the Service asks for an address, if any.
    pub api: Option<PoolApi>,
    /// The Service's ingress entries, or `None` if they are not the agent's to write.
    pub ingress: Option<Vec<Ingress>>,
    /// The pool to record with the ingress entries.
    pool: Option<&'a Text>,
    pub refusals: Vec<Refusal>,
    /// Whether the Service has MetalLB's annotation that names a pool, but no address. Copying a Service does that.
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
    /// The ingress IPs that the Service will have.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let ingress = self.ingress.as_deref().unwrap_or(&self.service.ingress);
        ingress.iter().map(|entry| entry.address)
    }

    /// What the Service's status should record, if its addresses are from the agent.
    pub fn grant(&self) -> Option<GrantRecord> {
        let addresses = self.ingress.iter().flatten().map(|entry| entry.address).collect_vec();
        if addresses.is_empty() {
            return None;
        }
        Some(GrantRecord { api: self.api?, pool: self.pool.cloned(), addresses })
    }

    /// The addresses that the Service does not have yet.
    pub fn new_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses().filter(|address| !self.service.ingress_ips().contains(address))
    }

    /// The restricted addresses that the Service's status must not show until the nodes filter them, because its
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

    /// Whether the Service gets back the addresses whose record another controller has removed.
    pub fn restores_grant(&self) -> bool {
        let Some(annotations) = &self.service.pool else { return false };
        !annotations.is_assigned()
            && self.grant().is_some_and(|grant| grant.addresses == annotations.last_granted)
    }

    pub fn changes_addresses(&self) -> bool {
        !self.addresses().eq(self.service.ingress_ips())
    }
}

/// Decides the addresses of every Service that uses, or has used, a pool.
pub fn allocate<'a>(
    state: &'a State,
    unavailable: Unavailable<'a>,
    settings: &'a Settings,
) -> Allocation<'a> {
    let mut pools = Pools::new(state, settings, unavailable);
    let users = users_in_serving_order(state, settings);
    let mut assignments = users.filter_map(|user| serve(&mut pools, user)).collect_vec();
    start_swaps(&mut pools, &mut assignments);

    let count_held = |pool: &Pool| Family::BOTH.map(|family| pools.holders.used(pool, family));
    let used = state.pools.iter().map(|(name, pool)| (name, count_held(pool))).collect();
    Allocation { assignments, used, invalid_pools: pools.invalid }
}

/// Orders the Services by these rules, of which an earlier one counts more:
///
/// 1. A Service whose grant another controller has removed goes first.
/// 2. A Service that asks for a particular address goes before one that takes any.
/// 3. Of those that ask, one that would free an address for a Service that has none goes first.
/// 4. The older Service goes first.
fn users_in_serving_order<'a>(
    state: &'a State,
    settings: &Settings,
) -> std::vec::IntoIter<User<'a>> {
    let users =
        state.pool_users().filter_map(|(name, _)| User::new(name, state, settings)).collect_vec();
    let mut awaited = HashSet::new();
    for user in &users {
        for address in user.requested() {
            if user.held(Family::of(address)).is_none() {
                awaited.insert(address);
            }
        }
    }
    users.into_iter().sorted_by_cached_key(|user| {
        let has_lost_grant = !user.lost().is_empty();
        let takes_any = user.requested().next().is_none();
        let frees_awaited =
            !takes_any && user.service.ingress_ips().any(|address| awaited.contains(&address));
        // `false` sorts before `true`.
        (!has_lost_grant, takes_any, !frees_awaited, user.service.created, user.name)
    })
}

/// Decides one Service's addresses. The result is `None` if the Service is frozen or is no concern of the agent's.
fn serve<'a>(pools: &mut Pools<'a>, user: User<'a>) -> Option<Assignment<'a>> {
    let User { name, service, annotations, api, request } = user;
    let is_for_other_controller = service.kind == ServiceType::LoadBalancer && api.is_none();
    let mut refusals = Vec::new();
    if is_for_other_controller
        && request.pool.is_some()
        && let Some(class) = &annotations.class
    {
        refusals.push(Refusal::OtherClass(class.clone()));
    }
    let shows_stale_pool = has_metallbs_class(annotations, pools.settings)
        && annotations.shown_pool.is_some()
        && service.ingress.is_empty();
    let is_concerned =
        shows_stale_pool || api.is_some() || annotations.is_assigned() || !refusals.is_empty();
    if !is_concerned || is_frozen_for_addresses(name, pools.state, pools.settings) {
        return None;
    }

    let (addresses, pool) = match api {
        Some(PoolApi::Antrea) => antrea::grant(pools, user, &mut refusals),
        Some(PoolApi::MetalLb) => match metallb::grant(pools, user, &mut refusals) {
            Some(grant) => (grant.addresses, Some(grant.pool)),
            None => (Vec::new(), None),
        },
        None => (Vec::new(), None),
    };

    // A status that the agent has written is emptied if the Service gets no address now.
    let is_left_to_metallb = is_for_other_controller && annotations.metallb_pool().is_some();
    let is_written_by_agent = annotations.is_assigned() && !is_left_to_metallb;
    let mut ingress = if is_written_by_agent { Some(Vec::new()) } else { None };
    for address in addresses {
        pools.holders.hold(address, name);
        let sharers = pools.holders.sharers(address, user);
        let entry = sharing::entry(user, address, sharers, &mut refusals);
        ingress.get_or_insert_default().push(entry);
    }
    refusals.truncate(MAX_REFUSALS);
    Some(Assignment { name, service, api, ingress, pool, refusals, shows_stale_pool })
}

/// Of Services that wait for one another's addresses, the youngest lets go first, so that no
/// address ever has two holders.
fn start_swaps(pools: &mut Pools, assignments: &mut [Assignment]) {
    let Pools { waiting, holders, .. } = pools;
    let rings = loop {
        let unshared =
            waiting.iter().filter(|&(&held, wait)| holders.is_only_holder(held, wait.holder.name));
        let rings = swap::rings(unshared.map(|(&held, wait)| (held, wait.awaited)).collect());
        // Under MetalLB's rules a Service gets all that it asks for or nothing, so it cannot swap only one family.
        let in_ring: HashSet<_> = rings.iter().flatten().collect();
        let outside = waiting.iter().filter(|(held, _)| !in_ring.contains(held));
        let holders_outside = outside.map(|(_, wait)| wait.holder);
        let stuck: HashSet<_> = holders_outside
            .filter(|holder| holder.api == Some(PoolApi::MetalLb))
            .map(|holder| holder.name)
            .collect();
        if stuck.is_empty() {
            break rings;
        }
        waiting.retain(|_, wait| !stuck.contains(wait.holder.name));
    };

    let mut released = HashSet::new();
    for ring in rings {
        let of_youngest = ring.into_iter().max_by_key(|held| {
            let holder = waiting[held].holder;
            (holder.service.created, holder.name)
        });
        if let Some(address) = of_youngest {
            released.insert(address);
        }
    }
    for assignment in assignments {
        if let Some(ingress) = &mut assignment.ingress {
            ingress.retain(|entry| !released.contains(&entry.address));
        }
    }
}
