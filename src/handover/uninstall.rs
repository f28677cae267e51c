//! Gives a cluster back to ovnkube, and removes all that the agent made. It can be run again after
//! an interruption.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{bail, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::api::{Direction, UninstallStep};
use super::campaign::{Campaign, Mode};
use super::confirmations::{Confirmations, Laggards, describe};
use super::driver::Driver;
use super::gate::{Gate, OvnkubeFeatures};
use super::leftovers;
use super::plan::Plan;
use crate::cluster::State;
use crate::kube::{Collection, builtin_resource};
use crate::rpc::{Agents, Answers, Part, Status};
use crate::services::hand_over::{Awaited, Question};
use crate::settings::{Served, Settings};
use crate::util::text::{count, some_of};
use crate::util::{AGENT, Name, Text};

const POLL: Duration = Duration::from_secs(1);

pub struct Uninstall<'a> {
    pub driver: Driver<'a>,
    /// The `cluster` role's Lease.
    pub lease: Name,
    /// How long each wait may last, counted from its last progress.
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

    fn config_maps(&self) -> Collection<'_> {
        let agents = &self.driver.agents;
        agents.client.namespaced(&agents.namespace, &builtin_resource::<ConfigMap>())
    }

    /// Tells the `cluster` role to hand nothing more over. The ConfigMap that says so belongs to the
    /// chart's own, and so goes with the chart.
    async fn begin(&self) -> anyhow::Result<()> {
        let config_maps = self.config_maps();
        let settings = config_maps.get(AGENT).await?;
        let owner = settings.map(|settings| {
            let uid = settings.metadata.uid;
            json!({"apiVersion": "v1", "kind": "ConfigMap", "name": AGENT, "uid": uid})
        });
        let step = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": UninstallStep::CONFIG_MAP, "ownerReferences": owner.as_slice()},
            "data": {UninstallStep::KEY: UninstallStep::HandingBack.word()},
        });
        config_maps.apply(UninstallStep::CONFIG_MAP, &step).await?;
        self.driver.informer.until(|state| state.uninstall_step().is_some()).await;
        Ok(())
    }

    /// Lets the agent go on as before, after an uninstall that has removed nothing.
    async fn call_off(&self) {
        if let Err(error) = self.config_maps().delete(UninstallStep::CONFIG_MAP).await {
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
        for line in plan.to_string().lines() {
            info!("{line}");
        }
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
        self.config_maps().strategic_patch(UninstallStep::CONFIG_MAP, &step).await?;
        self.wait_for("the nodes to be clean", async |agents, nodes| {
            let answers = agents.ask::<Status>("status").await?;
            let mut laggards: Laggards =
                answers.without_node_agent(nodes.iter().map(Text::as_str)).into_iter().collect();
            let Answers(by_pod) = answers;
            for (pod, answer) in by_pod {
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
        if let Some(sidecar) = self.driver.agents.installation.pods_of(Part::Sidecar).next() {
            info!("the sidecar in {} now idles, and can be removed at any time", sidecar.name);
        }
        self.remove_leftovers().await
    }

    /// Waits until `find_laggards`, which is given every node's name, finds none.
    async fn wait_for(
        &mut self,
        what: &str,
        find_laggards: impl AsyncFn(&Agents, &BTreeSet<Text>) -> anyhow::Result<Laggards>,
    ) -> anyhow::Result<()> {
        let mut deadline = Instant::now();
        let mut fewest = usize::MAX;
        loop {
            self.driver.agents.refresh().await?;
            let nodes = self.driver.informer.state().linux_nodes().map(Text::from).collect();
            let left = find_laggards(&self.driver.agents, &nodes).await?;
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

    /// Fails the uninstall, or only warns if it is forced.
    fn give_up(&self, error: &str) -> anyhow::Result<()> {
        ensure!(self.force, "{error}");
        warn!("{error}");
        Ok(())
    }

    /// Removes what the agent has written to Kubernetes.
    async fn remove_leftovers(&self) -> anyhow::Result<()> {
        let client = &self.driver.agents.client;
        let settings = self.driver.settings;
        // Every step is tried, because routes that stayed would lead to nodes that have been cleaned.
        let mut outcomes = vec![
            leftovers::remove_service_annotations(client).await,
            leftovers::remove_egress_labels(client, settings).await,
            leftovers::release_antrea_pools(client).await,
        ];
        if let Some(metallb) = &settings.metallb {
            outcomes.extend([
                leftovers::release_metallb_pools(client, metallb).await,
                leftovers::remove_last_good_specs(client, self.driver.informer).await,
                leftovers::remove_statuses(client, metallb).await,
                leftovers::remove_password_copies(client, metallb).await,
                leftovers::remove_frr_configurations(client, metallb).await,
            ]);
        }
        let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
        if !errors.is_empty() {
            self.give_up(&some_of(errors, 5))?;
        }
        let leases = client.namespaced(&self.lease.namespace, &builtin_resource::<Lease>());
        leases.delete(&self.lease.name).await?;
        Ok(())
    }
}

/// What ovnkube would not take over, with what to do about it.
fn loss(state: &State, settings: &Settings) -> Option<String> {
    if settings.services == Served::All {
        return Some("every Service, because ovnkube serves none; let it serve them, and set services to labelled".into());
    }
    let mut losses = Vec::new();
    let holders = state.pool_users().filter(|(_, service)| service.is_assigned());
    let holders: Vec<_> = holders.map(|(name, _)| name).collect();
    if !holders.is_empty() {
        losses.push(format!("the pool addresses of {}", some_of(holders, 5)));
    }
    let is_hosted = |name: &&Name| {
        let annotations = state.services.get(name).and_then(|service| service.egress.as_ref());
        let last_good = annotations.and_then(|annotations| annotations.last_good.as_ref());
        // Beside ovnkube's own egress services, the hand-back gives it each `EgressService` again.
        last_good
            .is_some_and(|request| !(request.by_resource && settings.is_egress_beside_ovnkube()))
    };
    let hosted: Vec<_> = state.egress_names().filter(is_hosted).collect();
    if !hosted.is_empty() {
        losses.push(format!("the egress services {}", some_of(hosted, 5)));
    }
    if losses.is_empty() {
        return None;
    }
    Some(format!("{}; remove those requests first", losses.join(", and ")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::egress::api::LAST_GOOD_ANNOTATION;
    use crate::testing::*;

    #[test]
    fn addresses_and_egress_services_stop_an_uninstall() {
        let hosted = web().ingress("192.0.2.1").egress(&[]).annotate(LAST_GOOD_ANNOTATION, "{}");
        for (service, services, expected) in [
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
            assert_eq!(found.as_deref().and_then(|loss| loss.split(';').next()), expected);
        }
    }
}
