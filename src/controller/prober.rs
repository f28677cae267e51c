//! Runs rounds of probes for as long as anything needs a node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::probe::{Ask, OVER_THE_NETWORK, Probing};
use crate::cluster::{Node, State};
use crate::failover::election::reachability::{Answer, Finding, Reachability};
use crate::util::Text;
use crate::util::net::Family;

/// The result of one round of probes.
struct Round {
    next_start: Instant,
    answers: Vec<(Text, Answer)>,
}

pub struct Prober {
    probing: Option<Probing>,
    pub reachability: Reachability,
    ask: Ask,
    round: Option<AbortOnDropHandle<Round>>,
    next_round: Instant,
    /// Whether no node served in the last round.
    is_blind: bool,
}

/// Where the leader reaches a node's agent.
pub fn probe_address(node: &Node) -> Option<IpAddr> {
    Family::BOTH.into_iter().find_map(|family| node.management_address(family))
}

impl Prober {
    pub fn new(probing: Option<Probing>) -> Self {
        let reachability =
            probing.map(|probing| Reachability::probed(probing.misses)).unwrap_or_default();
        Self {
            probing,
            reachability,
            ask: OVER_THE_NETWORK,
            round: None,
            next_round: Instant::now(),
            is_blind: false,
        }
    }

    /// Schedules a round unless one is under way. `hosts` is `None` while nothing needs a node, and then
    /// the findings are forgotten.
    pub fn schedule(&mut self, state: &State, hosts: Option<&BTreeSet<Text>>) {
        if self.round.is_some() {
            return;
        }
        let Some(probing) = self.probing else { return };
        let Some(hosts) = hosts else {
            self.reachability = Reachability::probed(probing.misses);
            return;
        };
        let ready = state.nodes.iter().filter(|(_, node)| node.ready);
        let nodes: BTreeMap<_, _> = ready
            .filter_map(|(name, node)| Some((name.name.as_str(), probe_address(node)?)))
            .collect();
        let hosts = hosts.iter().map(Text::as_str).collect();
        let due = self.reachability.due(&nodes.keys().copied().collect(), &hosts);
        let due = due.into_iter().map(|node| (node.into(), nodes[node])).collect();
        let start = self.next_round;
        let ask = self.ask;
        let round = tokio::spawn(async move {
            sleep_until(start).await;
            let next_start = Instant::now() + probing.interval;
            Round { next_start, answers: probing.round(ask, due).await }
        });
        self.round = Some(AbortOnDropHandle::new(round));
    }

    /// Waits for the end of a round, and says whether a finding changed. Safe to cancel.
    pub async fn wait(&mut self) -> bool {
        let Some(round) = &mut self.round else { return std::future::pending().await };
        let mut results = Vec::new();
        if let Ok(Round { next_start, answers }) = round.await {
            self.next_round = next_start;
            results = answers;
        }
        self.round = None;
        let was_blind = self.is_blind;
        self.is_blind = !results.is_empty()
            && results.iter().all(|(_, answer)| matches!(answer, Answer::Silent | Answer::Unready));
        if self.is_blind && !was_blind {
            warn!(
                "no node answers probes, so none is taken for dead; \
                 check the node agents, and the way to their management addresses"
            );
        }
        let was_warm = self.reachability.has_warmed_up();
        let changes = self.reachability.record(&results);
        for (node, finding) in &changes {
            match finding {
                Finding::Silent => warn!(%node, "node {node} does not answer probes"),
                Finding::LongUnready => {
                    warn!(%node, "the agent on node {node} is still not serving")
                }
                Finding::Unready | Finding::Unknown => {
                    info!(%node, "the agent on node {node} is not serving")
                }
                Finding::Alive => info!(%node, "node {node} answers probes"),
            }
        }
        !changes.is_empty() || was_warm != self.reachability.has_warmed_up()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;
    use crate::controller::probe::Method;
    use crate::testing::*;

    /// How long it takes, on default settings, until n1 counts as dead while it answers like this.
    async fn time_until_dead(ask: Ask) -> Option<Duration> {
        let [interval, timeout] = [200, 300].map(Duration::from_millis);
        let probing = Probing { method: Method::Grpc, port: None, interval, timeout, misses: 3 };
        let mut prober = Prober::new(Some(probing));
        let state = state(nodes(3));
        let start = Instant::now();
        prober.ask = ask;
        while !matches!(prober.reachability.finding("n1"), Finding::Silent | Finding::LongUnready) {
            prober.schedule(&state, Some(&["n1".into()].into()));
            prober.wait().await;
            if start.elapsed() > Duration::from_secs(60) {
                return None;
            }
        }
        Some(start.elapsed())
    }

    /// Node 1 gives this answer after this time, and the others are well.
    fn n1(
        address: IpAddr,
        milliseconds: u64,
        answer: Answer,
    ) -> futures::future::BoxFuture<'static, Answer> {
        if address != ip("10.244.1.2") {
            return async { Answer::Alive }.boxed();
        }
        tokio::time::sleep(Duration::from_millis(milliseconds)).map(move |()| answer).boxed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_node_is_dead_after_three_timeouts_and_a_restarting_agent_much_later() {
        let cases: [(_, Ask, _); 4] = [
            ("too slow", |_, at| n1(at, 301, Answer::Alive), Some(900)),
            ("just in time", |_, at| n1(at, 299, Answer::Alive), None),
            ("its agent refuses", |_, at| n1(at, 0, Answer::Unready), Some(14_800)),
            ("nobody answers", |_, _| std::future::pending().boxed(), None),
        ];
        for (case, ask, milliseconds) in cases {
            assert_eq!(
                time_until_dead(ask).await,
                milliseconds.map(Duration::from_millis),
                "{case}"
            );
        }
    }
}
