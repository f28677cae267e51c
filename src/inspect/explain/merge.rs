//! Joins the explanations that several agents give, each for the nodes of its own NB.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::answer::{AddressAnswer, EjectionAnswer, Explanation, ServiceAnswer};
use crate::inspect::style::MAX_NAMED_NODES;
use crate::util::Text;
use crate::util::text::some_of;

impl Explanation {
    /// Joins the agents' `parts`. The pools come from `of_cluster_role`, since only that role knows them.
    /// If `only` names a node, the clients on other nodes are left out.
    pub fn merge(
        parts: Vec<Self>,
        of_cluster_role: Option<Self>,
        only: Option<&str>,
        is_verbose: bool,
    ) -> Self {
        let mut ejected = BTreeMap::<Text, EjectionAnswer>::new();
        for (node, part) in parts.iter().flat_map(|part| &part.ejected) {
            let merged = ejected.entry(node.clone()).or_insert_with(|| part.clone());
            merged.by.extend(part.by.iter().cloned());
            merged.since = merged.since.min(part.since);
        }
        let mut services = Vec::<ServiceAnswer>::new();
        for part in parts.into_iter().flat_map(|part| part.services) {
            match services.iter_mut().find(|known| known.service == part.service) {
                Some(known) => known.merge(part),
                None => services.push(part),
            }
        }
        let mut with_pools = of_cluster_role.map(|answer| answer.services).unwrap_or_default();
        for service in &mut services {
            let with_pool = with_pools.iter_mut().find(|other| other.service == service.service);
            service.pool = with_pool.and_then(|other| other.pool.take());
            for address in &mut service.addresses {
                address.name_nodes(only);
            }
            if let Some(only) = only {
                service.on_demand.retain(|_, nodes| {
                    nodes.retain(|node| node == only);
                    !nodes.is_empty()
                });
            }
        }
        Self { services, ejected, unanswered: Default::default(), is_verbose }
    }

    pub fn with_unanswered(self, nodes: Vec<(Text, String)>) -> Self {
        Self { unanswered: nodes.into_iter().collect(), ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.services.is_empty()
    }
}

impl ServiceAnswer {
    fn merge(&mut self, other: Self) {
        self.notes = self.notes.drain(..).chain(other.notes).unique().collect();
        for (warmth, mut nodes) in other.on_demand {
            self.on_demand.entry(warmth).or_default().append(&mut nodes);
        }
        if let (Some(own), Some(other)) = (&mut self.egress, other.egress) {
            own.nb_agrees = own.nb_agrees.zip(other.nb_agrees).map(|(own, other)| own && other);
        }
        for (index, address) in other.addresses.into_iter().enumerate() {
            // The agents list frontends in the same order unless their flags differ, so the same index is tried first.
            let is_same = |own: &AddressAnswer| own.address == address.address;
            let place = if self.addresses.get(index).is_some_and(is_same) {
                Some(index)
            } else {
                self.addresses.iter().position(is_same)
            };
            match place {
                Some(place) => self.addresses[place].merge(address),
                None => self.addresses.push(address),
            }
        }
    }
}

impl AddressAnswer {
    fn merge(&mut self, other: Self) {
        for mut group in other.groups {
            let outcome = (group.clients, group.rule, &group.backends, &group.shares);
            let same = self
                .groups
                .iter_mut()
                .find(|own| (own.clients, own.rule, &own.backends, &own.shares) == outcome);
            match same {
                Some(own) => {
                    own.nodes.append(&mut group.nodes);
                    own.differences.append(&mut group.differences);
                }
                None => self.groups.push(group),
            }
        }
    }

    fn name_nodes(&mut self, only: Option<&str>) {
        self.groups.retain_mut(|group| {
            group.nodes.retain(|node| only.is_none_or(|only| node == only));
            group.nodes.sort();
            group.node_list = some_of(&group.nodes, MAX_NAMED_NODES);
            !group.nodes.is_empty()
        });
    }
}
