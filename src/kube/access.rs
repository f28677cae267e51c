//! Asks Kubernetes who a caller is, and what someone may do.

use k8s_openapi::api::authentication::v1::TokenReview;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use k8s_openapi::api::core::v1::ServiceAccount;
use serde_json::{Value, json};

use super::client::{Client, RequestError};
use super::collection::builtin_resource;
use crate::util::{AGENT, Name};

const TOKEN_LIFE_SECONDS: u32 = 600;

/// A verb on a resource in all namespaces, such as `list` and `endpointslices.discovery.k8s.io`.
pub type Right = (&'static str, &'static str);

impl Client {
    /// Requests a short-lived token of a service account, which only the agents accept.
    pub async fn token_for_agents(&self, account: &Name) -> Result<String, RequestError> {
        let accounts = self.namespaced(&account.namespace, &builtin_resource::<ServiceAccount>());
        let request =
            json!({"spec": {"audiences": [AGENT], "expirationSeconds": TOKEN_LIFE_SECONDS}});
        let issued = accounts.create_subresource(&account.name, "token", &request).await?;
        Ok(issued.data["status"]["token"].as_str().unwrap_or_default().into())
    }

    /// Whether the bearer of a token has a right. Returns `None` unless the token is valid and meant for the agents.
    pub async fn may_bearer(
        &self,
        token: &str,
        right: Right,
    ) -> Result<Option<bool>, RequestError> {
        let reviews = self.all(&builtin_resource::<TokenReview>());
        let review =
            reviews.create(json!({"spec": {"token": token, "audiences": [AGENT]}})).await?;
        let status = &review.data["status"];
        if status["authenticated"] != true || status["audiences"] != json!([AGENT]) {
            return Ok(None);
        }
        let user = &status["user"];
        let subject = json!({
            "user": user["username"],
            "uid": user["uid"],
            "groups": user["groups"],
            "extra": user["extra"],
        });
        self.may(subject, right).await.map(Some)
    }

    /// Whether a service account has a right.
    pub async fn may_account(&self, account: &Name, right: Right) -> Result<bool, RequestError> {
        let Name { namespace, name } = account;
        let user = format!("system:serviceaccount:{namespace}:{name}");
        let groups = [
            "system:authenticated",
            "system:serviceaccounts",
            &format!("system:serviceaccounts:{namespace}"),
        ];
        self.may(json!({"user": user, "groups": groups}), right).await
    }

    /// `subject` has the fields of a SubjectAccessReview's `spec` that say who asks.
    async fn may(&self, subject: Value, (verb, resource): Right) -> Result<bool, RequestError> {
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let mut spec = subject;
        spec["resourceAttributes"] =
            json!({"verb": verb, "group": group, "resource": resource, "subresource": subresource});
        let reviews = self.all(&builtin_resource::<SubjectAccessReview>());
        let review = reviews.create(json!({"spec": spec})).await?;
        Ok(review.data["status"]["allowed"] == true)
    }
}
