//! Which Services have which pods, as far as egress depends on it.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use crate::base::{Name, Text};

#[derive(Debug, Default, PartialEq)]
pub struct PodIndex {
    listings: HashMap<Name, Listing>,
    /// An address and a namespace, with each egress service there from oldest to youngest.
    claims: BTreeSet<(IpAddr, Text, i64, Name)>,
    showing_clients: BTreeSet<(IpAddr, Name)>,
}

/// One Service's part.
#[derive(Debug, Default, PartialEq)]
pub struct Listing {
    pub addresses: BTreeSet<IpAddr>,
    /// Those of them that are in a family which the Service lacks. Any other egress service gets those first.
    pub in_other_family: BTreeSet<IpAddr>,
    /// When it was created, if it is an egress service.
    pub egress_since: Option<i64>,
    /// Whether its pods see outside clients' own addresses.
    pub shows_clients: bool,
}

impl PodIndex {
    pub fn has(&self, service: &Name) -> bool {
        self.listings.contains_key(service)
    }

    pub fn lists(&self, service: &Name, address: IpAddr) -> bool {
        self.listings.get(service).is_some_and(|listing| listing.addresses.contains(&address))
    }

    /// Returns the egress services that had or now have a pod of this Service.
    pub fn set(&mut self, service: &Name, listing: Option<Listing>) -> BTreeSet<Name> {
        let mut owners = BTreeSet::new();
        if let Some(old) = self.listings.remove(service) {
            self.toggle(service, &old, &mut owners);
        }
        if let Some(new) = listing {
            self.toggle(service, &new, &mut owners);
            self.listings.insert(service.clone(), new);
        }
        owners
    }

    /// A pod behind several egress services belongs to the oldest.
    pub fn owner(&self, namespace: &Text, address: IpAddr) -> Option<&Name> {
        let first = (address, namespace.clone(), i64::MIN, Name::default());
        let (its_address, its_namespace, _, owner) = self.claims.range(first..).next()?;
        (*its_address == address && its_namespace == namespace).then_some(owner)
    }

    pub fn owned_by(&self, service: &Name) -> impl Iterator<Item = IpAddr> {
        let listed = self.listings.get(service).into_iter().flat_map(|it| &it.addresses).copied();
        listed.filter(move |&address| self.owner(&service.namespace, address) == Some(service))
    }

    /// The Services through which a pod sees outside clients' own addresses.
    pub fn showing_clients_to(&self, namespace: &str, pod: IpAddr) -> impl Iterator<Item = &Name> {
        (self.showing_clients.range((pod, Name::new(namespace, ""))..))
            .take_while(move |(address, name)| *address == pod && name.namespace == namespace)
            .map(|(_, name)| name)
    }

    /// Enters a listing that is not in the index, and takes out one that is.
    fn toggle(&mut self, service: &Name, listing: &Listing, owners: &mut BTreeSet<Name>) {
        fn toggle<T: Ord>(set: &mut BTreeSet<T>, value: T) {
            if !set.remove(&value) {
                set.insert(value);
            }
        }
        for &address in &listing.addresses {
            owners.extend(self.owner(&service.namespace, address).cloned());
            if let Some(since) = listing.egress_since {
                let since =
                    if listing.in_other_family.contains(&address) { i64::MAX } else { since };
                toggle(
                    &mut self.claims,
                    (address, service.namespace.clone(), since, service.clone()),
                );
            }
            if listing.shows_clients {
                toggle(&mut self.showing_clients, (address, service.clone()));
            }
            owners.extend(self.owner(&service.namespace, address).cloned());
        }
    }
}
