//! `doctor`

use clap::Args;

use super::flags::InstalledCluster;
use super::output::{Exit, Output, spinner};
use crate::inspect::doctor::{Diagnosis, Facts};

/// Checks what an install depends on, before or after it, and says how to fix each failure
#[derive(Args)]
#[command(after_help = "Exit status: 0 all is well, 1 a check failed, 2 could not check.")]
pub struct Doctor {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub cluster: InstalledCluster,
}

impl Doctor {
    pub async fn execute(self) -> anyhow::Result<Exit> {
        let progress = spinner("Asking the cluster and the agents");
        let facts = Facts::gather(self.cluster.agents().await?, self.cluster.settings()).await?;
        drop(progress);
        let diagnosis = Diagnosis::from_facts(&facts);
        self.output.show(&diagnosis)?;
        Ok(Exit::fine_if(diagnosis.is_healthy()))
    }
}
