//! Which pods a NetworkPolicy closes to clients that it does not name.

use std::collections::HashMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DynamicObject, ResourceExt};
use serde::Deserialize;

use crate::kube::{Client, Labels, RequestError, Selector, builtin_resource};
use crate::util::Text;
use crate::util::net::parse_address;

/// One policy for each address of such a pod.
#[derive(Default)]
pub struct Policies(pub(super) HashMap<IpAddr, Text>);

impl Policies {
    pub async fn list(client: &Client, namespace: &str) -> Result<Self, RequestError> {
        let policies =
            client.namespaced(namespace, &builtin_resource::<NetworkPolicy>()).list().await?;
        if policies.is_empty() {
            return Ok(Self::default());
        }
        let pods = client.namespaced(namespace, &builtin_resource::<Pod>()).list().await?;
        let mut by_address = HashMap::new();
        for pod in pods.iter().filter(|pod| pod.data["spec"]["hostNetwork"] != true) {
            let labels: Labels =
                pod.labels().iter().map(|(key, value)| (key.into(), value.into())).collect();
            let Some(policy) = policies.iter().find(|policy| limits_ingress(policy, &labels))
            else {
                continue;
            };
            let addresses = pod.data["status"]["podIPs"].as_array().into_iter().flatten();
            let addresses = addresses.filter_map(|entry| parse_address(entry["ip"].as_str()?));
            by_address.extend(addresses.map(|address| (address, policy.name_any().into())));
        }
        Ok(Self(by_address))
    }
}

fn limits_ingress(policy: &DynamicObject, labels: &Labels) -> bool {
    let spec = &policy.data["spec"];
    let mut types = spec["policyTypes"].as_array().into_iter().flatten();
    let selector = Selector::deserialize(&spec["podSelector"]).unwrap_or_default();
    types.any(|kind| kind == "Ingress") && selector.matches(labels)
}
