//! Keeps the pools, and finds them by an address or a bare name, so that each Service may have a pool of its own.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Deref;

use itertools::Itertools;

use crate::kube::{Delta, Store};
use crate::pools::api::{Pool, PoolApi, Range};
use crate::util::{Name, Text};

/// Antrea's pools have no namespace, and MetalLB's have one.
#[derive(Debug, Default)]
pub struct PoolStore {
    store: Store<Pool>,
    /// A change empties the index, and the next question builds it again.
    index: OnceCell<Index>,
}

#[derive(Debug)]
struct Index {
    /// The ranges of all pools, sorted by their first addresses. Those of different pools may overlap.
    ranges: Vec<Entry>,
    by_name: HashMap<(PoolApi, Text), Name>,
}

#[derive(Debug)]
struct Entry {
    range: Range,
    pool: Name,
    /// The highest address of this range and of all before it.
    highest_so_far: IpAddr,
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
        let has_changed = self.store.take_in(event);
        if has_changed {
            self.index.take();
        }
        has_changed
    }

    /// The pool that an address belongs to. Of pools that overlap, that is the one that takes precedence.
    pub fn containing(&self, address: IpAddr) -> Option<(&Name, &Pool)> {
        let around = self.overlapping(Range { first: address, last: address });
        let containing = around.filter(|(_, pool)| pool.contains(address));
        containing.min_by_key(|(name, pool)| pool.precedence(name))
    }

    /// The pool of each range that has an address in common with `asked`.
    pub fn overlapping(&self, asked: Range) -> impl Iterator<Item = (&Name, &Pool)> {
        let ranges = &self.index().ranges;
        let start = ranges.partition_point(|entry| entry.highest_so_far < asked.first);
        let end = ranges.partition_point(|entry| entry.range.first <= asked.last);
        let found = ranges[start..end].iter().filter(move |entry| entry.range.overlaps(asked));
        found.filter_map(|entry| Some((&entry.pool, self.get(&entry.pool)?)))
    }

    /// The pool that a Service means by this name.
    pub fn named(&self, api: PoolApi, name: &Text) -> Option<(&Name, &Pool)> {
        let name = self.index().by_name.get(&(api, name.clone()))?;
        Some((name, self.get(name)?))
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| Index::new(&self.store))
    }
}

impl Index {
    fn new(pools: &Store<Pool>) -> Self {
        let mut by_name = HashMap::new();
        let mut all = Vec::new();
        for (name, pool) in pools.iter() {
            by_name.entry((pool.api, name.name.clone())).or_insert_with(|| name.clone());
            all.extend(pool.ranges.iter().map(|&range| (range, name)));
        }
        let mut ranges = Vec::<Entry>::new();
        for (range, name) in all.into_iter().sorted() {
            let highest_before = ranges.last().map_or(range.last, |entry| entry.highest_so_far);
            let highest_so_far = highest_before.max(range.last);
            ranges.push(Entry { range, pool: name.clone(), highest_so_far });
        }
        Self { ranges, by_name }
    }
}

#[cfg(test)]
mod tests {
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
}
