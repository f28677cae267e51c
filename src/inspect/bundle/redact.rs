//! Takes out of an object whatever may be a secret.

use serde_json::{Value, json};

use crate::ovnkube::keys::POD_NETWORKS_ANNOTATION;
use crate::pools::api::metallb::LAST_GOOD_SPEC_ANNOTATION;

/// These annotations hold a copy of their object's `spec`.
const COPIES: [&str; 2] =
    ["kubectl.kubernetes.io/last-applied-configuration", LAST_GOOD_SPEC_ANNOTATION];
const SECRET_WORDS: [&str; 6] = ["password", "passwd", "secret", "token", "credential", "key"];
const REDACTED: &str = "redacted";

pub fn redact(mut object: Value) -> Value {
    if object["kind"] == "Pod" {
        object = essentials_of_pod(&object);
    }
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.remove("managedFields");
    }
    if let Some(annotations) =
        object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut)
    {
        annotations.retain(|key, _| !COPIES.contains(&key.as_str()));
        for (key, value) in annotations {
            if SECRET_WORDS.iter().any(|word| key.to_lowercase().contains(word)) {
                *value = REDACTED.into();
            }
        }
    }
    redact_passwords(&mut object);
    object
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
    fn no_secret_stays_and_what_the_agent_reads_does() {
        let peer = || bgp_peer("router", "192.0.2.1");
        let routers = json!([{"neighbors": [{"address": "192.0.2.1", "password": "s3cret"}]}]);
        let environment = json!([{"name": "A", "value": "s3cret"}]);
        for (object, kept) in [
            (peer().set("spec.password", "s3cret"), "192.0.2.1"),
            (
                peer()
                    .annotate(COPIES[0], r#"{"password":"s3cret"}"#)
                    .annotate(COPIES[1], "s3cret"),
                "192.0.2.1",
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
