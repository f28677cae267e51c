//! Who was elected, and why not someone else.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;

use super::drawback::{Drawback, drawback};
use super::eligibility::Rejection;
use super::reachability::Reachability;
use super::request::Request;
use super::verdict::Verdict;
use crate::cluster::State;
use crate::util::Name;
use crate::util::text::some_of;

/// How many nodes a message names for each reason.
const MAX_NODES_NAMED: usize = 8;

pub struct Outcome<'a> {
    pub request: Request<'a>,
    pub host: Option<&'a str>,
    /// The host and then its standbys, or an empty list if the host has no standby.
    pub failover_order: Vec<&'a str>,
}

/// The nodes that could not take a role, by the reason.
#[derive(Debug, Default)]
pub struct Rejected<'a> {
    pub nodes: BTreeMap<Rejection, Vec<&'a str>>,
}

impl<'a> Outcome<'a> {
    /// The nodes that cannot take the role, and those that give way to the host because they are worse off.
    pub fn rejected(&self, state: &'a State, reachability: &Reachability) -> Rejected<'a> {
        let mut hosts_drawback = Drawback::None;
        if let Some(host) = self.host
            && let Some(node) = state.node(host)
        {
            hosts_drawback = drawback(node, Verdict::for_node(host, &state.liveness, reachability));
        }
        let mut rejected = Rejected::default();
        for (Name { name, .. }, node) in state.nodes.iter() {
            let verdict = Verdict::for_node(name, &state.liveness, reachability);
            let otherwise = match verdict {
                Verdict::Unprobed => Rejection::Unprobed,
                Verdict::Faltering | Verdict::OutOfService => Rejection::NotServing,
                Verdict::Serving | Verdict::Ejected | Verdict::Dead => Rejection::Sharing,
            };
            let own = self.request.rejection(name, node, verdict);
            let why = match own {
                Some(why) => why,
                None if self.host.is_none() => otherwise,
                None if self.host != Some(name) && self.is_split_off(name, state) => {
                    Rejection::SplitOff
                }
                None if self.prefers_host_to(name, state) => Rejection::LessPreferred,
                None if drawback(node, verdict) <= hosts_drawback => continue,
                None if verdict == Verdict::Ejected => Rejection::Ejected,
                None if verdict == Verdict::OutOfService => Rejection::NotServing,
                None if node.is_drained() => Rejection::Drained,
                None => Rejection::Cordoned,
            };
            rejected.nodes.entry(why).or_default().push(name);
        }
        rejected
    }

    /// The node that has lost the role, and why.
    pub fn replaced(
        &self,
        state: &State,
        reachability: &Reachability,
    ) -> Option<(&'a str, Rejection)> {
        let former = self.request.current.filter(|&former| self.host != Some(former))?;
        let Some(node) = state.node(former) else { return Some((former, Rejection::Gone)) };
        let verdict = Verdict::for_node(former, &state.liveness, reachability);
        let otherwise = match verdict {
            Verdict::Ejected => Rejection::Ejected,
            Verdict::OutOfService => Rejection::NotServing,
            _ if self.is_split_off(former, state) => Rejection::SplitOff,
            _ if node.is_drained() => Rejection::Drained,
            _ if node.cordoned => Rejection::Cordoned,
            _ if node.is_spreading() => Rejection::Spreading,
            _ if self.prefers_host_to(former, state) => Rejection::LessPreferred,
            _ => Rejection::Sharing,
        };
        let why = self.request.rejection(former, node, verdict).unwrap_or(otherwise);
        Some((former, why))
    }

    fn prefers_host_to(&self, other: &str, state: &State) -> bool {
        let weight = |name| Some(self.request.preference.weight(name, state.node(name)?));
        self.host.and_then(weight) > weight(other)
    }

    fn is_split_off(&self, node: &str, state: &State) -> bool {
        state.is_split_from_endpoints(node, [self.request.name])
    }
}

impl Rejected<'_> {
    pub fn by_reason(&self) -> BTreeMap<String, Vec<String>> {
        let names = |nodes: &[&str]| nodes.iter().map(|&node| node.into()).collect();
        self.nodes.iter().map(|(why, nodes)| (why.to_string(), names(nodes))).collect()
    }
}

impl fmt::Display for Rejected<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let reasons = self
            .nodes
            .iter()
            .map(|(why, nodes)| format!("{}: {why}", some_of(nodes, MAX_NODES_NAMED)));
        reasons.pad_using(1, |_| "there are no nodes".into()).format("; ").fmt(f)
    }
}
