//! `uninstall`

use std::time::Duration;

use anyhow::ensure;
use clap::Args;

use super::flags::Programming;
use super::kubernetes::Kubernetes;
use super::settings::{Fallback, SettingFlags};
use crate::cluster::{Informer, Watches};
use crate::config::values::positive_duration;
use crate::handover::driver::{DEFAULT_RATE, Driver};
use crate::handover::{cleanup, uninstall};
use crate::offline::once::{self, Pools};
use crate::rpc::Agents;
use crate::util::Name;
use crate::util::metrics::Metrics;
use crate::util::text::some_of;

/// Hands every Service back and removes all that the agent made; helm uninstall runs this
#[derive(Args)]
#[command(
    after_help = "Each node and each sidecar cleans its own NB. For a central NB whose sidecar is gone, give --nb.
With Argo CD or kubectl apply, run this before you delete the chart's objects."
)]
pub struct Uninstall {
    /// The release's namespace [default: the one that has the agent's pods]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Services a second
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULT_RATE)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// How long a step may make no progress
    #[arg(long, value_name = "TIME", default_value = "120s", value_parser = positive_duration)]
    timeout: Duration,
    /// Go on even if addresses or egress services are lost, or a node cannot be cleaned
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    programming: Programming,
}

impl Uninstall {
    pub fn setting_sources(&mut self) -> (&mut SettingFlags, Fallback<'_>) {
        let fallback = Fallback::Cluster(&self.kubernetes, self.namespace.as_deref());
        (&mut self.programming.settings, fallback)
    }

    pub async fn execute(self) -> anyhow::Result<()> {
        let client = self.kubernetes.client().await?;
        let agents = Agents::find(client, self.namespace.as_deref()).await?;
        let client = agents.client.clone();
        let settings = &self.programming.settings();
        let mut watches =
            Watches::for_services(agents.client.clone(), settings, Metrics::default());
        watches.watch_uninstall(&agents.namespace);
        if let Some(metallb) = &settings.metallb {
            watches.watch_for_announcing(settings);
            watches.watch_bgp_resources(&metallb.namespace);
        }
        let informer = &Informer::new(watches);
        let config = &self.programming.settings.config;
        let lease_namespace = config.lease_namespace.as_ref().unwrap_or(&agents.namespace);
        let uninstall = uninstall::Uninstall {
            lease: Name::new(lease_namespace, &config.lease_name),
            driver: Driver::new(agents, informer, settings, self.rate),
            timeout: self.timeout,
            force: self.force,
        };
        informer
            .run_beside(async {
                informer.load().await?;
                uninstall.run().await
            })
            .await?;
        if self.programming.database.is_given() {
            let mut replica = once::connect(self.programming.database_options()?).await?;
            let (state, _problems) = once::list(client, settings, Pools::Skip).await?;
            let dependants = some_of(cleanup::dependants_of_rows(&replica, &state).await?, 5);
            ensure!(
                self.force || dependants.is_empty(),
                "the rows in --nb stay, because ovnkube has none yet for {dependants}"
            );
            cleanup::remove_all(&mut replica).await?;
        }
        tracing::info!("the cluster is ovnkube's again");
        Ok(())
    }
}
