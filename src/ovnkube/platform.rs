//! Reads from a cluster how ovn-kubernetes is deployed there.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::api::{ApiResource, DynamicObject, ResourceExt};
use serde_json::Value;
use tracing::warn;

use super::deployment::{CONFIG_FILE_KEY, CONFIG_MAP, ConfigFile, OPENSHIFT_NAMESPACE};
use super::keys::CONNECTED_NETWORKS_ANNOTATION;
use crate::kube::{Client, RequestError, builtin_resource, name_of};
use crate::util::Text;

/// A caller who may not read namespaces gets `false`.
pub async fn is_openshift(client: &Client) -> Result<bool, RequestError> {
    match client.all(&builtin_resource::<Namespace>()).get(OPENSHIFT_NAMESPACE).await {
        Err(error) if error.is_forbidden() => Ok(false),
        namespace => Ok(namespace?.is_some()),
    }
}

/// ovnkube's configuration file, from the ConfigMap in `namespace`. Without one, no setting is on.
pub async fn config_file(client: &Client, namespace: &str) -> Result<ConfigFile, RequestError> {
    let config_maps = client.namespaced(namespace, &builtin_resource::<ConfigMap>());
    let Some(config_map) = config_maps.get(CONFIG_MAP).await? else {
        return Ok(ConfigFile::default());
    };
    let text = config_map.data["data"][CONFIG_FILE_KEY].as_str().unwrap_or_default();
    // ovnkube does not start with such a file, so it cannot say what the running one does.
    Ok(ConfigFile::parse(text).unwrap_or_else(|error| {
        warn!("ignoring {CONFIG_FILE_KEY} in the ConfigMap {namespace}/{CONFIG_MAP}: {error}");
        ConfigFile::default()
    }))
}

pub async fn network_connects(client: &Client) -> Result<Vec<DynamicObject>, RequestError> {
    let resource = ApiResource {
        group: "k8s.ovn.org".into(),
        version: "v1".into(),
        api_version: "k8s.ovn.org/v1".into(),
        kind: "ClusterNetworkConnect".into(),
        plural: "clusternetworkconnects".into(),
    };
    client.all(&resource).list().await
}

/// The networks whose Services other networks reach, each with its `ClusterNetworkConnect`. A key is the network's
/// topology and number, such as `layer3_7`.
pub fn connected_networks(connects: &[DynamicObject]) -> HashMap<String, Text> {
    let mut connected = HashMap::new();
    for connect in connects {
        let kinds = connect.data["spec"]["connectivity"].as_array();
        if !kinds.is_some_and(|kinds| kinds.contains(&"ServiceNetwork".into())) {
            continue;
        }
        let Some(annotation) = connect.annotations().get(CONNECTED_NETWORKS_ANNOTATION) else {
            continue;
        };
        let networks: HashMap<String, Value> = serde_json::from_str(annotation).unwrap_or_default();
        for network in networks.into_keys() {
            connected.insert(network, name_of(connect).name);
        }
    }
    connected
}
