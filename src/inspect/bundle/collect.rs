//! Fills a bundle. Whatever cannot be had is noted, and the rest is still collected.

use std::collections::BTreeSet;
use std::fmt::Display;

use futures::StreamExt;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Event;
use kube::api::{ApiResource, DynamicObject, ResourceExt};
use serde_json::{Value, json};

use super::archive::{Bundle, DUMP_FILE, OBJECTS_FOLDER};
use super::redact::redact;
use crate::cluster::{EndpointSlice, Namespace, Node, Pod, Service};
use crate::egress::api::EgressService;
use crate::kube::{Client, RequestError, api_resource, builtin_resource};
use crate::ovnkube::NetworkAttachment;
use crate::ovnkube::keys::EGRESS_REQUEST_ANNOTATION;
use crate::pools::api::ExternalIpPool;
use crate::pools::api::metallb::frr::{self, FrrConfiguration};
use crate::pools::api::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, IpAddressPool, L2Advertisement,
    Resource,
};
use crate::rpc::protocol::Dump;
use crate::rpc::{AgentPod, Agents, Part};
use crate::settings::Settings;
use crate::util::AGENT;

const MAX_LOG_LINES: i64 = 5000;
const MAX_CONCURRENT_LOGS: usize = 8;

impl Bundle {
    /// Notes in `missing.txt` that something could not be collected.
    pub fn note_missing(&mut self, what: impl Display, why: impl Display) {
        *self.0.entry("missing.txt".into()).or_default() += &format!("{what}: {why}\n");
    }

    pub fn missing(&self) -> impl Iterator<Item = &str> {
        self.0.get("missing.txt").into_iter().flat_map(|text| text.lines())
    }

    /// Adds the kinds that the agent reads, and the Events of those. Secrets are never listed.
    pub async fn collect_objects(&mut self, agents: &Agents, settings: &Settings) {
        let client = &agents.client;
        let mut resources = vec![
            api_resource::<Service>(),
            api_resource::<EndpointSlice>(),
            api_resource::<Node>(),
            api_resource::<Namespace>(),
            api_resource::<NetworkAttachment>(),
            api_resource::<EgressService>(),
            api_resource::<ExternalIpPool>(),
        ];
        if settings.metallb.is_some() {
            resources.extend([
                api_resource::<IpAddressPool>(),
                api_resource::<Resource<L2Advertisement>>(),
                api_resource::<Resource<BgpAdvertisement>>(),
                api_resource::<Resource<BgpPeer>>(),
                api_resource::<Resource<BfdTimers>>(),
                api_resource::<Resource<CommunityAliases>>(),
            ]);
            let resource = api_resource::<FrrConfiguration>();
            self.add_list(&resource, client.all(&resource).list_labelled(frr::MANAGED).await);
        }
        let mut pod_namespaces = BTreeSet::from([agents.namespace.clone()]);
        pod_namespaces.extend(settings.metallb.iter().map(|metallb| metallb.namespace.clone()));
        for resource in &resources {
            let objects = client.all(resource).list().await;
            let asks_for_egress = |object: &&DynamicObject| {
                resource.kind == "EgressService"
                    || object.annotations().contains_key(EGRESS_REQUEST_ANNOTATION)
            };
            pod_namespaces.extend(
                objects.iter().flatten().filter(asks_for_egress).filter_map(ResourceExt::namespace),
            );
            self.add_list(resource, objects);
        }
        self.add_list(&api_resource::<Pod>(), pods_in(client, pod_namespaces).await);

        let resource = builtin_resource::<Event>();
        let is_relevant = |event: &DynamicObject| {
            resources.iter().any(|resource| event.data["involvedObject"]["kind"] == *resource.kind)
        };
        let events = client.all(&resource).list().await;
        self.add_list(
            &resource,
            events.map(|events| events.into_iter().filter(is_relevant).collect()),
        );
    }

    fn add_list(
        &mut self,
        resource: &ApiResource,
        objects: Result<Vec<DynamicObject>, RequestError>,
    ) {
        let objects = match objects {
            Ok(objects) => objects,
            Err(error) => return self.note_missing(&resource.plural, error),
        };
        // The items of a list of a built-in kind do not name it.
        let with_kind = |object: DynamicObject| {
            let mut value = json!(object);
            value["apiVersion"] = resource.api_version.as_str().into();
            value["kind"] = resource.kind.as_str().into();
            redact(value)
        };
        let items: Vec<Value> = objects.into_iter().map(with_kind).collect();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        self.add(&format!("{OBJECTS_FOLDER}{}.json", resource.plural), format!("{list:#}\n"));
    }

    /// Adds each agent's settings, rows, rules and log.
    pub async fn collect_from_agents(&mut self, agents: &Agents) {
        let folder = |pod: &AgentPod| match pod.part {
            Part::Node => format!("nodes/{}", pod.node),
            Part::Cluster | Part::Sidecar => format!("pods/{}", pod.name.name),
        };
        let mut versions = vec![format!("this command: {}", env!("CARGO_PKG_VERSION"))];
        match agents.client.minor_version().await {
            Ok(minor) => versions.extend(minor.map(|minor| format!("Kubernetes: 1.{minor}"))),
            Err(error) => self.note_missing("Kubernetes' version", error),
        }
        let answers = agents.ask::<Dump>("dump").await;
        let answers = answers.map_err(|error| {
            self.note_missing("the agents' rows and rules", format_args!("{error:#}"))
        });
        for (pod, answer) in answers.into_iter().flat_map(|answers| answers.0) {
            match answer {
                Ok(mut dump) => {
                    versions.push(format!("{}: {}", pod.name, dump.body.version));
                    for (file, text) in std::mem::take(&mut dump.body.host) {
                        self.add(
                            &format!("{}/{}", folder(&pod), file.replace(['/', '.'], "-") + ".txt"),
                            text,
                        );
                    }
                    self.add(
                        &format!("{}/{DUMP_FILE}", folder(&pod)),
                        format!("{:#}\n", json!(dump)),
                    );
                }
                Err(why) => {
                    self.note_missing(format_args!("the rows and rules of {}", pod.name), why)
                }
            }
        }
        self.add("versions.txt", versions.iter().join("\n") + "\n");

        let read_log = async |pod: &AgentPod| {
            let container = if pod.part == Part::Sidecar { Some(AGENT) } else { None };
            (pod.clone(), agents.client.log_of_pod(&pod.name, container, MAX_LOG_LINES).await)
        };
        let mut logs = futures::stream::iter(&agents.installation.pods)
            .map(read_log)
            .buffer_unordered(MAX_CONCURRENT_LOGS);
        while let Some((pod, log)) = logs.next().await {
            match log {
                Ok(log) => self.add(&format!("{}/log.txt", folder(&pod)), log),
                Err(error) => {
                    self.note_missing(format_args!("the log of {}", pod.name), error.cause)
                }
            }
        }
    }
}

async fn pods_in(
    client: &Client,
    namespaces: BTreeSet<String>,
) -> Result<Vec<DynamicObject>, RequestError> {
    let mut pods = Vec::new();
    for namespace in namespaces {
        pods.extend(client.namespaced(&namespace, &api_resource::<Pod>()).list().await?);
    }
    Ok(pods)
}
