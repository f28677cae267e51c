//! `uninstall`

use std::time::Duration;

use clap::Args;

use super::flags::{Kubernetes, Programming};
use super::values::positive_duration;
use crate::agent::{cleanup, once};
use crate::api::Agents;
use crate::lifecycle::hand_over::USUAL_RATE;
use crate::lifecycle::uninstall;

/// Hands every Service back and removes all that the agent made; helm uninstall runs this
#[derive(Args)]
#[command(after_help = "Each node cleans its own NB. For a central NB, give --nb.")]
pub struct Uninstall {
    /// The Helm release
    #[arg(long, value_name = "NAME", default_value = crate::base::AGENT)]
    release: String,
    /// Its namespace [default: the pod's or the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Services a second
    #[arg(long, value_name = "COUNT", default_value_t = USUAL_RATE)]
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
    pub async fn execute(self) -> anyhow::Result<()> {
        let client = self.kubernetes.client().await?;
        let namespace = self.namespace.unwrap_or(client.namespace.clone());
        let (agents, settings) =
            (Agents::find(client, Some(&namespace)).await?, &self.programming.settings());
        let Self { rate, timeout, force, .. } = self;
        uninstall::Uninstall { agents, release: &self.release, settings, rate, timeout, force }
            .run()
            .await?;
        if self.programming.database.is_given() {
            let mut replica = once::connect(self.programming.database_options()?).await?;
            cleanup::remove_all(&mut replica).await?;
        }
        tracing::info!("the cluster is ovnkube's again");
        Ok(())
    }
}
