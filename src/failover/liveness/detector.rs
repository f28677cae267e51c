//! Decides whom to probe, what to tell the others, and when to doubt oneself. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;

use super::agent::AgentStatus;
use super::members::{Id, Members};
use super::message::{MAX_ENTRIES, Message};
use super::notices::{Notice, Notices, ResumedAddresses};
use super::peer::{Circumstances, DEAD, Peer, SUSPECT};
use super::sides::sides;
use super::ticks::{SECOND, Ticks};
use super::tie_breakers::{Loss, Standing, TieBreakers};
use crate::failover::api::{Liveness, MacsByNode};
use crate::util::Text;

/// Each node is watched by this many of those before it on the ring, which each probe it in every
/// so many ticks.
const WATCHERS: usize = 3;
/// Where few nodes take part, each watches more, up to this many.
const MAX_WATCHED: usize = 12;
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
/// For how long an `Ejected` message counts.
const EJECTED_LIFE: Ticks = SECOND;
/// The time that must pass before this process surveys every node again.
const SURVEY_PAUSE: Ticks = 2 * SECOND;
/// A node that was cut off or paused stays fenced long enough to hear who has replaced it.
const FENCE_HOLD: Ticks = 15;
/// How often a node that runs on saved state asks again, in case a peer has come back.
const RESUMED_REPEAT: Ticks = 5 * SECOND;

#[derive(Debug, PartialEq)]
pub enum Action {
    Probe(Id, SocketAddr),
    Send(Id, SocketAddr, Message),
    /// Send by way of the gateway, which may still reach a node that this one does not.
    Relay {
        to: Id,
        socket: SocketAddr,
        gateway: IpAddr,
        message: Message,
    },
    /// Send to the source of the message that is being answered.
    Reply(Id, Message),
    /// Send to every node, and to the processes that listen in.
    Broadcast(Message),
    /// Have the node agent compare these with the addresses that it knows.
    Compare(ResumedAddresses),
}

/// Another node's word that it has ejected this one.
struct Ejection {
    /// The tick at which that node last said so.
    said_at: Ticks,
    /// The nodes in whose place that node would act.
    replaced: BTreeSet<Text>,
}

pub struct Detector {
    own: Id,
    host: Text,
    /// Whether this process is a node's agent. Any other process only listens in.
    is_node: bool,
    now: Ticks,
    /// The other nodes in the order of the ring, from the node after this one.
    peers: Vec<Peer>,
    positions: HashMap<Id, usize>,
    tie_breakers: TieBreakers,
    /// The last tick at which this process began to look at every node.
    surveyed: Option<Ticks>,
    /// The last tick at which this process had a reason to doubt its own findings.
    doubted: Ticks,
    /// The last tick at which this node had to be fenced.
    cut_off: Ticks,
    /// How many nodes were suspect but not ejected in the last tick.
    had_suspects: usize,
    /// The last tick at which nodes that live took each other for dead.
    split: Option<Ticks>,
    /// The nodes that have ejected this one.
    ejected_by: BTreeMap<Text, Ejection>,
    /// What the node agent's loops last reported, and the tick at which they did.
    reported: AgentStatus,
    reported_at: Ticks,
    /// The status in the last tick, and the tick at which it became that.
    published: AgentStatus,
    published_at: Ticks,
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
            tie_breakers: TieBreakers::default(),
            split: None,
            reported: AgentStatus::default(),
            reported_at: 0,
            published: AgentStatus::default(),
            published_at: 0,
            partners: BTreeSet::new(),
            surveyed: None,
            doubted: 0,
            cut_off: 0,
            had_suspects: 0,
            ejected_by: BTreeMap::new(),
            recalled: MacsByNode::new(),
            notices: Notices::default(),
            resumed: Vec::new(),
        }
    }

    /// Takes a new list of nodes. A node whose addresses change is unknown again.
    pub fn set_members(&mut self, Members { nodes, gateway, .. }: Members) {
        let mut known: HashMap<_, _> = self.peers.drain(..).map(|peer| (peer.id, peer)).collect();
        for member in nodes {
            let id = Id::from_name(&member.name);
            if id == self.own {
                continue;
            }
            let peer = match known.remove(&id) {
                Some(mut peer) if peer.member.targets() == member.targets() => {
                    peer.member = member;
                    peer
                }
                _ => Peer::new(id, member),
            };
            self.peers.push(peer);
        }
        let Id(own) = self.own;
        let distance_on_ring = |Id(other): Id| other.wrapping_sub(own);
        self.peers.sort_by_key(|peer| distance_on_ring(peer.id));
        self.positions = self.peers.iter().enumerate().map(|(at, peer)| (peer.id, at)).collect();
        self.notices.retain_nodes(|node| self.positions.contains_key(node));
        self.tie_breakers.set_gateway(gateway);
    }

    pub fn set_api_server(&mut self, socket: SocketAddr) {
        self.tie_breakers.api_server = Some(Peer::at(Id::API_SERVER, socket));
    }

    pub fn set_status(&mut self, status: AgentStatus, partners: BTreeSet<Text>) {
        self.reported = status;
        self.reported_at = self.now;
        self.partners = partners;
    }

    /// An agent that is down cannot tell a restarted process its MAC addresses, so those are saved.
    pub fn recall(&mut self, macs: MacsByNode) {
        self.recalled = macs;
    }

    pub fn recall_notices(&mut self, received: BTreeMap<IpAddr, u64>) {
        self.notices.received = received;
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

    /// Call it after a fresh list of the Services. A notice from before a restore of etcd names a version that may
    /// never come, and would keep this node behind.
    pub fn forget_received_notices(&mut self) {
        self.notices.received.clear();
    }

    /// Notes that this process has not run for a while, so that others may have replaced its node.
    pub fn was_paused(&mut self) {
        self.doubted = self.now;
        self.cut_off = self.now;
    }

    /// Notes that a probe could not be sent, and says whether that matters. It does not for a node that has
    /// never answered.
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
        } else if let Some(tie_breaker) =
            self.tie_breakers.iter_mut().find(|tie_breaker| tie_breaker.id == id)
        {
            tie_breaker.answered(target);
        }
    }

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

    /// Advances the clock, and gives what to send. Call it after the answers and messages of the past tick.
    pub fn tick(&mut self) -> Vec<Action> {
        self.now += 1;
        for peer in self.peers.iter_mut().chain(self.tie_breakers.iter_mut()) {
            peer.age();
        }
        self.ejected_by.retain(|_, ejection| self.now - ejection.said_at < EJECTED_LIFE);
        self.survey();
        self.count_majority();
        if self.now - self.cut_off <= 1 {
            // Others may have taken a node back meanwhile. If it is still dead, its watchers say so again.
            self.peers.iter_mut().for_each(Peer::forget_agreement);
        }
        let watched = self.watched();
        let trust = self.trust();
        let quorum = self.quorum();
        for (at, peer) in self.peers.iter_mut().enumerate() {
            peer.judge(Circumstances { trust, is_watcher: self.is_node && at < watched, quorum });
        }
        if self.sees_split() {
            self.split = Some(self.now);
        }
        self.choose_probes(watched);
        let questions = self.ask_agents(watched);
        let messages = self.messages(watched);

        let mut actions = Vec::new();
        for peer in self.peers.iter_mut().chain(self.tie_breakers.iter_mut()) {
            if let Some(target) = peer.probe() {
                actions.push(Action::Probe(peer.id, target));
            }
        }
        actions.extend(questions);
        actions.extend(messages);
        actions
    }

    /// The findings as they enter the state. An ejection that is in the `last` view keeps its time.
    pub fn view(&self, last: &Liveness, now: Timestamp) -> Liveness {
        let quorum = self.quorum();
        let watched = if self.is_node { self.watched() } else { 0 };
        let is_split = self.split.is_some_and(|split| self.now - split < SPLIT_HOLD);
        let mut view = Liveness {
            observer: Some(self.host.clone()),
            is_starting: self.is_starting(),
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

    fn is_fenced(&self) -> bool {
        self.is_node && self.now - self.cut_off < FENCE_HOLD
    }

    fn status(&self) -> AgentStatus {
        let status = &self.reported;
        let is_current = self.now - self.reported_at < STATUS_LIFE;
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
        let at = *self.positions.get(&id)?;
        Some(self.peers[at].member.name.clone())
    }

    /// Whether a quorum takes a living node for dead, while one of its accusers is taken for dead in turn.
    ///
    /// Only on a small ring do two nodes watch each other. On a large one, the accuser is itself accused, by other watchers.
    fn sees_split(&self) -> bool {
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

    fn peer(&mut self, id: Id) -> Option<&mut Peer> {
        self.peers.get_mut(*self.positions.get(&id)?)
    }

    fn voters(&self) -> usize {
        self.peers.iter().filter(|peer| peer.is_voter()).count() + usize::from(self.is_node)
    }

    /// How many watchers must agree on a death: two, unless the cluster has no two others.
    fn quorum(&self) -> usize {
        self.voters().saturating_sub(1).clamp(1, 2)
    }

    /// How many of `peers` this process watches. It goes past silent and unknown nodes, until it has reached
    /// enough others that watch.
    fn watched(&self) -> usize {
        let living = || self.peers.iter().enumerate().filter(|(_, peer)| peer.lives());
        let watches = |peer: &Peer| (peer.takes_part && !peer.agent.is_silent()) || !self.is_node;
        let last_watcher = living().filter(|(_, peer)| watches(peer)).nth(WATCHERS - 1);
        let last_allowed = living().nth(MAX_WATCHED - 1);
        let ends = chain(last_watcher, last_allowed).map(|(at, _)| at + 1);
        ends.min().unwrap_or(self.peers.len())
    }

    /// Looks at every node when several go silent together, since the fault may be this process's own.
    fn survey(&mut self) {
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

    fn count_majority(&mut self) {
        let silent = || self.peers.iter().filter(|peer| peer.is_voter() && peer.is_suspect());
        let loss = Loss {
            voters: self.voters(),
            silent: silent().count(),
            has_lost_control_plane: silent().any(|peer| peer.member.is_control_plane),
        };
        let standing = self.tie_breakers.standing(loss);
        if standing != Standing::Majority {
            self.doubted = self.now;
        }
        if standing == Standing::CutOff {
            self.cut_off = self.now;
        }
        // The API server is spared probes while they could decide nothing.
        if let Some(api_server) = &mut self.tie_breakers.api_server
            && self.now.is_multiple_of(REPEAT)
            && loss.is_half_or_more()
        {
            api_server.look();
        }
    }

    /// The longest silence that this process may count. It counts none until a survey has had its answers.
    fn trust(&self) -> Ticks {
        let is_surveying = self.surveyed.is_some_and(|surveyed| self.now - surveyed < SUSPECT);
        if is_surveying { 0 } else { self.now - self.doubted }
    }

    /// Probes the watched and the ejected nodes. Each second it also probes one of all nodes in rotation, and one
    /// of those that have never answered.
    fn choose_probes(&mut self, watched: usize) {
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
    fn ask_agents(&mut self, watched: usize) -> Vec<Action> {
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

    fn messages(&mut self, watched: usize) -> Vec<Action> {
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

fn is_reported_dead(peer: &Peer, quorum: usize, is_split: bool) -> bool {
    if !peer.lives() {
        return peer.accuser_count() >= quorum;
    }
    // This process reaches the node, so it waits to see whether the node accuses its watchers too.
    peer.accused >= SECOND && !is_split
}

/// Looks at one of the hosts, and at the next one in the next second.
fn look_in_rotation(hosts: &mut [&mut Peer], second: usize) {
    if let Some(at) = second.checked_rem(hosts.len()) {
        hosts[at].look_afresh();
    }
}

fn send(to: &Peer, message: Message) -> Action {
    Action::Send(to.id, to.member.socket, message)
}
