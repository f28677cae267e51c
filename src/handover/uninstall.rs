//! Gives a cluster back to ovnkube, and removes all that the agent made. It can be run again after
//! an interruption.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::campaign::{Campaign, Mode};
use super::confirmations::{Confirmations, Laggards, describe};
use super::driver::Driver;
use super::gate::{Gate, OvnkubeFeatures};
use super::plan::Plan;
use crate::agent::controller::{FENCE_ANNOTATION, POOL_FINALIZER};
use crate::base::settings::{MetalLbSettings, Served, Settings};
use crate::base::text::{count, some_of};
use crate::base::{AGENT, Name, Text};
use crate::egress::LABEL_PREFIX;
use crate::k8s::metallb::LAST_GOOD_SPEC_ANNOTATION;
use crate::k8s::{
    ANNOUNCER_ANNOTATION, Direction, FAILOVER_ANNOTATION, GRANTED_ANNOTATION, LAST_GOOD_ANNOTATION,
    Part, SPEAKER_NODES_ANNOTATION, State, UninstallStep, frr, name_of,
};
use crate::rpc::{Agents, Status};
use crate::services::hand_over::{Awaited, Question};

const POLL: Duration = Duration::from_secs(1);

pub struct Uninstall<'a> {
    pub driver: Driver<'a>,
    /// The `cluster` role's Lease.
    pub lease: Name,
    /// For each wait, counted from its last progress.
    pub timeout: Duration,
    /// Whether to go on where something would be lost or left.
    pub force: bool,
}

impl Uninstall<'_> {
    pub async fn run(mut self) -> anyhow::Result<()> {
        let informer = self.driver.informer;
        let loss = loss(&informer.state(), self.driver.settings);
        if let Some(loss) = loss {
            ensure!(self.force, "uninstalling would lose {loss}; nothing was changed");
            warn!("losing {loss}");
        }
        // Agents that are cleaning up have nothing more to hand back.
        if informer.state().uninstall_step() != Some(UninstallStep::Cleaning) {
            self.begin().await?;
            if let Err(error) = self.unless_called_off(Self::hand_back).await {
                self.call_off().await;
                return Err(error);
            }
        }
        self.unless_called_off(Self::clean).await
    }

    fn config_maps(&self) -> String {
        format!("/api/v1/namespaces/{}/configmaps", self.driver.agents.namespace)
    }

    fn step_path(&self) -> String {
        format!("{}/{}", self.config_maps(), UninstallStep::CONFIG_MAP)
    }

    /// Tells the `cluster` role to hand nothing more over. The ConfigMap that says so belongs to the
    /// chart's own, and so goes with the chart.
    async fn begin(&self) -> anyhow::Result<()> {
        let client = &self.driver.agents.client;
        let settings = client.get(&format!("{}/{AGENT}", self.config_maps())).await?;
        let owner = settings.map(|settings| {
            let uid = &settings["metadata"]["uid"];
            json!({"apiVersion": "v1", "kind": "ConfigMap", "name": AGENT, "uid": uid})
        });
        let step = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": UninstallStep::CONFIG_MAP, "ownerReferences": owner.as_slice()},
            "data": {UninstallStep::KEY: UninstallStep::HandingBack.word()},
        });
        client.apply(&self.step_path(), &step).await?;
        self.driver.informer.until(|state| state.uninstall_step().is_some()).await;
        Ok(())
    }

    /// Lets the agent go on as before, after an uninstall that has removed nothing.
    async fn call_off(&self) {
        if let Err(error) = self.driver.agents.client.delete(&self.step_path()).await {
            warn!("{error}");
        }
    }

    /// Helm leaves the Job running when it times out, so a rollback must be able to stop it.
    async fn unless_called_off(
        &mut self,
        step: impl AsyncFnOnce(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let called_off = self.driver.informer.until(|state| state.uninstall_step().is_none());
        tokio::select! {
            outcome = step(self) => outcome,
            () = called_off => bail!("the uninstall was called off"),
        }
    }

    async fn hand_back(&mut self) -> anyhow::Result<()> {
        let plan = self.plan();
        plan.to_string().lines().for_each(|line| info!("{line}"));
        let mode = Mode::Confirmed(self.timeout);
        let outcome = Campaign::new(&mut self.driver, &plan, mode).run(|_| ()).await;
        if let Some(waiting) = outcome.timed_out {
            self.give_up(&format!("waited in vain for ovnkube to serve them all: {waiting}"))?;
            let rest = self.plan();
            let forced = Campaign::new(&mut self.driver, &rest, Mode::Forced).run(|_| ()).await;
            ensure!(forced.failed == 0, "{} kept the label", count(forced.failed, "Service"));
            return Ok(());
        }
        ensure!(
            outcome.failed == 0,
            "{} could not be handed back",
            count(outcome.failed, "Service")
        );

        // A label may have been removed by hand, or set since the plan was made.
        let question =
            Question { awaited: Awaited::AllReleased, services: Vec::new(), revision: 0 };
        self.wait_for("ovnkube to serve them all", async |agents, nodes| {
            let Confirmations { mut silent, unconfirmed } =
                Confirmations::ask(agents, &question, nodes).await?;
            for (service, laggards) in unconfirmed {
                for (node, cause) in laggards {
                    silent.entry(node).or_insert_with(|| format!("{service}: {cause}"));
                }
            }
            Ok(silent)
        })
        .await
    }

    fn plan(&self) -> Plan {
        let state = &self.driver.informer.state();
        let features = &OvnkubeFeatures::default();
        let gate = Gate { state, settings: self.driver.settings, features };
        let is_concerned =
            |name: &&Name| self.driver.stage(name).is_some_and(|stage| stage.direction().is_some());
        let names = state.services.names().filter(is_concerned);
        Plan::new(names, Direction::Back, |name| gate.verdict(name, Direction::Back))
    }

    async fn clean(&mut self) -> anyhow::Result<()> {
        info!("having each part remove its rows, rules and ports");
        let step = json!({"data": {UninstallStep::KEY: UninstallStep::Cleaning.word()}});
        self.driver.agents.client.patch(&self.step_path(), &step).await?;
        self.wait_for("the nodes to be clean", async |agents, nodes| {
            let answers = agents.ask::<Status>("status").await?;
            let mut laggards: Laggards =
                answers.without_node_agent(nodes.iter().map(Text::as_str)).into_iter().collect();
            for (pod, answer) in answers.0 {
                let cause = match answer {
                    Ok(answer) if answer.body.is_uninstalled => continue,
                    Ok(answer) => answer.body.problem.unwrap_or("it has not stopped".into()),
                    // A replica that no node has room for has never run.
                    Err(_) if pod.node.is_empty() => continue,
                    Err(cause) => cause,
                };
                let subject = if pod.part == Part::Node { pod.node } else { pod.name.name };
                laggards.insert(subject, cause);
            }
            Ok(laggards)
        })
        .await?;
        if let Some(sidecar) = self.driver.agents.installation.of_part(Part::Sidecar).next() {
            info!("the sidecar in {} now idles, and can be removed at any time", sidecar.name);
        }
        self.remove_metadata().await
    }

    /// Waits until `laggards`, which is given every node's name, finds none.
    async fn wait_for(
        &mut self,
        what: &str,
        laggards: impl AsyncFn(&Agents, &BTreeSet<Text>) -> anyhow::Result<Laggards>,
    ) -> anyhow::Result<()> {
        let mut deadline = Instant::now();
        let mut fewest = usize::MAX;
        loop {
            self.driver.agents.refresh().await?;
            let nodes = self.driver.informer.state().linux_nodes().map(Text::from).collect();
            let left = laggards(&self.driver.agents, &nodes).await?;
            if left.is_empty() {
                return Ok(());
            }
            if left.len() < fewest {
                fewest = left.len();
                deadline = Instant::now() + self.timeout;
            } else if Instant::now() >= deadline {
                return self.give_up(&format!("waited in vain for {what}: {}", describe(&left)));
            }
            sleep(POLL).await;
        }
    }

    fn give_up(&self, complaint: &str) -> anyhow::Result<()> {
        ensure!(self.force, "{complaint}");
        warn!("{complaint}");
        Ok(())
    }

    async fn remove_metadata(&self) -> anyhow::Result<()> {
        let client = &self.driver.agents.client;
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
                [
                    ANNOUNCER_ANNOTATION,
                    FAILOVER_ANNOTATION,
                    LAST_GOOD_ANNOTATION,
                    FENCE_ANNOTATION,
                    GRANTED_ANNOTATION,
                ]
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
            .filter(|_| self.driver.settings.egress.is_some())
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
        if let Some(MetalLbSettings { namespace, frr_k8s_namespace, .. }) =
            &self.driver.settings.metallb
        {
            self.release_pools(&format!(
                "/apis/metallb.io/v1beta1/namespaces/{namespace}/ipaddresspools"
            ))
            .await?;
            let records = self.driver.informer.state().metallb.spec_records();
            for record in records.iter().filter(|record| record.present.is_some()) {
                let removal =
                    json!({"metadata": {"annotations": {LAST_GOOD_SPEC_ANNOTATION: null}}});
                client.patch(&record.path, &removal).await?;
            }
            let all = format!(
                "/apis/frrk8s.metallb.io/v1beta1/namespaces/{frr_k8s_namespace}/frrconfigurations"
            );
            let secrets = format!("/api/v1/namespaces/{frr_k8s_namespace}/secrets");
            for configuration in client.list(&all, frr::MANAGED).await? {
                // The Secrets go first, since only the configuration says which they are.
                for secret in
                    frr::secrets_named_in(&configuration).filter(|_| namespace != frr_k8s_namespace)
                {
                    client.delete(&format!("{secrets}/{secret}")).await?;
                }
                client.delete(&format!("{all}/{}", name_of(&configuration).name)).await?;
            }
        }
        let Name { namespace, name } = &self.lease;
        let lease = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}");
        Ok(client.delete(&lease).await?)
    }

    async fn release_pools(&self, path: &str) -> anyhow::Result<()> {
        let client = &self.driver.agents.client;
        for pool in client.list(path, "").await? {
            let finalizers =
                pool["metadata"]["finalizers"].as_array().map_or(&[][..], Vec::as_slice);
            let others = finalizers.iter().filter(|&it| it != POOL_FINALIZER).collect_vec();
            let has_record =
                pool["metadata"]["annotations"].get(SPEAKER_NODES_ANNOTATION).is_some();
            if has_record || others.len() < finalizers.len() {
                let metadata = json!({"finalizers": others, "annotations": {SPEAKER_NODES_ANNOTATION: null}, "resourceVersion": pool["metadata"]["resourceVersion"]});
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
