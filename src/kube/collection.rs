//! Single requests through [`kube::Api`], for the objects that are read or written once and not watched.
//!
//! The objects are [`DynamicObject`]s, because the parsers of `k8s-openapi`'s types would enlarge a program that
//! every node runs.

use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, ListParams, ObjectMeta, Patch, PatchParams,
    PostParams,
};
use serde_json::Value;

use super::client::{Client, RequestError, none_if_not_found};
use crate::util::{AGENT, Name};

const PAGE_SIZE: u32 = 500;

/// The objects of one kind, in one namespace or in the whole cluster.
///
/// It adds two things to [`Api`]: each request has a timeout, and each error says what was asked of which server.
pub struct Collection<'a> {
    client: &'a Client,
    api: Api<DynamicObject>,
}

/// Describes a kind that `k8s-openapi` has a type for.
pub fn builtin_resource<K: kube::Resource<DynamicType = ()>>() -> ApiResource {
    ApiResource::erase::<K>(&())
}

/// An object's name. The namespace is empty if its kind has none.
pub fn name_of(object: &DynamicObject) -> Name {
    let ObjectMeta { namespace, name, .. } = &object.metadata;
    Name::new(namespace.as_deref().unwrap_or_default(), name.as_deref().unwrap_or_default())
}

impl Client {
    /// The objects of a kind that has no namespace, or those of all namespaces.
    pub fn all(&self, resource: &ApiResource) -> Collection<'_> {
        Collection { client: self, api: Api::all_with(self.inner.clone(), resource) }
    }

    pub fn namespaced(&self, namespace: &str, resource: &ApiResource) -> Collection<'_> {
        let api = Api::namespaced_with(self.inner.clone(), namespace, resource);
        Collection { client: self, api }
    }
}

impl Collection<'_> {
    /// Returns `None` if the object does not exist.
    pub async fn get(&self, name: &str) -> Result<Option<DynamicObject>, RequestError> {
        self.client.send_with_timeout("get", &self.path(name), self.api.get_opt(name)).await
    }

    /// Lists every object. A kind that is not installed has none.
    pub async fn list(&self) -> Result<Vec<DynamicObject>, RequestError> {
        self.list_labelled("").await
    }

    /// Lists the objects that a label selector matches. A kind that is not installed has none.
    pub async fn list_labelled(&self, selector: &str) -> Result<Vec<DynamicObject>, RequestError> {
        let mut parameters = ListParams::default().labels(selector).limit(PAGE_SIZE);
        let mut objects = Vec::new();
        loop {
            let request = self.api.list(&parameters);
            let answer =
                self.client.send_with_timeout("get", self.api.resource_url(), request).await;
            let Some(page) = none_if_not_found(answer)? else { return Ok(objects) };
            objects.extend(page.items);
            match page.metadata.continue_ {
                Some(token) if !token.is_empty() => parameters.continue_token = Some(token),
                _ => return Ok(objects),
            }
        }
    }

    /// Posts an object without metadata, such as a review, and returns the server's answer.
    pub async fn create(&self, body: Value) -> Result<DynamicObject, RequestError> {
        let object = DynamicObject { types: None, metadata: ObjectMeta::default(), data: body };
        let parameters = PostParams::default();
        let request = self.api.create(&parameters, &object);
        self.client.send_with_timeout("post", self.api.resource_url(), request).await
    }

    pub async fn create_subresource(
        &self,
        name: &str,
        subresource: &str,
        body: &Value,
    ) -> Result<DynamicObject, RequestError> {
        let path = format!("{}/{subresource}", self.path(name));
        let parameters = PostParams::default();
        let request = self.api.create_subresource(subresource, name, &parameters, body);
        self.client.send_with_timeout("post", &path, request).await
    }

    /// Creates an object by server-side apply, which unlike a POST can be granted for one name.
    pub async fn apply(&self, name: &str, body: &Value) -> Result<DynamicObject, RequestError> {
        self.patch(name, &PatchParams::apply(AGENT), &Patch::Apply(body)).await
    }

    /// Sets an object's status by server-side apply, over whatever another has written there.
    pub async fn apply_status(&self, name: &str, body: &Value) -> Result<(), RequestError> {
        let parameters = PatchParams::apply(AGENT).force();
        let patch = Patch::Apply(body);
        let request = self.api.patch_status(name, &parameters, &patch);
        self.client
            .send_with_timeout("patch", &format!("{}/status", self.path(name)), request)
            .await?;
        Ok(())
    }

    /// Sends a JSON merge patch, which replaces lists whole. Returns `None` if the object does not exist.
    pub async fn merge_patch(
        &self,
        name: &str,
        body: &Value,
    ) -> Result<Option<DynamicObject>, RequestError> {
        none_if_not_found(self.patch(name, &PatchParams::default(), &Patch::Merge(body)).await)
    }

    /// Sends a strategic patch, which merges lists by their keys. Only built-in kinds take one. Returns `None` if the
    /// object does not exist.
    pub async fn strategic_patch(
        &self,
        name: &str,
        body: &Value,
    ) -> Result<Option<DynamicObject>, RequestError> {
        none_if_not_found(self.patch(name, &PatchParams::default(), &Patch::Strategic(body)).await)
    }

    /// An object that does not exist is no error.
    pub async fn delete(&self, name: &str) -> Result<(), RequestError> {
        let parameters = DeleteParams::default();
        let request = self.api.delete_opt(name, &parameters);
        self.client.send_with_timeout("delete", &self.path(name), request).await?;
        Ok(())
    }

    async fn patch(
        &self,
        name: &str,
        parameters: &PatchParams,
        patch: &Patch<&Value>,
    ) -> Result<DynamicObject, RequestError> {
        let request = self.api.patch(name, parameters, patch);
        self.client.send_with_timeout("patch", &self.path(name), request).await
    }

    /// The path by which an error names an object.
    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.api.resource_url())
    }
}
