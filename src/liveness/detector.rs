//! Decides whom to probe, what to tell the others, and when to doubt oneself. It does no I/O.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;

use super::members::{Id, Member, Members};
use super::message::{MOST_ENTRIES, Message};
use super::notices::{Notice, Notices, ResumedAddresses};
use super::peer::{Circumstances, Peer, SECOND, SUSPECT, Ticks};
use crate::base::Text;
use crate::k8s::Liveness;

/// Each node is watched by this many of those before it on the ring, which each probe it in every
/// so many ticks.
const WATCHERS: usize = 3;
/// Where few nodes take part, each watches more, up to this many.
const MOST_WATCHED: usize = 12;
const MOST_GREETINGS: u32 = 5;
/// How often a message is repeated that holds only for a while.
const REPEAT: Ticks = 3;
const EJECTED_LIFE: Ticks = SECOND;
/// A node that was cut off or paused stays fenced long enough to hear who has replaced it.
const FENCE_HOLD: Ticks = 15;
/// How often a node that runs on saved state asks again, in case a peer has come back.
const RESUMED_REPEAT: Ticks = 5 * SECOND;

#[derive(Debug, PartialEq)]
pub enum Action {
    Probe(Id, SocketAddr),
    Send(Id, SocketAddr, Message),
    /// To every node, and to the processes that listen in.
    Broadcast(Message),
    /// Have the node agent compare these with the addresses that it knows.
    Compare(ResumedAddresses),
}

pub struct Detector {
    own: Id,
    host: Text,
    /// Otherwise it only listens in.
    is_node: bool,
    now: Ticks,
    /// In the order of the ring, from the node after this one.
    peers: Vec<Peer>,
    positions: HashMap<Id, usize>,
    gateway: Option<Peer>,
    /// The ticks at which it last looked at every node, doubted itself, and had to be fenced.
    swept: Option<Ticks>,
    doubted: Ticks,
    cut_off: Ticks,
    had_suspects: usize,
    /// The nodes that have ejected this one, each with the tick at which it last said so.
    ejected_by: BTreeMap<Text, Ticks>,
    notices: Notices,
    /// The addresses that this node holds by its saved state.
    resumed: Vec<(IpAddr, u64)>,
}

impl Detector {
    pub fn new(own: Id, host: Text, is_node: bool) -> Self {
        Self {
            own,
            host,
            is_node,
            now: 0,
            peers: Vec::new(),
            positions: HashMap::new(),
            gateway: None,
            swept: None,
            doubted: 0,
            cut_off: 0,
            had_suspects: 0,
            ejected_by: BTreeMap::new(),
            notices: Notices::default(),
            resumed: Vec::new(),
        }
    }

    /// A node whose addresses change is unknown again.
    pub fn set_members(&mut self, Members { nodes, gateway }: Members) {
        let mut known: HashMap<_, _> =
            chain(self.peers.drain(..), self.gateway.take()).map(|it| (it.id, it)).collect();
        let mut peer = |id, member: Member| match known.remove(&id) {
            Some(mut peer) if peer.member.targets() == member.targets() => {
                peer.member = member;
                peer
            }
            _ => Peer::new(id, member),
        };
        let others =
            nodes.into_iter().map(|it| (Id::of(&it.name), it)).filter(|it| it.0 != self.own);
        self.peers = others.map(|(id, member)| peer(id, member)).collect();
        self.peers.sort_by_key(|peer| peer.id.0.wrapping_sub(self.own.0));
        self.positions = self.peers.iter().enumerate().map(|(at, peer)| (peer.id, at)).collect();
        self.notices.retain_nodes(|node| self.positions.contains_key(node));
        self.gateway = gateway.map(|socket| {
            peer(Id::GATEWAY, Member { name: "".into(), socket, management: None, is_ready: true })
        });
    }

    /// Where a broadcast goes. Datagrams for the dead would fill the socket while they wait for ARP.
    pub fn sockets(&self) -> impl Iterator<Item = SocketAddr> {
        self.peers.iter().filter(|peer| peer.lives()).map(|peer| peer.member.socket)
    }

    pub fn notify(&mut self, notice: Notice) {
        self.notices.add(notice);
    }

    /// Fences this node until its peers have had time to object to these addresses.
    pub fn set_resumed(&mut self, addresses: Vec<(IpAddr, u64)>) {
        if !addresses.is_empty() {
            self.cut_off = self.now;
        }
        self.resumed = addresses;
    }

    /// After etcd is restored, the versions in all notices are of a future that never comes.
    pub fn forget_notices(&mut self) {
        self.notices = Notices::default();
    }

    /// The process has not run for a while.
    pub fn was_paused(&mut self) {
        (self.doubted, self.cut_off) = (self.now, self.now);
    }

    /// Says whether that matters, which it does not for a node that could never be probed.
    pub fn could_not_probe(&mut self, id: Id) -> bool {
        let matters = self.peer(id).is_some_and(|peer| peer.has_answered);
        if matters {
            self.doubted = self.now;
        }
        matters
    }

    pub fn answered(&mut self, id: Id, target: SocketAddr) {
        let peer = if id == Id::GATEWAY { self.gateway.as_mut() } else { self.peer(id) };
        if let Some(peer) = peer {
            peer.answered(target);
        }
    }

    /// Takes in an authenticated message, and gives the reply.
    pub fn receive(&mut self, from: Id, message: Message) -> Option<Action> {
        let sender = *self.positions.get(&from)?;
        if self.is_node {
            self.peers[sender].spoke();
        }
        match message {
            Message::Silent(nodes) => {
                for (id, silence) in nodes {
                    if let Some(peer) = self.peer(id) {
                        peer.reported(from, silence);
                    }
                }
            }
            Message::Ejected => {
                self.ejected_by.insert(self.peers[sender].member.name.clone(), self.now);
                return Some(send(&self.peers[sender], Message::Present));
            }
            Message::Superseded(addresses) => {
                self.notices.receive(&addresses);
                return Some(send(&self.peers[sender], Message::Noted(addresses)));
            }
            Message::Noted(addresses) => self.notices.acknowledge(from, &addresses),
            Message::Hello => return Some(send(&self.peers[sender], Message::Present)),
            Message::Resumed(addresses) => {
                let node = self.peers[sender].member.name.clone();
                return Some(Action::Compare(ResumedAddresses { node, addresses }));
            }
            Message::Subscribe | Message::Present => {}
        }
        None
    }

    /// Call it after the answers and messages of the past tick.
    pub fn tick(&mut self) -> Vec<Action> {
        self.now += 1;
        self.peers.iter_mut().chain(&mut self.gateway).for_each(Peer::age);
        self.ejected_by.retain(|_, said| self.now - *said < EJECTED_LIFE);
        self.sweep();
        self.count_majority();
        let watched = self.watched();
        let (trust, quorum) = (self.trust(), self.quorum());
        for (at, peer) in self.peers.iter_mut().enumerate() {
            peer.judge(Circumstances { trust, is_watcher: self.is_node && at < watched, quorum });
        }
        self.choose_probes(watched);
        let messages = self.messages(watched);
        let probes = (self.peers.iter().chain(&self.gateway))
            .filter_map(|peer| Some(Action::Probe(peer.id, peer.probe()?)));
        probes.chain(messages).collect()
    }

    /// What the deciders need. `last` gives the ejections that go on their times.
    pub fn view(&self, last: &Liveness, now: Timestamp) -> Liveness {
        let quorum = self.quorum();
        let names = |test: &dyn Fn(&Peer) -> bool| -> BTreeSet<_> {
            self.peers.iter().filter(|it| test(it)).map(|it| it.member.name.clone()).collect()
        };
        let ejected = self.peers.iter().filter(|peer| peer.is_ejected).map(|peer| {
            let name = &peer.member.name;
            (name.clone(), last.ejected.get(name).copied().unwrap_or(now))
        });
        Liveness {
            observer: Some(self.host.clone()),
            ejected: ejected.collect(),
            passed_over: names(&|peer| peer.is_passed_over),
            unreachable: names(&Peer::is_unreachable),
            reported_dead: names(&|peer| peer.witnesses() >= quorum),
            ejected_by: self.ejected_by.keys().cloned().collect(),
            is_fenced: self.is_node && self.now - self.cut_off < FENCE_HOLD,
            superseded: self.notices.received.clone(),
        }
    }

    fn peer(&mut self, id: Id) -> Option<&mut Peer> {
        self.peers.get_mut(*self.positions.get(&id)?)
    }

    fn voters(&self) -> usize {
        self.peers.iter().filter(|peer| peer.is_voter()).count() + usize::from(self.is_node)
    }

    fn quorum(&self) -> usize {
        self.voters().saturating_sub(1).clamp(1, 2)
    }

    /// How far along the ring it watches: past silent and unknown nodes, to enough others that watch.
    fn watched(&self) -> usize {
        let living = || self.peers.iter().enumerate().filter(|(_, peer)| peer.lives());
        let last_watcher =
            living().filter(|(_, it)| it.takes_part || !self.is_node).nth(WATCHERS - 1);
        let ends = chain(last_watcher, living().nth(MOST_WATCHED - 1)).map(|(at, _)| at + 1);
        ends.min().unwrap_or(self.peers.len())
    }

    /// Looks at every node when several go silent together, since the fault may be its own.
    fn sweep(&mut self) {
        let suspects = self.peers.iter().filter(|it| it.is_suspect() && !it.is_ejected).count();
        let has_new = suspects > std::mem::replace(&mut self.had_suspects, suspects);
        let is_rested = self.swept.is_none_or(|swept| self.now - swept > 2 * SECOND);
        if has_new && suspects >= 2 && is_rested {
            self.swept = Some(self.now);
            self.peers.iter_mut().for_each(Peer::look);
        }
        // The gateway's answer must be fresh by the time that it is needed.
        if let Some(gateway) = &mut self.gateway
            && self.peers.iter().any(|it| it.silence() > 0 && it.member.is_ready)
        {
            gateway.look();
        }
    }

    /// A process that has lost most nodes ejects no more, and between two halves the gateway decides.
    /// A node that has lost its gateway too is fenced. One that never answered cannot be lost.
    fn count_majority(&mut self) {
        let silent = self.peers.iter().filter(|it| it.is_voter() && it.is_suspect()).count();
        let gateway = self.gateway.as_ref().filter(|it| it.has_answered);
        let has_gateway = gateway.map(|gateway| !gateway.is_suspect());
        let is_doubtful = match (2 * silent).cmp(&self.voters().max(1)) {
            Ordering::Less => false,
            Ordering::Equal => has_gateway != Some(true),
            Ordering::Greater => true,
        };
        if is_doubtful {
            self.doubted = self.now;
        }
        if is_doubtful && has_gateway == Some(false) {
            self.cut_off = self.now;
        }
    }

    /// The silence that it may count. There is none until a sweep has had its answers.
    fn trust(&self) -> Ticks {
        match self.swept.is_some_and(|swept| self.now - swept < SUSPECT) {
            true => 0,
            false => self.now - self.doubted,
        }
    }

    /// Besides the watched and the ejected nodes, it probes all by turns, and the unknown among them
    /// by turns of their own.
    fn choose_probes(&mut self, watched: usize) {
        let (now, turn) = (self.now as usize, (self.now / SECOND) as usize);
        let living = self.peers[..watched].iter_mut().filter(|peer| peer.lives());
        living.skip(now % WATCHERS).step_by(WATCHERS).for_each(Peer::look);
        if self.now.is_multiple_of(REPEAT) {
            self.peers.iter_mut().filter(|peer| peer.is_ejected).for_each(Peer::look);
        }
        if self.now.is_multiple_of(SECOND) {
            let mut all = self.peers.iter_mut().chain(&mut self.gateway).collect_vec();
            let of_turn = |all: &mut [&mut Peer]| {
                turn.checked_rem(all.len()).into_iter().for_each(|at| all[at].look_afresh());
            };
            of_turn(&mut all);
            all.retain(|peer| !peer.has_answered);
            of_turn(&mut all);
        }
    }

    fn messages(&mut self, watched: usize) -> Vec<Action> {
        let is_repeat = self.now.is_multiple_of(REPEAT);
        if !self.is_node {
            let living = self.peers.iter().filter(|peer| is_repeat && peer.lives());
            let relay = living.cycle().nth((self.now / REPEAT) as usize % self.peers.len().max(1));
            return relay.map(|peer| send(peer, Message::Subscribe)).into_iter().collect();
        }
        let mut actions = Vec::new();
        let suspects = self.peers[..watched].iter().filter(|peer| peer.is_suspect());
        // One in the minority keeps its findings to itself.
        if self.doubted != self.now && suspects.clone().any(Peer::is_report_due) {
            let silent = suspects.map(|it| (it.id, it.silence().min(self.now - self.doubted)));
            actions.push(Action::Broadcast(Message::Silent(silent.take(MOST_ENTRIES).collect())));
        }
        for peer in self.peers.iter_mut().filter(|peer| is_repeat && peer.lives()) {
            if !peer.takes_part && peer.greetings < MOST_GREETINGS {
                peer.greetings += 1;
                actions.push(send(peer, Message::Hello));
            }
            actions.extend(peer.is_passed_over.then(|| send(peer, Message::Ejected)));
            let notices = peer.takes_part.then(|| self.notices.unacknowledged(peer.id));
            actions.extend(
                notices.into_iter().flatten().map(|it| send(peer, Message::Superseded(it))),
            );
        }
        let is_fenced = self.now - self.cut_off < FENCE_HOLD;
        if (is_fenced && is_repeat) || self.now.is_multiple_of(RESUMED_REPEAT) {
            for peer in self.peers[..watched].iter().filter(|peer| peer.lives()) {
                let pieces = self.resumed.chunks(MOST_ENTRIES);
                actions.extend(pieces.map(|piece| send(peer, Message::Resumed(piece.to_vec()))));
            }
        }
        actions
    }
}

fn send(to: &Peer, message: Message) -> Action {
    Action::Send(to.id, to.member.socket, message)
}
