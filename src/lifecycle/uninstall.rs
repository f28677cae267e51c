//! Gives a cluster back to ovnkube, and removes all that the agent made. It can be run again after
//! an interruption.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::hand_over::Plan;
use crate::agent::controller::{FENCE_ANNOTATION, POOL_FINALIZER};
use crate::agent::once::{self, Pools};
use crate::api::{Agents, Status};
use crate::base::Name;
use crate::base::settings::{MetalLbSettings, Served, Settings};
use crate::base::text::{count, some_of};
use crate::egress::LABEL_PREFIX;
use crate::k8s::{
    ANNOUNCER_ANNOTATION, FAILOVER_ANNOTATION, Installation, LAST_GOOD_ANNOTATION, Part, Proxy,
    State, frr, name_of,
};

const POLL: Duration = Duration::from_secs(1);

pub struct Uninstall<'a> {
    pub agents: Agents,
    /// The Helm release, after which the chart names its objects.
    pub release: &'a str,
    pub settings: &'a Settings,
    pub rate: u32,
    /// For each wait, counted from its last progress.
    pub timeout: Duration,
    /// Whether to go on where something would be lost or left.
    pub force: bool,
}

impl Uninstall<'_> {
    pub async fn run(mut self) -> anyhow::Result<()> {
        let (client, release) = (self.agents.client.clone(), self.release);
        let apps = format!("/apis/apps/v1/namespaces/{}", self.agents.namespace);
        let list = async || {
            once::list(client.clone(), self.settings, Pools::Skip).await.map(|(state, _)| state)
        };
        if let Some(loss) = loss(&list().await?, self.settings) {
            ensure!(self.force, "uninstalling would lose {loss}; nothing was changed");
            warn!("losing {loss}");
        }

        info!("stopping the cluster role");
        client
            .patch(
                &format!("{apps}/deployments/{release}-cluster"),
                &json!({"spec": {"replicas": 0}}),
            )
            .await?;
        self.wait_for("the cluster role to stop", async |agents| {
            Ok(agents.installation.of_part(Part::Cluster).map(|pod| pod.name.to_string()).collect())
        })
        .await?;

        let state = list().await?;
        let ours = state.services.iter().filter(|(_, service)| service.proxy == Proxy::Ours);
        let plan = Plan::of(ours.map(|(name, _)| name), Proxy::Default, &state, self.settings);
        plan.to_string().lines().for_each(|line| info!("{line}"));
        let failures = plan.carry_out(&client, self.rate, || ()).await;
        ensure!(failures == 0, "{} could not be handed back", count(failures, "Service"));
        self.wait_for("ovnkube to serve them all", async |agents| {
            let answers = agents.ask::<Status>("status").await?.0.into_iter();
            let left = answers.filter_map(|(pod, answer)| {
                let Status { services_with_rows, host_frontends, .. } = answer.ok()?.body;
                let (rows, rules) =
                    (count(services_with_rows, "Service"), count(host_frontends, "frontend"));
                (services_with_rows + host_frontends > 0)
                    .then(|| format!("{} has rows for {rows} and rules for {rules}", pod.node))
            });
            Ok(left.collect())
        })
        .await?;
        if let Some(sidecar) =
            self.agents.installation.of_part(Part::Sidecar).next().filter(|_| !self.force)
        {
            bail!(
                "every Service is handed back; now remove the sidecar from {} and its kind, and uninstall again",
                sidecar.name
            );
        }

        info!("having each node remove its rows, rules and port");
        let container =
            json!({"name": "helper", "env": [{"name": "OVN_NB_AGENT_UNINSTALL", "value": "true"}]});
        let all_at_once = json!({"rollingUpdate": {"maxUnavailable": "100%"}});
        let patch = json!({"spec": {"updateStrategy": all_at_once, "template": {"spec": {"containers": [container]}}}});
        client.patch(&format!("{apps}/daemonsets/{release}-node"), &patch).await?;
        self.wait_for("the nodes to be clean", async |agents| {
            Ok(agents
                .installation
                .unready_nodes(&state, true)
                .into_iter()
                .map(String::from)
                .collect())
        })
        .await?;
        self.remove_metadata().await
    }

    /// Waits until `pending` names nothing.
    async fn wait_for(
        &mut self,
        what: &str,
        pending: impl AsyncFn(&Agents) -> anyhow::Result<Vec<String>>,
    ) -> anyhow::Result<()> {
        let (mut deadline, mut seen) = (Instant::now(), HashSet::new());
        loop {
            self.agents.installation =
                Installation::beside_ovnkube(&self.agents.client, &self.agents.namespace).await?;
            let left = pending(&self.agents).await?;
            if left.is_empty() {
                return Ok(());
            } else if seen.insert(left.clone()) {
                deadline = Instant::now() + self.timeout;
            } else if Instant::now() >= deadline {
                let complaint = format!("waited in vain for {what}: {}", some_of(left, 8));
                ensure!(self.force, "{complaint}");
                warn!("{complaint}");
                return Ok(());
            }
            sleep(POLL).await;
        }
    }

    async fn remove_metadata(&self) -> anyhow::Result<()> {
        let client = &self.agents.client;
        let nulls = |map: &Value, is_ours: &dyn Fn(&str) -> bool| {
            let keys = map
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, _)| key.clone())
                .filter(|key| is_ours(key));
            Some(keys.map(|key| (key, ())).collect::<BTreeMap<_, _>>())
                .filter(|keys| !keys.is_empty())
        };
        for service in client.list("/api/v1/services", "").await? {
            let is_ours = |key: &str| {
                [ANNOUNCER_ANNOTATION, FAILOVER_ANNOTATION, LAST_GOOD_ANNOTATION, FENCE_ANNOTATION]
                    .contains(&key)
            };
            if let Some(annotations) = nulls(&service["metadata"]["annotations"], &is_ours) {
                let Name { namespace, name } = name_of(&service);
                let path = format!("/api/v1/namespaces/{namespace}/services/{name}");
                client.patch(&path, &json!({"metadata": {"annotations": annotations}})).await?;
            }
        }
        // Without --egress, those labels are ovnkube's.
        for node in client
            .list("/api/v1/nodes", "")
            .await?
            .iter()
            .filter(|_| self.settings.egress.is_some())
        {
            if let Some(labels) =
                nulls(&node["metadata"]["labels"], &|key| key.starts_with(LABEL_PREFIX))
            {
                client
                    .patch(
                        &format!("/api/v1/nodes/{}", name_of(node)),
                        &json!({"metadata": {"labels": labels}}),
                    )
                    .await?;
            }
        }
        self.release_pools("/apis/crd.antrea.io/v1beta1/externalippools").await?;
        if let Some(MetalLbSettings { namespace, frr_k8s_namespace, .. }) = &self.settings.metallb {
            self.release_pools(&format!(
                "/apis/metallb.io/v1beta1/namespaces/{namespace}/ipaddresspools"
            ))
            .await?;
            let all = format!(
                "/apis/frrk8s.metallb.io/v1beta1/namespaces/{frr_k8s_namespace}/frrconfigurations"
            );
            for configuration in client.list(&all, frr::MANAGED).await? {
                client.delete(&format!("{all}/{}", name_of(&configuration).name)).await?;
            }
        }
        let leases =
            format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.agents.namespace);
        Ok(client.delete(&format!("{leases}/{}", crate::base::AGENT)).await?)
    }

    async fn release_pools(&self, path: &str) -> anyhow::Result<()> {
        let client = &self.agents.client;
        for pool in client.list(path, "").await? {
            let finalizers =
                pool["metadata"]["finalizers"].as_array().map_or(&[][..], Vec::as_slice);
            let others = finalizers.iter().filter(|&it| it != POOL_FINALIZER).collect_vec();
            if others.len() < finalizers.len() {
                let metadata = json!({"finalizers": others, "resourceVersion": pool["metadata"]["resourceVersion"]});
                client
                    .patch(
                        &format!("{path}/{}", name_of(&pool).name),
                        &json!({"metadata": metadata}),
                    )
                    .await?;
            }
        }
        Ok(())
    }
}

/// What ovnkube would not take over, with what to do about it.
fn loss(state: &State, settings: &Settings) -> Option<String> {
    if settings.services == Served::All {
        return Some("every Service, because ovnkube serves none; let it serve them, and set services to labelled".into());
    }
    let named = |what: &str, names: Vec<&Name>| {
        (!names.is_empty()).then(|| format!("{what} {}", some_of(names, 5)))
    };
    let holders =
        state.pool_users().filter(|(_, service)| service.is_assigned()).map(|(name, _)| name);
    let is_hosted = |name: &&Name| {
        state.services.get(name).and_then(|it| it.egress.as_ref()?.last_good.as_ref()).is_some()
    };
    let losses = [
        named("the pool addresses of", holders.collect()),
        named("the egress services", state.egress_names().filter(is_hosted).collect()),
    ];
    let losses = losses.into_iter().flatten().join(", and ");
    (!losses.is_empty()).then(|| format!("{losses}; remove those requests first"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn addresses_and_egress_services_stop_an_uninstall() {
        let hosted = web().ingress("192.0.2.1").egress(&[]).annotate(LAST_GOOD_ANNOTATION, "{}");
        for (service, services, wanted) in [
            (web().ingress("192.0.2.1").handed_over(), Served::Labelled, None),
            (web().ingress("192.0.2.1").egress(&[]), Served::Labelled, None),
            (
                web().assigned("192.0.2.1"),
                Served::Labelled,
                Some("the pool addresses of default/web"),
            ),
            (hosted, Served::Labelled, Some("the egress services default/web")),
            (web(), Served::All, Some("every Service, because ovnkube serves none")),
        ] {
            let found = loss(&state(all![service]), &Settings { services, ..Settings::default() });
            assert_eq!(found.as_deref().and_then(|it| it.split(';').next()), wanted);
        }
    }
}
