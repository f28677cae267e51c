//! How `explain` and `check` get their answers when no NB is at hand.

use anyhow::ensure;
use serde::de::DeserializeOwned;

use super::output::spinner;
use super::source::Source;
use crate::cluster::Node;
use crate::kube::{api_resource, name_of};
use crate::rpc::Answers;
use crate::util::Text;

/// Returns the agents' answers, and the nodes for whose NB there is none, each with the cause.
pub async fn ask<T: DeserializeOwned>(
    source: &Source,
    question: &str,
) -> anyhow::Result<(Answers<T>, Vec<(Text, String)>)> {
    let _progress = spinner("Asking the agents");
    let client = source.kubernetes.client().await?;
    let agents = source.agents.find(client).await?;
    ensure!(
        !agents.installation.pods.is_empty(),
        "found no NB here and no agent in the cluster; give --nb"
    );
    let nodes = agents
        .client
        .all(&api_resource::<Node>())
        .list_labelled("kubernetes.io/os!=windows")
        .await?;
    let nodes: Vec<_> = nodes.iter().map(|node| name_of(node).name).collect();
    let answers = agents.ask(question).await?;
    let missing = answers.missing(nodes.iter().map(Text::as_str));
    Ok((answers, missing))
}
