//! Keeps objects as the API server does, as far as the scenarios need that.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::controller::{Patch, Target, Verb};
use crate::testing::name;
use crate::util::Name;

const CLUSTER_SCOPED_KINDS: [&str; 3] = ["Node", "Namespace", "ExternalIPPool"];

#[derive(Default)]
pub struct ApiServer {
    objects: BTreeMap<(String, Name), Value>,
    revision: i64,
    /// What a watch has yet to deliver: each object, with whether it still exists.
    watch_events: Vec<(Value, bool)>,
}

impl ApiServer {
    pub fn take_watch_events(&mut self) -> Vec<(Value, bool)> {
        std::mem::take(&mut self.watch_events)
    }

    pub fn apply(&mut self, object: &Value) {
        let kind = object["kind"].as_str().expect("an object has no kind");
        let metadata = &object["metadata"];
        let own_name = metadata["name"].as_str().expect("an object has no name");
        let namespace = metadata["namespace"].as_str().unwrap_or("default");
        self.merge(kind, &scoped(kind, Name::new(namespace, own_name)), object);
    }

    /// Takes `KIND NAME` or `KIND NAMESPACE/NAME`.
    pub fn delete(&mut self, reference: &str) {
        let (kind, object_name) = reference.split_once(' ').expect("write KIND NAME");
        self.remove(kind, &scoped(kind, name(object_name)));
    }

    /// Carries out one of the leader's patches, and describes it.
    pub fn receive(&mut self, patch: &Patch) -> String {
        let (kind, name) = kind_and_name(&patch.target);
        let mut body = patch.body.clone();
        let conditions = body.pointer_mut("/status/conditions").and_then(Value::as_array_mut);
        for condition in conditions.into_iter().flatten() {
            condition.as_object_mut().unwrap().remove("lastTransitionTime");
        }
        match patch.verb {
            Verb::Patch => {
                self.merge(kind, name, &body);
                format!("patch {kind} {name} {body}")
            }
            Verb::Put => {
                self.objects.remove(&(kind.into(), name.clone()));
                self.merge(kind, name, &body);
                format!("put {kind} {name} {}", body.get("spec").unwrap_or(&body))
            }
            Verb::Delete => {
                self.remove(kind, name);
                format!("delete {kind} {name}")
            }
        }
    }

    fn merge(&mut self, kind: &str, name: &Name, patch: &Value) {
        self.revision += 1;
        let object = self.objects.entry((kind.into(), name.clone())).or_insert_with(|| {
            // Age decides conflicts, so an object that comes later in a file is younger.
            let created = Timestamp::from_second(self.revision).unwrap();
            json!({"kind": kind, "metadata": {
                "namespace": name.namespace, "uid": self.revision.to_string(), "creationTimestamp": created,
            }})
        });
        merge(object, patch);
        object["metadata"]["resourceVersion"] = self.revision.to_string().into();
        self.watch_events.push((object.clone(), true));
    }

    fn remove(&mut self, kind: &str, name: &Name) {
        let removed = self.objects.remove(&(kind.into(), name.clone()));
        self.watch_events.push((removed.unwrap_or_else(|| panic!("no {kind} {name}")), false));
    }
}

fn scoped(kind: &str, name: Name) -> Name {
    if CLUSTER_SCOPED_KINDS.contains(&kind) { Name::global(&name.name) } else { name }
}

fn kind_and_name(target: &Target) -> (&'static str, &Name) {
    match target {
        Target::Service(name) => ("Service", name),
        Target::EgressService(name) => ("EgressService", name),
        Target::Node(name) => ("Node", name),
        Target::Pool(name) if name.namespace.is_empty() => ("ExternalIPPool", name),
        Target::Pool(name) => ("IPAddressPool", name),
        Target::FrrConfiguration(name) => ("FRRConfiguration", name),
        Target::Secret(name) => ("Secret", name),
    }
}

/// A JSON merge patch (RFC 7386), except that `conditions` are merged by their types.
fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(fields) = patch else {
        *target = patch.clone();
        return;
    };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        match value {
            Value::Null => _ = target.as_object_mut().and_then(|fields| fields.remove(key)),
            Value::Array(conditions) if key == "conditions" => {
                let mut merged = target[key].as_array().cloned().unwrap_or_default();
                for condition in conditions {
                    merged.retain(|present| present["type"] != condition["type"]);
                    if condition["$patch"] != "delete" {
                        merged.push(condition.clone());
                    }
                }
                target[key] = merged.into();
            }
            _ => merge(&mut target[key], value),
        }
    }
}
