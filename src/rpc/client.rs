//! Asks the agents through the API server's proxy to their pods.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use futures::StreamExt;
use itertools::Itertools;
use serde::de::DeserializeOwned;

use super::protocol::{Answer, ConfirmQuery, TOKEN_HEADER};
use crate::base::{Name, Text};
use crate::k8s::{AgentPod, Client, Installation, Part, RequestError};
use crate::services::hand_over::{Question, Unconfirmed};

const AT_ONCE: usize = 64;
/// Half of a token's life.
const TOKEN_USE: Duration = Duration::from_secs(300);
/// Where ovn-kubernetes runs, as its own chart has it.
const USUAL_NAMESPACE: &str = "ovn-kubernetes";

pub struct Agents {
    pub client: Client,
    pub namespace: String,
    pub installation: Installation,
    token: Cell<Option<(String, Instant)>>,
}

/// Each pod, with its answer or why it gave none.
pub struct Answers<T>(pub Vec<(AgentPod, Result<Answer<T>, String>)>);

impl Agents {
    /// It knows no pods until [`Self::refresh`].
    pub fn new(client: Client, namespace: String) -> Self {
        Self { client, namespace, installation: Installation::default(), token: Cell::new(None) }
    }

    pub async fn find(client: Client, namespace: Option<&str>) -> anyhow::Result<Self> {
        let namespace = Self::namespace(&client, namespace).await?;
        let mut agents = Self::new(client, namespace);
        agents.refresh().await?;
        Ok(agents)
    }

    /// The namespace that is `given`, or else the one that has the agent's pods.
    pub async fn namespace(client: &Client, given: Option<&str>) -> anyhow::Result<String> {
        if let Some(given) = given {
            return Ok(given.into());
        }
        let namespaces = match Installation::namespaces(client).await {
            // The agent's own pods may not look at other namespaces.
            Err(error) if error.code == Some(403) => return Ok(client.namespace.clone()),
            namespaces => namespaces?,
        };
        match namespaces.into_iter().at_most_one() {
            Ok(found) => Ok(found.unwrap_or(USUAL_NAMESPACE.into())),
            Err(mut all) => {
                bail!(
                    "agents run in the namespaces {}; choose with --agent-namespace",
                    all.join(", ")
                )
            }
        }
    }

    pub async fn refresh(&mut self) -> Result<(), RequestError> {
        self.installation = Installation::list(&self.client, &self.namespace).await?;
        Ok(())
    }

    pub async fn ask<T: DeserializeOwned>(&self, question: &str) -> anyhow::Result<Answers<T>> {
        self.ask_some(question, |_| true).await
    }

    /// Asks some of the pods to confirm a step of a hand-over.
    pub async fn confirm(
        &self,
        question: &Question,
        is_asked: impl Fn(&AgentPod) -> bool,
    ) -> anyhow::Result<Answers<Unconfirmed>> {
        let query = ConfirmQuery::from(question).encode();
        self.ask_some(&format!("confirm?{query}"), is_asked).await
    }

    async fn ask_some<T: DeserializeOwned>(
        &self,
        question: &str,
        is_asked: impl Fn(&AgentPod) -> bool,
    ) -> anyhow::Result<Answers<T>> {
        let Some(node_agent) = self.installation.of_part(Part::Node).next() else {
            return Ok(Answers(Vec::new()));
        };
        let token = &self.token(&node_agent.account.name).await?;
        let pods = self.installation.pods.iter().filter(|pod| is_asked(pod));
        let ask = async |pod: &AgentPod| (pod.clone(), self.ask_one(pod, question, token).await);
        Ok(Answers(futures::stream::iter(pods).map(ask).buffered(AT_ONCE).collect().await))
    }

    /// The caller's own credentials go no further than the API server. The agents get a token of
    /// the chart's reader account, which only those who may act as that account can get.
    async fn token(&self, node_account: &str) -> anyhow::Result<String> {
        let (token, issued) = match self.token.take() {
            Some((token, issued)) if issued.elapsed() < TOKEN_USE => (token, issued),
            _ => {
                let release = node_account.strip_suffix("-node").unwrap_or(node_account);
                let reader = Name::new(&self.namespace, &format!("{release}-reader"));
                let token = self.client.token_for_agents(&reader).await;
                (token.context("cannot get a token with which to ask the agents")?, Instant::now())
            }
        };
        self.token.set(Some((token.clone(), issued)));
        Ok(token)
    }

    async fn ask_one<T: DeserializeOwned>(
        &self,
        pod: &AgentPod,
        question: &str,
        token: &str,
    ) -> Result<Answer<T>, String> {
        let (Name { namespace, name }, port) = (&pod.name, pod.port.ok_or("it declares no port")?);
        let path =
            format!("/api/v1/namespaces/{namespace}/pods/https:{name}:{port}/proxy/v1/{question}");
        match self.client.get_with(&path, (TOKEN_HEADER, token)).await {
            Ok(answer) => serde_json::from_value(answer)
                .map_err(|why| format!("its answer is of another version: {why}")),
            // The second is Go's complaint about a server that has no TLS.
            Err(error)
                if error.code == Some(404) || error.cause.contains("not look like a TLS") =>
            {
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

    /// Those of `nodes` whose own agent has not answered, each with the cause.
    pub fn without_node_agent<'a>(
        &self,
        nodes: impl Iterator<Item = &'a str>,
    ) -> Vec<(Text, String)> {
        nodes.filter_map(|node| Some((node.into(), self.silence_of(node)?))).collect()
    }

    /// Those of `nodes` for whose NB no agent has answered, each with the cause.
    pub fn missing<'a>(&self, nodes: impl Iterator<Item = &'a str>) -> Vec<(Text, String)> {
        let covered: BTreeSet<_> =
            self.by_database().into_iter().flat_map(|it| &it.nodes).map(Text::as_str).collect();
        let cause = |node| self.silence_of(node).unwrap_or("no agent follows its NB".into());
        nodes
            .filter(|node| !covered.contains(node))
            .map(|node| (node.into(), cause(node)))
            .collect()
    }

    /// Why a node's own agent has not answered, if it has not.
    fn silence_of(&self, node: &str) -> Option<String> {
        match self.0.iter().find(|(pod, _)| pod.part == Part::Node && pod.node == node) {
            None => Some("it has no agent".into()),
            Some((_, answer)) => answer.as_ref().err().cloned(),
        }
    }
}
