//! `doctor`

use std::time::Duration;

use clap::Args;

use super::flags::InstalledCluster;
use super::output::{Exit, Output, spinner};
use crate::config::values::positive_duration;
use crate::inspect::doctor::{Diagnosis, Facts};

/// Checks what an install depends on, before or after it, and says how to fix each failure
#[derive(Args)]
#[command(after_help = "Exit status: 0 all is well, 1 a check failed, 2 could not check.")]
pub struct Doctor {
    /// How long to wait for each agent
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub cluster: InstalledCluster,
}

impl Doctor {
    pub async fn execute(self) -> anyhow::Result<Exit> {
        let progress = spinner("Asking the cluster and the agents");
        let mut agents = self.cluster.agents().await?;
        agents.brief_timeout = self.timeout;
        let facts = Facts::gather(agents, self.cluster.settings()).await?;
        drop(progress);
        let diagnosis = Diagnosis::from_facts(&facts);
        self.output.show(&diagnosis)?;
        Ok(Exit::fine_if(diagnosis.is_healthy()))
    }
}
