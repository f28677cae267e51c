//! The VIPs in NB that no Service in the state accounts for.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;

use crate::cluster::State;
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Cache, Owner, Vip};
use crate::ovnkube;
use crate::util::Text;
use crate::util::net::{Destination, Protocol};

/// The rows' names by their protocols and ports. A VIP without a port covers them all.
type Rows = BTreeMap<Option<(Protocol, u16)>, Text>;

/// The VIPs that Services must give way to, by address.
///
/// ovnkube's rows are left out, since their Services' claims count in their own right.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ForeignVips {
    of_other_owners: HashMap<IpAddr, Rows>,
    /// The agent's own rows, for Services whose claims are unknown.
    of_unknown_services: HashMap<IpAddr, Rows>,
}

impl ForeignVips {
    pub fn discover(cache: &Cache, state: &State) -> Self {
        let mut all = Self::default();
        for (_, row) in cache.load_balancers.iter() {
            let index = match Owner::of(&row.external_ids) {
                None if ovnkube::service_of(row).is_none() => &mut all.of_other_owners,
                Some(owner)
                    if owner.name.parse().is_ok_and(|name| state.has_unknown_claims(&name)) =>
                {
                    &mut all.of_unknown_services
                }
                _ => continue,
            };
            add(index, row, |_| true);
        }
        all
    }

    /// Takes in the other owners' rows on these addresses, and says whether that changed anything.
    pub fn refresh(&mut self, addresses: &HashSet<IpAddr>, cache: &Cache) -> bool {
        let mut now = HashMap::new();
        let rows = addresses.iter().flat_map(|&address| cache.foreign_load_balancers(address));
        for row in rows.unique_by(|&row| std::ptr::from_ref(row)) {
            if ovnkube::service_of(row).is_none() {
                add(&mut now, row, |address| addresses.contains(address));
            }
        }
        let mut before = HashMap::new();
        for address in addresses {
            if let Some(rows) = self.of_other_owners.remove(address) {
                before.insert(*address, rows);
            }
        }
        let has_changed = before != now;
        self.of_other_owners.extend(now);
        has_changed
    }

    pub fn has_other_owner(&self, address: IpAddr) -> bool {
        self.of_other_owners.contains_key(&address)
    }

    /// The name of a row that serves this destination. Of several, the least is given.
    pub fn row_at(&self, Destination { socket, protocol }: Destination) -> Option<&Text> {
        let indexes = [&self.of_other_owners, &self.of_unknown_services];
        let on_address = indexes.into_iter().filter_map(|index| index.get(&socket.ip()));
        let covering = on_address
            .flat_map(|rows| [rows.get(&None), rows.get(&Some((protocol, socket.port())))]);
        covering.flatten().min()
    }

    /// The name of a row that has exactly this destination, for a Service whose claims are unknown.
    pub fn of_unknown_service(
        &self,
        Destination { socket, protocol }: Destination,
    ) -> Option<&Text> {
        self.of_unknown_services.get(&socket.ip())?.get(&Some((protocol, socket.port())))
    }

    #[cfg(test)]
    pub fn with(vip: &str) -> Self {
        let vips = [(vip, "")].into_iter().collect();
        let mut all = Self::default();
        let row = LoadBalancer { name: "theirs".into(), vips, ..Default::default() };
        add(&mut all.of_other_owners, &row, |_| true);
        all
    }
}

fn add(
    index: &mut HashMap<IpAddr, Rows>,
    row: &LoadBalancer,
    is_included: impl Fn(&IpAddr) -> bool,
) {
    let protocol = Protocol::from_keyword(row.protocol.as_deref());
    for vip in row.vips.iter().filter_map(|(key, _)| Vip::parse(key)) {
        if is_included(&vip.address) {
            let rows = index.entry(vip.address).or_default();
            let port = vip.port.map(|port| (protocol, port));
            let name = rows.entry(port).or_insert(row.name.clone());
            // The least name stays, so that the result does not depend on the order of the rows.
            if row.name < *name {
                *name = row.name.clone();
            }
        }
    }
}
