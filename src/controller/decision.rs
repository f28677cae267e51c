//! What goes into one of the leader's decisions, and what comes out.

use k8s_openapi::jiff::Timestamp;

use super::patcher::{Patch, PendingPatches};
use crate::cluster::State;
use crate::failover::election::Verdict;
use crate::failover::election::reachability::Reachability;
use crate::kube::ObjectEvent;
use crate::settings::Settings;
use crate::util::metrics::Metrics;

#[derive(Clone, Copy)]
pub struct DecisionInputs<'a> {
    pub state: &'a State,
    pub settings: &'a Settings,
    pub metrics: &'a Metrics,
    pub reachability: &'a Reachability,
    pub pending: &'a PendingPatches,
    pub now: Timestamp,
    /// Whether the latest list of the Services has arrived.
    pub has_listed_services: bool,
    /// Whether all that the nodes' BGP configurations depend on has been listed.
    pub has_listed_bgp: bool,
}

impl DecisionInputs<'_> {
    pub fn verdict(&self, node: &str) -> Verdict {
        Verdict::for_node(node, &self.state.liveness, self.reachability)
    }
}

/// What the leader has to do and to report.
#[derive(Default)]
pub struct Decision {
    pub patches: Vec<Patch>,
    pub warnings: Vec<ObjectEvent>,
    /// Whether the Services must be listed again before the next decision.
    pub needs_fresh_services: bool,
}
