//! Runs rounds of probes for as long as anything needs a node.

use std::collections::BTreeMap;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::hosts::Hosts;
use super::probe::Probing;
use crate::cluster::State;
use crate::egress::reachability::{Answer, Reachability, Verdict};
use crate::nbdb::Text;
use crate::net::Family;

/// When the next round is due, and who answered in this one.
type Round = (Instant, Vec<(Text, Answer)>);

pub struct Prober {
    probing: Option<Probing>,
    pub reachability: Reachability,
    round: Option<LocalBoxFuture<'static, Round>>,
    next_round: Instant,
    is_blind: bool,
}

impl Prober {
    pub fn new(probing: Option<Probing>) -> Self {
        let reachability =
            probing.map(|probing| Reachability::probed(probing.misses)).unwrap_or_default();
        Self { probing, reachability, round: None, next_round: Instant::now(), is_blind: false }
    }

    /// Schedules a round unless one is under way.
    pub fn keep_going(&mut self, state: &State, hosts: &Hosts) {
        let Some(probing) = self.probing.filter(|_| self.round.is_none()) else { return };
        if !hosts.are_needed() {
            self.reachability = Reachability::probed(probing.misses);
            return;
        }
        let address = |node: &crate::cluster::Node| {
            Family::BOTH.into_iter().find_map(|family| node.management_address(family))
        };
        let ready = state.nodes.iter().filter(|(_, node)| node.ready);
        let nodes: BTreeMap<_, _> =
            ready.filter_map(|(name, node)| Some((name.name.as_str(), address(node)?))).collect();
        let due =
            self.reachability.due(&nodes.keys().copied().collect(), &hosts.elected().collect());
        let (due, start) =
            (due.into_iter().map(|node| (node.into(), nodes[node])).collect(), self.next_round);
        // A task of its own, so that a slow commit on the main one cannot pass for a silent node.
        let task = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
            sleep_until(start).await;
            (Instant::now() + probing.interval, probing.round(due).await)
        }));
        self.round =
            Some(task.map(move |ended| ended.unwrap_or((start, Vec::new()))).boxed_local());
    }

    /// Waits for the end of a round, and says whether a verdict changed. Safe to cancel.
    pub async fn wake(&mut self) -> bool {
        let Some(round) = &mut self.round else { return std::future::pending().await };
        let (next_round, results) = round.await;
        (self.round, self.next_round) = (None, next_round);
        let is_blind = !results.is_empty()
            && results.iter().all(|(_, answer)| matches!(answer, Answer::Silent | Answer::Unready));
        if !std::mem::replace(&mut self.is_blind, is_blind) && is_blind {
            warn!(
                "no node answers probes, so none is taken for dead; \
                 check the node helpers, and the way to their management addresses"
            );
        }
        let had_settled = self.reachability.has_settled();
        let changes = self.reachability.record(&results);
        for (node, verdict) in &changes {
            match verdict {
                Verdict::Dead => warn!("node {node} does not answer probes"),
                Verdict::Unknown => info!("the helper on node {node} is not serving"),
                Verdict::Alive => info!("node {node} answers probes"),
            }
        }
        !changes.is_empty() || had_settled != self.reachability.has_settled()
    }
}
