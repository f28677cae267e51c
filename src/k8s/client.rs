//! The connection to the API server.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use kube::client::retry::RetryPolicy;
use kube::config::{KubeConfigOptions, Kubeconfig};
use tower::retry::Retry;

use crate::base::text::digest;

/// The API server ends a request of its own accord after a minute, and so does each watch.
const LONGEST_SILENCE: Duration = Duration::from_secs(70);

/// A client that can say in its errors which server it talks to.
#[derive(Clone)]
pub struct Client {
    /// It repeats a request that gets status 429, 503 or 504, for up to minutes.
    pub(super) inner: kube::Client,
    /// The same connections, for requests to which such a status is the answer.
    pub(super) without_retries: kube::Client,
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
    pub(super) message: String,
    /// The message without the action and the advice.
    pub cause: String,
}

impl RequestError {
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
                let file = Kubeconfig::read_from(path).map_err(plain).with_context(unusable)?;
                kube::Config::from_custom_kubeconfig(file, &options)
                    .await
                    .map_err(plain)
                    .with_context(unusable)?
            }
            (None, Some(name)) => (kube::Config::from_kubeconfig(&options).await.map_err(plain))
                .with_context(|| format!("cannot use the kubeconfig's context {name}"))?,
            (None, None) => (kube::Config::infer().await.map_err(plain))
                .context("found no cluster; give --kubeconfig, or manifests with -f")?,
        };
        config.connect_timeout = Some(Duration::from_secs(5));
        config.read_timeout = Some(LONGEST_SILENCE);
        config.default_retry = false;
        Self::connect(config.into())
    }

    /// The connections belong to the present Tokio runtime.
    fn connect(config: Arc<kube::Config>) -> anyhow::Result<Self> {
        let without_retries: kube::Client =
            (kube::Config::clone(&config).try_into().map_err(plain))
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

    /// What tells this cluster from others, even while its API server is down.
    pub fn cluster_id(&self) -> String {
        match &self.config.root_cert {
            Some(authorities) => digest(&format!("{authorities:?}")),
            None => digest(&self.config.cluster_url.to_string()),
        }
    }

    /// A client for the same server, with connections of its own on the present runtime.
    pub(super) fn duplicate(&self) -> anyhow::Result<Self> {
        Self::connect(self.config.clone())
    }

    /// A client that calls `answered` whenever the server grants a request, or knows no such kind.
    pub(super) fn observed(&self, answered: impl Fn() + Clone + Send + 'static) -> kube::Client {
        let inner = self.inner.clone();
        let service = tower::service_fn(move |request| {
            let (inner, answered) = (inner.clone(), answered.clone());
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

    /// Describes the failure of `action`, with what to do about it.
    pub(super) fn explain(&self, action: &str, error: &kube::Error) -> RequestError {
        let server = &self.config.cluster_url;
        let kube::Error::Api(status) = error else {
            let cause =
                std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
            let cause = cause.last().map(ToString::to_string).unwrap_or_default();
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

/// `kube`'s errors repeat their causes in their own text.
fn plain(error: impl std::fmt::Display) -> anyhow::Error {
    anyhow::anyhow!("{error}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::Watches;

    #[tokio::test]
    async fn a_list_that_is_never_answered_is_reported_and_tried_again() {
        let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (file, address) =
            (tempfile::NamedTempFile::new().unwrap(), server.local_addr().unwrap());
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
        let news = tokio::time::timeout(2 * LONGEST_SILENCE, watches.next()).await.unwrap();
        let complaint = news.unwrap_err().to_string();
        assert!(
            complaint.starts_with("cannot list") && complaint.contains("timed out"),
            "{complaint}"
        );
        tokio::time::resume();
        server.accept().await.unwrap();
    }
}
