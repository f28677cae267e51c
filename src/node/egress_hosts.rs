//! Tells peers that an egress service's host has changed, where no announcer changes with it.
//!
//! The leader can elect a node that has lost only the API server. That node has no rules for the pods, and
//! must know that it is behind, so that the role moves on. [`crate::pools::l2::Announced`] does the same for
//! the Services that have an announcer.

use std::collections::HashMap;

use itertools::Itertools;

use crate::cluster::State;
use crate::failover::liveness::{Notice, OrderChange};
use crate::util::{Name, Text};

#[derive(Default)]
pub struct EgressHosts {
    /// Each Service's host and then its standbys. A host with no standby has no order, and nowhere to move to.
    orders: HashMap<Name, Box<[Text]>>,
}

impl EgressHosts {
    /// Takes in the changes of these Services, and returns what `node` must tell other nodes.
    pub fn update<'a>(
        &mut self,
        node: &str,
        services: impl Iterator<Item = &'a Name>,
        state: &State,
    ) -> Vec<Notice> {
        let mut notices = Vec::new();
        for name in services {
            let before = self.orders.remove(name).unwrap_or_default();
            let Some(object) = state.services.object(name) else { continue };
            let Some(service) = state.services.get(name) else { continue };
            if service.announcer().is_some() || service.failover_order.is_empty() {
                continue;
            }
            // A notice names an address. No node announces a cluster IP, so this one silences nothing.
            let Some(&address) = service.cluster_ips.first() else { continue };
            let now = service.failover_order.iter().map(Text::as_str).collect_vec();
            let change = OrderChange { before: &before, now: &now, was_vacant: false };
            for other in change.nodes_to_tell(node, &state.liveness.watched) {
                notices.push(Notice { node: other.into(), address, version: object.revision() });
            }
            self.orders.insert(name.clone(), service.failover_order.clone());
        }
        notices
    }
}
