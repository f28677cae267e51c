//! Decides which hosts to probe, and which agents to ask for their status.

use itertools::{Itertools, chain};

use super::{Action, Detector, REPEAT, send};
use crate::failover::liveness::message::Message;
use crate::failover::liveness::peer::Peer;
use crate::failover::liveness::ticks::{SECOND, Ticks};

/// Each node is watched by this many of those before it on the ring, which each probe it in every
/// so many ticks.
const WATCHERS: usize = 3;
/// Where few nodes take part, each watches more, up to this many.
const MAX_WATCHED: usize = 12;
/// How often a watcher asks for an agent's status.
const STATUS_PERIOD: Ticks = 6;
/// The time that must pass before this process surveys every node again.
const SURVEY_PAUSE: Ticks = 2 * SECOND;

impl Detector {
    /// How many of `peers` this process watches. It goes past silent and unknown nodes, until it has reached
    /// enough others that watch.
    pub(super) fn watched(&self) -> usize {
        let living = || self.peers.iter().enumerate().filter(|(_, peer)| peer.lives());
        let watches = |peer: &Peer| (peer.takes_part && !peer.agent.is_silent()) || !self.is_node;
        let last_watcher = living().filter(|(_, peer)| watches(peer)).nth(WATCHERS - 1);
        let last_allowed = living().nth(MAX_WATCHED - 1);
        let ends = chain(last_watcher, last_allowed).map(|(at, _)| at + 1);
        ends.min().unwrap_or(self.peers.len())
    }

    /// Looks at every node when several go silent together, since the fault may be this process's own.
    pub(super) fn survey(&mut self) {
        let suspects =
            self.peers.iter().filter(|peer| peer.is_suspect() && !peer.is_ejected).count();
        let has_new = suspects > self.had_suspects;
        self.had_suspects = suspects;
        let is_rested = self.surveyed.is_none_or(|surveyed| self.now - surveyed > SURVEY_PAUSE);
        if has_new && suspects >= 2 && is_rested {
            self.surveyed = Some(self.now);
            self.peers.iter_mut().for_each(Peer::look);
        }
        // The gateway's answer must be fresh by the time that it is needed.
        if let Some(gateway) = &mut self.tie_breakers.gateway
            && self.peers.iter().any(|peer| peer.silence() > 0 && peer.member.is_ready)
        {
            gateway.look();
        }
    }

    /// Probes the watched and the ejected nodes. Each second it also probes one of all nodes in rotation, and one
    /// of those that have never answered.
    pub(super) fn choose_probes(&mut self, watched: usize) {
        let living = self.peers[..watched].iter_mut().filter(|peer| peer.lives());
        for peer in living.skip(self.now as usize % WATCHERS).step_by(WATCHERS) {
            peer.look();
        }
        if self.now.is_multiple_of(REPEAT) {
            for peer in self.peers.iter_mut().filter(|peer| peer.is_ejected) {
                peer.look();
            }
        }
        if self.now.is_multiple_of(SECOND) {
            let second = (self.now / SECOND) as usize;
            let mut hosts =
                self.peers.iter_mut().chain(&mut self.tie_breakers.gateway).collect_vec();
            look_in_rotation(&mut hosts, second);
            if let Some(api_server) = &mut self.tie_breakers.api_server {
                hosts.push(api_server);
            }
            hosts.retain(|host| !host.has_answered);
            look_in_rotation(&mut hosts, second);
        }
    }

    /// Asks the watched agents, those in trouble, and one more in each second.
    pub(super) fn ask_agents(&mut self, watched: usize) -> Vec<Action> {
        let now = self.now as usize;
        // Every process asks an agent that is in trouble, so each does it more rarely in a large cluster.
        let slow_period = (SECOND as usize).max(self.peers.len() / 10);
        let next_in_rotation = (now / SECOND as usize).checked_rem(self.peers.len());
        let mut questions = Vec::new();
        for (at, peer) in self.peers.iter_mut().enumerate().filter(|(_, peer)| peer.lives()) {
            if let Some(macs) = self.recalled.remove(&peer.member.name) {
                peer.agent.recall(macs);
            }
            let is_watched_now = at < watched && (now + at).is_multiple_of(STATUS_PERIOD as usize);
            let is_next = next_in_rotation == Some(at) && self.now.is_multiple_of(SECOND);
            if (is_watched_now && self.is_node) || is_next {
                peer.agent.ask();
            }
            let is_slow_tick = (now + at).is_multiple_of(slow_period);
            if peer.agent.tick(is_slow_tick) {
                questions.push(send(peer, Message::Hello));
            }
        }
        questions
    }
}

/// Looks at one of the hosts, and at the next one in the next second.
fn look_in_rotation(hosts: &mut [&mut Peer], second: usize) {
    if let Some(at) = second.checked_rem(hosts.len()) {
        hosts[at].look_afresh();
    }
}
