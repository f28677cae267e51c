//! Sums up what the detector has found, for the rest of the process.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;

use super::Detector;
use crate::failover::api::Liveness;
use crate::failover::liveness::peer::Peer;
use crate::failover::liveness::sides::sides;
use crate::failover::liveness::ticks::{SECOND, Ticks};
use crate::util::Text;

/// The watchers of a dead node repeat their report every second, so this is time to hear two of each.
const START: Ticks = 25;
/// For how long after a split the nodes on its two sides may still pass each other over.
const SPLIT_HOLD: Ticks = 6 * SECOND;
/// When most nodes are lost, no watcher reports. But a process that is starved loses most nodes too, for a moment.
const SILENCE_WITHOUT_WATCHERS: Ticks = 2 * SECOND;

impl Detector {
    /// The findings as they enter the state. An ejection that is in the `last` view keeps its time.
    pub fn view(&self, last: &Liveness, now: Timestamp) -> Liveness {
        let quorum = self.quorum();
        let watched = if self.is_node { self.watched() } else { 0 };
        let is_split = self.split.is_some_and(|split| self.now - split < SPLIT_HOLD);
        let mut view = Liveness {
            observer: Some(self.host.clone()),
            is_starting: self.is_starting(),
            returning: self.names_where(|peer| peer.is_ejected && !peer.is_unreachable()),
            passed_over: self.names_where(|peer| peer.is_passed_over),
            unreachable: self.names_where(Peer::is_unreachable),
            suspected: self.names_where(|peer| self.is_suspected(peer)),
            reported_dead: self.names_where(|peer| is_reported_dead(peer, quorum, is_split)),
            is_split,
            unheard: self.names_where(|peer| peer.agent.status.is_none()),
            is_fenced: self.is_fenced(),
            superseded: self.notices.received.clone(),
            ..Liveness::default()
        };
        if is_split {
            view.sides = sides(self.accusations_among_living());
        }
        for (node, ejection) in &self.ejected_by {
            view.ejected_by.insert(node.clone(), ejection.replaced.clone());
        }
        for (at, peer) in self.peers.iter().enumerate() {
            let name = &peer.member.name;
            let is_watched = at < watched;
            if is_watched {
                view.watched.insert(name.clone());
            }
            if peer.is_ejected {
                let since = last.ejected.get(name).copied().unwrap_or(now);
                view.ejected.insert(name.clone(), since);
            }
            if !peer.is_unreachable()
                && let Some(trouble) = peer.agent.trouble()
            {
                view.troubled.insert(name.clone(), trouble);
            }
            let Some(status) = &peer.agent.status else { continue };
            if status.restorations > 0 {
                view.restorations.insert(name.clone(), status.restorations);
            }
            let may_answer = is_watched || self.partners.contains(name);
            if may_answer && !status.macs.is_empty() {
                view.macs.insert(name.clone(), status.macs.clone());
            }
        }
        view
    }

    fn names_where(&self, test: impl Fn(&Peer) -> bool) -> BTreeSet<Text> {
        self.peers.iter().filter(|&peer| test(peer)).map(|peer| peer.member.name.clone()).collect()
    }

    fn is_starting(&self) -> bool {
        let is_unknown =
            |peer: &Peer| peer.member.is_ready && !peer.has_answered && !peer.is_ejected;
        self.now == 0 || (self.now < START && self.peers.iter().any(is_unknown))
    }

    fn is_suspected(&self, peer: &Peer) -> bool {
        let is_doubtful = self.doubted == self.now;
        let is_dead_unwatched = is_doubtful && peer.silence() >= SILENCE_WITHOUT_WATCHERS;
        (peer.is_unreachable() && peer.accuser_count() > 0) || is_dead_unwatched
    }

    /// Whether a quorum takes a living node for dead, while one of its accusers is taken for dead in turn.
    ///
    /// Only on a small ring do two nodes watch each other. On a large one, the accuser is itself accused, by other watchers.
    pub(super) fn sees_split(&self) -> bool {
        let is_wrongly_accused = |peer: &Peer| peer.accused > 0 && peer.lives();
        self.peers.iter().filter(|peer| is_wrongly_accused(peer)).any(|peer| {
            let places = peer.accusers().filter_map(|id| self.positions.get(&id));
            let mut accusers = places.map(|&at| &self.peers[at]);
            accusers.any(|accuser| accuser.is_accused_by(peer.id) || is_wrongly_accused(accuser))
        })
    }

    /// Each watcher with each node that it takes for dead, where this process reaches both.
    fn accusations_among_living(&self) -> Vec<(&Text, &Text)> {
        let mut accusations = Vec::new();
        for accused in self.peers.iter().filter(|peer| peer.lives()) {
            let places = accused.accusers().filter_map(|id| self.positions.get(&id));
            for watcher in places.map(|&at| &self.peers[at]).filter(|peer| peer.lives()) {
                accusations.push((&watcher.member.name, &accused.member.name));
            }
        }
        accusations
    }
}

fn is_reported_dead(peer: &Peer, quorum: usize, is_split: bool) -> bool {
    if !peer.lives() {
        return peer.accuser_count() >= quorum;
    }
    // This process reaches the node, so it waits to see whether the node accuses its watchers too.
    peer.accused >= SECOND && !is_split
}
