//! Asks the agents through the API server's proxy to their pods.

use std::collections::BTreeSet;

use anyhow::{Context, bail};
use futures::StreamExt;
use itertools::Itertools;
use serde::de::DeserializeOwned;

use super::protocol::{Answer, TOKEN_HEADER};
use crate::base::{Name, Text};
use crate::k8s::{AgentPod, Client, Installation, Part};

const AT_ONCE: usize = 32;
/// Where ovn-kubernetes runs, as its own chart has it.
const USUAL_NAMESPACE: &str = "ovn-kubernetes";

pub struct Agents {
    pub client: Client,
    pub namespace: String,
    pub installation: Installation,
}

/// Each pod, with its answer or why it gave none.
pub struct Answers<T>(pub Vec<(AgentPod, Result<Answer<T>, String>)>);

impl Agents {
    pub async fn find(client: Client, namespace: Option<&str>) -> anyhow::Result<Self> {
        let namespace = match namespace {
            Some(given) => given.into(),
            None => match Installation::namespaces(&client).await?.into_iter().at_most_one() {
                Ok(found) => found.unwrap_or(USUAL_NAMESPACE.into()),
                Err(mut all) => bail!(
                    "agents run in the namespaces {}; choose with --agent-namespace",
                    all.join(", ")
                ),
            },
        };
        let installation = Installation::beside_ovnkube(&client, &namespace).await?;
        Ok(Self { client, namespace, installation })
    }

    /// The caller's own credentials go no further than the API server. The agents get a token of
    /// the chart's reader account, which only those who may act as that account can get.
    pub async fn ask<T: DeserializeOwned>(&self, question: &str) -> anyhow::Result<Answers<T>> {
        let Some(helper) = self.installation.of_part(Part::Node).next() else {
            return Ok(Answers(Vec::new()));
        };
        let reader = format!(
            "{}-reader",
            helper.account.name.strip_suffix("-node").unwrap_or(&helper.account.name)
        );
        let token = self.client.token_for_agents(&Name::new(&self.namespace, &reader)).await;
        let token = &token.context("cannot get a token with which to ask the agents")?;
        let ask = async |pod: &AgentPod| (pod.clone(), self.ask_one(pod, question, token).await);
        Ok(Answers(
            futures::stream::iter(&self.installation.pods)
                .map(ask)
                .buffered(AT_ONCE)
                .collect()
                .await,
        ))
    }

    async fn ask_one<T: DeserializeOwned>(
        &self,
        pod: &AgentPod,
        question: &str,
        token: &str,
    ) -> Result<Answer<T>, String> {
        let (Name { namespace, name }, port) = (&pod.name, pod.port.ok_or("it declares no port")?);
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy/v1/{question}");
        match self.client.get_with(&path, (TOKEN_HEADER, token)).await {
            Ok(answer) => serde_json::from_value(answer)
                .map_err(|why| format!("its answer is of another version: {why}")),
            Err(error) if error.code == Some(404) => {
                Err("its version is too old to be asked".into())
            }
            Err(error) => Err(error.cause),
        }
    }
}

impl<T> Answers<T> {
    /// One answer for each NB, with the nodes that it has.
    pub fn by_database(&self) -> Vec<&Answer<T>> {
        let mut covered = BTreeSet::new();
        let answers = self.0.iter().filter_map(|(_, answer)| answer.as_ref().ok());
        answers
            .filter(|answer| answer.nodes.iter().filter(|&node| covered.insert(node)).count() > 0)
            .collect()
    }

    /// Those of `nodes` for whose NB no agent has answered, each with the cause.
    pub fn missing<'a>(&self, nodes: impl Iterator<Item = &'a str>) -> Vec<(Text, String)> {
        let covered: BTreeSet<_> =
            self.by_database().into_iter().flat_map(|it| &it.nodes).map(Text::as_str).collect();
        let cause = |node: &str| match self
            .0
            .iter()
            .find(|(pod, _)| pod.part == Part::Node && pod.node == node)
        {
            None => "it has no agent".into(),
            Some((_, Ok(_))) => "no agent follows its NB".into(),
            Some((_, Err(why))) => why.clone(),
        };
        nodes
            .filter(|node| !covered.contains(node))
            .map(|node| (node.into(), cause(node)))
            .collect()
    }
}
