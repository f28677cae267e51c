//! Who holds which address. Its size follows the holders, never the pools.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use super::sharing::{Sharers, Terms, terms_of};
use super::user::User;
use crate::base::Name;
use crate::base::net::{self, Family, Protocol};
use crate::base::settings::Settings;
use crate::k8s::{Pool, State};

/// Where an address comes in its pool: the number of its range in [`Pool::order`], and itself.
type Place = (usize, IpAddr);

/// What takes addresses without the state showing it.
#[derive(Default)]
pub struct Unavailable<'a> {
    /// The addresses that were written to a status which the state does not show yet.
    pub unseen: Vec<(&'a Name, IpAddr)>,
    /// The addresses for which something on the nodes' link answers ARP or NDP.
    pub answered: HashSet<IpAddr>,
}

pub struct Holders<'a> {
    state: &'a State,
    settings: &'a Settings,
    by_address: BTreeMap<IpAddr, BTreeSet<&'a Name>>,
    /// For the addresses on which sharing has come up.
    sharers: HashMap<IpAddr, Sharers<'a>>,
    shareable: HashMap<(&'a Name, Family, Terms<'a>), Shareable>,
    unseen: HashMap<&'a Name, Vec<IpAddr>>,
    /// The nodes' addresses and their gateways.
    pub reserved: HashSet<IpAddr>,
    pub answered: HashSet<IpAddr>,
    /// For a pool's family, the range and the address before which all is taken.
    cursors: HashMap<(&'a Name, Family), (usize, Option<IpAddr>)>,
}

/// The addresses of one pool and family that are held on the same terms.
#[derive(Default)]
struct Shareable {
    places: BTreeSet<Place>,
    /// For a port, a place before which all of these have it in use.
    cursors: HashMap<(Protocol, u16), Place>,
}

impl<'a> Holders<'a> {
    /// Every ingress IP counts as held, whoever gave it.
    pub fn new(state: &'a State, settings: &'a Settings, unavailable: Unavailable<'a>) -> Self {
        let Unavailable { unseen, answered } = unavailable;
        let nodes = state.nodes.iter().map(|(_, node)| node);
        let reserved =
            nodes.flat_map(|node| node.every_address().chain(node.next_hops())).collect();
        let (by_address, sharers, shareable, cursors) = Default::default();
        let mut holders = Self {
            state,
            settings,
            by_address,
            sharers,
            shareable,
            unseen: HashMap::new(),
            reserved,
            answered,
            cursors,
        };
        for (name, service) in state.pool_users() {
            service.ingress_ips().for_each(|address| holders.hold(address, name));
        }
        for (name, address) in unseen {
            holders.hold(address, name);
            holders.unseen.entry(name).or_default().push(address);
        }
        holders
    }

    pub fn hold(&mut self, address: IpAddr, name: &'a Name) {
        let is_new = self.by_address.entry(address).or_default().insert(name);
        let Some(user) = User::of(name, self.state, self.settings).filter(|_| is_new) else {
            return;
        };
        if let Some(sharers) = self.sharers.get_mut(&address) {
            sharers.add(user);
        }
        if let Some(terms) = terms_of(user)
            && let Some((name, pool)) = self.state.pool_of(address)
            && let Some(range) = pool.order.iter().position(|range| range.contains(address))
        {
            let shareable = self.shareable.entry((name, Family::of(address), terms)).or_default();
            shareable.places.insert((range, address));
        }
    }

    pub fn is_only_holder(&self, address: IpAddr, name: &Name) -> bool {
        self.by_address.get(&address).into_iter().flatten().all(|&holder| holder == name)
    }

    /// Whether the agent has granted this address to a Service.
    pub fn is_granted(&self, address: IpAddr) -> bool {
        let mut holders = self.by_address.get(&address).into_iter().flatten();
        holders.any(|holder| self.state.services.get(holder).is_some_and(|it| it.is_assigned()))
    }

    /// The holders of an address, unless `user` is alone on it.
    pub fn sharers(&mut self, address: IpAddr, user: User) -> Option<&Sharers<'a>> {
        if self.is_only_holder(address, user.name) {
            return None;
        }
        Some(self.sharers.entry(address).or_insert_with(|| {
            let (mut sharers, names) = (Sharers::on(address), self.by_address[&address].iter());
            let holders = names.filter_map(|name| User::of(name, self.state, self.settings));
            holders.for_each(|holder| sharers.add(holder));
            sharers
        }))
    }

    /// The address that is already on its way to `user`, or else the first that it may share or
    /// that nothing in the cluster uses.
    pub fn first_for(
        &mut self,
        user: User<'a>,
        name: &'a Name,
        pool: &Pool,
        family: Family,
    ) -> Option<IpAddr> {
        let mut on_its_way = self.unseen.get(user.name).cloned().unwrap_or_default().into_iter();
        let is_usable =
            |&it: &IpAddr| family.has(it) && pool.contains(it) && self.may_join(it, user, pool);
        if let Some(address) = on_its_way.find(is_usable) {
            return Some(address);
        }
        let free = self.first_free(name, pool, family);
        let key = terms_of(user).map(|terms| (name, family, terms));
        let Some((key, mut shareable)) = key.and_then(|key| self.shareable.remove_entry(&key))
        else {
            return free.map(|(_, address)| address);
        };
        let shared = self.first_shared(&mut shareable, user, pool, free);
        self.shareable.insert(key, shareable);
        shared.or(free).map(|(_, address)| address)
    }

    pub fn used(&self, pool: &Pool, family: Family) -> i64 {
        let ranges = pool.ranges_of(family).iter();
        let held = ranges.flat_map(|range| self.by_address.range(range.first..=range.last));
        held.filter(|(address, _)| pool.contains(**address)).count() as i64
    }

    fn may_join(&mut self, address: IpAddr, user: User<'a>, pool: &Pool) -> bool {
        self.sharers(address, user).is_none_or(|sharers| sharers.admit(user, pool).is_ok())
    }

    fn first_free(&mut self, name: &'a Name, pool: &Pool, family: Family) -> Option<Place> {
        let (range, next) = self.cursors.entry((name, family)).or_default();
        loop {
            let within = pool.order.get(*range)?;
            let address = next.unwrap_or(within.first);
            if family.has(address)
                && pool.contains(address)
                && !self.by_address.contains_key(&address)
                && !self.reserved.contains(&address)
                && !self.answered.contains(&address)
                && self.state.with_cluster_ip(address).is_empty()
                && (self.state.exposed_at(address).is_empty()
                    || !self.settings.allows_external_ip(address))
            {
                return Some((*range, address));
            }
            *next = net::offset(address, 1).filter(|&it| family.has(it) && it <= within.last);
            *range += usize::from(next.is_none());
        }
    }

    /// Only places before the first free one are looked at, so none is ever added behind a cursor.
    fn first_shared(
        &mut self,
        Shareable { places, cursors }: &mut Shareable,
        user: User<'a>,
        pool: &Pool,
        free: Option<Place>,
    ) -> Option<Place> {
        let from = |start: Place| {
            places.range(start..).copied().take_while(move |&it| free.is_none_or(|free| it < free))
        };
        let first = from(*places.first()?).next()?;
        let mut start = first;
        for port in user.ports() {
            let cursor = cursors.entry(port).or_insert(first);
            let has_port =
                |&(_, it): &Place| self.sharers(it, user).is_some_and(|it| it.has_port(port));
            *cursor = from(*cursor).take_while(has_port).last().unwrap_or(*cursor);
            start = start.max(*cursor);
        }
        from(start).find(|&(_, address)| self.may_join(address, user, pool))
    }
}
