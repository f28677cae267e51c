//! Gathers what the checks look at.

use itertools::Itertools;

use super::metallb::MigrationFacts;
use crate::agent::once::{self, Pools};
use crate::base::Name;
use crate::base::settings::{MetalLbSettings, Served, Settings};
use crate::handover::gate::{Gate, OvnkubeFeatures};
use crate::k8s::{Installation, Part, Right, State};
use crate::rpc::{Agents, Answers, Status};

const READ: [Right; 6] = [
    ("list", "services"),
    ("watch", "services"),
    ("list", "endpointslices.discovery.k8s.io"),
    ("watch", "endpointslices.discovery.k8s.io"),
    ("list", "nodes"),
    ("watch", "nodes"),
];
const ANSWER: [Right; 2] = [
    ("create", "tokenreviews.authentication.k8s.io"),
    ("create", "subjectaccessreviews.authorization.k8s.io"),
];
const LEAD: [Right; 3] =
    [("patch", "services"), ("patch", "services/status"), ("create", "events")];
const READ_EGRESS: [Right; 2] = [("watch", "pods"), ("watch", "egressservices.k8s.ovn.org")];

pub struct Facts {
    pub state: State,
    pub settings: Settings,
    pub features: OvnkubeFeatures,
    /// The minor version of Kubernetes.
    pub kubernetes: Option<u32>,
    pub installation: Installation,
    pub statuses: Answers<Status>,
    /// The rights that the agent's accounts lack.
    pub missing_rights: Vec<(Name, Right)>,
    pub migration: MigrationFacts,
}

impl Facts {
    /// If `settings` lack MetalLB, the agents' own flags say whether they serve its resources.
    pub async fn gather(agents: Agents, settings: Settings) -> anyhow::Result<Self> {
        let version = agents.client.get("/version").await?.unwrap_or_default();
        let kubernetes =
            version["minor"].as_str().and_then(|minor| minor.trim_end_matches('+').parse().ok());
        let unasked = |why: anyhow::Error| {
            Answers(
                agents
                    .installation
                    .pods
                    .iter()
                    .map(|pod| (pod.clone(), Err(format!("{why:#}"))))
                    .collect(),
            )
        };
        let statuses: Answers<Status> = agents.ask("status").await.unwrap_or_else(unasked);
        let metallb = settings.metallb.clone().or_else(|| {
            let mut answers = statuses.0.iter().flat_map(|(_, answer)| answer);
            let namespace =
                answers.find_map(|it| it.body.flags.get("--metallb-namespace"))?.clone();
            Some(MetalLbSettings { namespace, ..MetalLbSettings::default() })
        });
        let pools = if metallb.is_some() { Pools::List } else { Pools::Skip };
        let settings = Settings { services: Served::Labelled, metallb, ..settings };
        let (state, _) = once::list(
            agents.client.clone(),
            &Settings { egress: None, ..settings.clone() },
            pools,
        )
        .await?;
        let mut facts = Self {
            state,
            kubernetes,
            features: OvnkubeFeatures::read(&agents).await?,
            installation: agents.installation,
            statuses,
            missing_rights: Vec::new(),
            migration: MigrationFacts::gather(&agents.client, settings.metallb.clone()).await?,
            settings,
        };
        for (account, part) in
            facts.installation.pods.iter().map(|pod| (&pod.account, pod.part)).sorted().dedup()
        {
            let leading = LEAD.iter().filter(|_| part == Part::Cluster);
            let egress = READ_EGRESS.iter().filter(|_| facts.has_egress());
            for &right in READ.iter().chain(&ANSWER).chain(leading).chain(egress).collect_vec() {
                if !agents.client.may_account(account, right).await? {
                    facts.missing_rights.push((account.clone(), right));
                }
            }
        }
        Ok(facts)
    }

    pub fn gate(&self) -> Gate<'_> {
        Gate { state: &self.state, settings: &self.settings, features: &self.features }
    }

    /// The pods that answered, by name.
    pub fn answered(&self) -> impl Iterator<Item = (&Name, &Status)> {
        self.statuses
            .0
            .iter()
            .filter_map(|(pod, answer)| Some((&pod.name, &answer.as_ref().ok()?.body)))
    }

    pub fn has_egress(&self) -> bool {
        self.answered()
            .any(|(_, status)| status.flags.get("--egress").is_some_and(|on| on == "true"))
    }
}
