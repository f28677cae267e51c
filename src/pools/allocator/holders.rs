//! Who holds which address. This index grows with the number of holders, never with a pool's size.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use super::refusal::Refusal;
use super::sharing::{Sharers, Terms, terms_of};
use super::user::User;
use crate::cluster::State;
use crate::pools::api::Pool;
use crate::settings::Settings;
use crate::util::Name;
use crate::util::net::{self, Family, Protocol};

/// Where an address comes in its pool: the number of its range in [`Pool::order`], and then the address.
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
    /// The summary of the holders of each address. It is made only once sharing comes up there.
    sharers: HashMap<IpAddr, Sharers<'a>>,
    shareable: HashMap<(&'a Name, Family, Terms<'a>), Shareable>,
    unseen: HashMap<&'a Name, Vec<IpAddr>>,
    /// The nodes' addresses and their gateways.
    pub reserved: HashSet<IpAddr>,
    pub answered: HashSet<IpAddr>,
    /// Where the search for a free address goes on, for each pool and family.
    cursors: HashMap<(&'a Name, Family), Cursor>,
}

/// A position in a pool before which every address is taken.
#[derive(Default)]
struct Cursor {
    /// The number of a range in [`Pool::order`].
    range: usize,
    /// The next address to try, or `None` at the start of the range.
    next: Option<IpAddr>,
}

/// The addresses of one pool and family that are held on the same terms.
#[derive(Default)]
struct Shareable {
    places: BTreeSet<Place>,
    /// For each port, a place before which that port is in use on all of these addresses.
    cursors: HashMap<(Protocol, u16), Place>,
}

impl<'a> Holders<'a> {
    /// Every ingress IP counts as held, whoever gave it.
    pub fn new(state: &'a State, settings: &'a Settings, unavailable: Unavailable<'a>) -> Self {
        let Unavailable { unseen, answered } = unavailable;
        let nodes = state.nodes.iter().map(|(_, node)| node);
        let reserved =
            nodes.flat_map(|node| node.every_address().chain(node.next_hops())).collect();
        let mut holders = Self {
            state,
            settings,
            by_address: BTreeMap::new(),
            sharers: HashMap::new(),
            shareable: HashMap::new(),
            unseen: HashMap::new(),
            reserved,
            answered,
            cursors: HashMap::new(),
        };
        for (name, service) in state.pool_users() {
            for address in service.ingress_ips() {
                holders.hold(address, name);
            }
        }
        for (name, address) in unseen {
            holders.hold(address, name);
            holders.unseen.entry(name).or_default().push(address);
        }
        holders
    }

    pub fn hold(&mut self, address: IpAddr, name: &'a Name) {
        let is_new = self.by_address.entry(address).or_default().insert(name);
        if !is_new {
            return;
        }
        let Some(user) = User::new(name, self.state, self.settings) else { return };
        if let Some(sharers) = self.sharers.get_mut(&address) {
            sharers.add(user);
        }
        if let Some(terms) = terms_of(user)
            && let Some((pool_name, pool)) = self.state.pools.containing(address)
            && let Some(range) = pool.order.iter().position(|range| range.contains(address))
        {
            let key = (pool_name, Family::of(address), terms);
            let shareable = self.shareable.entry(key).or_default();
            shareable.places.insert((range, address));
        }
    }

    pub fn is_only_holder(&self, address: IpAddr, name: &Name) -> bool {
        self.by_address.get(&address).into_iter().flatten().all(|&holder| holder == name)
    }

    /// Whether the agent has granted this address to a Service.
    pub fn is_granted(&self, address: IpAddr) -> bool {
        let mut holders = self.by_address.get(&address).into_iter().flatten();
        holders.any(|holder| {
            self.state.services.get(holder).is_some_and(|service| service.is_assigned())
        })
    }

    /// The holders of an address, unless `user` is alone on it.
    pub fn sharers(&mut self, address: IpAddr, user: User) -> Option<&Sharers<'a>> {
        if self.is_only_holder(address, user.name) {
            return None;
        }
        Some(self.sharers.entry(address).or_insert_with(|| {
            let mut sharers = Sharers::on(address);
            for &name in &self.by_address[&address] {
                if let Some(holder) = User::new(name, self.state, self.settings) {
                    sharers.add(holder);
                }
            }
            sharers
        }))
    }

    /// Lets `user` have an address if no other Service holds it, or if all that do allow it.
    pub fn admit(&mut self, address: IpAddr, user: User<'a>, pool: &Pool) -> Result<(), Refusal> {
        match self.sharers(address, user) {
            Some(sharers) => sharers.admit(user, pool),
            None => Ok(()),
        }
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
        let on_its_way = self.unseen.get(user.name).cloned().unwrap_or_default();
        for address in on_its_way {
            if family.has(address) && pool.contains(address) && self.may_join(address, user, pool) {
                return Some(address);
            }
        }
        let free = self.first_free(name, pool, family);
        // The entry is taken out of the map for the search, which needs the rest of `self` mutably.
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
        self.admit(address, user, pool).is_ok()
    }

    fn first_free(&mut self, name: &'a Name, pool: &Pool, family: Family) -> Option<Place> {
        let cursor = self.cursors.entry((name, family)).or_default();
        loop {
            let range = pool.order.get(cursor.range)?;
            let address = cursor.next.unwrap_or(range.first);
            if family.has(address)
                && pool.contains(address)
                && !self.by_address.contains_key(&address)
                && !self.reserved.contains(&address)
                && !self.answered.contains(&address)
                && self.state.with_cluster_ip(address).is_empty()
                && (self.state.exposed_at(address).is_empty()
                    || !self.settings.allows_external_ip(address))
            {
                return Some((cursor.range, address));
            }
            cursor.next =
                net::offset(address, 1).filter(|&next| family.has(next) && next <= range.last);
            if cursor.next.is_none() {
                cursor.range += 1;
            }
        }
    }

    /// Finds the first held address that `user` may share.
    ///
    /// Only places before the first free one are looked at, so none is ever added behind a cursor.
    fn first_shared(
        &mut self,
        Shareable { places, cursors }: &mut Shareable,
        user: User<'a>,
        pool: &Pool,
        free: Option<Place>,
    ) -> Option<Place> {
        let is_before_free = move |place: &Place| free.is_none_or(|free| *place < free);
        let places_from = |start: Place| places.range(start..).copied().take_while(is_before_free);
        let first = places_from(*places.first()?).next()?;
        let mut start = first;
        for port in user.ports() {
            let cursor = cursors.entry(port).or_insert(first);
            for place in places_from(*cursor) {
                let (_, address) = place;
                let is_in_use =
                    self.sharers(address, user).is_some_and(|sharers| sharers.has_port(port));
                if !is_in_use {
                    break;
                }
                *cursor = place;
            }
            start = start.max(*cursor);
        }
        places_from(start).find(|&(_, address)| self.may_join(address, user, pool))
    }
}
