//! Finds what can go wrong in a migration from MetalLB, and on the way back.

use itertools::Itertools;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{DynamicObject, ResourceExt};

use crate::cluster::State;
use crate::kube::{Client, RequestError, api_resource, builtin_resource, name_of};
use crate::pools::api::metallb::Component;
use crate::pools::api::metallb::frr::{self, FrrConfiguration};
use crate::settings::MetalLbSettings;
use crate::util::text::some_of;

/// The objects that decide whether a migration is complete.
#[derive(Default)]
pub struct MigrationFacts {
    /// This is `None` if the agent does not serve MetalLB's resources.
    pub settings: Option<MetalLbSettings>,
    pool_crd: Option<DynamicObject>,
    peer_crd: Option<DynamicObject>,
    has_frr_k8s: bool,
    webhooks: Vec<DynamicObject>,
    frr_configurations: Vec<DynamicObject>,
}

impl MigrationFacts {
    pub async fn gather(
        client: &Client,
        settings: Option<MetalLbSettings>,
    ) -> Result<Self, RequestError> {
        let configurations = client.all(&api_resource::<FrrConfiguration>());
        if settings.is_none() {
            // Whoever does not use MetalLB need not have the right to look.
            let frr_configurations =
                configurations.list_labelled(frr::MANAGED).await.unwrap_or_default();
            return Ok(Self { frr_configurations, ..Self::default() });
        }
        let crds = client.all(&builtin_resource::<CustomResourceDefinition>());
        let webhooks = client.all(&builtin_resource::<ValidatingWebhookConfiguration>());
        Ok(Self {
            settings,
            pool_crd: crds.get("ipaddresspools.metallb.io").await?,
            peer_crd: crds.get("bgppeers.metallb.io").await?,
            has_frr_k8s: crds.get("frrconfigurations.frrk8s.metallb.io").await?.is_some(),
            webhooks: webhooks.list().await?,
            frr_configurations: configurations.list().await?,
        })
    }

    /// The failures, each of which names its own remedy.
    pub fn failures(&self, state: &State) -> Vec<String> {
        let mut failures = Vec::new();
        if self.settings.is_none() {
            if let Some(left) = self.configuration_names(|_| true) {
                let remedy = format!("kubectl delete frrconfigurations -A -l {}", frr::MANAGED);
                failures.push(format!("{left}: no agent has --metallb to keep this; run {remedy}"));
            }
            return failures;
        }
        if self.pool_crd.is_none() {
            failures.push("MetalLB's CRDs are not installed; apply them".into());
        }
        let speaker = state.metallb.pod(Component::Speaker);
        if let Some(controller) = state.metallb.pod(Component::Controller) {
            failures.push(format!(
                "{controller}: the agent allocates nothing while this controller runs; scale it to zero"
            ));
        } else if let Some(speaker) = speaker {
            failures.push(format!(
                "{speaker}: MetalLB's speakers announce beside the agent; delete their DaemonSet"
            ));
        }
        if !state.metallb.has_webhook_server() {
            if let Some(webhook) = self.webhooks.iter().find(|webhook| blocks_edits(webhook)) {
                failures.push(format!(
                    "{}: nobody serves this webhook, so no pool can be edited; \
                     delete the ValidatingWebhookConfiguration",
                    name_of(webhook)
                ));
            }
            if self.peer_crd.as_ref().is_some_and(has_conversion_webhook) {
                let failure = "bgppeers.metallb.io: nobody serves its conversion webhook; \
                               set spec.conversion.strategy to None";
                failures.push(failure.into());
            }
        }
        if speaker.is_none()
            && let Some(stale) = self.configuration_names(|name| name.starts_with("metallb-"))
        {
            failures.push(format!(
                "{stale}: a speaker that is gone left this, and it still advertises; delete these FRRConfigurations"
            ));
        }
        let has_peers = state.metallb.peers.names().next().is_some();
        if has_peers && !self.has_frr_k8s {
            failures.push("there are BGPPeers, but frr-k8s is not installed; install it".into());
        }
        failures
    }

    /// Warns if MetalLB's CRDs belong to a Helm release, and so would be deleted with it.
    pub fn warning(&self) -> Option<String> {
        let release = self.pool_crd.as_ref()?.annotations().get("meta.helm.sh/release-name")?;
        Some(format!(
            "helm uninstall {release} would delete MetalLB's CRDs, and every pool and advertisement \
             with them; keep that release, with its controller and speakers stopped"
        ))
    }

    /// Names some of the `FRRConfiguration`s whose name passes a test. Returns `None` if there is none.
    fn configuration_names(&self, test: impl Fn(&str) -> bool) -> Option<String> {
        let names = self.frr_configurations.iter().map(name_of);
        let names = names.filter(|name| test(&name.name)).collect_vec();
        if names.is_empty() {
            return None;
        }
        Some(some_of(names, 4))
    }
}

fn has_conversion_webhook(crd: &DynamicObject) -> bool {
    crd.data["spec"]["conversion"]["strategy"] == "Webhook"
}

/// Whether MetalLB's resources cannot be edited while nobody serves this configuration's webhooks.
fn blocks_edits(configuration: &DynamicObject) -> bool {
    let mut webhooks = configuration.data["webhooks"].as_array().into_iter().flatten();
    webhooks.any(|webhook| {
        let mut rules = webhook["rules"].as_array().into_iter().flatten();
        webhook["failurePolicy"] == "Fail" && rules.any(|rule| rule["apiGroups"][0] == "metallb.io")
    })
}
