//! Requests to a pod, through the API server's subresources `pods/proxy` and `pods/log`.

use axum::http::HeaderValue;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, LogParams};
use kube::core::{Request, Resource};
use serde_json::Value;

use super::client::{Client, RequestError};
use crate::util::Name;

impl Client {
    /// The last lines of a container's log. A pod with one container needs none named.
    pub async fn log_of_pod(
        &self,
        pod: &Name,
        container: Option<&str>,
        lines: i64,
    ) -> Result<String, RequestError> {
        let pods = Api::<Pod>::namespaced(self.without_retries.clone(), &pod.namespace);
        let parameters = LogParams {
            container: container.map(String::from),
            tail_lines: Some(lines),
            ..LogParams::default()
        };
        let path = format!("{}/{}/log", pods.resource_url(), pod.name);
        self.send_with_timeout("get", &path, pods.logs(&pod.name, &parameters)).await
    }

    /// Gets JSON over HTTPS from a pod's port. `target` is a path without its first slash, and may have a query.
    ///
    /// The request is never repeated, because a status such as 503 is the pod's answer.
    pub async fn get_from_pod(
        &self,
        pod: &Name,
        port: u64,
        target: &str,
        (header_name, header_value): (&'static str, &str),
    ) -> Result<Value, RequestError> {
        let pods = Request::new(Pod::url_path(&(), Some(pod.namespace.as_str())));
        let endpoint = format!("https:{}:{port}", pod.name);
        let subresource = format!("proxy/{target}");
        let send = async {
            let mut request =
                pods.get_subresource(&subresource, &endpoint).map_err(kube::Error::BuildRequest)?;
            let value = HeaderValue::from_str(header_value)
                .map_err(|error| kube::Error::HttpError(error.into()))?;
            request.headers_mut().insert(header_name, value);
            self.without_retries.request::<Value>(request).await
        };
        let without_query = subresource.split('?').next().unwrap_or_default();
        let path = format!("{}/{endpoint}/{without_query}", pods.url_path);
        self.send_with_timeout("get", &path, send).await
    }
}
