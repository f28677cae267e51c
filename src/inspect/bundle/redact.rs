//! Takes out of an object whatever may be a secret.

use serde_json::{Map, Value, json};

use crate::ovnkube::keys::POD_NETWORKS_ANNOTATION;
use crate::pools::api::metallb::LAST_GOOD_SPEC_ANNOTATION;

/// The domains of the annotations that the agent reads. Others may hold anything, such as a copy of their object.
const READ_DOMAINS: [&str; 11] = [
    "endpoints.kubernetes.io",
    "k8s.ovn.org",
    "metallb.io",
    "metallb.universe.tf",
    "networking.cozystack.io",
    "ovn-nb-agent",
    "service.antrea.io",
    "service.beta.kubernetes.io",
    "service.cilium.io",
    "service.kubernetes.io",
    "traffic-policy.network.alpha.openshift.io",
];
const SECRET_WORDS: [&str; 6] = ["password", "passwd", "secret", "token", "credential", "key"];
/// The fields that the agent reads of a `NetworkAttachmentDefinition`'s configuration.
const READ_NETWORK_FIELDS: [&str; 7] =
    ["type", "role", "name", "topology", "subnets", "transport", "uplink"];
const REDACTED: &str = "redacted";

pub fn redact(mut object: Value) -> Value {
    match object["kind"].as_str() {
        Some("Pod") => object = essentials_of_pod(&object),
        Some("NetworkAttachmentDefinition") => redact_network_config(&mut object),
        Some("BGPPeer") => stand_in_for_secret(&mut object),
        _ => {}
    }
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.remove("managedFields");
    }
    if let Some(annotations) =
        object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut)
    {
        // This one is a copy of its object's `spec`.
        annotations.remove(LAST_GOOD_SPEC_ANNOTATION);
        for (_, value) in annotations.iter_mut().filter(|(key, _)| !is_kept(key)) {
            *value = REDACTED.into();
        }
    }
    redact_passwords(&mut object);
    object
}

fn is_kept(annotation: &str) -> bool {
    let (domain, name) = annotation.split_once('/').unwrap_or_default();
    let is_read = READ_DOMAINS.contains(&domain) || name == "idled-at";
    is_read && !SECRET_WORDS.iter().any(|word| name.to_lowercase().contains(word))
}

/// The configuration is JSON within a string, and a plugin's may have a password.
fn redact_network_config(definition: &mut Value) {
    let Some(config) = definition.pointer_mut("/spec/config") else { return };
    let mut fields: Map<String, Value> =
        config.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    fields.retain(|key, _| READ_NETWORK_FIELDS.contains(&key.as_str()));
    *config = Value::Object(fields).to_string().into();
}

/// A bundle has no Secret, and a peer whose Secret is missing would seem to have no session.
fn stand_in_for_secret(peer: &mut Value) {
    let has_secret = peer.pointer("/spec/passwordSecret/name").is_some_and(|name| name != "");
    if has_secret && let Some(spec) = peer["spec"].as_object_mut() {
        spec.remove("passwordSecret");
        spec.insert("password".into(), REDACTED.into());
    }
}

/// A Pod's commands, environment and annotations may hold anything, so only what the agent reads is kept.
fn essentials_of_pod(pod: &Value) -> Value {
    let mut kept = json!({});
    let fields = [
        (
            "metadata",
            &["name", "namespace", "uid", "labels", "creationTimestamp", "deletionTimestamp"][..],
        ),
        ("spec", &["nodeName", "hostNetwork", "nodeSelector"]),
        ("status", &["phase", "podIP", "podIPs", "conditions"]),
    ];
    for (section, names) in fields {
        for &name in names.iter().filter(|&name| !pod[section][name].is_null()) {
            kept[section][name] = pod[section][name].clone();
        }
    }
    if let Some(networks) = pod["metadata"]["annotations"].get(POD_NETWORKS_ANNOTATION) {
        kept["metadata"]["annotations"][POD_NETWORKS_ANNOTATION] = networks.clone();
    }
    kept["apiVersion"] = "v1".into();
    kept["kind"] = "Pod".into();
    kept
}

/// A `BGPPeer` has a `password`, and so has each neighbour of an `FRRConfiguration`.
fn redact_passwords(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(redact_passwords),
        Value::Object(fields) => {
            if let Some(password) =
                fields.get_mut("password").filter(|password| password.is_string())
            {
                *password = REDACTED.into();
            }
            fields.values_mut().for_each(redact_passwords);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn every_annotation_that_the_agent_reads_is_kept() {
        let (_, table) =
            include_str!("../../../docs/reference.md").split_once("\n## Annotations\n").unwrap();
        let rows = table.lines().take_while(|line| !line.starts_with("## "));
        let rows = rows.filter_map(|line| line.strip_prefix("| `")?.split_once("` | "));
        let annotations: Vec<_> =
            rows.filter(|(_, rest)| !rest.split('|').next().unwrap().contains("label")).collect();
        assert!(annotations.len() > 40);
        for (key, _) in annotations {
            assert!(is_kept(key), "{key}");
        }
    }

    #[test]
    fn no_secret_stays_and_what_the_agent_reads_does() {
        let peer = || bgp_peer("router", "192.0.2.1");
        let routers = json!([{"neighbors": [{"address": "192.0.2.1", "password": "s3cret"}]}]);
        let environment = json!([{"name": "A", "value": "s3cret"}]);
        for (object, kept) in [
            (peer().set("spec.password", "s3cret"), "192.0.2.1"),
            (
                peer()
                    .annotate("kapp.k14s.io/original", r#"{"password":"s3cret"}"#)
                    .annotate(LAST_GOOD_SPEC_ANNOTATION, "s3cret"),
                "192.0.2.1",
            ),
            (peer().set("spec.passwordSecret.name", "md5"), r#""password":"redacted""#),
            (
                attachment("red", "red_net", "layer3", 1)
                    .set("spec.config", r#"{"role":"primary","ipam":{"etcd_password":"s3cret"}}"#),
                "primary",
            ),
            (metallb("FRRConfiguration", "n1").set("spec.bgp.routers", routers), "192.0.2.1"),
            (
                web()
                    .annotate("example.com/apiKey", "s3cret")
                    .annotate("ovn-nb-agent/ports", "all"),
                "ports\":\"all",
            ),
            (
                pod("p", 1, 3).set("spec.containers.0.env", environment).annotate("a", "s3cret"),
                "10.244.1.3",
            ),
        ] {
            let text = redact(object.into()).to_string();
            assert!(!text.contains("s3cret") && text.contains(kept), "{text}");
        }
    }
}
