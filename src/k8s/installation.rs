//! The agent's own pods.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::Value;

use super::State;
use super::client::{Client, RequestError};
use crate::base::{AGENT, Name, Text};

const COMPONENT_LABEL: &str = "app.kubernetes.io/component";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Node,
    Cluster,
    Sidecar,
}

#[derive(Debug, Clone)]
pub struct AgentPod {
    pub name: Name,
    pub part: Part,
    pub node: Text,
    pub account: Name,
    /// Where it serves its health and its answers.
    pub port: Option<u64>,
    pub is_ready: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Installation {
    pub pods: Vec<AgentPod>,
    /// The pods of ovnkube that have its own egress services on.
    pub ovnkube_egress_pods: Vec<Name>,
}

impl Installation {
    /// The namespaces that have pods with the labels of the chart's DaemonSet, on the host network.
    pub async fn namespaces(client: &Client) -> Result<BTreeSet<String>, RequestError> {
        let pods = client
            .list("/api/v1/pods", &format!("app.kubernetes.io/name={AGENT},{COMPONENT_LABEL}=node"))
            .await?;
        let on_host = pods.iter().filter(|pod| pod["spec"]["hostNetwork"] == true);
        Ok(on_host.map(|pod| name_of(pod).namespace.into()).collect())
    }

    /// The chart's pods in one namespace, and ovnkube's there with their sidecars. Anyone can label
    /// a pod, so no other namespace is trusted.
    pub async fn list(client: &Client, namespace: &str) -> Result<Self, RequestError> {
        let pods = client.list(&format!("/api/v1/namespaces/{namespace}/pods"), "").await?;
        let has_egress = |container: &Value| {
            has_variable(container, "OVN_EGRESSSERVICE_ENABLE")
                || items(&container["args"])
                    .chain(items(&container["command"]))
                    .contains(&Value::from("--enable-egress-service"))
        };
        Ok(Self {
            pods: pods.iter().filter_map(AgentPod::of).sorted_by_key(|pod| pod.part).collect(),
            ovnkube_egress_pods: pods
                .iter()
                .filter(|pod| containers(pod).any(has_egress))
                .map(name_of)
                .collect(),
        })
    }

    pub fn of_part(&self, part: Part) -> impl Iterator<Item = &AgentPod> {
        self.pods.iter().filter(move |pod| pod.part == part)
    }

    /// The nodes on which no pod of the DaemonSet is ready.
    pub fn unready_nodes<'a>(&self, state: &'a State) -> Vec<&'a str> {
        let ready = self.of_part(Part::Node).filter(|pod| pod.is_ready);
        let ready: BTreeSet<_> = ready.map(|pod| pod.node.as_str()).collect();
        state.linux_nodes().filter(|node| !ready.contains(node)).collect()
    }
}

impl AgentPod {
    /// Whether the pod may write the rows or rules of any of these nodes. A sidecar writes every node's rows.
    pub fn programs_any_of(&self, nodes: &BTreeSet<Text>) -> bool {
        match self.part {
            Part::Node => nodes.contains(&self.node),
            Part::Sidecar => true,
            Part::Cluster => false,
        }
    }

    fn of(pod: &Value) -> Option<Self> {
        let (labels, name) = (&pod["metadata"]["labels"], name_of(pod));
        let (part, container) = match labels[COMPONENT_LABEL]
            .as_str()
            .filter(|_| labels["app.kubernetes.io/name"] == AGENT)
        {
            Some("node") => (Part::Node, containers(pod).next()?),
            Some("cluster") => (Part::Cluster, containers(pod).next()?),
            _ => (Part::Sidecar, containers(pod).find(|container| container["name"] == AGENT)?),
        };
        let text = |key| pod["spec"][key].as_str().unwrap_or_default();
        let is_ready =
            |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
        Some(Self {
            part,
            node: text("nodeName").into(),
            account: Name::new(&name.namespace, text("serviceAccountName")),
            port: container["ports"][0]["containerPort"]
                .as_u64()
                .or(container["livenessProbe"]["httpGet"]["port"].as_u64()),
            is_ready: items(&pod["status"]["conditions"]).any(is_ready)
                && pod["metadata"]["deletionTimestamp"].is_null(),
            name,
        })
    }
}

pub fn name_of(object: &Value) -> Name {
    let text = |key| object["metadata"][key].as_str().unwrap_or_default();
    Name::new(text("namespace"), text("name"))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["spec"]["containers"])
}

fn has_variable(container: &Value, name: &str) -> bool {
    items(&container["env"]).any(|variable| variable["name"] == name && variable["value"] == "true")
}
