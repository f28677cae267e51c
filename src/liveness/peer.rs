//! What one process finds of one node, and whether it ejects it.

use std::net::SocketAddr;

use super::agent::PeerAgent;
use super::members::{Id, Member};
use super::ticks::{SECOND, Ticks};

/// The silence at which a watcher has everyone look, and that at which it takes the node for dead.
pub const SUSPECT: Ticks = 3;
pub const DEAD: Ticks = 7;
/// The silence after which a process ejects a node that none, one or two watchers take for dead.
/// Two agree only by chance if each has merely lost an ARP reply, which costs a second.
const SILENCE_BY_WITNESSES: [Ticks; 3] = [5 * SECOND, 25, 4];
const REPORT_LIFE: Ticks = 25;

/// How long an ejected node must answer before it is back. Each flap doubles that, and each quiet
/// minute makes up for one.
const FIRST_HOLD: Ticks = 5 * SECOND;
const MOST_FLAPS: u32 = 6;
const QUIET: Ticks = 60 * SECOND;

pub struct Peer {
    pub id: Id,
    pub member: Member,
    pub agent: PeerAgent,
    /// Without this it is unknown, and dead only by its watchers' word.
    pub has_answered: bool,
    pub is_ejected: bool,
    /// From when its watchers agree on an ejection, until that ends and its helper has spoken. A node
    /// that reboots without the API server has no helper that could announce.
    pub is_passed_over: bool,
    /// Whether its helper has ever sent a message, which one of version 0.1.0 does not.
    pub takes_part: bool,
    /// Whether this process has reported it dead, and has yet to take that back.
    pub is_reported: bool,
    /// For how long a quorum of its watchers has taken it for dead.
    pub accused: Ticks,
    /// The time since this process learnt of it.
    known: Ticks,
    has_spoken_since_death: bool,
    targets: Vec<SocketAddr>,
    /// The target that last answered.
    target: usize,
    /// The time since the first probe that is still unanswered.
    silence: Option<Ticks>,
    /// The time since it was last taken for dead.
    health: Ticks,
    flaps: u32,
    /// The watchers that take it for dead, each with how long that still counts.
    witnesses: Vec<(Id, Ticks)>,
}

/// What the ejection of a node depends on, beyond its own record.
#[derive(Clone, Copy)]
pub struct Circumstances {
    /// For how long this process has had no reason to doubt itself.
    pub trust: Ticks,
    pub is_watcher: bool,
    /// How many watchers must agree: two, unless the cluster has no two others.
    pub quorum: usize,
}

impl Peer {
    pub fn new(id: Id, member: Member) -> Self {
        Self {
            id,
            targets: member.targets(),
            member,
            has_answered: false,
            is_ejected: false,
            is_passed_over: false,
            takes_part: false,
            is_reported: false,
            accused: 0,
            known: 0,
            agent: PeerAgent::default(),
            has_spoken_since_death: false,
            target: 0,
            silence: Some(0),
            health: QUIET,
            flaps: 0,
            witnesses: Vec::new(),
        }
    }

    /// A host that is no node, and is probed at this socket alone.
    pub fn at(id: Id, socket: SocketAddr) -> Self {
        Self { targets: vec![socket], ..Self::new(id, Member::outside(socket)) }
    }

    pub fn silence(&self) -> Ticks {
        self.silence.filter(|_| self.has_answered).unwrap_or(0)
    }

    pub fn is_suspect(&self) -> bool {
        self.silence() >= SUSPECT
    }

    pub fn lives(&self) -> bool {
        self.has_answered && !self.is_suspect()
    }

    pub fn is_unreachable(&self) -> bool {
        self.health < SECOND
    }

    /// A node that Kubernetes has given up too no longer counts towards a majority.
    pub fn is_voter(&self) -> bool {
        self.has_answered && (self.member.is_ready || !self.is_suspect())
    }

    pub fn witnesses(&self) -> usize {
        self.witnesses.len()
    }

    pub fn is_accused_by(&self, watcher: Id) -> bool {
        self.witnesses.iter().any(|&(witness, _)| witness == watcher)
    }

    pub fn watchers_against(&self) -> impl Iterator<Item = Id> {
        self.witnesses.iter().map(|&(witness, _)| witness)
    }

    pub fn look(&mut self) {
        self.silence.get_or_insert(0);
    }

    /// Looks at the first target again, which may have been unblocked.
    pub fn look_afresh(&mut self) {
        if self.silence.is_none() {
            (self.silence, self.target) = (Some(0), 0);
        }
    }

    pub fn answered(&mut self, target: SocketAddr) {
        if let Some(at) = self.targets.iter().position(|&it| it == target) {
            (self.has_answered, self.silence, self.target) = (true, None, at);
        }
    }

    pub fn forget_agreement(&mut self) {
        self.is_passed_over = false;
    }

    pub fn spoke(&mut self) {
        (self.takes_part, self.has_spoken_since_death) = (true, true);
    }

    pub fn reported(&mut self, watcher: Id, silence: Ticks) {
        self.look();
        self.agent.ask();
        self.witnesses.retain(|&(other, _)| other != watcher);
        self.witnesses.extend((silence >= DEAD).then_some((watcher, REPORT_LIFE)));
    }

    pub fn age(&mut self) {
        self.known = self.known.saturating_add(1);
        let is_worth_it = |&silence: &Ticks| self.has_answered || silence < DEAD;
        self.silence = self.silence.filter(is_worth_it).map(|it| it.saturating_add(1));
        self.witnesses.retain_mut(|(_, life)| {
            *life -= 1;
            *life > 0
        });
    }

    /// The probe to send in this tick. Half go where the last answer came from.
    pub fn probe(&self) -> Option<SocketAddr> {
        let silence = self.silence?;
        let period = match self.is_ejected || silence > SILENCE_BY_WITNESSES[0] {
            false => 1,
            true if self.member.is_ready => 3,
            true => 5 * SECOND,
        };
        let shift = [0, 0, 1, 2][(silence / period % 4) as usize];
        (silence < DEAD || silence.is_multiple_of(period))
            .then(|| self.targets[(self.target + shift) % self.targets.len()])
    }

    /// Whether its watcher tells the others of its silence in this tick.
    pub fn is_report_due(&self) -> bool {
        match self.silence() {
            SUSPECT | DEAD | 9 => true,
            silence => silence > SECOND && silence % SECOND == 5 && self.member.is_ready,
        }
    }

    pub fn judge(&mut self, Circumstances { trust, is_watcher, quorum }: Circumstances) {
        self.accused = if self.witnesses() >= quorum { self.accused.saturating_add(1) } else { 0 };
        if !self.has_answered {
            return self.judge_unseen(is_watcher, quorum);
        }
        let silence = self.silence().min(trust);
        let witnesses = self.witnesses() + usize::from(is_watcher && silence >= DEAD);
        let is_ejecting = !self.is_ejected && silence >= SILENCE_BY_WITNESSES[witnesses.min(2)];
        let is_dead = is_ejecting || self.silence() >= DEAD;
        if is_ejecting || (is_dead && self.is_ejected && self.health > DEAD) {
            self.flaps = MOST_FLAPS.min(self.flaps + 1);
        }
        self.health = if is_dead { 0 } else { self.health.saturating_add(1) };
        if self.is_ejected && self.health >= FIRST_HOLD << (self.flaps - 1) && !self.is_suspect() {
            self.is_ejected = false;
        } else if !self.is_ejected && !is_dead && self.health.is_multiple_of(QUIET) {
            self.flaps = self.flaps.saturating_sub(1);
        }
        self.is_ejected |= is_ejecting;
        self.has_spoken_since_death &= !is_dead;
        self.is_passed_over = match self.is_ejected {
            true => self.is_passed_over || witnesses >= quorum,
            false => self.is_passed_over && self.takes_part && !self.has_spoken_since_death,
        };
    }

    /// A process that starts while a node is dead has never seen it alive, so it takes the watchers' word.
    fn judge_unseen(&mut self, is_watcher: bool, quorum: usize) {
        let witnesses = self.witnesses() + usize::from(is_watcher);
        let is_dead = self.known >= SUSPECT && self.witnesses() > 0 && witnesses >= quorum;
        self.is_ejected = is_dead;
        self.is_passed_over = is_dead;
        self.health = if is_dead { 0 } else { QUIET };
        self.flaps = u32::from(is_dead);
    }
}
