//! Fills the chart's Secret, which `helm template` leaves empty so that its renderings are equal.

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;
use uuid::Uuid;

use crate::kube::{Client, RequestError, builtin_resource};
use crate::util::Name;

pub async fn ensure(client: &Client, Name { namespace, name }: &Name) -> Result<(), RequestError> {
    let secrets = client.namespaced(namespace, &builtin_resource::<Secret>());
    let Some(secret) = secrets.get(name).await? else { return Ok(()) };
    if secret.data["data"]["key"].is_string() {
        return Ok(());
    }
    // Each UUID has 122 bits from the operating system's generator.
    let key = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
    let version = &secret.metadata.resource_version;
    let patch = json!({"metadata": {"resourceVersion": version}, "stringData": {"key": key}});
    secrets.strategic_patch(name, &patch).await?;
    tracing::info!("put a new cluster key into the Secret {namespace}/{name}");
    Ok(())
}
