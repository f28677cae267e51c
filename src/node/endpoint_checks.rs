//! Probes this node's own endpoints, and publishes the verdicts on the probe port for the leader.

use std::collections::BTreeMap;
use std::convert::Infallible;

use super::status::NodeAgent;
use crate::active_checks::{Monitor, Observer, Verdict};
use crate::services::health::{Target, all_targets};

pub async fn run(agent: &NodeAgent<'_>) -> Infallible {
    let informer = agent.informer;
    let subscription = informer.subscribe();
    informer.until(|_| true).await;
    let mut monitor = Monitor::default();
    let mut is_outdated = true;
    loop {
        if is_outdated {
            for ended in monitor.follow(own_targets(agent)) {
                agent.probe.forget_endpoint(&ended).await;
            }
        }
        tokio::select! {
            () = subscription.wait() => {}
            (target, verdict) = monitor.next() => {
                agent.probe.report_endpoint(&target, verdict == Verdict::Passing).await;
            }
        }
        let changed = subscription.take();
        is_outdated = changed.nodes || changed.controls;
    }
}

fn own_targets(agent: &NodeAgent) -> BTreeMap<Target, Observer> {
    let state = agent.informer.state();
    let targets = all_targets(&state, agent.settings)
        .into_iter()
        .filter_map(|(_, targets)| targets.ok())
        .flatten();
    let own = targets.filter(|target| target.node.as_deref() == Some(agent.node));
    own.map(|target| (target, Observer::ThisProcess)).collect()
}
