//! Who was elected, and why not someone else.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;

use super::eligibility::Rejection;
use super::reachability::Reachability;
use super::request::Request;
use super::verdict::Verdict;
use crate::base::Name;
use crate::base::text::some_of;
use crate::k8s::State;

pub struct Outcome<'a> {
    pub request: Request<'a>,
    pub host: Option<&'a str>,
    /// The host and then its standbys, or nothing if it has none.
    pub failover_order: Vec<&'a str>,
}

/// The nodes that could not take a role, by the reason.
#[derive(Debug, Default)]
pub struct Rejected<'a>(pub BTreeMap<Rejection, Vec<&'a str>>);

impl<'a> Outcome<'a> {
    pub fn rejected(&self, state: &'a State, reachability: &Reachability) -> Rejected<'a> {
        let mut rejected = Rejected::default();
        for (Name { name, .. }, node) in state.nodes.iter() {
            let verdict = Verdict::of(name, &state.liveness, reachability);
            let otherwise = match verdict {
                Verdict::Unprobed => Rejection::Unprobed,
                Verdict::Faltering | Verdict::OutOfService => Rejection::NotServing,
                Verdict::Serving | Verdict::Ejected | Verdict::Dead => Rejection::Sharing,
            };
            let own = self.request.rejection(name, node, verdict);
            if let Some(why) = own.or(self.host.is_none().then_some(otherwise)) {
                rejected.0.entry(why).or_default().push(name);
            }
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
        let why = state.node(former).map_or(Rejection::Gone, |node| {
            let verdict = Verdict::of(former, &state.liveness, reachability);
            let otherwise = match verdict {
                Verdict::Ejected => Rejection::Ejected,
                Verdict::OutOfService => Rejection::NotServing,
                _ if node.cordoned => Rejection::Cordoned,
                _ => Rejection::Sharing,
            };
            self.request.rejection(former, node, verdict).unwrap_or(otherwise)
        });
        Some((former, why))
    }
}

impl Rejected<'_> {
    pub fn by_reason(&self) -> BTreeMap<String, Vec<String>> {
        let names = |nodes: &[&str]| nodes.iter().map(|&node| node.into()).collect();
        self.0.iter().map(|(why, nodes)| (why.to_string(), names(nodes))).collect()
    }
}

impl fmt::Display for Rejected<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let reasons = self.0.iter().map(|(why, nodes)| format!("{}: {why}", some_of(nodes, 8)));
        reasons.pad_using(1, |_| "there are no nodes".into()).format("; ").fmt(f)
    }
}
