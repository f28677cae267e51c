//! How `explain` and `check` get their answers when no NB is at hand: from the agents, or from a support bundle.

use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use serde::de::DeserializeOwned;
use tracing::warn;

use super::output::spinner;
use super::settings::{Fallback, SettingFlags};
use super::source::Source;
use crate::cluster::Node;
use crate::inspect::bundle::Bundle;
use crate::inspect::check::Audit;
use crate::kube::{Client, api_resource, name_of};
use crate::rpc::{Agents, Answer, Part};
use crate::util::Text;
use crate::writer::rows::View;

#[derive(Args)]
pub struct BundleFlag {
    /// An archive from support-bundle, to read in place of the cluster and its agents
    #[arg(long, value_name = "FILE", conflicts_with = "files")]
    bundle: Option<PathBuf>,
}

/// The answers to one question.
pub struct Replies<T> {
    /// One answer for each NB.
    pub by_database: Vec<Answer<T>>,
    /// An answer from a part that knows the pools.
    pub with_pools: Option<T>,
    /// The nodes for whose NB there is no answer, each with the cause.
    pub missing: Vec<(Text, String)>,
}

impl BundleFlag {
    pub fn is_given(&self) -> bool {
        self.bundle.is_some()
    }

    pub fn setting_sources<'a>(
        &'a self,
        source: &'a mut Source,
    ) -> (&'a mut SettingFlags, Fallback<'a>) {
        match &self.bundle {
            Some(path) => (&mut source.programming.settings, Fallback::Bundle(path)),
            None => source.setting_sources(),
        }
    }

    /// Asks the agents a `question` or, with a bundle, has `look` work out what they would have said.
    pub async fn ask<T: Clone + DeserializeOwned>(
        &self,
        source: &Source,
        question: &str,
        look: impl Fn(View) -> T,
    ) -> anyhow::Result<Replies<T>> {
        let Some(path) = &self.bundle else {
            let _progress = spinner("Asking the agents");
            let agents = source.agents.find(source.kubernetes.client().await?).await?;
            return Replies::ask(&agents, question).await;
        };
        let mut cluster = Bundle::read(path)?.open(source.programming.settings())?;
        for problem in &cluster.problems {
            warn!("{problem}");
        }
        let by_database = cluster.ask(look)?;
        let is_missing =
            |node: &Text| by_database.iter().all(|answer| !answer.nodes.contains(node));
        let missing = cluster.nodes().into_iter().filter(is_missing);
        Ok(Replies {
            missing: missing.map(|node| (node, "the bundle lacks its rows".into())).collect(),
            with_pools: by_database.first().map(|answer| answer.body.clone()),
            by_database,
        })
    }
}

impl<T: Clone + DeserializeOwned> Replies<T> {
    pub async fn ask(agents: &Agents, question: &str) -> anyhow::Result<Self> {
        ensure!(
            !agents.installation.pods.is_empty(),
            "found no NB here and no agent in the cluster; give --nb"
        );
        let nodes = linux_nodes(&agents.client).await?;
        let answers = agents.ask::<T>(question).await?;
        let mut of_cluster_role =
            answers.by_pod().iter().filter(|(pod, _)| pod.part == Part::Cluster);
        Ok(Self {
            by_database: answers.by_database().into_iter().cloned().collect(),
            with_pools: of_cluster_role
                .find_map(|(_, answer)| Some(answer.as_ref().ok()?.body.clone())),
            missing: answers.missing(nodes.iter().map(Text::as_str)),
        })
    }
}

impl Replies<Audit> {
    pub fn audit(&self) -> Audit {
        Audit::merge(&self.by_database.iter().collect::<Vec<_>>()).lacking(self.missing.len())
    }
}

pub async fn linux_nodes(client: &Client) -> anyhow::Result<Vec<Text>> {
    let nodes =
        client.all(&api_resource::<Node>()).list_labelled("kubernetes.io/os!=windows").await?;
    Ok(nodes.iter().map(|node| name_of(node).name).collect())
}
