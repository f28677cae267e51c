//! `apply`

use std::fmt;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use super::flags::{Adoption, Programming};
use super::output::{Exit, Output, spinner};
use super::source::Input;
use crate::offline::manifest::ClusterIps;
use crate::offline::once::{self, Applied};
use crate::util::text::count;
use crate::writer::WriterOptions;

/// Programs NB once from manifests
#[derive(Args)]
#[command(after_help = "Example:
  kubectl get services,endpointslices,nodes -A -o yaml | ovn-nb-agent apply -f - --prune

Exit status: 0 done, 1 something was skipped or refused, 2 failed.")]
pub struct Apply {
    /// Manifests: a file, a folder or -
    #[arg(short = 'f', long = "filename", value_name = "PATH", num_args = 1.., required = true)]
    files: Vec<PathBuf>,
    /// Also delete the rows of Services that are not given
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    adoption: Adoption,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub programming: Programming,
}

#[derive(Serialize)]
struct Summary {
    services: usize,
    changes: usize,
    refused: usize,
}

impl Apply {
    pub async fn execute(self) -> anyhow::Result<Exit> {
        let settings = self.programming.settings();
        let options = self.programming.writer_options(&self.adoption)?;
        let mut input = Input::from_files(&self.files, &settings, ClusterIps::AsGiven)?;
        let prune = self.prune && input.prepare_for_pruning();
        let progress = spinner("Loading the database");
        let replica = once::connect(self.programming.database_options()?).await?;
        let options = WriterOptions { prune, ..options };
        let report = |left| progress.set_message(format!("Writing, {left} to go"));
        let Applied { operations, refused } =
            once::apply(replica, &input.state, &settings, options, report).await?;
        drop(progress);
        self.output.show(&Summary {
            services: input.state.services.iter().count(),
            changes: operations,
            refused,
        })?;
        let is_prune_refused = self.prune && !prune;
        Ok(Exit::fine_if(input.is_whole && refused == 0 && !is_prune_refused))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "Read {} and made {}",
            count(self.services, "Service"),
            count(self.changes, "change")
        )?;
        match self.refused {
            0 => writeln!(f, "."),
            refused => {
                writeln!(f, "; the database refused the rows of {}.", count(refused, "owner"))
            }
        }
    }
}
