//! `plan`

use std::fmt;

use clap::Args;
use itertools::Itertools;
use serde::Serialize;

use super::flags::Adoption;
use super::output::Output;
use super::source::Source;
use crate::agent::once::Pools;
use crate::report;
use crate::report::migration::Migration;
use crate::rows::View;
use crate::topology::ovnkube;

/// Prints what would change in NB, and writes nothing
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent plan                    # what run would do now
  ovn-nb-agent plan -f web.yaml        # what apply would do
  ovn-nb-agent plan --metallb          # also what becomes of MetalLB's addresses; needs no NB

Exit status: 0 done, 1 some input was skipped or --prune refused, 2 failed.")]
pub struct Plan {
    /// With -f, also plan to delete the rows of Services that are not given
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    adoption: Adoption,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub source: Source,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    nb: Option<report::plan::Plan>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metallb: Option<Migration>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.nb.iter().format(""), self.metallb.iter().format(""))
    }
}

impl Plan {
    pub async fn execute(self) -> anyhow::Result<bool> {
        let programming = &self.source.programming;
        let settings = &programming.settings();
        let adopt = self.adoption.is_asked(settings)?;
        let pools = if settings.metallb.is_some() { Pools::List } else { Pools::Skip };
        let mut input = self.source.input(pools).await?;
        let metallb = Migration::of(&input.state, settings);
        if metallb.is_some() && !programming.database.is_at_hand() {
            return self.output.show(&Report { nb: None, metallb }).map(|()| input.whole);
        }
        let prune = self.source.files.is_empty() || (self.prune && input.take_for_pruning());
        let snapshot = self.source.snapshot(input, programming.ovnkube_rows()).await?;
        let view = View { adopt, ..snapshot.view() };
        if let Err(why) = ovnkube::refuse_its_services(view.cache, view.settings) {
            tracing::warn!("run and apply would refuse this: {why}");
        }
        let plan = match prune {
            true => report::plan::Plan::of(view, view.all_work()),
            false => report::plan::Plan::of(view, view.given_work().sorted().dedup()),
        };
        plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.output.show(&Report { nb: Some(plan), metallb })?;
        Ok(snapshot.input.whole && (prune || !self.prune))
    }
}
