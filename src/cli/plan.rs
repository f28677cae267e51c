//! `plan`

use clap::Args;
use itertools::Itertools;

use super::flags::Programming;
use super::output::Output;
use super::source::Source;
use crate::agent::View;
use crate::report;

/// Prints what would change in NB, and writes nothing
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent plan                    # what run would do now
  ovn-nb-agent plan -f web.yaml        # what apply would do

Exit status: 0 done, 1 some input was skipped, 2 failed.")]
pub struct Plan {
    /// With -f, also plan to delete the rows of Services that are not given
    #[arg(long)]
    prune: bool,
    /// Also plan to replace the policies that ovnkube's egress services left
    #[arg(long, requires = "egress")]
    adopt: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    programming: Programming,
}

impl Plan {
    pub async fn execute(self) -> anyhow::Result<bool> {
        let mut snapshot = self
            .source
            .snapshot(self.programming.database_options()?, self.programming.settings(), false)
            .await?;
        let prune = self.source.files.is_empty() || (self.prune && snapshot.input.allows_pruning());
        snapshot.input.state.is_excerpt = !prune;
        let view = View { adopt: self.adopt, ..snapshot.view() };
        let plan = match prune {
            true => report::plan::Plan::of(view, view.all_work()),
            false => report::plan::Plan::of(view, view.given_work().sorted().dedup()),
        };
        plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.output.show(&plan)?;
        Ok(snapshot.input.whole)
    }
}
