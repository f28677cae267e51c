//! Decides whom to probe, what to tell the others, and when to doubt oneself. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;

use super::agent::AgentStatus;
use super::members::{Id, Member, Members};
use super::message::{MOST_ENTRIES, Message};
use super::notices::{Notice, Notices, ResumedAddresses};
use super::peer::{Circumstances, DEAD, Peer, SUSPECT};
use super::ticks::{SECOND, Ticks};
use super::witnesses::{Loss, Standing, Witnesses};
use crate::base::Text;
use crate::k8s::{Liveness, MacsByNode};

/// Each node is watched by this many of those before it on the ring, which each probe it in every
/// so many ticks.
const WATCHERS: usize = 3;
/// Where few nodes take part, each watches more, up to this many.
const MOST_WATCHED: usize = 12;
/// How often a watcher asks for an agent's status.
const STATUS_PERIOD: Ticks = 6;
/// The node agent's loops report once a second. If they are later than this, they answer no ARP either.
const STATUS_LIFE: Ticks = 15;
/// This many ids fit a message.
const MAX_IDS: usize = 100;
/// The watchers of a dead node repeat their report every second, so this is time to hear two of each.
const START: Ticks = 25;
/// For how long after a split the nodes on its two sides may still pass each other over.
const SPLIT_HOLD: Ticks = 6 * SECOND;
/// When most nodes are lost, no watcher reports. But a process that is starved loses most nodes too, for a moment.
const SILENCE_WITHOUT_WATCHERS: Ticks = 2 * SECOND;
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
    /// By way of the gateway, which may still reach a node that this one does not.
    Relay {
        to: Id,
        socket: SocketAddr,
        gateway: IpAddr,
        message: Message,
    },
    /// To where the message came from that is being answered.
    Reply(Id, Message),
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
    witnesses: Witnesses,
    /// The ticks at which it last looked at every node, doubted itself, and had to be fenced.
    swept: Option<Ticks>,
    doubted: Ticks,
    cut_off: Ticks,
    had_suspects: usize,
    /// The last tick at which nodes that live took each other for dead.
    split: Option<Ticks>,
    /// The nodes that have ejected this one, each with the tick at which it last said so, and with the
    /// nodes that it would act in place of.
    ejected_by: BTreeMap<Text, (Ticks, BTreeSet<Text>)>,
    /// What the node agent's loops last reported, and the tick at which they did.
    reported: (Ticks, AgentStatus),
    /// The status in the last tick, and the tick at which it became that.
    published: (Ticks, AgentStatus),
    /// The nodes that are in a failover order with this one.
    partners: BTreeSet<Text>,
    /// What this process knew of other nodes before it restarted, until it has met those.
    recalled: MacsByNode,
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
            witnesses: Witnesses::default(),
            split: None,
            reported: Default::default(),
            published: Default::default(),
            partners: BTreeSet::new(),
            swept: None,
            doubted: 0,
            cut_off: 0,
            had_suspects: 0,
            ejected_by: BTreeMap::new(),
            recalled: MacsByNode::new(),
            notices: Notices::default(),
            resumed: Vec::new(),
        }
    }

    /// A node whose addresses change is unknown again.
    pub fn set_members(&mut self, Members { nodes, gateway }: Members) {
        let mut known: HashMap<_, _> = self.peers.drain(..).map(|it| (it.id, it)).collect();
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
        self.witnesses.set_gateway(gateway);
    }

    pub fn set_api_server(&mut self, socket: SocketAddr) {
        self.witnesses.api_server = Some(Peer::at(Id::API_SERVER, socket));
    }

    pub fn set_status(&mut self, status: AgentStatus, partners: BTreeSet<Text>) {
        self.reported = (self.now, status);
        self.partners = partners;
    }

    /// An agent that is down cannot tell a restarted process its MAC addresses, so those are saved.
    pub fn recall(&mut self, macs: MacsByNode) {
        self.recalled = macs;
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
        if let Some(peer) = self.peer(id) {
            peer.answered(target);
        } else if let Some(witness) = self.witnesses.iter_mut().find(|witness| witness.id == id) {
            witness.answered(target);
        }
    }

    /// Takes in an authenticated message, and gives the reply.
    pub fn receive(&mut self, from: Id, message: Message) -> Option<Action> {
        let sender = self.positions.get(&from).copied();
        if let Some(sender) = sender.filter(|_| self.is_node) {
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
                self.ejected_by.insert(name, (self.now, replaced));
                return Some(Action::Reply(from, Message::Present(Some(self.status()))));
            }
            Message::Present(status) => self.peers[sender].agent.answered(status),
            Message::Superseded(addresses) => {
                self.notices.receive(&addresses);
                // Asking again would have the peers repeat these, ahead of those that are yet to come.
                self.resumed.retain(|(address, revision)| {
                    self.notices.received.get(address) <= Some(revision)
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

    /// Call it after the answers and messages of the past tick.
    pub fn tick(&mut self) -> Vec<Action> {
        self.now += 1;
        self.peers.iter_mut().chain(self.witnesses.iter_mut()).for_each(Peer::age);
        self.ejected_by.retain(|_, (said, _)| self.now - *said < EJECTED_LIFE);
        self.sweep();
        self.count_majority();
        if self.now - self.cut_off <= 1 {
            // Others may have taken a node back meanwhile. If it is still dead, its watchers say so again.
            self.peers.iter_mut().for_each(Peer::forget_agreement);
        }
        let watched = self.watched();
        let (trust, quorum) = (self.trust(), self.quorum());
        for (at, peer) in self.peers.iter_mut().enumerate() {
            peer.judge(Circumstances { trust, is_watcher: self.is_node && at < watched, quorum });
        }
        if self.sees_split() {
            self.split = Some(self.now);
        }
        self.choose_probes(watched);
        let messages = chain(self.ask_agents(watched), self.messages(watched));
        let witnesses = self.witnesses.iter_mut().map(|witness| &*witness);
        let probes = chain(&self.peers, witnesses)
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
        let is_split = self.split.is_some_and(|split| self.now - split < SPLIT_HOLD);
        let is_reported_dead = |peer: &Peer| {
            if !peer.lives() {
                return peer.witnesses() >= quorum;
            }
            // This process reaches the node, so it waits whether the node accuses its watchers too.
            peer.accused >= SECOND && !is_split
        };
        let watched = if self.is_node { self.watched() } else { 0 };
        let living = self.peers.iter().enumerate().filter(|(_, peer)| !peer.is_unreachable());
        let troubled = living.filter_map(|(at, peer)| {
            Some((peer.member.name.clone(), peer.agent.trouble(at < watched)?))
        });
        let restorations = self.peers.iter().filter_map(|peer| {
            let status = peer.agent.status.as_ref().filter(|status| status.restorations > 0)?;
            Some((peer.member.name.clone(), status.restorations))
        });
        let macs = self.peers.iter().enumerate().filter_map(|(at, peer)| {
            let (name, macs) = (&peer.member.name, &peer.agent.status.as_ref()?.macs);
            let may_answer = at < watched || self.partners.contains(name);
            (may_answer && !macs.is_empty()).then(|| (name.clone(), macs.clone()))
        });
        let is_unknown =
            |peer: &Peer| peer.member.is_ready && !peer.has_answered && !peer.is_ejected;
        let is_doubtful = self.doubted == self.now;
        let is_suspected = |peer: &Peer| {
            let is_dead_unwatched = is_doubtful && peer.silence() >= SILENCE_WITHOUT_WATCHERS;
            (peer.is_unreachable() && peer.witnesses() > 0) || is_dead_unwatched
        };
        let ejected_by = self.ejected_by.iter().map(|(node, (_, all))| (node.clone(), all.clone()));
        Liveness {
            observer: Some(self.host.clone()),
            is_starting: self.now == 0 || (self.now < START && self.peers.iter().any(is_unknown)),
            ejected: ejected.collect(),
            passed_over: names(&|peer| peer.is_passed_over),
            unreachable: names(&Peer::is_unreachable),
            suspected: names(&is_suspected),
            reported_dead: names(&is_reported_dead),
            is_split,
            ejected_by: ejected_by.collect(),
            unheard: names(&|peer| peer.agent.status.is_none()),
            troubled: troubled.collect(),
            macs: macs.collect(),
            restorations: restorations.collect(),
            is_fenced: self.is_fenced(),
            superseded: self.notices.received.clone(),
        }
    }

    fn is_fenced(&self) -> bool {
        self.is_node && self.now - self.cut_off < FENCE_HOLD
    }

    fn status(&self) -> AgentStatus {
        let (at, status) = &self.reported;
        let is_current = self.now - at < STATUS_LIFE;
        AgentStatus {
            announces: status.announces && is_current && !self.is_fenced(),
            serves: status.serves && is_current,
            ..status.clone()
        }
    }

    fn name_of(&self, id: Id) -> Option<Text> {
        if id == self.own {
            return Some(self.host.clone());
        }
        Some(self.peers[*self.positions.get(&id)?].member.name.clone())
    }

    /// Whether a node that lives is taken for dead by a quorum, among them one that it accuses in turn.
    fn sees_split(&self) -> bool {
        self.peers.iter().filter(|peer| peer.accused > 0 && peer.lives()).any(|peer| {
            let mut watchers = peer.watchers_against().filter_map(|id| self.positions.get(&id));
            watchers.any(|&at| self.peers[at].is_accused_by(peer.id))
        })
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
        let watches = |peer: &Peer| (peer.takes_part && !peer.agent.is_silent()) || !self.is_node;
        let last_watcher = living().filter(|(_, peer)| watches(peer)).nth(WATCHERS - 1);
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
        if let Some(gateway) = &mut self.witnesses.gateway
            && self.peers.iter().any(|it| it.silence() > 0 && it.member.is_ready)
        {
            gateway.look();
        }
    }

    fn count_majority(&mut self) {
        let silent = || self.peers.iter().filter(|it| it.is_voter() && it.is_suspect());
        let loss = Loss {
            voters: self.voters(),
            silent: silent().count(),
            has_lost_control_plane: silent().any(|peer| peer.member.is_control_plane),
        };
        let standing = self.witnesses.standing(loss);
        if standing != Standing::Majority {
            self.doubted = self.now;
        }
        if standing == Standing::CutOff {
            self.cut_off = self.now;
        }
        // The API server is spared probes while they could decide nothing.
        if let Some(api_server) = &mut self.witnesses.api_server
            && self.now.is_multiple_of(REPEAT)
            && loss.is_half_or_more()
        {
            api_server.look();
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
            let mut all = self.peers.iter_mut().chain(&mut self.witnesses.gateway).collect_vec();
            let of_turn = |all: &mut [&mut Peer]| {
                turn.checked_rem(all.len()).into_iter().for_each(|at| all[at].look_afresh());
            };
            of_turn(&mut all);
            all.extend(&mut self.witnesses.api_server);
            all.retain(|peer| !peer.has_answered);
            of_turn(&mut all);
        }
    }

    /// Asks the watched agents, those in trouble, and one more in each second.
    fn ask_agents(&mut self, watched: usize) -> Vec<Action> {
        let now = self.now as usize;
        // Every process asks an agent that is in trouble, so each does it more rarely in a large cluster.
        let slow_period = (SECOND as usize).max(self.peers.len() / 10);
        let by_turns = (now / SECOND as usize).checked_rem(self.peers.len());
        let mut questions = Vec::new();
        for (at, peer) in self.peers.iter_mut().enumerate().filter(|(_, peer)| peer.lives()) {
            if let Some(macs) = self.recalled.remove(&peer.member.name) {
                peer.agent.recall(macs);
            }
            let is_watched_now = at < watched && (now + at).is_multiple_of(STATUS_PERIOD as usize);
            let has_turn = by_turns == Some(at) && self.now.is_multiple_of(SECOND);
            if (is_watched_now && self.is_node) || has_turn {
                peer.agent.ask();
            }
            if peer.agent.tick((now + at).is_multiple_of(slow_period)) {
                questions.push(send(peer, Message::Hello));
            }
        }
        questions
    }

    /// The nodes that all others should look at now, each with its silence.
    fn reports(&mut self, watched: usize) -> Vec<(Id, Ticks)> {
        let mut reports = Vec::new();
        let status = self.status();
        if status != self.published.1 {
            self.published = (self.now, status);
        }
        if [0, REPEAT].contains(&(self.now - self.published.0)) {
            reports.push((self.own, 0));
        }
        // A node in the minority keeps its findings to itself.
        let trust = self.now - self.doubted;
        let mut suspects = self.peers[..watched].iter().filter(|peer| peer.is_suspect());
        let is_due = trust > 0 && suspects.any(Peer::is_report_due);
        for (at, peer) in self.peers.iter_mut().enumerate() {
            if peer.lives() {
                let is_back = std::mem::take(&mut peer.is_reported);
                if is_back || (at < watched && peer.agent.is_report_due()) {
                    reports.push((peer.id, 0));
                }
            } else if is_due && at < watched && peer.is_suspect() {
                let silence = peer.silence().min(trust);
                peer.is_reported |= silence >= DEAD;
                reports.push((peer.id, silence));
            }
        }
        reports.truncate(MOST_ENTRIES);
        reports
    }

    /// The nodes in whose place this one would act as a standby, with `first` at the front.
    fn replaced(&self, first: Id) -> Vec<Id> {
        let is_replaced = |peer: &&Peer| {
            let is_gone = peer.is_passed_over && !self.ejected_by.contains_key(&peer.member.name);
            is_gone || (peer.lives() && (peer.agent.is_silent() || peer.agent.status.is_none()))
        };
        let replaced = self.peers.iter().filter(is_replaced).map(|peer| peer.id);
        replaced.sorted_by_key(|&id| id != first).take(MAX_IDS).collect()
    }

    /// Sends directly to a node that lives, and otherwise by way of the gateway.
    fn send_by_any_way(&self, to: &Peer, message: Message) -> Option<Action> {
        if to.lives() {
            return Some(send(to, message));
        }
        let gateway = self.witnesses.gateway.as_ref()?.member.socket.ip();
        Some(Action::Relay { to: to.id, socket: to.member.socket, gateway, message })
    }

    fn messages(&mut self, watched: usize) -> Vec<Action> {
        let is_repeat = self.now.is_multiple_of(REPEAT);
        if !self.is_node {
            let living = self.peers.iter().filter(|peer| is_repeat && peer.lives());
            let relay = living.cycle().nth((self.now / REPEAT) as usize % self.peers.len().max(1));
            return relay.map(|peer| send(peer, Message::Subscribe)).into_iter().collect();
        }
        let mut actions = Vec::new();
        let reports = self.reports(watched);
        if !reports.is_empty() {
            actions.push(Action::Broadcast(Message::Silent(reports)));
        }
        let is_fenced = self.is_fenced();
        for peer in self.peers.iter().filter(|_| is_repeat) {
            // The gateway should not have to look for every dead node on behalf of every living one.
            let is_concerned = peer.lives() || self.partners.contains(&peer.member.name);
            if peer.is_passed_over && is_concerned && !is_fenced {
                let message = Message::Ejected(Some(self.replaced(peer.id)));
                actions.extend(self.send_by_any_way(peer, message));
            }
            let is_worth_trying =
                peer.lives() || peer.member.is_ready || self.now.is_multiple_of(SECOND);
            if peer.takes_part && is_worth_trying {
                for addresses in self.notices.unacknowledged(peer.id) {
                    actions.extend(self.send_by_any_way(peer, Message::Superseded(addresses)));
                }
            }
        }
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
