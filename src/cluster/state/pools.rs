//! Keeps the pools, and finds them by an address or a bare name, so that each Service may have a pool of its own.

use std::net::IpAddr;
use std::ops::{self, Deref};

use iset::IntervalMap;

use super::index::Index;
use crate::kube::{Delta, Store};
use crate::pools::api::{Pool, PoolApi, Range};
use crate::util::{Name, Text};

/// Antrea's pools have no namespace, and MetalLB's have one.
#[derive(Debug, Default)]
pub struct PoolStore {
    store: Store<Pool>,
    /// The ranges of all pools. Those of different pools may overlap.
    by_range: IntervalMap<Bound, Name>,
    by_name: Index<(PoolApi, Text), Name>,
}

/// An address, and whether the bound lies just after it. The map's intervals exclude their ends, and a range may end at
/// the highest address, to which nothing can be added.
type Bound = (IpAddr, bool);

fn interval(range: Range) -> ops::Range<Bound> {
    (range.first, false)..(range.last, true)
}

impl Deref for PoolStore {
    type Target = Store<Pool>;

    fn deref(&self) -> &Store<Pool> {
        &self.store
    }
}

impl PoolStore {
    /// Applies a watch event, and says whether a pool has changed.
    pub(super) fn take_in(&mut self, event: Delta<Pool>) -> bool {
        let mut has_changed = false;
        self.store.apply(event, |object, is_present| {
            has_changed = true;
            let Ok(pool) = &object.value else { return };
            let name = &object.name;
            self.by_name.set((pool.api, name.name.clone()), name, is_present);
            for &range in &pool.ranges {
                if is_present {
                    self.by_range.force_insert(interval(range), name.clone());
                } else {
                    self.by_range.remove_where(interval(range), |other| other == name);
                }
            }
        });
        has_changed
    }

    /// The pool that an address belongs to. Of pools that overlap, that is the one that takes precedence.
    pub fn containing(&self, address: IpAddr) -> Option<(&Name, &Pool)> {
        self.all_containing(address).min_by_key(|(name, pool)| pool.precedence(name))
    }

    pub fn all_containing(&self, address: IpAddr) -> impl Iterator<Item = (&Name, &Pool)> {
        let around = self.overlapping(Range { first: address, last: address });
        around.filter(move |(_, pool)| pool.contains(address))
    }

    /// The pool of each range that has an address in common with `asked`.
    pub fn overlapping(&self, asked: Range) -> impl Iterator<Item = (&Name, &Pool)> {
        self.by_range.values(interval(asked)).filter_map(|name| Some((name, self.get(name)?)))
    }

    /// The pool that a Service means by this name.
    pub fn named(&self, api: PoolApi, name: &Text) -> Option<(&Name, &Pool)> {
        let name = self.by_name.get(&(api, name.clone())).first()?;
        Some((name, self.get(name)?))
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::Range;
    use crate::testing::*;

    #[test]
    fn an_address_leads_to_the_oldest_pool_that_has_it_now() {
        let mut cluster = Cluster::new(all![
            pool("a", &["10.0.0.4-10.0.0.5", "10.0.1.0-10.0.1.9"]),
            pool("b", &["10.0.0.0-10.0.0.99"]),
            pool("c", &["10.0.0.7-10.0.0.7", "fd00::1-fd00::9"])
        ]);
        let pools_of = |cluster: &Cluster| {
            ["9.0.0.0", "10.0.0.5", "10.0.0.7", "10.0.0.99", "10.0.0.100", "10.0.1.0", "fd00::9"]
                .map(|address| cluster.state.pools.containing(ip(address)))
                .map(|found| found.map_or("-", |(name, _)| name.name.as_str()))
                .concat()
        };
        assert_eq!(pools_of(&cluster), "-abb-ac");
        cluster.change([(pool("b", &[]).0, false)]);
        assert_eq!(pools_of(&cluster), "-ac--ac");
    }

    #[test]
    fn the_index_agrees_with_a_search_of_all_pools_after_any_change() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut cluster = Cluster::new(Vec::new());
        // So few addresses make equal ranges common, and the last has no successor.
        let address = |host: u8| format!("255.255.255.{host}");
        for _ in 0..2_000 {
            let first = random.u8(252..);
            let range = format!("{}-{}", address(first), address(random.u8(first..)));
            let changed = pool(&format!("p{}", random.u8(..30)), &[&range]);
            cluster.change([(changed.0, random.bool())]);

            let pools = &cluster.state.pools;
            let asked = ip(&address(random.u8(251..)));
            let found = pools.overlapping(Range { first: asked, last: asked });
            let searched = pools.iter().filter(|(_, pool)| pool.contains(asked));
            assert_eq!(
                found.map(|(name, _)| name).sorted().collect_vec(),
                searched.map(|(name, _)| name).collect_vec()
            );
        }
    }
}
