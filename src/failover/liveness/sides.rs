//! Works out the two sides of a split from the watchers' reports.

use std::collections::{BTreeMap, BTreeSet};

use crate::failover::api::Sides;
use crate::util::Text;

/// Sorts living nodes into sides, given pairs of which one takes the other for dead.
///
/// A node reports only on the few that it watches. So two nodes that have both lost a third count as being on one side.
/// Pairs that no chain of reports connects give separate results.
pub fn sides<'a>(lost: impl IntoIterator<Item = (&'a Text, &'a Text)>) -> Vec<Sides> {
    let mut unsorted = BTreeMap::<&Text, Vec<&Text>>::new();
    for (watcher, watched) in lost {
        unsorted.entry(watcher).or_default().push(watched);
        unsorted.entry(watched).or_default().push(watcher);
    }
    let mut splits = Vec::new();
    while let Some((&first, _)) = unsorted.first_key_value() {
        let mut sides = [BTreeSet::new(), BTreeSet::new()];
        let mut to_visit = vec![(first, 0)];
        while let Some((node, side)) = to_visit.pop() {
            let Some(across) = unsorted.remove(node) else { continue };
            sides[side].insert(node.clone());
            to_visit.extend(across.into_iter().map(|other| (other, 1 - side)));
        }
        splits.push(Sides(sides));
    }
    splits
}
