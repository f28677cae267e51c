//! Gathers what the checks look at.

use itertools::Itertools;

use super::metallb::MigrationFacts;
use crate::cluster::State;
use crate::handover::gate::{Gate, OvnkubeFeatures};
use crate::inspect::installed;
use crate::kube::{Client, RequestError, Right};
use crate::offline::once::{self, Pools};
use crate::ovnkube::platform::is_openshift;
use crate::rpc::{Agents, Answers, Installation, Part, Status};
use crate::settings::{Served, Settings};
use crate::util::Name;

/// Every part needs these rights to read the cluster.
const READ: [Right; 6] = [
    ("list", "services"),
    ("watch", "services"),
    ("list", "endpointslices.discovery.k8s.io"),
    ("watch", "endpointslices.discovery.k8s.io"),
    ("list", "nodes"),
    ("watch", "nodes"),
];
/// Every part needs these rights to check who asks it a question.
const ANSWER: [Right; 2] = [
    ("create", "tokenreviews.authentication.k8s.io"),
    ("create", "subjectaccessreviews.authorization.k8s.io"),
];
/// Only the `cluster` role needs these rights.
const LEAD: [Right; 3] =
    [("patch", "services"), ("patch", "services/status"), ("create", "events")];
/// A node agent needs these rights to wake an idled Service.
const WAKE: [Right; 2] = [("create", "events"), ("patch", "events")];
/// Every part needs these rights with `--egress`.
const READ_EGRESS: [Right; 2] = [("watch", "pods"), ("watch", "egressservices.k8s.ovn.org")];

pub struct Facts {
    pub state: State,
    pub settings: Settings,
    pub features: OvnkubeFeatures,
    pub kubernetes_minor: Option<u32>,
    pub is_openshift: bool,
    /// The namespace in which the agent runs, or would be looked for.
    pub namespace: String,
    pub installation: Installation,
    pub statuses: Answers<Status>,
    /// The rights that the agent's accounts lack.
    pub missing_rights: Vec<(Name, Right)>,
    pub migration: MigrationFacts,
}

impl Facts {
    pub async fn gather(agents: Agents, settings: Settings) -> anyhow::Result<Self> {
        let kubernetes_minor = agents.client.minor_version().await?;
        let statuses = ask_for_statuses(&agents).await;
        let settings =
            Settings { services: Served::Labelled, ..installed::settings(settings, &statuses) };
        // Pools and egress services' Pods matter only to a running agent.
        let is_installed = !agents.installation.pods.is_empty();
        let pools =
            if is_installed || settings.metallb.is_some() { Pools::List } else { Pools::Skip };
        let mut listed = settings.clone();
        if !is_installed {
            listed.egress = None;
        }
        let (state, _problems) = once::list(agents.client.clone(), &listed, pools).await?;
        let mut facts = Self {
            state,
            kubernetes_minor,
            features: OvnkubeFeatures::read(&agents).await?,
            is_openshift: is_openshift(&agents.client).await?,
            namespace: agents.namespace,
            installation: agents.installation,
            statuses,
            missing_rights: Vec::new(),
            migration: MigrationFacts::gather(&agents.client, settings.metallb.clone()).await?,
            settings,
        };
        facts.missing_rights = facts.find_missing_rights(&agents.client).await?;
        Ok(facts)
    }

    async fn find_missing_rights(
        &self,
        client: &Client,
    ) -> Result<Vec<(Name, Right)>, RequestError> {
        let mut missing = Vec::new();
        let accounts = self.installation.pods.iter().map(|pod| (&pod.account, pod.part));
        for (account, part) in accounts.sorted().dedup() {
            let mut needed = READ.to_vec();
            needed.extend(ANSWER);
            if part == Part::Cluster {
                needed.extend(LEAD);
            }
            if part == Part::Node {
                needed.extend(WAKE);
            }
            if self.has_egress() {
                needed.extend(READ_EGRESS);
            }
            for right in needed {
                if !client.may_account(account, right).await? {
                    missing.push((account.clone(), right));
                }
            }
        }
        Ok(missing)
    }

    pub fn gate(&self) -> Gate<'_> {
        Gate { state: &self.state, settings: &self.settings, features: &self.features }
    }

    /// The name and the status of each pod that answered.
    pub fn answered(&self) -> impl Iterator<Item = (&Name, &Status)> {
        self.statuses
            .by_pod()
            .iter()
            .filter_map(|(pod, answer)| Some((&pod.name, &answer.as_ref().ok()?.body)))
    }

    pub fn has_egress(&self) -> bool {
        self.has_switch("--egress")
    }

    /// Whether some agent runs with this flag on.
    pub fn has_switch(&self, flag: &str) -> bool {
        self.answered().any(|(_, status)| status.flags.get(flag).is_some_and(|on| on == "true"))
    }
}

/// Asks every pod for its status. If none can be asked, the cause stands for each pod's answer.
async fn ask_for_statuses(agents: &Agents) -> Answers<Status> {
    match agents.ask_briefly("status").await {
        Ok(statuses) => statuses,
        Err(error) => {
            let pods = agents.installation.pods.iter();
            Answers(pods.map(|pod| (pod.clone(), Err(format!("{error:#}")))).collect())
        }
    }
}
