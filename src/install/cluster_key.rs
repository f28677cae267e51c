//! Fills the chart's Secret, which `helm template` leaves empty so that its renderings are equal.

use serde_json::json;
use uuid::Uuid;

use crate::base::Name;
use crate::k8s::{Client, RequestError};

pub async fn ensure(client: &Client, Name { namespace, name }: &Name) -> Result<(), RequestError> {
    let path = format!("/api/v1/namespaces/{namespace}/secrets/{name}");
    let Some(secret) = client.get(&path).await? else { return Ok(()) };
    if secret["data"]["key"].is_string() {
        return Ok(());
    }
    // Each has 122 bits from the operating system's generator.
    let key = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
    let version = &secret["metadata"]["resourceVersion"];
    let patch = json!({"metadata": {"resourceVersion": version}, "stringData": {"key": key}});
    client.patch(&path, &patch).await?;
    tracing::info!("put a new cluster key into the Secret {namespace}/{name}");
    Ok(())
}
