//! Decides whom to probe, what to tell the others, and when to doubt oneself. It does no I/O.
//!
//! Start with [`Detector::tick`]. This file has the state and counts the majority. `probes.rs` decides whom to probe,
//! `gossip.rs` takes and sends messages, and `findings.rs` sums up for the rest of the process.

mod findings;
mod gossip;
mod probes;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use super::agent::AgentStatus;
use super::members::{Id, Members};
use super::message::Message;
use super::notices::{Notice, Notices, ResumedAddresses};
use super::peer::{Circumstances, Peer, SUSPECT};
use super::ticks::{SECOND, Ticks};
use super::tie_breakers::{Loss, Standing, TieBreakers};
use crate::failover::api::MacsByNode;
use crate::util::Text;

/// The node agent's loops report once a second. If they are later than this, they answer no ARP either.
const STATUS_LIFE: Ticks = 15;
/// How often a message is repeated that holds only for a while.
const REPEAT: Ticks = 3;
/// For how long an `Ejected` message counts.
const EJECTED_LIFE: Ticks = SECOND;
/// A node that was cut off or paused stays fenced long enough to hear who has replaced it.
const FENCE_HOLD: Ticks = 15;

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
}

fn send(to: &Peer, message: Message) -> Action {
    Action::Send(to.id, to.member.socket, message)
}
