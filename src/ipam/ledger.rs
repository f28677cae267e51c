//! Who holds which address. Its size follows the holders, never the pools.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use super::Applicant;
use crate::cluster::{Name, Pool, State};
use crate::net::{self, Family};

pub struct Ledger<'a> {
    state: &'a State,
    holders: BTreeMap<IpAddr, BTreeSet<&'a Name>>,
    unseen: HashMap<&'a Name, Vec<IpAddr>>,
    /// For the start of a range, an address below which all of that range is taken.
    floors: HashMap<IpAddr, IpAddr>,
}

impl<'a> Ledger<'a> {
    /// Every ingress IP counts as held, whoever gave it.
    pub fn new(state: &'a State, unseen: &[(&'a Name, IpAddr)]) -> Self {
        let mut ledger = Self {
            state,
            holders: BTreeMap::new(),
            unseen: HashMap::new(),
            floors: HashMap::new(),
        };
        for (name, service) in state.pool_users() {
            service.ingress.iter().for_each(|ingress| ledger.hold(ingress.address, name));
        }
        for &(name, address) in unseen {
            ledger.hold(address, name);
            ledger.unseen.entry(name).or_default().push(address);
        }
        ledger
    }

    pub fn hold(&mut self, address: IpAddr, name: &'a Name) {
        self.holders.entry(address).or_default().insert(name);
    }

    /// The holders of an address other than `name`.
    pub fn others(&self, address: IpAddr, name: &Name) -> impl Iterator<Item = Applicant<'a>> {
        let others =
            self.holders.get(&address).into_iter().flatten().filter(move |&&holder| holder != name);
        others.filter_map(|&name| {
            let service = self.state.services.get(name)?;
            Some(Applicant { name, service, marks: service.pool.as_ref()? })
        })
    }

    /// The address already on its way to `name`, or else the lowest that neither a Service nor a
    /// node has.
    pub fn lowest_free(&mut self, pool: &Pool, family: Family, name: &Name) -> Option<IpAddr> {
        let on_its_way = self.unseen.get(name).into_iter().flatten().copied();
        let mut usable = on_its_way.filter(|&address| {
            family.has(address) && pool.contains(address) && self.holders[&address].len() == 1
        });
        if let Some(address) = usable.next() {
            return Some(address);
        }
        pool.ranges.iter().filter(|range| family.has(range.first)).find_map(|range| {
            let floor = self.floors.entry(range.first).or_insert(range.first);
            while self.holders.contains_key(floor) || self.state.node_at(*floor).is_some() {
                *floor = net::offset(*floor, 1).filter(|&next| next <= range.last)?;
            }
            Some(*floor)
        })
    }

    pub fn used(&self, pool: &Pool) -> i64 {
        self.holders.keys().filter(|&&address| pool.contains(address)).count() as i64
    }
}
