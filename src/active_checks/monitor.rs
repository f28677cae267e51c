//! Keeps a task for each endpoint that is checked, and collects their verdicts.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;
use tracing::warn;

use super::{probe, relay};
use crate::services::health::Target;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Passing,
    Failing,
    /// The node agent that should probe does not say.
    Unheard,
}

/// Who sees an endpoint's health.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Observer {
    ThisProcess,
    /// The node agent that has this probe port.
    NodeAgent(SocketAddr),
}

pub struct Monitor {
    tasks: BTreeMap<Target, (Observer, AbortOnDropHandle<()>)>,
    /// All endpoints of one node share a connection to its agent.
    channels: HashMap<SocketAddr, Channel>,
    sender: UnboundedSender<(Target, Verdict)>,
    verdicts: UnboundedReceiver<(Target, Verdict)>,
}

impl Default for Monitor {
    fn default() -> Self {
        let (sender, verdicts) = unbounded_channel();
        Self { tasks: BTreeMap::new(), channels: HashMap::new(), sender, verdicts }
    }
}

impl Monitor {
    /// Follows exactly these targets from now on. Returns those that it no longer follows.
    pub fn follow(&mut self, desired: BTreeMap<Target, Observer>) -> Vec<Target> {
        let ended = self
            .tasks
            .extract_if(.., |target, (observer, _)| desired.get(target) != Some(observer));
        let ended = ended.map(|(target, _)| target).collect();
        let mut former_channels = std::mem::take(&mut self.channels);
        for (target, observer) in desired {
            let mut channel = None;
            if let Observer::NodeAgent(address) = observer {
                let known = self
                    .channels
                    .get(&address)
                    .cloned()
                    .or_else(|| former_channels.remove(&address));
                let Some(connected) = known.or_else(|| relay::connect(address)) else { continue };
                self.channels.insert(address, connected.clone());
                channel = Some(connected);
            }
            if !self.tasks.contains_key(&target) {
                let task = tokio::spawn(observe(target.clone(), channel, self.sender.clone()));
                self.tasks.insert(target, (observer, AbortOnDropHandle::new(task)));
            }
        }
        ended
    }

    /// Waits for a verdict on a target that is followed. Safe to cancel.
    pub async fn next(&mut self) -> (Target, Verdict) {
        loop {
            if let Some((target, verdict)) = self.verdicts.recv().await
                && self.tasks.contains_key(&target)
            {
                return (target, verdict);
            }
        }
    }
}

/// Probes a target or, given a `channel`, follows the node agent that does.
async fn observe(
    target: Target,
    channel: Option<Channel>,
    verdicts: UnboundedSender<(Target, Verdict)>,
) {
    let report = |verdict| {
        verdicts.send((target.clone(), verdict)).ok();
    };
    let Some(channel) = channel else {
        let on_change = |health| match health {
            Ok(()) => report(Verdict::Passing),
            Err(cause) => {
                warn!("endpoint {} fails its check {}: {cause}", target.socket, target.check);
                report(Verdict::Failing);
            }
        };
        return probe::run(&target, on_change).await;
    };
    let on_update = |passes| match passes {
        Some(true) => report(Verdict::Passing),
        Some(false) => report(Verdict::Failing),
        None => report(Verdict::Unheard),
    };
    relay::run(channel, &target, on_update).await;
}
