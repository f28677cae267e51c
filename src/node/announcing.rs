//! The loop that announces a node's addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;

use futures::future::OptionFuture;
use serde::{Deserialize, Serialize};
use tracing::info;

use super::announced::{Addresses, Announced};
use super::announcer::Announcer;
use super::interfaces::{Interfaces, host_subnets};
use super::state_file::StateFile;
use super::status::{NodeAgent, repairs};
use crate::k8s::{Changed, Node};
use crate::liveness::{Members, Participant};

/// All that the loop knows of the cluster, and so all that it needs in order to resume.
#[derive(Default, Serialize, Deserialize)]
pub struct Knowledge {
    announced: Announced,
    /// Where each address of which this node is the announcer or a standby would be announced.
    interfaces: BTreeMap<IpAddr, BTreeSet<String>>,
    members: Members,
}

pub struct Announcing<'a> {
    agent: &'a NodeAgent<'a>,
    /// `--announce-interface`.
    interface: Option<&'a str>,
    bridge: String,
    peers: Option<&'a Participant>,
    file: StateFile<Knowledge>,
    knowledge: Knowledge,
    /// Whether the knowledge is from the API server, and not only from the file.
    is_live: bool,
    announcers: BTreeMap<String, Announcer>,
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
        }
    }

    pub async fn run(mut self) -> Infallible {
        let informer = self.agent.informer;
        let subscription = informer.subscribe();
        let mut repair = repairs();
        if !informer.is_loaded() {
            self.resume();
        }
        loop {
            let mut is_due = false;
            let resumed_peer = OptionFuture::from(self.peers.map(Participant::next_resumed_peer));
            tokio::select! {
                () = subscription.wait() => {}
                _ = repair.tick() => is_due = true,
                Some(Some(resumed)) = resumed_peer => self.knowledge.announced.object_to(&resumed),
            }
            let changed = subscription.take();
            if informer.is_loaded() {
                is_due |= self.follow_cluster(&changed) || changed.liveness;
                if is_due {
                    self.choose_interfaces();
                }
            }
            for notice in self.knowledge.announced.notices.drain(..) {
                if let Some(peers) = self.peers {
                    peers.notify(notice);
                }
            }
            if is_due || !self.is_live {
                self.announce().await;
            }
            self.file.save(&self.knowledge);
        }
    }

    fn resume(&self) {
        let Knowledge { announced, members, .. } = &self.knowledge;
        let addresses = announced.own_with_revision();
        if !addresses.is_empty() {
            info!("the API server does not answer, so the addresses are those of the saved state");
        }
        if let Some(peers) = self.peers.filter(|_| !members.nodes.is_empty()) {
            peers.resume(members.clone(), addresses);
        }
    }

    /// Says whether that may have changed the addresses to announce.
    fn follow_cluster(&mut self, changed: &Changed) -> bool {
        let state = &self.agent.informer.state();
        let announced = &mut self.knowledge.announced;
        let is_first = !std::mem::replace(&mut self.is_live, true);
        let before = announced.revision;
        let has_changed = if is_first {
            announced.start(self.agent.node, state);
            true
        } else {
            announced.update(self.agent.node, changed.services.iter(), state)
        };
        if has_changed || changed.pools || changed.nodes {
            self.file.mark_dirty();
        }
        let Some(peers) = self.peers else { return has_changed };
        if state.services.revision() < before {
            peers.forget_notices();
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
            Interfaces { node, usual: self.interface.unwrap_or(&self.bridge), subnets };
        let choose = |&address: &IpAddr| {
            (
                address,
                interfaces.of(address, state, settings).into_iter().map(String::from).collect(),
            )
        };
        let now = announced.own().iter().map(choose).collect();
        if *chosen != now {
            *chosen = now;
            self.file.mark_dirty();
        }
    }

    async fn announce(&mut self) {
        let agent = self.agent;
        let mut addresses = self.knowledge.announced.addresses(agent.node, &agent.informer.state());
        if !self.is_live {
            // Saved state may be wrong, so the node gives way to any other that announces the same.
            addresses.values_mut().for_each(|gives_way| *gives_way = true);
            addresses.retain(|_, _| agent.rules_work.get());
        }
        agent.metrics.announced.set(addresses.len() as i64);
        let mut wanted = BTreeMap::<_, Addresses>::new();
        for (address, gives_way) in addresses {
            for interface in self.knowledge.interfaces.get(&address).into_iter().flatten() {
                wanted.entry(interface).or_default().insert(address, gives_way);
            }
        }
        self.announcers.retain(|name, _| wanted.contains_key(name));
        let mut failures = BTreeMap::new();
        for (name, addresses) in wanted {
            let announcer = self.announcers.entry(name.clone()).or_default();
            if let Err(error) = announcer.reconcile(name, &addresses) {
                failures.insert(name.as_str(), error);
            }
        }
        // An advertisement that names a wrong interface must not cost this node its other roles.
        let works = !failures.contains_key(self.interface.unwrap_or(&self.bridge));
        agent.report(&agent.announcing_works, works).await;
        agent.log("announcer", failures.into_values());
    }
}

impl Drop for Announcing<'_> {
    fn drop(&mut self) {
        self.file.save_at_exit(&self.knowledge);
    }
}
