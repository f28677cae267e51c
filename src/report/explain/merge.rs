//! Joins the explanations that several agents give, each for the nodes of its own NB.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::answer::{AddressAnswer, EjectionAnswer, Explanation, ServiceAnswer};
use crate::base::Text;
use crate::base::text::some_of;

impl Explanation {
    /// `of_cluster_role` knows the pools. With `only`, just that node's clients are kept.
    pub fn merge(
        parts: Vec<Self>,
        of_cluster_role: Option<Self>,
        only: Option<&str>,
        is_verbose: bool,
    ) -> Self {
        let mut ejected = BTreeMap::<Text, EjectionAnswer>::new();
        for (node, part) in parts.iter().flat_map(|part| &part.ejected) {
            let all = ejected.entry(node.clone()).or_insert_with(|| part.clone());
            all.by.extend(part.by.iter().cloned());
            all.since = all.since.min(part.since);
        }
        let mut services = Vec::<ServiceAnswer>::new();
        for part in parts.into_iter().flat_map(|part| part.services) {
            match services.iter_mut().find(|known| known.service == part.service) {
                Some(known) => known.merge(part),
                None => services.push(part),
            }
        }
        let mut pools = of_cluster_role.map(|it| it.services).unwrap_or_default();
        for service in &mut services {
            service.pool = pools
                .iter_mut()
                .find(|it| it.service == service.service)
                .and_then(|it| it.pool.take());
            service.addresses.iter_mut().for_each(|address| address.name_nodes(only));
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
        if let (Some(own), Some(other)) = (&mut self.egress, other.egress) {
            own.nb_agrees = own.nb_agrees.zip(other.nb_agrees).map(|(own, other)| own && other);
        }
        for (at, address) in other.addresses.into_iter().enumerate() {
            // The agents list frontends in the same order, unless their flags differ.
            let mut places = std::iter::once(at).chain(0..self.addresses.len());
            match places.find(|&it| {
                self.addresses.get(it).is_some_and(|own| own.address == address.address)
            }) {
                Some(place) => self.addresses[place].merge(address),
                None => self.addresses.push(address),
            }
        }
    }
}

impl AddressAnswer {
    fn merge(&mut self, other: Self) {
        for mut group in other.groups {
            let outcome = (group.clients, group.rule, &group.backends);
            match self
                .groups
                .iter_mut()
                .find(|own| (own.clients, own.rule, &own.backends) == outcome)
            {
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
            group.node_list = some_of(&group.nodes, 4);
            !group.nodes.is_empty()
        });
    }
}
