//! `drain`

use std::time::Duration;

use anyhow::Context;
use clap::Args;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tracing::{error, info, warn};

use super::flags::InstalledCluster;
use super::output::{Exit, Output, spinner};
use crate::cluster::{Changed, DRAINED_LABEL, Node, SPREADING_LABEL, State};
use crate::config::values::positive_duration;
use crate::inspect::drain::DrainPlan;
use crate::kube::{Delta, api_resource};
use crate::offline::once::{self, Pools};
use crate::rpc::Agents;
use crate::rpc::protocol::Connections;
use crate::util::Name;
use crate::util::text::count;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long the node must have nothing left. A router takes a moment to stop sending it new connections.
const QUIET_TIME: Duration = Duration::from_secs(5);
const MAX_QUIET_TIME: Duration = Duration::from_secs(40);

/// Moves a node's addresses away, and waits until its connections have ended
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent drain worker-1 --dry-run
  ovn-nb-agent drain worker-1 --timeout 1h
  ovn-nb-agent drain worker-1 --spread

It evicts no pod, and can be run again after an interruption. kubectl uncordon undoes it.
Exit status: 0 done, 1 something cannot move or the time ran out, 2 failed.")]
pub struct Drain {
    node: String,
    /// Only say what would move
    #[arg(long)]
    dry_run: bool,
    /// Do not cordon the node, and move only the addresses that it has more than others
    #[arg(long)]
    spread: bool,
    /// How long to wait for the connections to end
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = positive_duration)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub cluster: InstalledCluster,
}

impl Drain {
    pub async fn execute(self) -> anyhow::Result<Exit> {
        let mut agents = self.cluster.agents().await?;
        let listing = spinner("Listing the cluster");
        let plan = self.plan(&agents).await?;
        drop(listing);
        self.output.show(&plan)?;
        if self.dry_run {
            return Ok(Exit::fine_if(plan.stuck.is_empty()));
        }
        let patch = if self.spread {
            json!({"metadata": {"labels": {SPREADING_LABEL: ""}}})
        } else {
            json!({"metadata": {"labels": {DRAINED_LABEL: ""}}, "spec": {"unschedulable": true}})
        };
        self.patch_node(&agents, &patch).await?;
        let remainder = self.wait(&mut agents, &plan).await;
        if self.spread {
            self.patch_node(&agents, &json!({"metadata": {"labels": {SPREADING_LABEL: null}}}))
                .await?;
        }
        match &remainder {
            Some(remainder) => error!("gave up after {:?} with {remainder}", self.timeout),
            None => info!(
                "made {}, and no connection needs {} for them",
                count(plan.moves.len(), "move"),
                self.node
            ),
        }
        Ok(Exit::fine_if(remainder.is_none() && plan.stuck.is_empty()))
    }

    async fn plan(&self, agents: &Agents) -> anyhow::Result<DrainPlan> {
        let settings = &self.cluster.settings();
        let (mut state, _) = once::list(agents.client.clone(), settings, Pools::List).await?;
        self.mark_node(&mut state)
            .with_context(|| format!("there is no well-formed Node {:?}", self.node))?;
        let open = self.connections(agents).await;
        if let Err(why) = &open {
            warn!("{why}");
        }
        Ok(DrainPlan::new(&self.node, &state, settings, open.as_ref().ok()))
    }

    /// Changes the Node in `state` as the patch will. Returns `None` if there is no such Node.
    fn mark_node(&self, state: &mut State) -> Option<()> {
        let mut object = state.nodes.object(&Name::global(&self.node))?.clone();
        let node = object.value.as_mut().ok()?;
        node.labels
            .insert(if self.spread { SPREADING_LABEL } else { DRAINED_LABEL }.into(), "".into());
        node.cordoned |= !self.spread;
        state.apply(Delta::Put(object.into()).into(), &mut Changed::default());
        Some(())
    }

    async fn patch_node(&self, agents: &Agents, patch: &Value) -> anyhow::Result<()> {
        agents.client.all(&api_resource::<Node>()).strategic_patch(&self.node, patch).await?;
        Ok(())
    }

    async fn connections(&self, agents: &Agents) -> Result<Connections, String> {
        let answer = agents.ask_node(&self.node, "connections").await;
        answer.map_err(|why| format!("no count of the connections on {}: {why:#}", self.node))
    }

    async fn unmade_moves(&self, agents: &Agents) -> Option<String> {
        match self.plan(agents).await {
            Ok(plan) => plan.unmade_moves(),
            Err(error) => Some(format!("{error:#}")),
        }
    }

    /// Returns what the node still has when the time runs out.
    async fn wait(&self, agents: &mut Agents, plan: &DrainPlan) -> Option<String> {
        let progress = spinner("Waiting");
        let start = Instant::now();
        let mut quiet_since = start;
        let mut quiet_time = QUIET_TIME;
        loop {
            let is_late = start.elapsed() >= self.timeout;
            let mut remainder = match self.connections(agents).await {
                Ok(open) => plan.remainder(&open),
                Err(why) => {
                    // The node's agent may have been replaced.
                    agents.refresh().await.ok();
                    Some(why)
                }
            };
            // The node's agent knows neither its BGP routes, nor the egress of another load balancer's address.
            if remainder.is_none() && quiet_since.elapsed() >= quiet_time {
                match self.unmade_moves(agents).await {
                    None => return None,
                    unmade => remainder = unmade,
                }
                // Each such look lists the whole cluster.
                quiet_time = MAX_QUIET_TIME.min(quiet_time * 2);
            }
            if let Some(remainder) = remainder {
                if is_late {
                    return Some(remainder);
                }
                quiet_since = Instant::now();
                progress.set_message(format!("Waiting, with {remainder}"));
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
