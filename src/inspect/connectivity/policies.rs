//! Which pods a NetworkPolicy closes to clients that it does not name.

use std::collections::HashMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DynamicObject, ResourceExt};
use serde::Deserialize;
use serde_json::Value;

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
            let Some(policy) = closing_policy(&policies, &labels) else { continue };
            let addresses = pod.data["status"]["podIPs"].as_array().into_iter().flatten();
            let addresses = addresses.filter_map(|entry| parse_address(entry["ip"].as_str()?));
            by_address.extend(addresses.map(|address| (address, policy.name_any().into())));
        }
        Ok(Self(by_address))
    }
}

/// Policies add up, so one rule that admits every client opens the pod whatever the others say.
fn closing_policy<'a>(policies: &'a [DynamicObject], labels: &Labels) -> Option<&'a DynamicObject> {
    let selecting: Vec<_> =
        policies.iter().filter(|policy| limits_ingress(policy, labels)).collect();
    let mut rules =
        selecting.iter().filter_map(|policy| policy.data["spec"]["ingress"].as_array()).flatten();
    let is_unlimited = |list: &Value| list.as_array().is_none_or(Vec::is_empty);
    if rules.any(|rule| is_unlimited(&rule["from"]) && is_unlimited(&rule["ports"])) {
        return None;
    }
    selecting.first().copied()
}

fn limits_ingress(policy: &DynamicObject, labels: &Labels) -> bool {
    let spec = &policy.data["spec"];
    let mut types = spec["policyTypes"].as_array().into_iter().flatten();
    let selector = Selector::deserialize(&spec["podSelector"]).unwrap_or_default();
    types.any(|kind| kind == "Ingress") && selector.matches(labels)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_closed_unless_some_rule_admits_everyone() {
        for (rules_by_policy, is_closed) in [
            (json!([]), false),
            (json!([null]), true),
            (json!([[{"ports": [{"port": 80}]}]]), true),
            (json!([null, [{}]]), false),
        ] {
            let policy = |rules| {
                let spec = json!({"podSelector": {}, "policyTypes": ["Ingress"], "ingress": rules});
                DynamicObject::deserialize(json!({"metadata": {}, "spec": spec})).unwrap()
            };
            let policies: Vec<_> = rules_by_policy.as_array().unwrap().iter().map(policy).collect();
            assert_eq!(
                closing_policy(&policies, &Labels::default()).is_some(),
                is_closed,
                "{rules_by_policy}"
            );
        }
    }
}
