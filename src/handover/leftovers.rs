//! Removes the annotations, labels, finalizers and objects that the agent has written to Kubernetes. This is the
//! last step of an uninstall.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DynamicObject, ResourceExt};
use serde_json::{Map, Value, json};

use crate::cluster::{FAILOVER_ANNOTATION, Informer, Node, Service};
use crate::controller::{FENCE_ANNOTATION, POOL_FINALIZER};
use crate::egress::api::LAST_GOOD_ANNOTATION;
use crate::egress::is_agents_label;
use crate::idling::api::WAKE_ANNOTATION;
use crate::kube::{Client, Collection, RequestError, api_resource, builtin_resource, name_of};
use crate::pools::api::metallb::frr::{self, FrrConfiguration};
use crate::pools::api::metallb::status::{ConfigurationState, ServiceBgpStatus, ServiceL2Status};
use crate::pools::api::metallb::{IpAddressPool, LAST_GOOD_SPEC_ANNOTATION};
use crate::pools::api::{
    ANNOUNCER_ANNOTATION, DRAINING_ANNOTATION, ExternalIpPool, GRANTED_ANNOTATION,
    SPEAKER_NODES_ANNOTATION,
};
use crate::services::api::{FAILING_ANNOTATION, LAST_VALID_ANNOTATION};
use crate::settings::{MetalLbSettings, Settings};
use crate::util::Name;

const SERVICE_ANNOTATIONS: [&str; 9] = [
    ANNOUNCER_ANNOTATION,
    DRAINING_ANNOTATION,
    FAILING_ANNOTATION,
    LAST_VALID_ANNOTATION,
    FAILOVER_ANNOTATION,
    LAST_GOOD_ANNOTATION,
    FENCE_ANNOTATION,
    GRANTED_ANNOTATION,
    WAKE_ANNOTATION,
];

/// Acts on every item, and gives the first error. An object that refuses its change must not hold up the others.
async fn try_each<T>(
    items: impl IntoIterator<Item = T>,
    act: impl AsyncFn(T) -> Result<(), RequestError>,
) -> Result<(), RequestError> {
    let mut outcome = Ok(());
    for item in items {
        outcome = outcome.and(act(item).await);
    }
    outcome
}

pub async fn remove_service_annotations(client: &Client) -> Result<(), RequestError> {
    let resource = api_resource::<Service>();
    let clean = async |service: DynamicObject| {
        let annotations =
            removal_patch(service.annotations(), |key| SERVICE_ANNOTATIONS.contains(&key));
        if annotations.is_empty() {
            return Ok(());
        }
        let Name { namespace, name } = name_of(&service);
        let patch = json!({"metadata": {"annotations": annotations}});
        client.namespaced(&namespace, &resource).strategic_patch(&name, &patch).await.map(drop)
    };
    try_each(client.all(&resource).list().await?, clean).await
}

pub async fn remove_egress_labels(
    client: &Client,
    settings: &Settings,
) -> Result<(), RequestError> {
    // Without --egress, those labels are ovnkube's.
    if settings.egress.is_none() {
        return Ok(());
    }
    let nodes = client.all(&api_resource::<Node>());
    let clean = async |node: DynamicObject| {
        let labels = removal_patch(node.labels(), |key| is_agents_label(key, settings));
        if labels.is_empty() {
            return Ok(());
        }
        let patch = json!({"metadata": {"labels": labels}});
        nodes.strategic_patch(&name_of(&node).name, &patch).await.map(drop)
    };
    try_each(nodes.list().await?, clean).await
}

/// The patch of a map of labels or annotations that removes the agent's keys, by setting each to null.
fn removal_patch(
    present: &BTreeMap<String, String>,
    is_ours: impl Fn(&str) -> bool,
) -> Map<String, Value> {
    let ours = present.keys().filter(|key| is_ours(key.as_str()));
    ours.map(|key| (key.clone(), Value::Null)).collect()
}

pub async fn release_antrea_pools(client: &Client) -> Result<(), RequestError> {
    release_pools(&client.all(&api_resource::<ExternalIpPool>())).await
}

pub async fn release_metallb_pools(
    client: &Client,
    metallb: &MetalLbSettings,
) -> Result<(), RequestError> {
    release_pools(&client.namespaced(&metallb.namespace, &api_resource::<IpAddressPool>())).await
}

/// Removes the agent's finalizer and annotation from each pool.
async fn release_pools(pools: &Collection<'_>) -> Result<(), RequestError> {
    let release = async |pool: DynamicObject| {
        let Some(patch) = release_patch(&pool) else { return Ok(()) };
        pools.merge_patch(&name_of(&pool).name, &patch).await.map(drop)
    };
    try_each(pools.list().await?, release).await
}

/// Returns `None` if the pool has nothing of the agent's.
fn release_patch(pool: &DynamicObject) -> Option<Value> {
    let finalizers = pool.finalizers();
    let foreign =
        finalizers.iter().filter(|finalizer| finalizer.as_str() != POOL_FINALIZER).collect_vec();
    let has_finalizer = foreign.len() < finalizers.len();
    if !has_finalizer && !pool.annotations().contains_key(SPEAKER_NODES_ANNOTATION) {
        return None;
    }
    // The patch replaces the whole list of finalizers, so it must name the version that the list is from.
    let metadata = json!({
        "finalizers": foreign,
        "annotations": {SPEAKER_NODES_ANNOTATION: null},
        "resourceVersion": pool.metadata.resource_version,
    });
    Some(json!({"metadata": metadata}))
}

pub async fn remove_last_good_specs(
    client: &Client,
    informer: &Informer,
) -> Result<(), RequestError> {
    let records = informer.state().metallb.spec_records();
    let patch = json!({"metadata": {"annotations": {LAST_GOOD_SPEC_ANNOTATION: null}}});
    let recorded = records.into_iter().filter(|record| record.present.is_some());
    try_each(recorded, async |record| {
        let resources = client.namespaced(&record.name.namespace, &record.resource);
        resources.merge_patch(&record.name.name, &patch).await.map(drop)
    })
    .await
}

/// Deletes the status objects that the agent has written in MetalLB's place.
pub async fn remove_statuses(
    client: &Client,
    metallb: &MetalLbSettings,
) -> Result<(), RequestError> {
    let resources = [
        api_resource::<ServiceL2Status>(),
        api_resource::<ServiceBgpStatus>(),
        api_resource::<ConfigurationState>(),
    ];
    try_each(resources, async |resource| {
        let statuses = client.namespaced(&metallb.namespace, &resource);
        delete_each(&statuses, statuses.list_labelled(frr::MANAGED).await?).await
    })
    .await
}

pub async fn remove_frr_configurations(
    client: &Client,
    metallb: &MetalLbSettings,
) -> Result<(), RequestError> {
    let resource = api_resource::<FrrConfiguration>();
    let configurations = client.namespaced(&metallb.frr_k8s_namespace, &resource);
    delete_each(&configurations, configurations.list_labelled(frr::MANAGED).await?).await
}

/// Deletes the agent's copies of the BGP peers' passwords. Call it while the `FRRConfiguration`s are still there.
pub async fn remove_password_copies(
    client: &Client,
    metallb: &MetalLbSettings,
) -> Result<(), RequestError> {
    let MetalLbSettings { namespace, frr_k8s_namespace, .. } = metallb;
    // Where MetalLB and frr-k8s share a namespace, the configurations name the user's own Secrets.
    if namespace == frr_k8s_namespace {
        return Ok(());
    }
    let secrets = client.namespaced(frr_k8s_namespace, &builtin_resource::<Secret>());
    let error = match secrets.list_labelled(frr::MANAGED).await {
        Ok(copies) => return delete_each(&secrets, copies).await,
        Err(error) => error,
    };
    // The chart grants no right to Secrets where the agent makes no copies.
    let configurations = client.namespaced(frr_k8s_namespace, &api_resource::<FrrConfiguration>());
    let configurations = configurations.list_labelled(frr::MANAGED).await?;
    let has_copies = configurations.iter().any(|object| frr::names_secret(&object.data));
    if error.is_forbidden() && !has_copies { Ok(()) } else { Err(error) }
}

async fn delete_each(
    collection: &Collection<'_>,
    objects: Vec<DynamicObject>,
) -> Result<(), RequestError> {
    try_each(objects, async |object| collection.delete(&name_of(&object).name).await).await
}
