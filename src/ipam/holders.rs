//! Who holds which address. Its size follows the holders, never the pools.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use super::sharing::Sharers;
use super::user::User;
use crate::base::Name;
use crate::base::net::{self, Family};
use crate::base::settings::Settings;
use crate::k8s::{Pool, State};

pub struct Holders<'a> {
    state: &'a State,
    settings: &'a Settings,
    by_address: BTreeMap<IpAddr, BTreeSet<&'a Name>>,
    /// For the addresses on which sharing has come up.
    sharers: HashMap<IpAddr, Sharers<'a>>,
    unseen: HashMap<&'a Name, Vec<IpAddr>>,
    node_addresses: HashSet<IpAddr>,
    /// For a pool's family, the range and the address before which all is taken.
    cursors: HashMap<(&'a Name, Family), (usize, Option<IpAddr>)>,
}

impl<'a> Holders<'a> {
    /// Every ingress IP counts as held, whoever gave it.
    pub fn new(state: &'a State, settings: &'a Settings, unseen: &[(&'a Name, IpAddr)]) -> Self {
        let node_addresses = state.nodes.iter().flat_map(|(_, it)| it.every_address()).collect();
        let (by_address, sharers, cursors) = Default::default();
        let mut holders = Self {
            state,
            settings,
            by_address,
            sharers,
            unseen: HashMap::new(),
            node_addresses,
            cursors,
        };
        for (name, service) in state.pool_users() {
            service.ingress_ips().for_each(|address| holders.hold(address, name));
        }
        for &(name, address) in unseen {
            holders.hold(address, name);
            holders.unseen.entry(name).or_default().push(address);
        }
        holders
    }

    pub fn hold(&mut self, address: IpAddr, name: &'a Name) {
        if self.by_address.entry(address).or_default().insert(name)
            && let Some(sharers) = self.sharers.get_mut(&address)
        {
            sharers.add(name, self.state);
        }
    }

    pub fn is_only_holder(&self, address: IpAddr, name: &Name) -> bool {
        self.by_address.get(&address).into_iter().flatten().all(|&holder| holder == name)
    }

    /// The holders of an address, unless `user` is alone on it.
    pub fn sharers(&mut self, address: IpAddr, user: User) -> Option<&Sharers<'a>> {
        if self.is_only_holder(address, user.name) {
            return None;
        }
        Some(self.sharers.entry(address).or_insert_with(|| {
            let mut sharers = Sharers::on(address);
            self.by_address[&address].iter().for_each(|name| sharers.add(name, self.state));
            sharers
        }))
    }

    /// The address that is already on its way to `user`, or else the lowest that nothing in the
    /// cluster uses.
    pub fn lowest_free(
        &mut self,
        name: &'a Name,
        pool: &Pool,
        family: Family,
        user: User,
    ) -> Option<IpAddr> {
        let mut on_its_way = self.unseen.get(user.name).into_iter().flatten().copied();
        let is_usable = |&it: &IpAddr| {
            family.has(it) && pool.contains(it) && self.is_only_holder(it, user.name)
        };
        if let Some(address) = on_its_way.find(is_usable) {
            return Some(address);
        }
        let (range, next) = self.cursors.entry((name, family)).or_default();
        loop {
            let within = pool.ranges_of(family).get(*range)?;
            let address = next.unwrap_or(within.first);
            if !self.by_address.contains_key(&address)
                && !self.node_addresses.contains(&address)
                && self.state.with_cluster_ip(address).is_empty()
                && (self.state.exposed_at(address).is_empty()
                    || !self.settings.allows_external_ip(address))
            {
                return Some(address);
            }
            *next = net::offset(address, 1).filter(|&it| it <= within.last);
            *range += usize::from(next.is_none());
        }
    }

    pub fn used(&self, pool: &Pool) -> i64 {
        let in_ranges = pool.ranges.iter().map(|it| self.by_address.range(it.first..=it.last));
        in_ranges.flatten().count() as i64
    }
}
