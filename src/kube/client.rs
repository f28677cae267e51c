//! The connection to the API server.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use kube::client::retry::RetryPolicy;
use kube::config::{KubeConfigOptions, Kubeconfig};
use tower::retry::Retry;

use crate::util::text::digest;

/// The API server ends a request of its own accord after a minute, and so does each watch.
const MAX_SILENCE: Duration = Duration::from_secs(70);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a single request may take, with all its retries.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// A client that can say in its errors which server it talks to.
#[derive(Clone)]
pub struct Client {
    /// This client repeats a request that gets status 429, 503 or 504, for up to minutes.
    pub inner: kube::Client,
    /// This client shares the connections of `inner`. It is for requests to which such a status is the answer.
    pub without_retries: kube::Client,
    config: Arc<kube::Config>,
    /// The namespace of the kubeconfig's context, or of the pod.
    pub namespace: String,
}

/// A request that the API server refused or never answered.
#[derive(Debug, Clone, Default, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct RequestError {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    pub message: String,
    /// The message without the action and the advice.
    pub cause: String,
}

/// The HTTP status for an object that has changed since it was read, or that already exists.
pub const CONFLICT: u16 = 409;

impl RequestError {
    pub fn is_forbidden(&self) -> bool {
        self.code == Some(403)
    }

    /// Whether the server was down or busy, so that the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        self.code.is_none_or(|code| code == 429 || code >= 500)
    }
}

impl Client {
    /// Finds the cluster as `kubectl` does, or from inside a pod.
    pub async fn new(kubeconfig: Option<&Path>, context: Option<&str>) -> anyhow::Result<Self> {
        let options =
            KubeConfigOptions { context: context.map(String::from), ..Default::default() };
        let mut config = match (kubeconfig, context) {
            (Some(path), _) => {
                let unusable = || format!("cannot use the kubeconfig {}", path.display());
                let file =
                    Kubeconfig::read_from(path).map_err(without_causes).with_context(unusable)?;
                let config = kube::Config::from_custom_kubeconfig(file, &options).await;
                config.map_err(without_causes).with_context(unusable)?
            }
            (None, Some(name)) => {
                let unusable = || format!("cannot use the kubeconfig's context {name}");
                let config = kube::Config::from_kubeconfig(&options).await;
                config.map_err(without_causes).with_context(unusable)?
            }
            (None, None) => {
                let config = kube::Config::infer().await.map_err(without_causes);
                config.context("found no cluster; give --kubeconfig, or manifests with -f")?
            }
        };
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.read_timeout = Some(MAX_SILENCE);
        config.default_retry = false;
        Self::connect(config.into())
    }

    /// The connections belong to the present Tokio runtime.
    fn connect(config: Arc<kube::Config>) -> anyhow::Result<Self> {
        let without_retries = kube::Client::try_from(kube::Config::clone(&config))
            .map_err(without_causes)
            .with_context(|| format!("cannot make a client for {}", config.cluster_url))?;
        let shared = without_retries.clone();
        let send = tower::service_fn(move |request| {
            let shared = shared.clone();
            async move { shared.send(request).await.map_err(tower::BoxError::from) }
        });
        let namespace = config.default_namespace.clone();
        let inner = kube::Client::new(Retry::new(RetryPolicy::server_retry(), send), &namespace);
        Ok(Self { inner, without_retries, namespace, config })
    }

    pub fn host_and_port(&self) -> (String, u16) {
        let url = &self.config.cluster_url;
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        (host.into(), url.port_u16().unwrap_or(443))
    }

    /// A digest that tells this cluster from others, even while its API server is down.
    pub fn cluster_id(&self) -> String {
        match &self.config.root_cert {
            Some(authorities) => digest(&format!("{authorities:?}")),
            None => digest(&self.config.cluster_url.to_string()),
        }
    }

    /// A client for the same server, with connections of its own on the present runtime.
    pub fn duplicate(&self) -> anyhow::Result<Self> {
        Self::connect(self.config.clone())
    }

    /// A client that calls `answered` whenever the server grants a request, or knows no such kind.
    pub fn observed(&self, answered: impl Fn() + Clone + Send + 'static) -> kube::Client {
        let inner = self.inner.clone();
        let service = tower::service_fn(move |request| {
            let inner = inner.clone();
            let answered = answered.clone();
            async move {
                let response = inner.send(request).await?;
                if response.status().is_success() || response.status() == 404 {
                    answered();
                }
                Ok::<_, kube::Error>(response)
            }
        });
        kube::Client::new(service, &self.namespace)
    }

    /// The minor version of Kubernetes, if the server gives one that can be read.
    pub async fn minor_version(&self) -> Result<Option<u32>, RequestError> {
        let answer =
            self.send_with_timeout("get", "/version", self.inner.apiserver_version()).await;
        let Some(version) = none_if_not_found(answer)? else { return Ok(None) };
        Ok(version.minor.trim_end_matches('+').parse().ok())
    }

    /// Waits for a single request. `method` and `path` only name it in the error.
    pub(super) async fn send_with_timeout<T>(
        &self,
        method: &str,
        path: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, RequestError> {
        let answer = match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(answer) => answer,
            Err(elapsed) => Err(kube::Error::Service(elapsed.into())),
        };
        answer.map_err(|error| self.explain(&format!("{method} {path}"), &error))
    }

    /// Describes the failure of `action`, with what to do about it.
    pub fn explain(&self, action: &str, error: &kube::Error) -> RequestError {
        let server = &self.config.cluster_url;
        let kube::Error::Api(status) = error else {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| {
                cause.source()
            });
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            let message =
                format!("cannot {action} at {server}: {cause}; check the address and the server");
            return RequestError { code: None, message, cause };
        };
        let advice = match status.code {
            401 => "; check the credentials",
            403 => "; grant it through RBAC",
            _ => "",
        };
        let message = format!("{server} refused to {action}: {}{advice}", status.message);
        RequestError { code: Some(status.code), message, cause: status.message.clone() }
    }
}

/// Takes status 404 to mean that the object, or its kind, does not exist.
pub(super) fn none_if_not_found<T>(
    answer: Result<T, RequestError>,
) -> Result<Option<T>, RequestError> {
    match answer {
        Ok(found) => Ok(Some(found)),
        Err(error) if error.code == Some(404) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Keeps only an error's text, because `kube`'s errors already repeat their causes there.
fn without_causes(error: impl std::fmt::Display) -> anyhow::Error {
    anyhow::anyhow!("{error}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Watches;

    #[tokio::test]
    async fn a_list_that_is_never_answered_is_reported_and_tried_again() {
        let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = server.local_addr().unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let kubeconfig = format!(
            "{{current-context: a, contexts: [{{name: a, context: {{cluster: a}}}}],
              clusters: [{{name: a, cluster: {{server: 'http://{address}'}}}}]}}"
        );
        std::fs::write(&file, kubeconfig).unwrap();
        let client = Client::new(Some(file.path()), None).await.unwrap();
        let mut watches = Watches::for_services(client, &Default::default(), Default::default());
        let mut hung = Vec::new();
        for _kind in ["Service", "EndpointSlice", "Node", "Namespace"] {
            let (connection, _) = server.accept().await.unwrap();
            connection.readable().await.unwrap();
            hung.push(connection);
        }
        tokio::time::pause();
        let event = tokio::time::timeout(2 * MAX_SILENCE, watches.next()).await.unwrap();
        let error = event.unwrap_err().to_string();
        assert!(error.starts_with("cannot list") && error.contains("timed out"), "{error}");
        tokio::time::resume();
        server.accept().await.unwrap();
    }
}
