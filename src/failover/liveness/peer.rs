//! What one process finds of one node, and whether it ejects it.

use std::net::SocketAddr;

use super::agent::PeerAgent;
use super::members::{Id, Member};
use super::ticks::{SECOND, Ticks};

/// The silence at which a watcher has everyone look at the node.
pub const SUSPECT: Ticks = 3;
/// The silence at which a watcher takes the node for dead, and so becomes its accuser.
pub const DEAD: Ticks = 7;
/// The silence at which a watcher repeats that it takes the node for dead.
const DEAD_REPEAT: Ticks = 9;
/// The silence after which a process ejects a node that none, one or two watchers take for dead.
/// Two agree only by chance if each has merely lost an ARP reply, which costs a second.
const SILENCE_BY_ACCUSERS: [Ticks; 3] = [5 * SECOND, 25, 4];
/// For how long a watcher's report of a death counts.
const REPORT_LIFE: Ticks = 25;

/// How often a node that is ejected or long silent is probed, while it is Ready and while it is not.
const READY_PROBE_PERIOD: Ticks = 3;
const NOT_READY_PROBE_PERIOD: Ticks = 5 * SECOND;
/// Successive probes go this many targets past the one that last answered.
const TARGET_SHIFTS: [usize; 4] = [0, 0, 1, 2];

/// How long an ejected node must answer before it is back. Each flap doubles that, and each quiet
/// minute makes up for one.
const FIRST_HOLD: Ticks = 5 * SECOND;
const MAX_FLAPS: u32 = 6;
const QUIET: Ticks = 60 * SECOND;

pub struct Peer {
    pub id: Id,
    pub member: Member,
    pub agent: PeerAgent,
    /// Whether the node has ever answered a probe. Until then it is unknown, and dead only by its watchers' word.
    pub has_answered: bool,
    pub is_ejected: bool,
    /// Whether standbys act in the node's place. They do from when its watchers agree on an ejection, until that ends and its agent has spoken.
    /// A node that reboots without the API server has no agent that could announce.
    pub is_passed_over: bool,
    /// Whether the node's agent has ever sent a message. One that has liveness turned off does not.
    pub takes_part: bool,
    /// Whether this process has reported the node dead, and has yet to take that back.
    pub is_reported: bool,
    /// For how long a quorum of its watchers has taken the node for dead.
    pub accused: Ticks,
    /// The time since this process learnt of the node.
    known: Ticks,
    has_spoken_since_death: bool,
    targets: Vec<SocketAddr>,
    /// The index of the target that last answered.
    target: usize,
    /// The time since the first probe that is still unanswered.
    silence: Option<Ticks>,
    /// The time since the node was last taken for dead.
    health: Ticks,
    flaps: u32,
    /// The watchers that take the node for dead, each with how long that still counts.
    accusers: Vec<(Id, Ticks)>,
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
            accusers: Vec::new(),
        }
    }

    /// A host that is no node, and is probed at this socket alone.
    pub fn at(id: Id, socket: SocketAddr) -> Self {
        Self { targets: vec![socket], ..Self::new(id, Member::outside(socket)) }
    }

    pub fn silence(&self) -> Ticks {
        if self.has_answered { self.silence.unwrap_or(0) } else { 0 }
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

    pub fn accuser_count(&self) -> usize {
        self.accusers.len()
    }

    pub fn is_accused_by(&self, watcher: Id) -> bool {
        self.accusers.iter().any(|&(accuser, _)| accuser == watcher)
    }

    pub fn accusers(&self) -> impl Iterator<Item = Id> {
        self.accusers.iter().map(|&(accuser, _)| accuser)
    }

    /// Starts probing the node, unless a probe is unanswered already.
    pub fn look(&mut self) {
        self.silence.get_or_insert(0);
    }

    /// Looks at the first target again, which may have been unblocked.
    pub fn look_afresh(&mut self) {
        if self.silence.is_none() {
            self.silence = Some(0);
            self.target = 0;
        }
    }

    pub fn answered(&mut self, target: SocketAddr) {
        if let Some(index) = self.targets.iter().position(|&known| known == target) {
            self.has_answered = true;
            self.silence = None;
            self.target = index;
        }
    }

    /// Forgets the watchers' agreement on a Ready node. They do not repeat it for any other, so that one is kept.
    pub fn forget_agreement(&mut self) {
        self.is_passed_over &= !self.member.is_ready;
    }

    pub fn spoke(&mut self) {
        self.takes_part = true;
        self.has_spoken_since_death = true;
    }

    /// Takes in a watcher's report, which replaces that watcher's earlier one.
    pub fn reported(&mut self, watcher: Id, silence: Ticks) {
        self.look();
        self.agent.ask();
        self.accusers.retain(|&(other, _)| other != watcher);
        if silence >= DEAD {
            self.accusers.push((watcher, REPORT_LIFE));
        }
        // A process that has never reached the node has only the watchers' word for its return, too.
        if !self.has_answered {
            self.has_spoken_since_death = silence == 0;
        }
    }

    pub fn age(&mut self) {
        self.known = self.known.saturating_add(1);
        self.silence = match self.silence {
            Some(silence) if self.has_answered || silence < DEAD => Some(silence.saturating_add(1)),
            // A node that has never answered is not probed for longer than a death takes to show.
            _ => None,
        };
        self.accusers.retain_mut(|(_, life)| {
            *life -= 1;
            *life > 0
        });
    }

    /// The probe to send in this tick. Half go where the last answer came from.
    pub fn probe(&self) -> Option<SocketAddr> {
        let silence = self.silence?;
        let has_slowed_down = self.is_ejected || silence > SILENCE_BY_ACCUSERS[0];
        let period = if !has_slowed_down {
            1
        } else if self.member.is_ready {
            READY_PROBE_PERIOD
        } else {
            NOT_READY_PROBE_PERIOD
        };
        if silence >= DEAD && !silence.is_multiple_of(period) {
            return None;
        }
        let shift = TARGET_SHIFTS[(silence / period) as usize % TARGET_SHIFTS.len()];
        Some(self.targets[(self.target + shift) % self.targets.len()])
    }

    /// The silence to report. A watcher passes on a death that it has only been told of, since the others may restart too.
    pub fn reported_silence(&self) -> Ticks {
        if !self.has_answered && self.is_ejected { DEAD } else { self.silence() }
    }

    /// Whether a watcher tells the others of the node's silence in this tick.
    pub fn is_report_due(&self) -> bool {
        if !self.has_answered {
            return self.is_ejected && self.known.is_multiple_of(SECOND) && self.member.is_ready;
        }
        match self.silence() {
            SUSPECT | DEAD | DEAD_REPEAT => true,
            silence => silence > SECOND && silence % SECOND == SECOND / 2 && self.member.is_ready,
        }
    }

    /// Decides, once in each tick, whether the node is ejected and whether it is passed over.
    pub fn judge(&mut self, Circumstances { trust, is_watcher, quorum }: Circumstances) {
        self.accused =
            if self.accuser_count() >= quorum { self.accused.saturating_add(1) } else { 0 };
        if !self.has_answered {
            self.judge_unseen(is_watcher, quorum);
            return;
        }
        let silence = self.silence().min(trust);
        let accuses_too = is_watcher && silence >= DEAD;
        let accusers = self.accuser_count() + usize::from(accuses_too);
        let is_ejecting = !self.is_ejected && silence >= SILENCE_BY_ACCUSERS[accusers.min(2)];
        let is_dead = is_ejecting || self.silence() >= DEAD;

        let has_died_again = is_dead && self.is_ejected && self.health > DEAD;
        if is_ejecting || has_died_again {
            self.flaps = MAX_FLAPS.min(self.flaps + 1);
        }
        if is_dead {
            self.health = 0;
            self.has_spoken_since_death = false;
        } else {
            self.health = self.health.saturating_add(1);
        }

        if self.is_ejected {
            let hold = FIRST_HOLD << (self.flaps - 1);
            if self.health >= hold && !self.is_suspect() {
                self.is_ejected = false;
            }
        } else if is_ejecting {
            self.is_ejected = true;
        } else if !is_dead && self.health.is_multiple_of(QUIET) {
            self.flaps = self.flaps.saturating_sub(1);
        }

        self.is_passed_over = if self.is_ejected {
            self.is_passed_over || accusers >= quorum
        } else {
            self.is_passed_over && self.takes_part && !self.has_spoken_since_death
        };
    }

    /// A process that starts while a node is dead has never seen it alive, so it takes the watchers' word. That holds
    /// until the node answers or speaks, or a watcher reaches it again.
    fn judge_unseen(&mut self, is_watcher: bool, quorum: usize) {
        let accusers = self.accuser_count() + usize::from(is_watcher);
        let is_agreed = self.known >= SUSPECT && self.accuser_count() > 0 && accusers >= quorum;
        let is_dead = is_agreed || (self.is_ejected && !self.has_spoken_since_death);
        self.is_ejected = is_dead;
        self.is_passed_over = is_agreed || (is_dead && self.is_passed_over);
        self.health = if is_dead { 0 } else { QUIET };
        self.flaps = u32::from(is_dead);
    }
}
