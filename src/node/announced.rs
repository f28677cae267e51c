//! The addresses that one node announces, kept up to date one Service at a time.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use crate::base::Name;
use crate::election::announcer_of;
use crate::k8s::State;

#[derive(Debug, Default)]
pub struct Announced {
    pub addresses: BTreeSet<IpAddr>,
    /// The addresses that each Service has from a pool.
    held: HashMap<Name, Vec<IpAddr>>,
}

impl Announced {
    /// Says whether the addresses changed.
    pub fn update<'a>(
        &mut self,
        node: &str,
        services: impl Iterator<Item = &'a Name>,
        state: &State,
    ) -> bool {
        let mut dirty = BTreeSet::new();
        for name in services.filter(|name| !state.services.is_malformed(name)) {
            dirty.extend(self.held.remove(name).into_iter().flatten());
            if let Some(service) = state.services.get(name).filter(|it| it.is_assigned()) {
                dirty.extend(service.ingress_ips());
                self.held.insert(name.clone(), service.ingress_ips().collect());
            }
        }
        let mut has_changed = false;
        for address in dirty {
            has_changed |= match announcer_of(address, state) == Some(node) {
                true => self.addresses.insert(address),
                false => self.addresses.remove(&address),
            };
        }
        has_changed
    }
}
