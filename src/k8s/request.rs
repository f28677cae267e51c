//! Plain JSON requests, for the objects that are only looked at once.

use std::time::Duration;

use axum::http::{Method, Request};
use serde_json::Value;

use super::client::{Client, RequestError};
use crate::base::AGENT;

const TIMEOUT: Duration = Duration::from_secs(15);

impl Client {
    /// Nothing, if it does not exist.
    pub async fn get(&self, path: &str) -> Result<Option<Value>, RequestError> {
        unless_absent(self.request(Method::GET, path, None, None).await)
    }

    /// The items that a label selector matches. A kind that is not installed has none.
    pub async fn list(&self, path: &str, selector: &str) -> Result<Vec<Value>, RequestError> {
        let (mut items, mut next) = (Vec::new(), String::new());
        loop {
            let query =
                query(&[("limit", "500"), ("labelSelector", selector), ("continue", &next)]);
            let mut page = self.get(&format!("{path}?{query}")).await?.unwrap_or_default();
            items.extend(
                page.get_mut("items")
                    .and_then(Value::as_array_mut)
                    .into_iter()
                    .flat_map(std::mem::take),
            );
            next = page["metadata"]["continue"].as_str().unwrap_or_default().into();
            if next.is_empty() {
                return Ok(items);
            }
        }
    }

    pub async fn create(&self, path: &str, body: &Value) -> Result<Value, RequestError> {
        self.request(Method::POST, path, Some(("application/json", body)), None).await
    }

    /// Creates an object by server-side apply, which unlike a POST can be granted for one name.
    pub async fn apply(&self, path: &str, body: &Value) -> Result<Value, RequestError> {
        let path = format!("{path}?fieldManager={AGENT}");
        self.request(Method::PATCH, &path, Some(("application/apply-patch+yaml", body)), None).await
    }

    /// Returns the patched object, or nothing if it does not exist.
    pub async fn patch(&self, path: &str, body: &Value) -> Result<Option<Value>, RequestError> {
        // Only built-in kinds take a strategic patch, which merges lists by their keys.
        let is_custom = path.split('/').nth(2).is_some_and(|group| group.contains('.'));
        let kind = if is_custom {
            "application/merge-patch+json"
        } else {
            "application/strategic-merge-patch+json"
        };
        unless_absent(self.request(Method::PATCH, path, Some((kind, body)), None).await)
    }

    pub async fn delete(&self, path: &str) -> Result<(), RequestError> {
        unless_absent(self.request(Method::DELETE, path, None, None).await).map(drop)
    }

    /// For the API server's proxy to a pod, whose refusal is its answer and is not asked for again.
    pub async fn get_with(&self, path: &str, header: (&str, &str)) -> Result<Value, RequestError> {
        self.request(Method::GET, path, None, Some(header)).await
    }

    async fn request(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
        header: Option<(&str, &str)>,
    ) -> Result<Value, RequestError> {
        let action = format!(
            "{} {}",
            method.as_str().to_lowercase(),
            path.split('?').next().unwrap_or(path)
        );
        let mut request = Request::builder().method(method).uri(path);
        for (name, value) in header.into_iter().chain(body.map(|(kind, _)| ("content-type", kind)))
        {
            request = request.header(name, value);
        }
        let send = async {
            let request =
                request.body(body.map(|(_, it)| it.to_string().into()).unwrap_or_default());
            let client = if header.is_some() { &self.without_retries } else { &self.inner };
            let answer = client.request(request.map_err(kube::Error::HttpError)?);
            tokio::time::timeout(TIMEOUT, answer)
                .await
                .map_err(|late| kube::Error::Service(late.into()))?
        };
        send.await.map_err(|error| self.explain(&action, &error))
    }
}

pub fn query(pairs: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

fn unless_absent(answer: Result<Value, RequestError>) -> Result<Option<Value>, RequestError> {
    match answer {
        Err(error) if error.code == Some(404) => Ok(None),
        other => other.map(Some),
    }
}
