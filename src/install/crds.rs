//! Installs and upgrades the agent's CRDs. ovn-kubernetes and Antrea have CRDs of the same names,
//! which are never touched. None is ever deleted, since that would delete its objects.

use serde_json::{Value, json};

use crate::k8s::{Client, RequestError};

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
    for text in [EGRESS_SERVICES, EXTERNAL_IP_POOLS] {
        let wanted: Value = serde_saphyr::from_str(text).expect("a test reads these");
        let name = wanted["metadata"]["name"].as_str().unwrap_or_default();
        let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}");
        match client.get(&path).await? {
            None => _ = client.apply(&path, &wanted).await?,
            Some(present) => {
                let Some(patch) = upgrade(&present, &wanted) else { continue };
                client.patch(&path, &patch).await?;
            }
        }
        tracing::info!("installed the CRD {name}");
    }
    Ok(())
}

/// The patch for a CRD that is the agent's and is not as this version has it.
fn upgrade(present: &Value, wanted: &Value) -> Option<Value> {
    if present.pointer(SIGNATURE_AT)? != SIGNATURE {
        return None;
    }
    let managed = |crd: &Value| {
        let spec = &crd["spec"];
        json!({"versions": spec["versions"], "names": {"shortNames": spec["names"]["shortNames"]}})
    };
    let metadata = json!({"resourceVersion": present["metadata"]["resourceVersion"]});
    (managed(present) != managed(wanted))
        .then(|| json!({"metadata": metadata, "spec": managed(wanted)}))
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
