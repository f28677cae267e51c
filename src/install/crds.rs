//! Installs and upgrades the agent's CRDs. ovn-kubernetes and Antrea have CRDs of the same names,
//! which are never touched. None is ever deleted, since that would delete its objects.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use crate::kube::{Client, RequestError, builtin_resource};

pub const EGRESS_SERVICES: &str =
    include_str!("../../deploy/chart/definitions/egressservices.yaml");
pub const EXTERNAL_IP_POOLS: &str =
    include_str!("../../deploy/chart/definitions/externalippools.yaml");

/// A label would outlast another project's `apply` over the agent's CRD, but the schema would not.
/// So a CRD is the agent's if it has this description, which every release has had.
const SIGNATURE: &str = "The nodes that may be chosen. All, if it is empty.";
const SIGNATURE_AT: &str =
    "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/nodeSelector/description";

pub async fn ensure(client: &Client) -> Result<(), RequestError> {
    let crds = client.all(&builtin_resource::<CustomResourceDefinition>());
    for text in [EGRESS_SERVICES, EXTERNAL_IP_POOLS] {
        let desired: Value = serde_saphyr::from_str(text).expect("a test reads these");
        let name = desired["metadata"]["name"].as_str().unwrap_or_default();
        if let Some(present) = crds.get(name).await? {
            let Some(patch) = upgrade_patch(&present, &desired) else { continue };
            crds.merge_patch(name, &patch).await?;
        } else {
            crds.apply(name, &desired).await?;
        }
        tracing::info!("installed the CRD {name}");
    }
    Ok(())
}

/// Returns a patch if the CRD is the agent's and differs from this version's.
fn upgrade_patch(present: &DynamicObject, desired: &Value) -> Option<Value> {
    if present.data.pointer(SIGNATURE_AT)? != SIGNATURE {
        return None;
    }
    let spec = managed_fields(&desired["spec"]);
    if managed_fields(&present.data["spec"]) == spec {
        return None;
    }
    Some(json!({"metadata": {"resourceVersion": present.metadata.resource_version}, "spec": spec}))
}

/// The fields of a CRD's `spec` that an upgrade may change.
fn managed_fields(spec: &Value) -> Value {
    json!({"versions": spec["versions"], "names": {"shortNames": spec["names"]["shortNames"]}})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_crd_has_the_signature_and_no_short_name() {
        for text in [EGRESS_SERVICES, EXTERNAL_IP_POOLS] {
            let crd: Value = serde_saphyr::from_str(text).unwrap();
            assert_eq!(crd.pointer(SIGNATURE_AT).unwrap(), SIGNATURE);
            assert_eq!(crd["spec"]["names"]["shortNames"], Value::Null);
        }
    }
}
