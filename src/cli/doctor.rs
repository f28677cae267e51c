//! `doctor`

use clap::Args;

use super::flags::{AgentNamespace, Kubernetes, MetalLbFlags};
use super::output::{Output, spinner};
use crate::lifecycle::doctor::{Diagnosis, Facts};

/// Checks what an install depends on, before or after it, and says how to fix each failure
#[derive(Args)]
#[command(after_help = "Exit status: 0 all is well, 1 a check failed, 2 could not check.")]
pub struct Doctor {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    agents: AgentNamespace,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    metallb: MetalLbFlags,
}

impl Doctor {
    pub async fn execute(self) -> anyhow::Result<bool> {
        let progress = spinner("Asking the cluster and the agents");
        let agents = self.agents.find(self.kubernetes.client().await?).await?;
        let facts = Facts::gather(agents, self.metallb.settings()).await?;
        drop(progress);
        let diagnosis = Diagnosis::of(&facts);
        self.output.show(&diagnosis)?;
        Ok(diagnosis.is_healthy())
    }
}
