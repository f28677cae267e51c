//! Asks the agents through the API server's proxy to their pods.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use futures::{FutureExt, StreamExt};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::protocol::{Access, Answer, ConfirmQuery, TOKEN_HEADER};
use super::{AgentPod, Installation, Part};
use crate::kube::{Client, RequestError};
use crate::ovnkube::deployment::{DEFAULT_NAMESPACE, OPENSHIFT_NAMESPACE};
use crate::ovnkube::platform::is_openshift;
use crate::services::hand_over::{Question, Unconfirmed};
use crate::util::{Name, Text};

const DEFAULT_CONCURRENCY: usize = 64;
/// How long an agent gets to answer a question that costs it little.
const DEFAULT_BRIEF_TIMEOUT: Duration = Duration::from_secs(5);
/// A token is replaced after half of its life.
const MAX_TOKEN_AGE: Duration = Duration::from_secs(300);

pub struct Agents {
    pub client: Client,
    pub namespace: String,
    pub installation: Installation,
    pub access: Access,
    /// How many agents are asked at the same time.
    pub concurrency: usize,
    /// The time limit of [`Self::ask_briefly`].
    pub brief_timeout: Duration,
    token: Cell<Option<Token>>,
}

struct Token {
    text: String,
    access: Access,
    issued: Instant,
}

/// Each pod that was asked, with its answer or why it gave none.
pub struct Answers<T>(pub Vec<(AgentPod, Result<Answer<T>, String>)>);

impl Agents {
    /// The new value knows no pods until [`Self::refresh`] is called.
    pub fn new(client: Client, namespace: String) -> Self {
        Self {
            client,
            namespace,
            installation: Installation::default(),
            access: Access::Read,
            concurrency: DEFAULT_CONCURRENCY,
            brief_timeout: DEFAULT_BRIEF_TIMEOUT,
            token: Cell::new(None),
        }
    }

    pub async fn find(client: Client, namespace: Option<&str>) -> anyhow::Result<Self> {
        let namespace = Self::namespace(&client, namespace).await?;
        let mut agents = Self::new(client, namespace);
        agents.refresh().await?;
        Ok(agents)
    }

    /// The namespace that is `given`, or else the one that has the agent's pods, or else ovn-kubernetes' own.
    pub async fn namespace(client: &Client, given: Option<&str>) -> anyhow::Result<String> {
        if let Some(given) = given {
            return Ok(given.into());
        }
        let namespaces = match Installation::namespaces(client).await {
            // The agent's own pods may not look at other namespaces.
            Err(error) if error.is_forbidden() => return Ok(client.namespace.clone()),
            namespaces => namespaces?,
        };
        match namespaces.into_iter().at_most_one() {
            Ok(Some(found)) => Ok(found),
            Ok(None) if is_openshift(client).await? => Ok(OPENSHIFT_NAMESPACE.into()),
            Ok(None) => Ok(DEFAULT_NAMESPACE.into()),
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

    /// Asks every agent, and does not wait long for one on a dead node.
    pub async fn ask_briefly<T: DeserializeOwned>(
        &self,
        question: &str,
    ) -> anyhow::Result<Answers<T>> {
        self.ask_within(self.brief_timeout, question, |_| true).await
    }

    /// Asks one node's own agent.
    pub async fn ask_node<T: DeserializeOwned>(
        &self,
        node: &str,
        question: &str,
    ) -> anyhow::Result<T> {
        let is_own = |pod: &AgentPod| pod.part == Part::Node && pod.node == node;
        let Answers(mut answers) = self.ask_some(question, is_own).await?;
        let (_, answer) = answers.pop().context("it has no agent")?;
        Ok(answer.map_err(anyhow::Error::msg)?.body)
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

    pub async fn ask_some<T: DeserializeOwned>(
        &self,
        question: &str,
        is_asked: impl Fn(&AgentPod) -> bool,
    ) -> anyhow::Result<Answers<T>> {
        // The client has a limit of its own.
        self.ask_within(Duration::MAX, question, is_asked).await
    }

    async fn ask_within<T: DeserializeOwned>(
        &self,
        limit: Duration,
        question: &str,
        is_asked: impl Fn(&AgentPod) -> bool,
    ) -> anyhow::Result<Answers<T>> {
        let Some(node_agent) = self.installation.pods_of(Part::Node).next() else {
            return Ok(Answers(Vec::new()));
        };
        let token = &self.token(&node_agent.account.name).await?;
        let pods = self.installation.pods.iter().filter(|pod| is_asked(pod));
        let ask = async |pod: &AgentPod| {
            let answer = timeout(limit, self.ask_one(pod, question, token)).await;
            (
                pod.clone(),
                answer.unwrap_or_else(|_| Err(format!("it gave no answer within {limit:?}"))),
            )
        };
        // In order, the finished answers would keep their places until a hung agent's time was up.
        let asking = futures::stream::iter(pods.enumerate())
            .map(|(at, pod)| ask(pod).map(move |answer| (at, answer)));
        let answers: BTreeMap<_, _> = asking.buffer_unordered(self.concurrency).collect().await;
        Ok(Answers(answers.into_values().collect()))
    }

    /// The caller's own credentials go no further than the API server. The agents get a token of
    /// one of the chart's accounts, which only those who may act as that account can get.
    async fn token(&self, node_account: &str) -> anyhow::Result<String> {
        let token = match self.token.take() {
            Some(token)
                if token.access == self.access && token.issued.elapsed() < MAX_TOKEN_AGE =>
            {
                token
            }
            _ => {
                let release = node_account.strip_suffix("-node").unwrap_or(node_account);
                let account =
                    Name::new(&self.namespace, &format!("{release}-{}", self.access.account()));
                let text = self
                    .client
                    .token_for_agents(&account)
                    .await
                    .context("cannot get a token with which to ask the agents")?;
                Token { text, access: self.access, issued: Instant::now() }
            }
        };
        let text = token.text.clone();
        self.token.set(Some(token));
        Ok(text)
    }

    async fn ask_one<T: DeserializeOwned>(
        &self,
        pod: &AgentPod,
        question: &str,
        token: &str,
    ) -> Result<Answer<T>, String> {
        let port = pod.port.ok_or("it declares no port")?;
        let target = format!("v1/{question}");
        match self.client.get_from_pod(&pod.name, port, &target, (TOKEN_HEADER, token)).await {
            Ok(answer) => serde_json::from_value(answer)
                .map_err(|why| format!("its answer is of another version: {why}")),
            Err(error) => Err(cause_of_failure(error)),
        }
    }
}

/// Says why an agent gave no answer. The API server passes on the text of Go's errors.
fn cause_of_failure(RequestError { code, cause, .. }: RequestError) -> String {
    if cause.contains("connection refused") {
        return "its agent is not running".into();
    }
    if code == Some(404) && cause.starts_with("pods \"") {
        return "its pod has just been deleted".into();
    }
    // An old agent lacks the path, or has no TLS.
    if code == Some(404) || cause.contains("not look like a TLS") {
        return "its version is too old to be asked".into();
    }
    cause
}

impl<T> Answers<T> {
    pub fn by_pod(&self) -> &[(AgentPod, Result<Answer<T>, String>)] {
        &self.0
    }

    /// One answer for each NB, with the nodes that it has.
    pub fn by_database(&self) -> Vec<&Answer<T>> {
        let mut covered: BTreeSet<&Text> = BTreeSet::new();
        let mut distinct = Vec::new();
        for (_, answer) in self.by_pod() {
            let Ok(answer) = answer else { continue };
            let covered_before = covered.len();
            covered.extend(answer.nodes.iter());
            if covered.len() > covered_before {
                distinct.push(answer);
            }
        }
        distinct
    }

    /// Returns those of `nodes` whose own agent has not answered, each with the cause.
    pub fn without_node_agent<'a>(
        &self,
        nodes: impl Iterator<Item = &'a str>,
    ) -> Vec<(Text, String)> {
        nodes.filter_map(|node| Some((node.into(), self.cause_of_silence(node)?))).collect()
    }

    /// Returns those of `nodes` for whose NB no agent has answered, each with the cause.
    pub fn missing<'a>(&self, nodes: impl Iterator<Item = &'a str>) -> Vec<(Text, String)> {
        let covered: BTreeSet<_> = self
            .by_database()
            .into_iter()
            .flat_map(|answer| &answer.nodes)
            .map(Text::as_str)
            .collect();
        let cause = |node| self.cause_of_silence(node).unwrap_or("no agent follows its NB".into());
        nodes
            .filter(|node| !covered.contains(node))
            .map(|node| (node.into(), cause(node)))
            .collect()
    }

    /// Why a node's own agent has not answered, if it has not.
    fn cause_of_silence(&self, node: &str) -> Option<String> {
        match self.by_pod().iter().find(|(pod, _)| pod.part == Part::Node && pod.node == node) {
            None => Some("it has no agent".into()),
            Some((_, answer)) => answer.as_ref().err().cloned(),
        }
    }
}
