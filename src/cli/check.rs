//! `check`

use clap::Args;

use super::flags::OvnkubeRows;
use super::output::{Exit, Output, spinner};
use super::remote::{BundleFlag, Replies};
use super::source::Source;
use crate::inspect::check::Audit;
use crate::offline::once::Pools;
use crate::util::text::count;

/// Audits NB against the cluster, and writes nothing
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent check                        # with no NB at hand, each node's agent is asked
  ovn-nb-agent check --nb tcp:192.0.2.10:6641 --services labelled

Exit status: 0 in sync, 1 drift, 2 could not check.")]
pub struct Check {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub bundle: BundleFlag,
}

impl Check {
    pub async fn execute(self) -> anyhow::Result<Exit> {
        if self.bundle.is_given() || self.source.is_remote() {
            return self.ask_agents().await;
        }
        let mut input = self.source.input(Pools::Skip).await?;
        input.assume_complete();
        let mut snapshot = self.source.snapshot(input, OvnkubeRows::Load).await?;
        let progress = spinner("Comparing");
        let mut audit = Audit::new(snapshot.view());
        if !audit.findings.is_empty() && self.source.follow_ejections(&mut snapshot).await {
            audit = Audit::new(snapshot.view());
        }
        drop(progress);
        for warning in &audit.warnings {
            tracing::warn!("{warning}");
        }
        self.output.show(&audit)?;
        anyhow::ensure!(
            snapshot.input.is_whole,
            "the audit is incomplete, because some of the input was skipped"
        );
        Ok(Exit::fine_if(audit.findings.is_empty()))
    }

    async fn ask_agents(self) -> anyhow::Result<Exit> {
        let replies = self.bundle.ask(&self.source, "check", Audit::new).await?;
        let audit = replies.audit();
        let Replies { by_database, missing, .. } = replies;
        for warning in &audit.warnings {
            tracing::warn!("{warning}");
        }
        for (node, why) in &missing {
            tracing::warn!("no answer for node {node}: {why}");
        }
        if !by_database.is_empty() {
            self.output.show(&audit)?;
        }
        anyhow::ensure!(missing.is_empty(), "the audit lacks {}", count(missing.len(), "node"));
        Ok(Exit::fine_if(audit.findings.is_empty()))
    }
}
