//! Decides which ARP and NDP frames to send on one interface. It does no I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::ops::{Bound, Range};
use std::time::Duration;

use itertools::chain;
use tokio::time::Instant;

use crate::util::frames;
use crate::util::net::Mac;

/// An address whose duty changes is announced this often, with pauses that double from the first.
const BURST_LENGTH: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(100);

/// Each address is announced again and again, because a former announcer that was cut off may answer
/// once more when it returns. With many addresses, each is announced more rarely.
const REFRESH_PERIOD: Duration = Duration::from_secs(10);
const MIN_REFRESH_GAP: Duration = Duration::from_millis(50);

/// How long a node gives way to another's announcement. One alone may be stale, so that time grows
/// with how long the other has been repeating it.
const MIN_YIELD: Duration = Duration::from_secs(1);
const MAX_YIELD: Duration = Duration::from_secs(15);
const YIELD_FACTOR: u32 = 3;

/// What a node does for an address. `N` names another node, or its MAC.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Duty<N = Mac> {
    Announce,
    /// The node stands in for an announcer whose agent has gone away. Watchers that have not ejected that node
    /// begin to answer in its name, and the burst that a new duty brings makes them stop.
    AnnounceInPlace,
    /// The node may have been replaced without being told, so it gives way to any other announcer.
    AnnounceOrYield,
    /// The announcer forwards traffic, but its agent is away. So this node answers in its name.
    AnswerFor(N),
}

pub type Duties<N = Mac> = BTreeMap<IpAddr, Duty<N>>;

pub struct Responder {
    own: Mac,
    /// The node may announce an address on two interfaces of one link, which must not take each other for rivals.
    pub host_macs: HashSet<Mac>,
    duties: Duties,
    bursts: HashMap<IpAddr, Burst>,
    /// The addresses that are left to another node, each with the time for which it is left.
    yielded: HashMap<IpAddr, Range<Instant>>,
    /// The addresses to answer for in a node's name that a third node has announced since.
    moved: HashSet<IpAddr>,
    last_refreshed: Bound<IpAddr>,
    last_refresh: Instant,
}

struct Burst {
    next: Instant,
    sent: u32,
}

impl Responder {
    pub fn new(own: Mac, now: Instant) -> Self {
        Self {
            own,
            host_macs: HashSet::new(),
            duties: Duties::new(),
            bursts: HashMap::new(),
            yielded: HashMap::new(),
            moved: HashSet::new(),
            last_refreshed: Bound::Unbounded,
            last_refresh: now,
        }
    }

    pub fn set_duties(&mut self, duties: Duties, now: Instant) {
        let old = std::mem::replace(&mut self.duties, duties);
        let is_unchanged = |address: &IpAddr| old.get(address) == self.duties.get(address);
        self.bursts.retain(|address, _| is_unchanged(address));
        self.yielded.retain(|address, _| is_unchanged(address));
        self.moved.retain(is_unchanged);
        for (address, duty) in &self.duties {
            if !is_unchanged(address) && !matches!(duty, Duty::AnswerFor(_)) {
                self.bursts.insert(*address, Burst { next: now, sent: 0 });
            }
        }
    }

    /// Takes in a frame, and gives the answer.
    pub fn hear(&mut self, frame: &[u8], now: Instant) -> Option<Vec<u8>> {
        if let Some((address, mac)) = frames::announced_address(frame)
            && mac != self.own
            && !self.host_macs.contains(&mac)
        {
            self.note_announcement(address, mac, now);
        }
        let mut asked = None;
        let answer = frames::answer(frame, self.own, |address| {
            asked = Some(address);
            self.mac_of(address)
        });
        // A watcher that has restarted since the last burst may have answered too, in the other node's name.
        if let Some(address) = asked
            && self.duties.get(&address) == Some(&Duty::AnnounceInPlace)
        {
            self.bursts.entry(address).or_insert(Burst { next: now + FIRST_PAUSE, sent: 0 });
        }
        answer
    }

    /// When [`Self::announcements`] has a frame next.
    pub fn deadline(&self) -> Option<Instant> {
        chain(self.bursts.values().map(|burst| burst.next), self.next_refresh()).min()
    }

    pub fn announcements(&mut self, now: Instant) -> Vec<Vec<u8>> {
        self.yielded.retain(|_, time| time.end > now);
        let mut addresses = Vec::new();
        for (&address, burst) in self.bursts.iter_mut().filter(|(_, burst)| burst.next <= now) {
            addresses.push(address);
            burst.next = now + FIRST_PAUSE * (1 << burst.sent);
            burst.sent += 1;
        }
        self.bursts.retain(|_, burst| burst.sent < BURST_LENGTH);
        if self.next_refresh().is_some_and(|next| next <= now) {
            self.last_refresh = now;
            if let Some(address) = self.advance_refresh() {
                addresses.push(address);
            }
        }
        addresses.into_iter().map(|address| frames::announcement(self.own, address)).collect()
    }

    fn mac_of(&self, address: IpAddr) -> Option<Mac> {
        if self.yielded.contains_key(&address) || self.moved.contains(&address) {
            return None;
        }
        match self.duties.get(&address)? {
            Duty::Announce | Duty::AnnounceInPlace | Duty::AnnounceOrYield => Some(self.own),
            Duty::AnswerFor(mac) => Some(*mac),
        }
    }

    fn note_announcement(&mut self, address: IpAddr, sender: Mac, now: Instant) {
        match self.duties.get(&address) {
            // The neighbours have just heard another MAC, so a new burst must correct them.
            Some(Duty::Announce | Duty::AnnounceInPlace) => {
                let soon = now + FIRST_PAUSE;
                let next = self.bursts.get(&address).map_or(soon, |burst| burst.next.min(soon));
                self.bursts.insert(address, Burst { next, sent: 0 });
            }
            Some(Duty::AnnounceOrYield) => {
                let time = self.yielded.entry(address).or_insert(now..now);
                let repeated_for = now - time.start;
                time.end = now + (YIELD_FACTOR * repeated_for).clamp(MIN_YIELD, MAX_YIELD);
                self.bursts.insert(address, Burst { next: time.end, sent: 0 });
            }
            Some(Duty::AnswerFor(announcer)) if *announcer != sender => {
                self.moved.insert(address);
            }
            Some(Duty::AnswerFor(_)) | None => {}
        }
    }

    fn next_refresh(&self) -> Option<Instant> {
        let gap = REFRESH_PERIOD.checked_div(self.duties.len() as u32)?;
        Some(self.last_refresh + gap.max(MIN_REFRESH_GAP))
    }

    /// Moves on to the next address, and gives it if this node announces it.
    fn advance_refresh(&mut self) -> Option<IpAddr> {
        let later = self.duties.range((self.last_refreshed, Bound::Unbounded));
        let (&address, _) = chain(later, &self.duties).next()?;
        self.last_refreshed = Bound::Excluded(address);
        if self.mac_of(address) == Some(self.own) { Some(address) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use itertools::Itertools;

    use super::*;

    const OWN: Mac = [2; 6];
    const ANNOUNCER: Mac = [4; 6];
    const THIRD: Mac = [6; 6];
    const OTHER_INTERFACE: Mac = [10; 6];
    const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 100);

    /// The addresses that are announced within these seconds.
    fn run(responder: &mut Responder, now: &mut Instant, seconds: u64) -> Vec<IpAddr> {
        let end = *now + Duration::from_secs(seconds);
        let mut announced = Vec::new();
        while let Some(next) = responder.deadline().filter(|&next| next < end) {
            *now = next.max(*now);
            let frames = responder.announcements(*now);
            announced
                .extend(frames.iter().map(|frame| frames::announced_address(frame).unwrap().0));
        }
        *now = end;
        announced
    }

    fn answered_mac(responder: &mut Responder, now: Instant) -> Option<Mac> {
        let answer = responder.hear(&frames::request([8; 6], ADDRESS), now)?;
        assert_eq!(answer[6..12], OWN);
        Some(frames::announced_address(&answer).unwrap().1)
    }

    #[test]
    fn a_new_address_is_announced_alone_and_the_others_at_a_bounded_rate() {
        let mut now = Instant::now();
        let mut responder = Responder::new(OWN, now);
        let mut duties: Duties =
            (0..2000).map(|n| (Ipv4Addr::from(n).into(), Duty::Announce)).collect();
        responder.set_duties(duties.clone(), now);
        run(&mut responder, &mut now, 5);

        duties.insert(ADDRESS.into(), Duty::Announce);
        responder.set_duties(duties, now);
        let announced = run(&mut responder, &mut now, 5);
        let of_new = announced.iter().filter(|&&address| address == ADDRESS).count();
        assert_eq!((of_new, announced.len() - of_new), (6, 5 * 20));
        assert_eq!(run(&mut responder, &mut now, 101).iter().unique().count(), 2001);
    }

    #[test]
    fn questions_bring_one_more_burst_only_from_a_node_that_stands_in() {
        for (duty, announcements) in [(Duty::Announce, 0), (Duty::AnnounceInPlace, 6)] {
            let mut now = Instant::now();
            let mut responder = Responder::new(OWN, now);
            responder.set_duties([(ADDRESS.into(), duty)].into(), now);
            run(&mut responder, &mut now, 4);
            for _ in 0..100 {
                assert_eq!(answered_mac(&mut responder, now), Some(OWN));
            }
            assert_eq!(run(&mut responder, &mut now, 5).len(), announcements, "{duty:?}");
        }
    }

    #[test]
    fn another_nodes_announcement_is_answered_by_duty() {
        for (duty, sender, before, after, is_announced_again) in [
            (Duty::Announce, THIRD, OWN, Some(OWN), true),
            (Duty::AnnounceOrYield, THIRD, OWN, None, true),
            (Duty::Announce, OTHER_INTERFACE, OWN, Some(OWN), false),
            // A standby has answered in this node's name.
            (Duty::AnnounceOrYield, OWN, OWN, Some(OWN), false),
            (Duty::AnswerFor(ANNOUNCER), ANNOUNCER, ANNOUNCER, Some(ANNOUNCER), false),
            (Duty::AnswerFor(ANNOUNCER), THIRD, ANNOUNCER, None, false),
        ] {
            let mut now = Instant::now();
            let mut responder = Responder::new(OWN, now);
            responder.host_macs.insert(OTHER_INTERFACE);
            responder.set_duties([(ADDRESS.into(), duty)].into(), now);
            assert_eq!(run(&mut responder, &mut now, 4).is_empty(), before != OWN, "{duty:?}");
            assert_eq!(answered_mac(&mut responder, now), Some(before), "{duty:?}");
            responder.hear(&frames::announcement(sender, ADDRESS.into()), now);
            assert_eq!(answered_mac(&mut responder, now), after, "{duty:?}");
            assert_eq!(
                run(&mut responder, &mut now, 2).is_empty(),
                !is_announced_again,
                "{duty:?}"
            );
        }
    }
}
