//! Tells a node that has lost the API server which of its addresses have moved.

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;

use super::members::Id;
use super::message::MAX_ENTRIES;
use crate::util::Text;

/// The most messages that one node is sent at a time.
const MAX_MESSAGES: usize = 16;

/// A node must not announce an address until it has seen this `resourceVersion` of the Services.
#[derive(Debug, PartialEq)]
pub struct Notice {
    pub node: Text,
    pub address: IpAddr,
    pub version: u64,
}

/// The addresses that a node holds by its saved state, each with the `resourceVersion` of that.
#[derive(Debug, PartialEq)]
pub struct ResumedAddresses {
    pub node: Text,
    pub addresses: Vec<(IpAddr, u64)>,
}

#[derive(Default)]
pub struct Notices {
    pub received: BTreeMap<IpAddr, u64>,
    sent: BTreeMap<Id, BTreeMap<IpAddr, u64>>,
}

impl Notices {
    pub fn add(&mut self, Notice { node, address, version }: Notice) {
        self.sent.entry(Id::from_name(&node)).or_default().insert(address, version);
    }

    pub fn receive(&mut self, addresses: &[(IpAddr, u64)]) {
        for &(address, version) in addresses {
            let known = self.received.entry(address).or_default();
            *known = version.max(*known);
        }
    }

    pub fn acknowledge(&mut self, node: Id, addresses: &[(IpAddr, u64)]) {
        let Some(sent) = self.sent.get_mut(&node) else { return };
        for (address, version) in addresses {
            if sent.get(address) == Some(version) {
                sent.remove(address);
            }
        }
        if sent.is_empty() {
            self.sent.remove(&node);
        }
    }

    pub fn retain_nodes(&mut self, exists: impl Fn(&Id) -> bool) {
        self.sent.retain(|node, _| exists(node));
    }

    /// The notices that a node has yet to acknowledge, in pieces that each fit a message.
    pub fn unacknowledged(&self, node: Id) -> Vec<Vec<(IpAddr, u64)>> {
        let Some(sent) = self.sent.get(&node) else { return Vec::new() };
        let pieces = sent.iter().map(|(&address, &version)| (address, version)).chunks(MAX_ENTRIES);
        pieces.into_iter().take(MAX_MESSAGES).map(Iterator::collect).collect()
    }
}
