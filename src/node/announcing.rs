//! The loop that announces a node's addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;

use futures::future::OptionFuture;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};
use tracing::info;

use super::egress_hosts::EgressHosts;
use super::state_file::StateFile;
use super::status::{NodeAgent, repairs};
use crate::cluster::{Changed, Node};
use crate::failover::api::MacsByNode;
use crate::failover::liveness::{AgentStatus, Members, Participant};
use crate::pools::l2::{Announced, Announcer, Duties, Duty, Interfaces};
use crate::util::Text;
use crate::util::links::{host_subnets, link_address};
use crate::util::net::Mac;

/// This many MAC addresses fit into one message to a peer.
const MAX_REPORTED_MACS: usize = 32;

/// All that the loop knows of the cluster, and so all that it needs in order to resume.
#[derive(Default, Serialize, Deserialize)]
pub struct Knowledge {
    announced: Announced,
    /// Where each address of which this node is the announcer or a standby would be announced.
    interfaces: BTreeMap<IpAddr, BTreeSet<String>>,
    members: Members,
    #[serde(default)]
    peer_macs: MacsByNode,
    /// See [`Announced::missed`]. Peers do not repeat these after a restart.
    #[serde(default)]
    missed: BTreeMap<IpAddr, u64>,
}

pub struct Announcing<'a> {
    agent: &'a NodeAgent<'a>,
    /// The value of `--announce-interface`.
    interface: Option<&'a str>,
    bridge: String,
    peers: Option<&'a Participant>,
    file: StateFile<Knowledge>,
    knowledge: Knowledge,
    /// Whether the knowledge is from the API server, and not only from the file.
    is_live: bool,
    announcers: BTreeMap<String, Announcer>,
    egress_hosts: EgressHosts,
}

impl<'a> Announcing<'a> {
    pub fn new(
        agent: &'a NodeAgent<'a>,
        interface: Option<&'a str>,
        peers: Option<&'a Participant>,
        file: StateFile<Knowledge>,
    ) -> Self {
        Self {
            agent,
            interface,
            bridge: Node::default().gateway_bridge().into(),
            peers,
            knowledge: file.load().unwrap_or_default(),
            file,
            is_live: false,
            announcers: BTreeMap::new(),
            egress_hosts: EgressHosts::default(),
        }
    }

    pub async fn run(mut self) -> Infallible {
        let informer = self.agent.informer;
        let subscription = informer.subscribe();
        let mut repair = repairs();
        let mut withheld = self.agent.withheld.subscribe();
        self.agent.withheld.send_replace(self.knowledge.announced.withheld.clone());
        if let Some(peers) = self.peers {
            peers.recall(self.knowledge.peer_macs.clone(), self.knowledge.missed.clone());
        }
        if !informer.is_loaded() {
            self.resume();
        }
        loop {
            let mut is_dirty = false;
            let resumed_peer = OptionFuture::from(self.peers.map(Participant::next_resumed_peer));
            tokio::select! {
                () = subscription.wait() => {}
                _ = repair.tick() => {
                    self.knowledge.announced.age(&informer.state().liveness);
                    is_dirty = true;
                }
                Ok(()) = withheld.changed() => is_dirty = true,
                Some(Some(resumed)) = resumed_peer => self.knowledge.announced.object_to(&resumed),
            }
            let changed = subscription.take();
            // The rules' loop takes an address out of that set once its source ranges are enforced.
            if self.knowledge.announced.withheld != *withheld.borrow() {
                self.knowledge.announced.withheld = withheld.borrow().clone();
                self.file.mark_dirty();
            }
            if informer.is_loaded() {
                is_dirty |= self.follow_cluster(&changed) || changed.liveness;
                if is_dirty {
                    self.choose_interfaces();
                }
            }
            if self.knowledge.announced.withheld != *withheld.borrow() {
                self.agent.withheld.send_replace(self.knowledge.announced.withheld.clone());
            }
            for notice in self.knowledge.announced.notices.drain(..) {
                if let Some(peers) = self.peers {
                    peers.notify(notice);
                }
            }
            if is_dirty || !self.is_live {
                self.announce().await;
                self.note_missed_changes();
                self.report_to_peers();
            }
            if is_dirty && self.is_live {
                self.note_peer_macs();
            }
            self.file.save(&self.knowledge);
        }
    }

    fn note_missed_changes(&mut self) {
        let mut missed = self.knowledge.announced.missed(&self.agent.informer.state().liveness);
        if !self.is_live {
            // After a restart, the saved changes reach the liveness view only with the detector's first tick.
            missed.extend(&self.knowledge.missed);
        }
        if missed != self.knowledge.missed {
            self.knowledge.missed = missed;
            self.file.mark_dirty();
        }
    }

    /// Keeps the peers' MAC addresses in the saved state, so that a restart does not lose them.
    fn note_peer_macs(&mut self) {
        let state = self.agent.informer.state();
        let saved = &mut self.knowledge.peer_macs;
        let before = saved.clone();
        saved.extend(state.liveness.macs.clone());
        saved.retain(|node, _| state.node(node).is_some());
        if *saved != before {
            self.file.mark_dirty();
        }
    }

    /// Tells the peers which addresses the saved state gives this node, so that they can object.
    fn resume(&self) {
        let Knowledge { announced, members, .. } = &self.knowledge;
        let addresses = announced.own_with_revision();
        if !addresses.is_empty() {
            info!("the API server does not answer, so the addresses are those of the saved state");
        }
        if let Some(peers) = self.peers
            && !members.nodes.is_empty()
        {
            peers.resume(members.clone(), addresses);
        }
    }

    /// Takes in the cluster's changes, and returns whether the addresses to announce may have changed.
    fn follow_cluster(&mut self, changed: &Changed) -> bool {
        let state = &self.agent.informer.state();
        let announced = &mut self.knowledge.announced;
        let is_first = !self.is_live;
        self.is_live = true;
        let last_revision = announced.revision;
        let has_changed = if is_first {
            announced.start(self.agent.node, state, self.agent.settings);
            true
        } else {
            announced.update(self.agent.node, changed.services.iter(), state, self.agent.settings)
        };
        if has_changed || changed.pools || changed.nodes {
            self.file.mark_dirty();
        }
        let Some(peers) = self.peers else { return has_changed };
        if state.services.revision() < last_revision {
            peers.forget_notices();
        } else if is_first || changed.service_list {
            peers.forget_received_notices();
        }
        for notice in self.egress_hosts.update(self.agent.node, changed.services.iter(), state) {
            peers.notify(notice);
        }
        if is_first {
            peers.end_resumption();
        }
        if is_first || changed.nodes {
            self.knowledge.members = peers.members(state);
        }
        has_changed
    }

    fn choose_interfaces(&mut self) {
        let NodeAgent { node, informer, settings, .. } = *self.agent;
        let state = &informer.state();
        if let Some(node) = state.node(node) {
            self.bridge = node.gateway_bridge().into();
        }
        let Knowledge { announced, interfaces: chosen, .. } = &mut self.knowledge;
        let needs_subnets = settings.metallb.is_some() && !announced.own().is_empty();
        let subnets = if needs_subnets { host_subnets().unwrap_or_default() } else { Vec::new() };
        let interfaces =
            Interfaces { node, default_interface: self.interface.unwrap_or(&self.bridge), subnets };
        let mut desired = BTreeMap::<IpAddr, BTreeSet<String>>::new();
        for &address in announced.own().iter() {
            let names = interfaces.for_address(address, state, settings);
            desired.insert(address, names.into_iter().map(String::from).collect());
        }
        if *chosen != desired {
            *chosen = desired;
            self.file.mark_dirty();
        }
    }

    fn default_interface(&self) -> &str {
        self.interface.unwrap_or(&self.bridge)
    }

    /// Whether the node knows its addresses, and can serve what they draw.
    fn may_announce(&self) -> bool {
        self.is_live || self.agent.rules_work.get()
    }

    /// What to do on each interface.
    fn duties(&self) -> BTreeMap<String, Duties> {
        let mut by_interface = BTreeMap::<_, Duties>::new();
        if !self.may_announce() {
            self.agent.metrics.announced.set(0);
            return by_interface;
        }
        let state = &self.agent.informer.state();
        let default_interface = BTreeSet::from([self.default_interface().to_owned()]);
        let duties = self.knowledge.announced.duties(self.agent.node, state);
        let announced = duties.values().filter(|duty| !matches!(duty, Duty::AnswerFor(_)));
        self.agent.metrics.announced.set(announced.count() as i64);
        for (address, duty) in duties {
            for interface in self.knowledge.interfaces.get(&address).unwrap_or(&default_interface) {
                let duty = match duty {
                    Duty::Announce if self.is_live => Duty::Announce,
                    Duty::AnnounceInPlace if self.is_live => Duty::AnnounceInPlace,
                    // The saved state may be out of date, so the node yields to any other announcer.
                    Duty::Announce | Duty::AnnounceInPlace | Duty::AnnounceOrYield => {
                        Duty::AnnounceOrYield
                    }
                    Duty::AnswerFor(node) => {
                        let macs = &state.liveness.troubled[node].unanswered;
                        let Some(mac) = mac_on_same_link(macs, interface, self.default_interface())
                        else {
                            continue;
                        };
                        Duty::AnswerFor(mac)
                    }
                };
                by_interface.entry(interface.clone()).or_default().insert(address, duty);
            }
        }
        by_interface
    }

    fn report_to_peers(&self) {
        let Some(peers) = self.peers else { return };
        let Self { agent, knowledge, .. } = self;
        let used = knowledge.interfaces.values().flatten().map(String::as_str);
        let is_behind = !knowledge.missed.is_empty();
        // A node that is behind may be the announcer of addresses that it does not know, so its peers must answer.
        // They must not while a standby announces in its place.
        let state = &agent.informer.state();
        let needs_answers = is_behind && !knowledge.announced.is_replaced(agent.node, state);
        let may_have_addresses = is_behind || !knowledge.interfaces.is_empty();
        let default_interface = may_have_addresses.then(|| self.default_interface());
        let with_mac = |name: &str| {
            let link = link_address(name).ok().flatten()?;
            Some((name.into(), link.addr()?))
        };
        let status = AgentStatus {
            announces: self.may_announce() && agent.announcing_works.get() && !needs_answers,
            serves: agent.serves() && !is_behind,
            restorations: agent.metrics.host_restorations.get() as u32,
            macs: chain(default_interface, used)
                .unique()
                .filter_map(with_mac)
                .take(MAX_REPORTED_MACS)
                .collect(),
        };
        peers.report(status, knowledge.announced.partners());
    }

    async fn announce(&mut self) {
        let agent = self.agent;
        let desired = self.duties();
        self.announcers.retain(|name, _| desired.contains_key(name));
        let ejectors = agent.informer.state().liveness.ejected_by.keys().cloned().collect();
        let mut failures = BTreeMap::new();
        for (name, duties) in &desired {
            let new = || Announcer::new(self.peers.map(Participant::views));
            let announcer = self.announcers.entry(name.clone()).or_insert_with(new);
            if let Err(error) = announcer.reconcile(name, duties, &ejectors) {
                failures.insert(name.as_str(), error);
            }
        }
        // An advertisement that names a wrong interface must not cost this node its other roles.
        let works = !failures.contains_key(self.default_interface());
        agent.report(&agent.announcing_works, works).await;
        agent.log("announcer", failures.into_values());
    }
}

/// Nodes may name their default interfaces differently, and each reports its own first.
fn mac_on_same_link(macs: &[(Text, Mac)], interface: &str, default_interface: &str) -> Option<Mac> {
    let found = if interface == default_interface {
        macs.first()
    } else {
        macs.iter().find(|(name, _)| name == interface)
    };
    found.map(|&(_, mac)| mac)
}

impl Drop for Announcing<'_> {
    fn drop(&mut self) {
        self.file.save_at_exit(&self.knowledge);
    }
}
