//! Decides whom a node tells of a changed failover order. A node that has lost only the API server
//! has no other way to learn that it is behind.

use std::collections::BTreeSet;

use crate::util::Text;

/// A change of an announcer or egress host, or of its standbys.
pub struct OrderChange<'a> {
    pub before: &'a [Text],
    pub now: &'a [&'a str],
    /// Whether nobody had the role between the two orders. The nodes of `before` may have seen that or not.
    pub was_vacant: bool,
}

impl<'a> OrderChange<'a> {
    /// The nodes that `teller` must tell. `watched` are those of which it is a watcher.
    pub fn nodes_to_tell(&self, teller: &str, watched: &'a BTreeSet<Text>) -> BTreeSet<&'a str> {
        let mut to_tell = BTreeSet::new();
        if self.now.contains(&teller) {
            to_tell.extend(self.displaced().filter(|&node| node != teller));
        }
        if self.has_moved() {
            // A move concerns every node, because any of them may answer in the former holder's name.
            to_tell.extend(watched.iter().map(Text::as_str));
        } else {
            to_tell.extend(self.newly_placed().filter(|&node| watched.contains(node)));
        }
        to_tell
    }

    fn has_moved(&self) -> bool {
        self.before.first().is_some_and(|former| former != self.now[0])
    }

    /// The nodes of the former order whose duty differs in the new one.
    fn displaced(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.before[self.common_start()..].iter().map(Text::as_str)
    }

    /// The nodes of the new order whose duty differed until now.
    fn newly_placed(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let unchanged = if self.was_vacant { 0 } else { self.common_start() };
        self.now[unchanged..].iter().copied()
    }

    /// How many nodes at the start of the order keep their duty. A standby acts by the nodes before it,
    /// and answers in the name of the first.
    fn common_start(&self) -> usize {
        self.before.iter().zip(self.now).take_while(|(before, now)| before == *now).count()
    }
}
