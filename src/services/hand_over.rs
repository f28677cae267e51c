//! What every part must know of a hand-over: whose a Service is, and what a node is asked to confirm.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::cluster::{Proxy, Service, State};
use crate::handover::api::Phase;
use crate::settings::Settings;
use crate::util::{Name, Text};

/// The most Services in one question, and in one answer.
pub const MAX_SERVICES_ASKED: usize = 100;

/// How far a Service has come between the proxies. `handover::machine` has the transitions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Ovnkube,
    /// No node has rows for the Service yet, since one that cannot keep them current would do harm.
    Requested,
    /// Both proxies serve the Service.
    Preparing,
    Agent,
    /// The agent serves the Service, while an ovnkube that is behind catches up with the hand-over.
    /// Otherwise ovnkube's old rows would pass for new ones, and then vanish.
    Leaving,
    /// The agent serves the Service on each node until ovnkube does there.
    Returning,
    /// Someone has set the proxy label during a hand-over, and the phase label is left over.
    Overtaken(Proxy),
    OtherProxy,
}

impl Stage {
    pub fn from_service(service: &Service) -> Self {
        match (service.proxy, service.hand_over.phase) {
            (Proxy::Default, None) => Self::Ovnkube,
            (Proxy::Default, Some(Phase::Requested)) => Self::Requested,
            (Proxy::Default, Some(Phase::Preparing)) => Self::Preparing,
            (Proxy::Default, Some(Phase::Leaving | Phase::Returning)) => Self::Returning,
            (Proxy::Ours, None) => Self::Agent,
            (Proxy::Ours, Some(Phase::Leaving)) => Self::Leaving,
            (Proxy::Other, None) => Self::OtherProxy,
            (proxy @ (Proxy::Ours | Proxy::Other), Some(_)) => Self::Overtaken(proxy),
        }
    }
}

/// Whether a Service is ovnkube's to serve. Where the agent still has rows or rules for it, those
/// go on following its endpoints until ovnkube has its own.
pub fn is_ovnkubes(name: &Name, state: &State, settings: &Settings) -> bool {
    state.services.get(name).is_some_and(|service| {
        service.proxy == Proxy::Default
            && !service.is_served_by_agent(settings.services)
            && !service.cluster_ips.is_empty()
    })
}

/// Why one of the cluster's own Services must stay with ovnkube.
pub fn hazard(name: &Name) -> Option<&'static str> {
    match (name.namespace.as_str(), name.name.as_str()) {
        ("default", "kubernetes") => Some("the agent can lock itself out of the API server"),
        ("kube-system", "kube-dns") | ("openshift-dns", "dns-default") => {
            Some("KubeVirt and user-defined networks need ovnkube's rows for it")
        }
        _ => None,
    }
}

/// What a node is asked to confirm.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Awaited {
    /// The node is able to program rows and rules.
    Ready,
    /// The node has the Service's rows and rules.
    Programmed,
    /// The node has the ACLs and rules that enforce the source ranges of another proxy's Service.
    Filtered,
    /// ovnkube has removed what it had for the Service, so that whatever it has later is new.
    OvnkubeGone,
    /// ovnkube serves the Service there, and the agent has removed its own rows and rules.
    Released,
    /// No Service at all has rows or rules there.
    AllReleased,
}

#[derive(Debug, Clone)]
pub struct Question {
    pub awaited: Awaited,
    pub services: Vec<Name>,
    /// The `resourceVersion` of the Services that the node must have seen before it answers.
    pub revision: u64,
}

/// The Services that a node cannot confirm yet, each with the cause.
pub type Unconfirmed = BTreeMap<Name, String>;

/// The answer of the loop that writes NB, or of the one that writes the host's rules.
#[derive(Debug, Default)]
pub struct Confirmation {
    /// The nodes whose rows the answer covers.
    pub nodes: Vec<Text>,
    pub unconfirmed: Unconfirmed,
}

/// A question on its way to such a loop, which replies with the cause if it can confirm nothing.
pub struct Inquiry {
    pub question: Question,
    pub reply: oneshot::Sender<Result<Confirmation, String>>,
}

impl Question {
    /// Fails unless what was decided at `revision` of the Services is new enough for an answer.
    pub fn require_revision(&self, revision: u64) -> Result<(), String> {
        if revision < self.revision {
            return Err("it has not seen the latest change to the Services".into());
        }
        Ok(())
    }

    /// The Services for which `obstacle` gives a cause.
    pub fn unconfirmed(&self, mut obstacle: impl FnMut(&Name) -> Option<String>) -> Unconfirmed {
        let mut unconfirmed = Unconfirmed::new();
        for name in &self.services {
            if let Some(cause) = obstacle(name) {
                unconfirmed.insert(name.clone(), cause);
            }
        }
        unconfirmed
    }
}
