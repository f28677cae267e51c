//! The addresses that one node announces, kept up to date one Service at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::base::{Name, Text};
use crate::election::announcers_of;
use crate::k8s::State;
use crate::liveness::{Notice, ResumedAddresses};

/// Each address, with whether to give way to another node that announces it.
pub type Addresses = BTreeMap<IpAddr, bool>;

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
}

impl Announced {
    /// Goes through all Services, and those of the saved state that may be gone.
    pub fn start(&mut self, node: &str, state: &State) {
        let saved: Vec<_> = self.held.keys().cloned().collect();
        self.update(node, state.pool_users().map(|(name, _)| name).chain(&saved), state);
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
            let version = match self.versions.get(&address) {
                _ if self.revision < revision => continue,
                Some(&version) if version <= revision => continue,
                Some(_) if self.successions[&address].first() == Some(node) => continue,
                Some(&version) => version,
                None => revision + 1,
            };
            self.notices.push(Notice { node: node.clone(), address, version });
        }
    }

    /// Says whether that may have changed [`Self::addresses`].
    pub fn update<'a>(
        &mut self,
        node: &str,
        services: impl Iterator<Item = &'a Name>,
        state: &State,
    ) -> bool {
        self.revision = state.services.revision();
        let mut dirty = BTreeSet::new();
        for name in services.filter(|name| !state.services.is_malformed(name)) {
            dirty.extend(self.held.remove(name).into_iter().flatten());
            if let Some(service) = state.services.get(name).filter(|it| it.is_assigned()) {
                dirty.extend(service.ingress_ips());
                self.held.insert(name.clone(), service.ingress_ips().collect());
            }
        }
        let mut has_changed = false;
        for address in dirty {
            let was_own = self.own.remove(&address);
            let Some((nodes, version)) = announcers_of(address, state) else {
                has_changed |= was_own;
                self.versions.remove(&address);
                continue;
            };
            self.versions.insert(address, version);
            let before = self.successions.insert(address, nodes.iter().map(Text::new).collect());
            let (before, is_own) = (before.unwrap_or_default(), nodes.contains(&node));
            has_changed |= was_own != is_own || (is_own && before != nodes);
            self.own.extend(is_own.then_some(address));
            for (at, former) in before.iter().enumerate().filter(|(_, it)| is_own && *it != node) {
                // It need not know while it still waits for all that are before it now.
                let waits_for = |other: &&str| before[..at].iter().any(|it| it == other);
                let place = nodes.iter().position(|it| it == former);
                if !place.is_some_and(|place| nodes[..place].iter().all(waits_for)) {
                    self.notices.push(Notice { node: former.clone(), address, version });
                }
            }
        }
        has_changed
    }

    /// A node gives way only where it cannot reach a standby, which may then have taken over.
    pub fn addresses(&self, node: &str, state: &State) -> Addresses {
        let liveness = &state.liveness;
        let announced = |&address: &IpAddr| {
            let nodes: Vec<_> = self.successions[&address].iter().map(Text::as_str).collect();
            let is_stale = liveness.superseded.get(&address) > Some(&self.revision);
            let mut standbys = nodes.iter().skip_while(|&&it| it != node);
            (!liveness.is_fenced && !is_stale && liveness.acting(&nodes) == Some(node))
                .then(|| (address, standbys.any(|&it| liveness.unreachable.contains(it))))
        };
        self.own.iter().filter_map(announced).collect()
    }
}
