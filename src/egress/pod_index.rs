//! Which Services have which pods, as far as egress depends on it.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use crate::util::{Name, Text};

#[derive(Debug, Default, PartialEq)]
pub struct PodIndex {
    listings: HashMap<Name, Listing>,
    candidates: BTreeSet<Candidate>,
    /// Each pod with each Service through which it sees outside clients' own addresses.
    showing_clients: BTreeSet<(IpAddr, Name)>,
}

/// An egress service that lists a pod. The order of the fields sorts a pod's candidates from oldest to youngest.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    address: IpAddr,
    namespace: Text,
    since: i64,
    service: Name,
}

/// What one Service contributes to the index.
#[derive(Debug, Default, PartialEq)]
pub struct Listing {
    pub addresses: BTreeSet<IpAddr>,
    /// The addresses in a family that the Service lacks. Any other egress service gets those first.
    pub in_other_family: BTreeSet<IpAddr>,
    /// When the Service was created, if it is an egress service.
    pub egress_since: Option<i64>,
    /// Whether the Service's pods see outside clients' own addresses.
    pub shows_clients: bool,
}

impl PodIndex {
    pub fn has(&self, service: &Name) -> bool {
        self.listings.contains_key(service)
    }

    pub fn lists(&self, service: &Name, address: IpAddr) -> bool {
        self.listings.get(service).is_some_and(|listing| listing.addresses.contains(&address))
    }

    /// Replaces a Service's listing, and returns the egress services that had or now have one of its pods.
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
        let lowest = Candidate {
            address,
            namespace: namespace.clone(),
            since: i64::MIN,
            service: Name::default(),
        };
        let oldest = self.candidates.range(lowest..).next()?;
        if oldest.address != address || oldest.namespace != *namespace {
            return None;
        }
        Some(&oldest.service)
    }

    pub fn owned_by(&self, service: &Name) -> impl Iterator<Item = IpAddr> {
        let listing = self.listings.get(service);
        let listed = listing.into_iter().flat_map(|listing| &listing.addresses).copied();
        listed.filter(move |&address| self.owner(&service.namespace, address) == Some(service))
    }

    /// The Services through which a pod sees outside clients' own addresses.
    pub fn showing_clients_to(&self, namespace: &str, pod: IpAddr) -> impl Iterator<Item = &Name> {
        let lowest = (pod, Name::new(namespace, ""));
        self.showing_clients
            .range(lowest..)
            .take_while(move |(address, name)| *address == pod && name.namespace == namespace)
            .map(|(_, name)| name)
    }

    /// Enters a listing that is not in the index, and takes out one that is. Each pod's owner before
    /// and after that is added to `owners`.
    fn toggle(&mut self, service: &Name, listing: &Listing, owners: &mut BTreeSet<Name>) {
        for &address in &listing.addresses {
            if let Some(owner) = self.owner(&service.namespace, address) {
                owners.insert(owner.clone());
            }
            if let Some(since) = listing.egress_since {
                let since =
                    if listing.in_other_family.contains(&address) { i64::MAX } else { since };
                let candidate = Candidate {
                    address,
                    namespace: service.namespace.clone(),
                    since,
                    service: service.clone(),
                };
                toggle_member(&mut self.candidates, candidate);
            }
            if listing.shows_clients {
                toggle_member(&mut self.showing_clients, (address, service.clone()));
            }
            if let Some(owner) = self.owner(&service.namespace, address) {
                owners.insert(owner.clone());
            }
        }
    }
}

fn toggle_member<T: Ord>(set: &mut BTreeSet<T>, value: T) {
    if !set.remove(&value) {
        set.insert(value);
    }
}
