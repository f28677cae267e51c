//! Takes in the other nodes' messages, and decides what to tell them.

use itertools::Itertools;

use super::{Action, Detector, Ejection, REPEAT, send};
use crate::failover::liveness::members::Id;
use crate::failover::liveness::message::{MAX_ENTRIES, Message};
use crate::failover::liveness::notices::ResumedAddresses;
use crate::failover::liveness::peer::{DEAD, Peer, SUSPECT};
use crate::failover::liveness::ticks::{SECOND, Ticks};
use crate::util::Text;

/// This many ids fit a message.
const MAX_IDS: usize = 100;
/// How often a node that runs on saved state asks again, in case a peer has come back.
const RESUMED_REPEAT: Ticks = 5 * SECOND;

impl Detector {
    /// Takes in an authenticated message, and gives the reply.
    pub fn receive(&mut self, from: Id, message: Message) -> Option<Action> {
        let sender = self.positions.get(&from).copied();
        if self.is_node
            && let Some(sender) = sender
        {
            self.peers[sender].spoke();
        }
        if message == Message::Hello {
            // A process that only listens in asks too.
            return Some(Action::Reply(from, Message::Present(Some(self.status()))));
        }
        let sender = sender?;
        match message {
            Message::Silent(nodes) => {
                for (id, silence) in nodes {
                    if let Some(peer) = self.peer(id) {
                        peer.reported(from, silence);
                    }
                }
            }
            Message::Ejected(replaced) => {
                let replaced = replaced.unwrap_or(vec![self.own]);
                let replaced = replaced.into_iter().filter_map(|id| self.name_of(id)).collect();
                let name = self.peers[sender].member.name.clone();
                self.ejected_by.insert(name, Ejection { said_at: self.now, replaced });
                return Some(Action::Reply(from, Message::Present(Some(self.status()))));
            }
            Message::Present(status) => self.peers[sender].agent.answered(status),
            Message::Superseded(addresses) => {
                self.notices.receive(&addresses);
                // Asking again would have the peers repeat these, ahead of those that are yet to come.
                self.resumed.retain(|(address, revision)| {
                    self.notices.received.get(address).is_none_or(|moved| moved <= revision)
                });
                return self.send_by_any_way(&self.peers[sender], Message::Noted(addresses));
            }
            Message::Noted(addresses) => self.notices.acknowledge(from, &addresses),
            Message::Resumed(addresses) => {
                let node = self.peers[sender].member.name.clone();
                return Some(Action::Compare(ResumedAddresses { node, addresses }));
            }
            Message::Subscribe | Message::Hello => {}
        }
        None
    }

    fn name_of(&self, id: Id) -> Option<Text> {
        if id == self.own {
            return Some(self.host.clone());
        }
        let at = *self.positions.get(&id)?;
        Some(self.peers[at].member.name.clone())
    }

    pub(super) fn messages(&mut self, watched: usize) -> Vec<Action> {
        if !self.is_node {
            return self.subscription().into_iter().collect();
        }
        let mut actions = Vec::new();
        let reports = self.reports(watched);
        if !reports.is_empty() {
            actions.push(Action::Broadcast(Message::Silent(reports)));
        }
        let is_repeat = self.now.is_multiple_of(REPEAT);
        if is_repeat {
            for peer in &self.peers {
                self.tell_of_ejection(peer, &mut actions);
                self.repeat_notices(peer, &mut actions);
            }
        }
        if (self.is_fenced() && is_repeat) || self.now.is_multiple_of(RESUMED_REPEAT) {
            for peer in self.peers[..watched].iter().filter(|peer| peer.lives()) {
                for piece in self.resumed.chunks(MAX_ENTRIES) {
                    actions.push(send(peer, Message::Resumed(piece.to_vec())));
                }
            }
        }
        actions
    }

    /// The nodes that all others should look at now, each with its silence.
    fn reports(&mut self, watched: usize) -> Vec<(Id, Ticks)> {
        let mut reports = Vec::new();
        let status = self.status();
        if status != self.published {
            self.published = status;
            self.published_at = self.now;
        }
        // A node whose status has changed reports itself twice, so that the others ask for the new one.
        let status_age = self.now - self.published_at;
        if status_age == 0 || status_age == REPEAT {
            reports.push((self.own, 0));
        }
        // A node in the minority keeps its findings to itself.
        let trust = self.now - self.doubted;
        let is_due = trust > 0 && self.peers[..watched].iter().any(Peer::is_report_due);
        for (at, peer) in self.peers.iter_mut().enumerate() {
            if peer.lives() {
                let is_back = std::mem::take(&mut peer.is_reported);
                if is_back || (at < watched && peer.agent.is_report_due()) {
                    reports.push((peer.id, 0));
                }
            } else if is_due && at < watched && peer.reported_silence() >= SUSPECT {
                let silence = peer.reported_silence().min(trust);
                peer.is_reported |= silence >= DEAD;
                reports.push((peer.id, silence));
            }
        }
        reports.truncate(MAX_ENTRIES);
        reports
    }

    /// The nodes in whose place this one would act as a standby, with `first` at the front.
    fn replaced(&self, first: Id) -> Vec<Id> {
        let is_replaced = |peer: &&Peer| {
            let is_gone = peer.is_passed_over && !self.ejected_by.contains_key(&peer.member.name);
            let has_no_agent = peer.agent.is_silent() || peer.agent.status.is_none();
            is_gone || (peer.lives() && has_no_agent)
        };
        let replaced = self.peers.iter().filter(is_replaced).map(|peer| peer.id);
        replaced.sorted_by_key(|&id| id != first).take(MAX_IDS).collect()
    }

    /// Sends directly to a node that lives, and otherwise by way of the gateway.
    fn send_by_any_way(&self, to: &Peer, message: Message) -> Option<Action> {
        if to.lives() {
            return Some(send(to, message));
        }
        let gateway = self.tie_breakers.gateway.as_ref()?.member.socket.ip();
        Some(Action::Relay { to: to.id, socket: to.member.socket, gateway, message })
    }

    /// A process that only listens in asks the living nodes, in rotation, to pass their reports on.
    fn subscription(&self) -> Option<Action> {
        if !self.now.is_multiple_of(REPEAT) {
            return None;
        }
        let place = (self.now / REPEAT) as usize % self.peers.len().max(1);
        let living = self.peers.iter().filter(|peer| peer.lives());
        let relay = living.cycle().nth(place)?;
        Some(send(relay, Message::Subscribe))
    }

    fn tell_of_ejection(&self, peer: &Peer, actions: &mut Vec<Action>) {
        // The gateway should not have to look for every dead node on behalf of every living one.
        let is_concerned = peer.lives() || self.partners.contains(&peer.member.name);
        if peer.is_passed_over && is_concerned && !self.is_fenced() {
            let message = Message::Ejected(Some(self.replaced(peer.id)));
            if let Some(action) = self.send_by_any_way(peer, message) {
                actions.push(action);
            }
        }
    }

    fn repeat_notices(&self, peer: &Peer, actions: &mut Vec<Action>) {
        let is_worth_trying =
            peer.lives() || peer.member.is_ready || self.now.is_multiple_of(SECOND);
        if !peer.takes_part || !is_worth_trying {
            return;
        }
        for addresses in self.notices.unacknowledged(peer.id) {
            if let Some(action) = self.send_by_any_way(peer, Message::Superseded(addresses)) {
                actions.push(action);
            }
        }
    }
}
