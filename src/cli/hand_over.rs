//! `hand-over` and `hand-back`

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use tracing::{error, info, warn};

use super::flags::InstalledCluster;
use super::output::{Exit, Output, spinner};
use super::selection::Selection;
use crate::cluster::{Informer, Watches};
use crate::config::values::positive_duration;
use crate::handover::api::Direction;
use crate::handover::campaign::{Campaign, Mode};
use crate::handover::driver::{DEFAULT_RATE, Driver};
use crate::handover::gate::{Gate, OvnkubeFeatures};
use crate::handover::plan::Plan;
use crate::rpc::{Agents, Status};
use crate::settings::{Served, Settings};
use crate::util::Text;
use crate::util::metrics::Metrics;
use crate::util::text::{count, some_of};

#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent hand-over shop/web --dry-run
  ovn-nb-agent hand-over -n shop -l tier=front
  ovn-nb-agent hand-back -A

It waits for every node, and can be run again after an interruption.
Exit status: 0 done, 1 a Service was refused, held up, or named and skipped, 2 failed.")]
pub struct HandOver {
    #[command(flatten)]
    selection: Selection,
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    /// Services a second
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULT_RATE)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// How long to wait with no progress; the cluster role then finishes what was begun
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = positive_duration)]
    timeout: Duration,
    /// Change the label at once, and wait for no node
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub cluster: InstalledCluster,
}

impl HandOver {
    pub async fn execute(self, direction: Direction) -> anyhow::Result<Exit> {
        let settings = &Settings { services: Served::Labelled, ..self.cluster.settings() };
        let agents = self.cluster.agents().await?;
        // Egress services' Pods decide nothing here.
        let watched = &Settings { egress: None, ..settings.clone() };
        let watches = Watches::for_services(agents.client.clone(), watched, Metrics::default());
        let informer = &Informer::new(watches);
        let mut driver = Driver::new(agents, informer, settings, self.rate);
        informer
            .run_beside(async {
                let plan = self.plan(&driver, direction).await?;
                self.output.show(&plan)?;
                // A skipped Service is amiss only if the user has named it.
                let is_whole = !self.selection.is_by_name() || plan.skipped.is_empty();
                if self.dry_run || plan.moves.is_empty() {
                    return Ok(Exit::fine_if(is_whole));
                }
                let have_all_moved = self.carry_out(&mut driver, &plan).await?;
                Ok(Exit::fine_if(have_all_moved && is_whole))
            })
            .await
    }

    async fn plan(&self, driver: &Driver<'_>, direction: Direction) -> anyhow::Result<Plan> {
        let _progress = spinner("Listing the cluster");
        let names = self.selection.services(&driver.agents.client).await?;
        let features = &match direction {
            Direction::Over => OvnkubeFeatures::read(&driver.agents).await?,
            Direction::Back => OvnkubeFeatures::default(),
        };
        driver.informer.load().await?;
        let gate = Gate { state: &driver.informer.state(), settings: driver.settings, features };
        if direction == Direction::Over
            && let Some(obstacle) = gate.cluster_obstacle()
        {
            bail!("nothing was handed over, because {obstacle}");
        }
        Ok(Plan::new(names.iter(), direction, |name| gate.verdict_for_command(name, direction)))
    }

    /// Returns whether every Service of the plan has reached its new proxy.
    async fn carry_out(&self, driver: &mut Driver<'_>, plan: &Plan) -> anyhow::Result<bool> {
        let mode = match plan.direction {
            _ if self.force => Mode::Forced,
            Direction::Over => {
                let refusal = "nothing was handed over; run doctor, or add --force";
                require_agents(&driver.agents, driver.informer).await.context(refusal)?;
                Mode::Confirmed(self.timeout)
            }
            Direction::Back if driver.agents.installation.pods.is_empty() => {
                warn!("the cluster has no pods of the agent's, so no node is waited for");
                Mode::Forced
            }
            Direction::Back => Mode::Confirmed(self.timeout),
        };
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
        let progress = ProgressBar::new(plan.moves.len() as u64).with_style(style);
        let outcome =
            Campaign::new(driver, plan, mode).run(|done| progress.set_position(done as u64)).await;
        progress.finish_and_clear();
        info!("handed {} {}", plan.way(), count(outcome.moved, "Service"));
        if let Some(waiting) = &outcome.timed_out {
            error!("gave up after {:?} with {waiting}; nothing was taken away", self.timeout);
        }
        Ok(outcome.failed == 0 && outcome.timed_out.is_none())
    }
}

/// Fails unless every node has a ready agent, and some agent answers for its NB.
async fn require_agents(agents: &Agents, informer: &Informer) -> anyhow::Result<()> {
    let unready = some_of(agents.installation.unready_nodes(&informer.state()), 5);
    ensure!(unready.is_empty(), "no agent is ready on {unready}");
    let nodes: Vec<_> = informer.state().linux_nodes().map(Text::from).collect();
    let answers = agents.ask::<Status>("status").await?;
    let missing = answers.missing(nodes.iter().map(Text::as_str));
    let causes = missing.iter().map(|(node, why)| format!("{node}: {why}"));
    ensure!(missing.is_empty(), "{}", some_of(causes, 3));
    Ok(())
}
