//! The addresses that one node announces, kept up to date one Service at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::responder::{Duties, Duty};
use crate::cluster::State;
use crate::failover::api::Liveness;
use crate::failover::election::announcers_of;
use crate::failover::liveness::{Notice, OrderChange, ResumedAddresses};
use crate::services::restricted_for_other_proxy;
use crate::settings::Settings;
use crate::util::{Name, Text};

/// After this many seconds in good health, an announcer has either enforced an address's source ranges or
/// told its peers that it cannot.
const SECONDS_TO_ENFORCE: u8 = 3;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Announced {
    /// What other nodes must be told.
    #[serde(skip)]
    pub notices: Vec<Notice>,
    /// The `resourceVersion` of the Services up to which this is current.
    pub revision: u64,
    /// The addresses that each Service has from a pool.
    held: HashMap<Name, Vec<IpAddr>>,
    /// Each address's announcer and then its standbys. Those of a freed address are remembered, since
    /// they may not have seen it go.
    successions: HashMap<IpAddr, Vec<Text>>,
    /// For each address that has an announcer now, the `resourceVersion` that records it.
    versions: HashMap<IpAddr, u64>,
    /// The addresses of which this node is the announcer or a standby.
    own: BTreeSet<IpAddr>,
    /// The own addresses that wait until this node enforces the source ranges of another proxy's Service.
    pub withheld: BTreeSet<IpAddr>,
    /// The new addresses that their announcers may still withhold, each with the seconds for which they may.
    maybe_withheld: HashMap<IpAddr, u8>,
}

impl Announced {
    /// Goes through all Services, and those of the saved state that may be gone.
    pub fn start(&mut self, node: &str, state: &State, settings: &Settings) {
        let saved: Vec<_> = self.held.keys().cloned().collect();
        self.update(node, state.pool_users().map(|(name, _)| name).chain(&saved), state, settings);
    }

    pub fn own(&self) -> &BTreeSet<IpAddr> {
        &self.own
    }

    pub fn own_with_revision(&self) -> Vec<(IpAddr, u64)> {
        self.own.iter().map(|&address| (address, self.revision)).collect()
    }

    /// Tells a node that runs on saved state which of its addresses have moved or been freed since.
    pub fn object_to(&mut self, ResumedAddresses { node, addresses }: &ResumedAddresses) {
        for &(address, revision) in addresses {
            if self.revision < revision {
                // The other node's state is newer than this node's.
                continue;
            }
            let version = match self.versions.get(&address) {
                Some(&version) => {
                    let has_moved =
                        version > revision && self.successions[&address].first() != Some(node);
                    if !has_moved {
                        continue;
                    }
                    version
                }
                // The address has been freed, so no Service has a version for it.
                None => revision + 1,
            };
            self.notices.push(Notice { node: node.clone(), address, version });
        }
    }

    /// Takes in the changes of these Services, and says whether they may have changed [`Self::duties`].
    pub fn update<'a>(
        &mut self,
        node: &str,
        services: impl Iterator<Item = &'a Name>,
        state: &State,
        settings: &Settings,
    ) -> bool {
        self.revision = state.services.revision();
        let mut dirty = BTreeSet::new();
        for name in services.filter(|name| !state.services.is_malformed(name)) {
            if let Some(addresses) = self.held.remove(name) {
                dirty.extend(addresses);
            }
            if let Some(service) = state.services.get(name)
                && service.is_assigned()
            {
                dirty.extend(service.ingress_ips());
                self.held.insert(name.clone(), service.ingress_ips().collect());
            }
        }
        let mut has_changed = false;
        for address in dirty {
            has_changed |= self.update_address(node, address, state, settings);
        }
        has_changed
    }

    fn update_address(
        &mut self,
        node: &str,
        address: IpAddr,
        state: &State,
        settings: &Settings,
    ) -> bool {
        let was_own = self.own.remove(&address);
        let was_withheld = self.withheld.remove(&address);
        let Some((nodes, version)) = announcers_of(address, state) else {
            self.versions.remove(&address);
            self.maybe_withheld.remove(&address);
            return was_own || !state.liveness.troubled.is_empty();
        };
        let is_new = self.versions.insert(address, version).is_none();
        let before = self.successions.insert(address, nodes.iter().map(Text::new).collect());
        let before = before.unwrap_or_default();
        let is_restricted = is_restricted_for_other_proxy(address, state, settings);
        if is_restricted && is_new {
            self.maybe_withheld.insert(address, SECONDS_TO_ENFORCE);
        }
        let change = OrderChange { before: &before, now: &nodes, was_vacant: is_new };
        for other in change.nodes_to_tell(node, &state.liveness.watched) {
            self.notices.push(Notice { node: other.into(), address, version });
        }
        if !nodes.contains(&node) {
            return was_own || !state.liveness.troubled.is_empty();
        }
        self.own.insert(address);
        if is_restricted && (was_withheld || !was_own) {
            self.withheld.insert(address);
        }
        !was_own || was_withheld || before != nodes
    }

    /// Counts down the time for which announcers may withhold new addresses. It must be called once a second.
    pub fn age(&mut self, liveness: &Liveness) {
        self.maybe_withheld.retain(|address, seconds| {
            let announcer = &self.successions[address][0];
            if !liveness.troubled.contains_key(announcer) {
                *seconds -= 1;
            }
            *seconds > 0
        });
    }

    /// The changes that peers have told of and that the API server has not brought. A node with any is behind.
    pub fn missed(&self, liveness: &Liveness) -> BTreeMap<IpAddr, u64> {
        let told = liveness.superseded.iter().map(|(&address, &version)| (address, version));
        told.filter(|&(_, version)| version > self.revision).collect()
    }

    /// Whether a standby announces any address of which this node is still the recorded announcer.
    pub fn is_replaced(&self, node: &str, state: &State) -> bool {
        self.own.iter().any(|address| {
            let nodes = self.succession(*address);
            nodes[0] == node && state.acting(&nodes, Some(*address)) != Some(node)
        })
    }

    /// The nodes that are in a failover order with this one.
    pub fn partners(&self) -> BTreeSet<Text> {
        self.own.iter().flat_map(|address| &self.successions[address]).cloned().collect()
    }

    pub fn duties<'a>(&'a self, node: &str, state: &State) -> Duties<&'a str> {
        let liveness = &state.liveness;
        if liveness.is_fenced {
            return Duties::new();
        }
        let duty = |&address: &IpAddr| Some((address, self.duty(node, address, state)?));
        if liveness.troubled.is_empty() {
            return self.own.iter().filter_map(duty).collect();
        }
        self.versions.keys().filter_map(duty).collect()
    }

    fn succession(&self, address: IpAddr) -> Vec<&str> {
        self.successions[&address].iter().map(Text::as_str).collect()
    }

    fn duty(&self, node: &str, address: IpAddr, state: &State) -> Option<Duty<&str>> {
        let liveness = &state.liveness;
        let is_superseded =
            liveness.superseded.get(&address).is_some_and(|&version| version > self.revision);
        if is_superseded || self.withheld.contains(&address) {
            return None;
        }
        let nodes = self.succession(address);
        let acting = state.acting(&nodes, Some(address))?;
        if acting == node {
            return Some(announcers_duty(node, &nodes, liveness));
        }
        let trouble = liveness.troubled.get(acting)?;
        if trouble.unanswered.is_empty() {
            return None;
        }
        let is_concerned = liveness.watched.contains(acting) || self.own.contains(&address);
        // A node that others have ejected may have missed a move of the address. A standby
        // gets a notice of that from the new announcer, but a watcher may be out of its own watchers' reach.
        let reaches_ejectors =
            liveness.ejected_by.keys().all(|ejector| !liveness.unreachable.contains(ejector));
        let is_informed =
            liveness.ejected_by.is_empty() || (self.own.contains(&address) && reaches_ejectors);
        let may_have_successor = nodes.len() > 1 && liveness.is_replaced(acting);
        if !is_concerned || !is_informed || may_have_successor {
            return None;
        }
        if self.maybe_withheld.contains_key(&address) {
            return None;
        }
        Some(Duty::AnswerFor(acting))
    }
}

/// The duty of the node that acts as an address's announcer. `succession` is the address's failover order.
fn announcers_duty(node: &str, succession: &[&str], liveness: &Liveness) -> Duty<&'static str> {
    // A standby that this node cannot reach may have taken over.
    let mut standbys = succession.iter().skip_while(|&&other| other != node);
    if standbys.any(|&standby| liveness.unreachable.contains(standby)) {
        return Duty::AnnounceOrYield;
    }
    let mut earlier = succession.iter().take_while(|&&other| other != node);
    if earlier.any(|&other| liveness.troubled.contains_key(other)) {
        return Duty::AnnounceInPlace;
    }
    Duty::Announce
}

fn is_restricted_for_other_proxy(address: IpAddr, state: &State, settings: &Settings) -> bool {
    let holders = state.exposed_at(address).iter();
    let mut restricted = holders.flat_map(|name| restricted_for_other_proxy(name, state, settings));
    restricted.any(|(destination, _)| destination.socket.ip() == address)
}
