//! The traps of a migration from MetalLB, and of the way back.

use itertools::Itertools;
use serde_json::Value;

use crate::base::settings::MetalLbSettings;
use crate::base::text::some_of;
use crate::k8s::metallb::Component;
use crate::k8s::{Client, RequestError, State, frr, name_of};

const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// The objects that decide whether a migration is complete.
#[derive(Default)]
pub struct MigrationFacts {
    /// Nothing, if the agent does not serve MetalLB's resources.
    pub settings: Option<MetalLbSettings>,
    pool_crd: Option<Value>,
    peer_crd: Option<Value>,
    has_frr_k8s: bool,
    webhooks: Vec<Value>,
    frr_configurations: Vec<Value>,
}

impl MigrationFacts {
    pub async fn gather(
        client: &Client,
        settings: Option<MetalLbSettings>,
    ) -> Result<Self, RequestError> {
        let all = "/apis/frrk8s.metallb.io/v1beta1/frrconfigurations";
        if settings.is_none() {
            // Whoever does not use MetalLB need not have the right to look.
            let frr_configurations = client.list(all, frr::MANAGED).await.unwrap_or_default();
            return Ok(Self { frr_configurations, ..Self::default() });
        }
        let crd = async |name: &str| client.get(&format!("{CRDS}/{name}")).await;
        Ok(Self {
            settings,
            pool_crd: crd("ipaddresspools.metallb.io").await?,
            peer_crd: crd("bgppeers.metallb.io").await?,
            has_frr_k8s: crd("frrconfigurations.frrk8s.metallb.io").await?.is_some(),
            webhooks: client.list(WEBHOOKS, "").await?,
            frr_configurations: client.list(all, "").await?,
        })
    }

    /// Each with its own remedy.
    pub fn failures(&self, state: &State) -> Vec<String> {
        if self.settings.is_none() {
            let left = self.configurations(|_| true);
            let remedy = format!("kubectl delete frrconfigurations -A -l {}", frr::MANAGED);
            let failure = |it| format!("{it}: no agent has --metallb to keep this; run {remedy}");
            return left.map(failure).into_iter().collect();
        }
        let pod = |role| state.metallb.pod(role);
        let is_unserved = !state.metallb.has_webhook_server();
        let webhook = self.webhooks.iter().find(|it| is_unserved && blocks_edits(it)).map(name_of);
        let converts =
            |crd: &&Value| is_unserved && crd["spec"]["conversion"]["strategy"] == "Webhook";
        let stale = self.configurations(|name| {
            name.starts_with("metallb-") && pod(Component::Speaker).is_none()
        });
        let has_peers = state.metallb.peers.names().next().is_some();
        [
            self.pool_crd.is_none().then(|| "MetalLB's CRDs are not installed; apply them".into()),
            pod(Component::Controller).map(|it| format!("{it}: the agent allocates nothing while this controller runs; scale it to zero")),
            (pod(Component::Speaker).filter(|_| pod(Component::Controller).is_none()))
                .map(|it| format!("{it}: MetalLB's speakers announce beside the agent; delete their DaemonSet")),
            webhook.map(|it| format!("{it}: nobody serves this webhook, so no pool can be edited; delete the ValidatingWebhookConfiguration")),
            self.peer_crd.iter().find(converts).map(|_| "bgppeers.metallb.io: nobody serves its conversion webhook; set spec.conversion.strategy to None".into()),
            stale.map(|it| format!("{it}: a speaker that is gone left this, and it still advertises; delete these FRRConfigurations")),
            (has_peers && !self.has_frr_k8s).then(|| "there are BGPPeers, but frr-k8s is not installed; install it".into()),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    /// What is not wrong yet.
    pub fn warning(&self) -> Option<String> {
        let release =
            self.pool_crd.as_ref()?["metadata"]["annotations"]["meta.helm.sh/release-name"]
                .as_str()?;
        Some(format!(
            "helm uninstall {release} would delete MetalLB's CRDs, and every pool and advertisement \
             with them; keep that release, with its controller and speaker turned off"
        ))
    }

    fn configurations(&self, test: impl Fn(&str) -> bool) -> Option<String> {
        let names =
            self.frr_configurations.iter().map(name_of).filter(|it| test(&it.name)).collect_vec();
        (!names.is_empty()).then(|| some_of(names, 4))
    }
}

fn blocks_edits(configuration: &Value) -> bool {
    configuration["webhooks"].as_array().into_iter().flatten().any(|webhook| {
        let mut rules = webhook["rules"].as_array().into_iter().flatten();
        webhook["failurePolicy"] == "Fail" && rules.any(|rule| rule["apiGroups"][0] == "metallb.io")
    })
}
