//! A client of an API server, for objects as JSON.

use futures::StreamExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

pub struct Api {
    pub client: kube::Client,
    pub runtime: tokio::runtime::Runtime,
}

impl Api {
    /// Takes the text of a kubeconfig.
    pub fn of(kubeconfig: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (file, options) =
            (Kubeconfig::from_yaml(kubeconfig).unwrap(), KubeConfigOptions::default());
        let client = runtime.block_on(async {
            let mut config = kube::Config::from_custom_kubeconfig(file, &options).await.unwrap();
            config.disable_compression = true;
            config.try_into().unwrap()
        });
        Self { client, runtime }
    }

    pub async fn send(&self, method: &str, path: &str, body: &Value) -> kube::Result<Value> {
        let kind =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        let request =
            axum::http::Request::builder().method(method).uri(path).header("content-type", kind);
        Ok(serde_json::from_str(&self.client.request_text(request.body(body).unwrap()).await?)
            .unwrap_or_default())
    }

    pub fn request(&self, method: &str, path: &str, body: &Value) -> kube::Result<Value> {
        self.runtime.block_on(self.send(method, path, body))
    }

    /// Creates an object or replaces it, with its status if it has one.
    pub async fn write(&self, object: Value) -> kube::Result<()> {
        let (collection, path) = paths(&object);
        match self.send("POST", &collection, &object).await {
            Err(kube::Error::Api(status)) if status.code == 409 && object["kind"] == "Pod" => {
                Value::Null
            }
            Err(kube::Error::Api(status))
                if status.code == 409 || status.message.contains("already allocated") =>
            {
                let mut object = object.clone();
                // A custom resource is replaced only at a given version.
                if path.contains("metallb.io/") {
                    let present = self.send("GET", &path, &Value::Null).await?;
                    object["metadata"] = present["metadata"].clone();
                }
                self.send("PUT", &path, &object).await?
            }
            other => other?,
        };
        if let Some(status) = object.get("status") {
            self.send("PATCH", &format!("{path}/status"), &json!({"status": status})).await?;
        }
        Ok(())
    }

    pub fn put(&self, object: impl Into<Value>) {
        self.put_all([object]);
    }

    pub fn put_all(&self, objects: impl IntoIterator<Item: Into<Value>>) {
        let write = async |object: Value| {
            self.write(object.clone()).await.unwrap_or_else(|error| panic!("{error}: {object}"))
        };
        self.runtime.block_on(
            futures::stream::iter(objects).map(Into::into).for_each_concurrent(16, write),
        );
    }

    pub fn get(&self, object: impl Into<Value>) -> Value {
        self.request("GET", &paths(&object.into()).1, &Value::Null).unwrap_or_default()
    }

    pub fn patch(&self, object: impl Into<Value>, patch: Value) {
        self.request("PATCH", &paths(&object.into()).1, &patch).unwrap();
    }

    /// Deletes an object, if it exists.
    pub fn delete(&self, object: impl Into<Value>) {
        match self.request("DELETE", &paths(&object.into()).1, &json!({"gracePeriodSeconds": 0})) {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            other => drop(other.unwrap()),
        }
    }

    /// The Events on the objects of this name, each as `count reason: message`.
    pub fn events(&self, name: &str) -> Vec<String> {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name%3D{name}");
        let list = self.request("GET", &path, &Value::Null).unwrap();
        let line = |e: &Value| {
            format!(
                "{} {}: {}",
                e["count"],
                e["reason"].as_str().unwrap(),
                e["message"].as_str().unwrap()
            )
        };
        list["items"].as_array().unwrap().iter().map(line).collect()
    }

    #[track_caller]
    pub fn expect_event(&self, name: &str, words: &str) {
        super::becomes(Ok(words), || {
            let events = self.events(name);
            if events.iter().any(|event| event.contains(words)) { Ok(words) } else { Err(events) }
        });
    }
}

pub fn get(path: &str) -> axum::http::Request<Vec<u8>> {
    axum::http::Request::get(path).body(Vec::new()).unwrap()
}

/// The paths of an object's collection and of the object.
pub fn paths(object: &Value) -> (String, String) {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
    let version = text("/apiVersion").unwrap();
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace =
        text("/metadata/namespace").map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let plural = format!("{}s", text("/kind").unwrap().to_lowercase())
        .replace("tys", "ties")
        .replace("kattachmentd", "k-attachment-d");
    let collection = format!("/{root}/{version}{namespace}/{plural}");
    let path = format!("{collection}/{}", text("/metadata/name").unwrap());
    (collection, path)
}
