//! `hand-over` and `hand-back`

use anyhow::{Context, ensure};
use clap::{ArgGroup, Args};
use indicatif::{ProgressBar, ProgressStyle};

use super::flags::{AgentNamespace, Kubernetes, Serving};
use super::output::{Output, spinner};
use crate::agent::once::{self, Pools};
use crate::api::{Agents, Status};
use crate::base::settings::{Served, Settings};
use crate::base::text::{count, some_of};
use crate::base::{Name, is_name};
use crate::k8s::{Client, Proxy, State, name_of};
use crate::lifecycle::hand_over::{Plan, USUAL_RATE};

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true).multiple(true)))]
#[command(after_help = "Examples:
  ovn-nb-agent hand-over shop/web --dry-run
  ovn-nb-agent hand-over -n shop -l tier=front
  ovn-nb-agent hand-back -A

It can be run again after an interruption.
Exit status: 0 done, 1 a Service was refused, or was named and skipped, 2 failed.")]
pub struct HandOver {
    /// NAMESPACE/NAME, or a name in the namespace
    #[arg(value_name = "SERVICE", group = "which", conflicts_with_all = ["selector", "all_namespaces"])]
    names: Vec<String>,
    /// All Services of this namespace, or those that are named [default: the context's]
    #[arg(short, long, value_name = "NAME", group = "which")]
    namespace: Option<String>,
    /// The Services with these labels, as in kubectl
    #[arg(short = 'l', long, value_name = "SELECTOR", group = "which")]
    selector: Option<String>,
    /// In all namespaces
    #[arg(short = 'A', long, group = "which", conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    /// Services a second
    #[arg(long, value_name = "COUNT", default_value_t = USUAL_RATE)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// Hand over even if a node's agent is not ready, or does not answer
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    agents: AgentNamespace,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    serving: Serving,
}

impl HandOver {
    pub async fn execute(self, to: Proxy) -> anyhow::Result<bool> {
        let settings = Settings { services: Served::Labelled, ..self.serving.settings() };
        let (listing, client) = (spinner("Listing the cluster"), self.kubernetes.client().await?);
        let names = self.select(&client).await?;
        let (state, _) = once::list(client.clone(), &settings, Pools::Skip).await?;
        let plan = Plan::of(names.iter(), to, &state, &settings);
        drop(listing);
        self.output.show(&plan)?;
        let is_whole = self.names.is_empty() || plan.skipped.is_empty();
        if self.dry_run || plan.moves.is_empty() {
            return Ok(is_whole);
        }
        if to == Proxy::Ours && !self.force {
            let agents = self.agents.find(client.clone()).await?;
            require_agents(&agents, &state)
                .await
                .context("nothing was handed over; run doctor, or add --force")?;
        }
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
        let progress = ProgressBar::new(plan.moves.len() as u64).with_style(style);
        let failures = plan.carry_out(&client, self.rate, || progress.inc(1)).await;
        progress.finish_and_clear();
        tracing::info!("labelled {}", count(plan.moves.len() - failures, "Service"));
        Ok(is_whole && failures == 0)
    }

    async fn select(&self, client: &Client) -> anyhow::Result<Vec<Name>> {
        let namespace = self.namespace.as_ref().unwrap_or(&client.namespace);
        ensure!(is_name(namespace), "{namespace:?} cannot be a namespace");
        let parse = |text: &String| {
            let name = text.parse().or_else(|_| format!("{namespace}/{text}").parse());
            name.ok().with_context(|| format!("{text:?} cannot be a Service; write NAMESPACE/NAME"))
        };
        if !self.names.is_empty() {
            return self.names.iter().map(parse).collect();
        }
        let scope =
            if self.all_namespaces { String::new() } else { format!("/namespaces/{namespace}") };
        let selector = self.selector.as_deref().unwrap_or_default();
        let services = client.list(&format!("/api/v1{scope}/services"), selector).await?;
        ensure!(!services.is_empty(), "no Service matches");
        Ok(services.iter().map(name_of).collect())
    }
}

async fn require_agents(agents: &Agents, state: &State) -> anyhow::Result<()> {
    let unready = agents.installation.unready_nodes(state, false);
    ensure!(unready.is_empty(), "no agent is ready on {}", some_of(unready, 5));
    let missing = agents.ask::<Status>("status").await?.missing(state.linux_nodes());
    ensure!(
        missing.is_empty(),
        "{}",
        some_of(missing.iter().map(|(node, why)| format!("{node}: {why}")), 3)
    );
    Ok(())
}
