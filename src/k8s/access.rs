//! Asks Kubernetes who a caller is, and what someone may do.

use serde_json::{Value, json};

use super::client::{Client, RequestError};
use crate::base::{AGENT, Name};

/// A verb on a resource in all namespaces, such as `list` and `endpointslices.discovery.k8s.io`.
pub type Right = (&'static str, &'static str);

impl Client {
    /// A token of a service account that is good for ten minutes, and only with the agents.
    pub async fn token_for_agents(&self, account: &Name) -> Result<String, RequestError> {
        let path = format!(
            "/api/v1/namespaces/{}/serviceaccounts/{}/token",
            account.namespace, account.name
        );
        let issued = self
            .create(&path, &json!({"spec": {"audiences": [AGENT], "expirationSeconds": 600}}))
            .await?;
        Ok(issued["status"]["token"].as_str().unwrap_or_default().into())
    }

    /// Whether the bearer of such a token has a right, or nothing if it is no such token.
    pub async fn may_bearer(
        &self,
        token: &str,
        right: Right,
    ) -> Result<Option<bool>, RequestError> {
        let review = json!({"spec": {"token": token, "audiences": [AGENT]}});
        let status =
            &self.create("/apis/authentication.k8s.io/v1/tokenreviews", &review).await?["status"];
        if status["authenticated"] != true || status["audiences"] != json!([AGENT]) {
            return Ok(None);
        }
        let user = &status["user"];
        let who = json!({"user": user["username"], "uid": user["uid"], "groups": user["groups"], "extra": user["extra"]});
        self.may(who, right).await.map(Some)
    }

    pub async fn may_account(
        &self,
        Name { namespace, name }: &Name,
        right: Right,
    ) -> Result<bool, RequestError> {
        let groups = [
            "system:authenticated",
            "system:serviceaccounts",
            &format!("system:serviceaccounts:{namespace}"),
        ];
        self.may(
            json!({"user": format!("system:serviceaccount:{namespace}:{name}"), "groups": groups}),
            right,
        )
        .await
    }

    async fn may(&self, mut who: Value, (verb, resource): Right) -> Result<bool, RequestError> {
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        who["resourceAttributes"] =
            json!({"verb": verb, "group": group, "resource": resource, "subresource": subresource});
        let review = self
            .create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &json!({"spec": who}))
            .await?;
        Ok(review["status"]["allowed"] == true)
    }
}
