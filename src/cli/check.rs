//! `check`

use clap::Args;

use super::flags::OvnkubeRows;
use super::output::{Output, spinner};
use super::source::Source;
use crate::agent::once::Pools;
use crate::report::check::Audit;

/// Audits NB against the cluster, and writes nothing
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent check --services labelled    # is what the sidecar serves in sync?
  ovn-nb-agent check                        # beside ovnkube: what would a hand-over change?

Exit status: 0 in sync, 1 drift, 2 could not check.")]
pub struct Check {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    source: Source,
}

impl Check {
    pub async fn execute(self) -> anyhow::Result<bool> {
        let mut input = self.source.input(Pools::Skip).await?;
        input.take_for_all();
        let snapshot = self.source.snapshot(input, OvnkubeRows::Load).await?;
        let progress = spinner("Comparing");
        let audit = Audit::of(snapshot.view());
        drop(progress);
        audit.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.output.show(&audit)?;
        anyhow::ensure!(
            snapshot.input.whole,
            "the audit is incomplete, because some of the input was skipped"
        );
        Ok(audit.findings.is_empty())
    }
}
