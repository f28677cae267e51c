//! Works out the two sides of a split from the watchers' reports.

use std::collections::{BTreeMap, BTreeSet};

use crate::failover::api::Sides;
use crate::util::Text;

/// Sorts living nodes into sides, given pairs of which one takes the other for dead.
///
/// A node reports only on the few that it watches. So two nodes that have both lost a third count as being on one side.
/// Pairs that no chain of reports connects give separate results, and reports that contradict each other give none.
pub fn sides<'a>(lost: impl IntoIterator<Item = (&'a Text, &'a Text)>) -> Vec<Sides> {
    let mut unsorted = BTreeMap::<&Text, Vec<&Text>>::new();
    for (watcher, watched) in lost {
        unsorted.entry(watcher).or_default().push(watched);
        unsorted.entry(watched).or_default().push(watcher);
    }
    let mut splits = Vec::new();
    while let Some((&first, _)) = unsorted.first_key_value() {
        let mut sides = [BTreeSet::new(), BTreeSet::new()];
        let mut is_contradicted = false;
        let mut to_visit = vec![(first, 0)];
        while let Some((node, side)) = to_visit.pop() {
            let other_side = 1 - side;
            is_contradicted |= sides[other_side].contains(node);
            let Some(across) = unsorted.remove(node) else { continue };
            sides[side].insert(node.clone());
            to_visit.extend(across.into_iter().map(|other| (other, other_side)));
        }
        if !is_contradicted {
            splits.push(Sides(sides));
        }
    }
    splits
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn nodes_that_have_lost_the_same_node_are_on_one_side() {
        for (case, reports, expected) in [
            ("a chain", "a-b c-b c-d", "ac|bd"),
            ("two chains", "a-b c-d", "a|b c|d"),
            ("a node is lost to both sides", "a-b a-c b-c d-e", "d|e"),
        ] {
            let pairs = reports.split(' ').map(|pair| pair.split_once('-').unwrap());
            let pairs = pairs.map(|(one, other)| (Text::new(one), Text::new(other))).collect_vec();
            let found = sides(pairs.iter().map(|(one, other)| (one, other)));
            let describe =
                |Sides(sides): &Sides| sides.iter().map(|side| side.iter().join("")).join("|");
            assert_eq!(found.iter().map(describe).join(" "), expected, "{case}");
        }
    }
}
