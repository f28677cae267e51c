//! The agent's own pods.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DynamicObject, ResourceExt};
use serde_json::Value;

use crate::cluster::State;
use crate::kube::{Client, RequestError, builtin_resource, name_of};
use crate::ovnkube::deployment::{DYNAMIC_NETWORKS, EGRESS_SERVICES};
use crate::util::{AGENT, Name, Text};

const NAME_LABEL: &str = "app.kubernetes.io/name";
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
    /// The port on which the pod serves its health and its answers.
    pub port: Option<u64>,
    pub is_ready: bool,
    /// The host's folders that the pod has as volumes.
    pub host_paths: Vec<Text>,
}

#[derive(Debug, Clone, Default)]
pub struct Installation {
    pub pods: Vec<AgentPod>,
    /// The pods of ovnkube that have its own egress services on.
    pub ovnkube_egress_pods: Vec<Name>,
    /// Whether a pod of ovnkube's has [`DYNAMIC_NETWORKS`] on.
    pub has_dynamic_networks: bool,
}

impl Installation {
    /// The namespaces that have pods with the labels of the chart's DaemonSet, on the host network.
    pub async fn namespaces(client: &Client) -> Result<BTreeSet<String>, RequestError> {
        let selector = format!("{NAME_LABEL}={AGENT},{COMPONENT_LABEL}=node");
        let pods = client.all(&builtin_resource::<Pod>()).list_labelled(&selector).await?;
        let on_host = pods.iter().filter(|pod| pod.data["spec"]["hostNetwork"] == true);
        Ok(on_host.map(|pod| name_of(pod).namespace.into()).collect())
    }

    /// The chart's pods in one namespace, and ovnkube's there with their sidecars. Anyone can label
    /// a pod, so no other namespace is trusted.
    pub async fn list(client: &Client, namespace: &str) -> Result<Self, RequestError> {
        let mut installation = Self::default();
        let pods = client.namespaced(namespace, &builtin_resource::<Pod>()).list().await?;
        for pod in &pods {
            if let Some(agent) = AgentPod::from_pod(pod) {
                installation.pods.push(agent);
            }
            if containers(pod).any(|container| EGRESS_SERVICES.is_on_in_container(container)) {
                installation.ovnkube_egress_pods.push(name_of(pod));
            }
            installation.has_dynamic_networks |=
                containers(pod).any(|container| DYNAMIC_NETWORKS.is_on_in_container(container));
        }
        installation.pods.sort_by_key(|pod| pod.part);
        Ok(installation)
    }

    pub fn pods_of(&self, part: Part) -> impl Iterator<Item = &AgentPod> {
        self.pods.iter().filter(move |pod| pod.part == part)
    }

    /// The nodes on which no pod of the DaemonSet is ready.
    pub fn unready_nodes<'a>(&self, state: &'a State) -> Vec<&'a str> {
        let ready = self.pods_of(Part::Node).filter(|pod| pod.is_ready);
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

    /// Returns `None` unless the agent runs in the pod, as one of the chart's parts or as a sidecar.
    fn from_pod(pod: &DynamicObject) -> Option<Self> {
        let label = |key: &str| pod.labels().get(key).map(String::as_str);
        let part = match (label(NAME_LABEL), label(COMPONENT_LABEL)) {
            (Some(AGENT), Some("node")) => Part::Node,
            (Some(AGENT), Some("cluster")) => Part::Cluster,
            _ => Part::Sidecar,
        };
        let container = match part {
            Part::Node | Part::Cluster => containers(pod).next()?,
            Part::Sidecar => containers(pod).find(|container| container["name"] == AGENT)?,
        };
        let declared_port = container["ports"][0]["containerPort"].as_u64();
        let probed_port = container["livenessProbe"]["httpGet"]["port"].as_u64();
        let has_ready_condition = items(&pod.data["status"]["conditions"])
            .any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
        let name = name_of(pod);
        let spec = &pod.data["spec"];
        let account = spec["serviceAccountName"].as_str().unwrap_or_default();
        let host_paths =
            items(&spec["volumes"]).filter_map(|volume| volume["hostPath"]["path"].as_str());
        Some(Self {
            part,
            node: spec["nodeName"].as_str().unwrap_or_default().into(),
            account: Name::new(&name.namespace, account),
            port: declared_port.or(probed_port),
            host_paths: host_paths.map(Text::from).collect(),
            is_ready: has_ready_condition && pod.metadata.deletion_timestamp.is_none(),
            name,
        })
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn containers(pod: &DynamicObject) -> impl Iterator<Item = &Value> {
    items(&pod.data["spec"]["containers"])
}
