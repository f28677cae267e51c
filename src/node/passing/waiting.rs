//! Decides when the table starts to pass a new address's packets on.
//!
//! The table first only notes the connections that use a new address, and conntrack is read after that. Otherwise a
//! connection could be missing from both, and this node would pass its own packets away.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

/// How long an address whose rules are [`Need::Urgent`] waits. Most reads end in that time, and busy connections show.
const MAX_URGENT_WAIT: Duration = Duration::from_millis(500);
/// How long an address that [needs its read](Need::Read) waits while the reads fail. Open vSwitch restarts in less.
const MAX_FAILING_WAIT: Duration = Duration::from_secs(15);

/// The facts about an address and this node that decide how long the address waits.
#[derive(Clone, Copy)]
pub struct Role {
    pub is_drain: bool,
    /// Whether the drain needs this node's rules at once, as `Ring::is_urgent_for` decides.
    pub is_urgent: bool,
    pub is_announcer: bool,
}

/// Which loses more connections: waiting for conntrack, or passing packets on without it.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// Until it has its rules, the node resets other nodes' connections.
    Urgent,
    /// The address waits, unless that holds up an urgent one.
    Patient,
    /// When direct server return is turned on, the announcer has all the connections, and would pass them away.
    Read,
}

#[derive(Default)]
pub struct Waiting {
    addresses: BTreeMap<IpAddr, Watched>,
    /// When an urgent address's wait may end although nothing else has changed.
    deadline: Option<Instant>,
    refreshes: Vec<Refresh>,
}

/// A read that a move waits for, although its addresses have their rules. It makes the node forget closed connections,
/// whose ports the clients may since have used through other nodes.
struct Refresh {
    since: Instant,
    revision_before: u64,
}

struct Watched {
    since: Instant,
    /// The last revision of the Services that the table followed before the address was watched.
    revision_before: u64,
    is_waiting: bool,
    /// Whether a read has found the address's connections. They stay known if the table is lost and watched afresh.
    was_read: bool,
}

impl Watched {
    fn need(&self, role: Role) -> Need {
        if !role.is_drain && !self.was_read {
            return Need::Read;
        }
        let is_urgent_drain = role.is_drain && role.is_urgent;
        // With its own connections known, an announcer loses more by waiting, because all clients' packets enter there.
        let has_lost_its_table = role.is_announcer && self.was_read;
        if is_urgent_drain || has_lost_its_table { Need::Urgent } else { Need::Patient }
    }

    fn is_overdue(&self, role: Role, now: Instant) -> bool {
        self.need(role) == Need::Urgent && now >= self.since + MAX_URGENT_WAIT
    }
}

impl Waiting {
    /// Marks these addresses as read, because the earlier run's table has their connections.
    pub fn recall(&mut self, addresses: impl Iterator<Item = IpAddr>) {
        for address in addresses {
            let watched = Watched {
                since: Instant::now(),
                revision_before: 0,
                is_waiting: false,
                was_read: true,
            };
            self.addresses.insert(address, watched);
        }
    }

    pub fn begin(&mut self, newly_watched: Vec<IpAddr>, revision_before: u64) {
        let since = Instant::now();
        for address in newly_watched {
            let was_read = self.addresses.get(&address).is_some_and(|watched| watched.was_read);
            self.addresses
                .insert(address, Watched { since, revision_before, is_waiting: true, was_read });
        }
    }

    pub fn begin_refresh(&mut self, revision_before: u64) {
        self.refreshes.push(Refresh { since: Instant::now(), revision_before });
    }

    /// Ends the refreshes that have held up an urgent move for long enough.
    pub fn end_overdue_refreshes(&mut self) {
        self.refreshes.retain(|refresh| refresh.since.elapsed() < MAX_URGENT_WAIT);
    }

    pub fn retain(&mut self, is_planned: impl Fn(&IpAddr) -> bool) {
        self.addresses.retain(|address, _| is_planned(address));
    }

    pub fn waits(&self, address: IpAddr) -> bool {
        self.addresses.get(&address).is_some_and(|watched| watched.is_waiting)
    }

    pub fn any_waits(&self) -> bool {
        self.addresses.values().any(|watched| watched.is_waiting)
    }

    /// The revision to confirm. That is `latest`, or the one before the oldest wait that has not ended.
    pub fn written_revision(&self, latest: u64) -> u64 {
        let waiting = self.addresses.values().filter(|watched| watched.is_waiting);
        let for_addresses = waiting.map(|watched| watched.revision_before);
        let for_refreshes = self.refreshes.iter().map(|refresh| refresh.revision_before);
        for_addresses.chain(for_refreshes).min().unwrap_or(latest)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn end_for_read(&mut self, started: Instant) {
        self.refreshes.retain(|refresh| refresh.since > started);
        for watched in self.addresses.values_mut().filter(|watched| watched.since <= started) {
            watched.is_waiting = false;
            watched.was_read = true;
        }
    }

    /// Ends the waits after a failed read, except the recent ones that [need their read](Need::Read). A drain can do
    /// without, because a packet of a connection that the node has missed goes round the ring and comes back.
    pub fn end_for_failed_read(&mut self, role: impl Fn(IpAddr) -> Role) {
        self.refreshes.clear();
        for (&address, watched) in &mut self.addresses {
            watched.is_waiting = watched.is_waiting
                && watched.need(role(address)) == Need::Read
                && watched.since.elapsed() < MAX_FAILING_WAIT;
        }
    }

    /// Ends the waits of the urgent addresses that have waited long enough.
    pub fn end_overdue(&mut self, role: impl Fn(IpAddr) -> Role) {
        let now = self.note_check();
        for (&address, watched) in &mut self.addresses {
            if watched.is_waiting && watched.is_overdue(role(address), now) {
                watched.is_waiting = false;
            }
        }
    }

    /// Ends all waits if an urgent address has waited long enough. This is for a table whose paths are not known. Such a
    /// table may be an earlier run's, and can only be replaced whole.
    pub fn end_all_if_overdue(&mut self, role: impl Fn(IpAddr) -> Role) {
        let now = self.note_check();
        let mut is_any_overdue = false;
        for (&address, watched) in self.addresses.iter().filter(|(_, watched)| watched.is_waiting) {
            let role = role(address);
            if watched.need(role) == Need::Read {
                return;
            }
            is_any_overdue |= watched.is_overdue(role, now);
        }
        if is_any_overdue {
            self.addresses.values_mut().for_each(|watched| watched.is_waiting = false);
        }
    }

    /// Sets the deadline for the next check, and returns the time of this one.
    fn note_check(&mut self) -> Instant {
        let now = Instant::now();
        let waiting = self.addresses.values().filter(|watched| watched.is_waiting);
        let starts = waiting.map(|watched| watched.since);
        let starts = starts.chain(self.refreshes.iter().map(|refresh| refresh.since));
        let ends = starts.map(|start| start + MAX_URGENT_WAIT);
        self.deadline = ends.filter(|&end| end > now).min();
        now
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use tokio::time::advance;

    use super::*;

    fn address(place: usize) -> IpAddr {
        [10, 0, 0, place as u8].into()
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_waits_for_its_read_unless_that_loses_more() {
        // Each address's role, whether the table's contents are known, the milliseconds waited, and which still wait.
        for (roles, is_known, waited, expected) in [
            (&["drain foreign", "drain", "direct"][..], true, 499, "0 1 2"),
            (&["drain foreign", "drain", "direct"], true, 500, "1 2"),
            (&["drain announcer", "direct announcer"], true, 9000, "0 1"),
            (&["direct foreign"], true, 9000, "0"),
            (&["drain foreign", "drain"], false, 499, "0 1"),
            (&["drain foreign", "drain"], false, 500, ""),
            (&["drain announcer", "drain"], false, 9000, "0 1"),
            (&["drain foreign", "direct"], false, 9000, "0 1"),
            // The table was lost, or the agent has restarted.
            (&["drain foreign", "direct read"], false, 500, ""),
            (&["direct announcer read", "drain read"], false, 500, ""),
            (&["drain announcer read", "direct read"], false, 500, ""),
            (&["drain read", "direct read"], false, 9000, "0 1"),
        ] {
            let has = |place: usize, word| roles[place].contains(word);
            let places = || 0..roles.len();
            let mut waiting = Waiting::default();
            waiting.recall(places().filter(|&place| has(place, "read")).map(address));
            waiting.begin(places().map(address).collect(), 0);
            advance(Duration::from_millis(waited)).await;

            let role = |asked| {
                let place = places().position(|place| address(place) == asked).unwrap();
                Role {
                    is_drain: has(place, "drain"),
                    is_urgent: has(place, "foreign"),
                    is_announcer: has(place, "announcer"),
                }
            };
            if is_known {
                waiting.end_overdue(role)
            } else {
                waiting.end_all_if_overdue(role)
            }
            let still_waiting = places().filter(|&place| waiting.waits(address(place))).join(" ");
            assert_eq!(still_waiting, expected, "{roles:?} {is_known} {waited}");
            assert_eq!(waiting.deadline().is_some(), waited < 500);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_refresh_ends_with_a_read_that_began_after_it_or_when_it_is_overdue() {
        let mut waiting = Waiting::default();
        waiting.begin_refresh(1);
        let started = Instant::now();
        advance(MAX_URGENT_WAIT).await;
        waiting.begin_refresh(2);
        assert_eq!(waiting.written_revision(3), 1);
        waiting.end_for_read(started);
        waiting.end_overdue_refreshes();
        assert_eq!(waiting.written_revision(3), 2);
        advance(MAX_URGENT_WAIT).await;
        waiting.end_overdue_refreshes();
        assert_eq!(waiting.written_revision(3), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn new_direct_server_return_waits_for_a_later_read_even_if_some_fail() {
        let role =
            |asked| Role { is_drain: asked == address(2), is_urgent: false, is_announcer: true };
        let mut waiting = Waiting::default();
        waiting.begin(vec![address(0)], 1);
        let started = Instant::now();
        advance(Duration::from_millis(1)).await;
        waiting.begin(vec![address(1), address(2)], 2);
        assert_eq!(waiting.written_revision(3), 1);
        waiting.end_for_read(started);
        assert_eq!(waiting.written_revision(3), 2);
        assert_eq!([0, 1, 2].map(|place| waiting.waits(address(place))), [false, true, true]);
        waiting.end_for_failed_read(role);
        assert_eq!([1, 2].map(|place| waiting.waits(address(place))), [true, false]);
        advance(MAX_FAILING_WAIT).await;
        waiting.end_for_failed_read(role);
        assert!(!waiting.any_waits());
        assert_eq!(waiting.written_revision(3), 3);
    }
}
