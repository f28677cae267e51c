//! `plan`

use std::fmt;

use clap::Args;
use itertools::Itertools;
use serde::Serialize;

use super::flags::Adoption;
use super::output::{Exit, Output};
use super::source::{Input, Source};
use crate::inspect;
use crate::inspect::migration::Migration;
use crate::offline::manifest::ClusterIps;
use crate::offline::once::Pools;
use crate::writer::rows::{View, refuse_double_serving};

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
    nb: Option<inspect::plan::Plan>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metallb: Option<Migration>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(nb) = &self.nb {
            write!(f, "{nb}")?;
        }
        if let Some(metallb) = &self.metallb {
            write!(f, "{metallb}")?;
        }
        Ok(())
    }
}

impl Plan {
    pub async fn execute(self) -> anyhow::Result<Exit> {
        let programming = &self.source.programming;
        let settings = &programming.settings();
        let adopt = self.adoption.is_asked(settings)?;
        let pools = if settings.metallb.is_some() { Pools::List } else { Pools::Skip };
        let is_only_migration = settings.metallb.is_some() && !programming.database.is_at_hand();
        let mut input = if is_only_migration && !self.source.files.is_empty() {
            Input::from_files(&self.source.files, settings, ClusterIps::MadeUp)?
        } else {
            self.source.input(pools).await?
        };
        let metallb = Migration::new(&input.state, settings, input.is_whole);
        let has_read_metallb = metallb.as_ref().is_none_or(Migration::is_complete);
        if is_only_migration {
            self.output.show(&Report { nb: None, metallb })?;
            return Ok(Exit::fine_if(has_read_metallb));
        }
        let prune = self.source.files.is_empty() || (self.prune && input.prepare_for_pruning());
        let snapshot = self.source.snapshot(input, programming.ovnkube_rows()).await?;
        let view = View { adopt, ..snapshot.view() };
        if let Err(why) = refuse_double_serving(view.cache, view.settings) {
            tracing::warn!("run and apply would refuse this: {why}");
        }
        let plan = if prune {
            inspect::plan::Plan::new(view, view.all_keys())
        } else {
            inspect::plan::Plan::new(view, view.given_keys().sorted().dedup())
        };
        for warning in &plan.warnings {
            tracing::warn!("{warning}");
        }
        self.output.show(&Report { nb: Some(plan), metallb })?;
        let is_prune_refused = self.prune && !prune;
        Ok(Exit::fine_if(snapshot.input.is_whole && has_read_metallb && !is_prune_refused))
    }
}
