//! Where a one-shot command gets the cluster's state from.

use std::path::PathBuf;

use clap::Args;

use super::flags::Kubernetes;
use super::output::spinner;
use crate::agent::{View, once};
use crate::cluster::State;
use crate::cluster::manifest::Manifests;
use crate::nbdb::{self, Replica};
use crate::settings::Settings;
use crate::topology::{Census, Topology};

#[derive(Args)]
pub struct Source {
    /// Manifests to read in place of the live cluster: a file, a folder or -
    #[arg(short = 'f', long = "filename", value_name = "PATH", num_args = 1..)]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    kubernetes: Kubernetes,
}

pub struct Input {
    pub state: State,
    pub census: Census,
    /// Whether nothing had to be skipped.
    pub whole: bool,
}

impl Input {
    pub fn from_files(files: &[PathBuf]) -> anyhow::Result<Self> {
        let _progress = spinner("Reading manifests");
        let Manifests { state, problems, .. } = Manifests::read(files)?;
        Ok(Self::new(state, Census::Partial, &problems))
    }

    fn new(state: State, census: Census, problems: &[String]) -> Self {
        problems.iter().for_each(|problem| tracing::warn!("{problem}"));
        Self { state, census, whole: problems.is_empty() }
    }

    /// Whether `--prune` may go ahead. If not, it says why.
    pub fn allows_pruning(&self) -> bool {
        let obstacle = match self.state.services.names().next() {
            _ if !self.whole => "some of the input could not be read",
            None => "no Service was given; to remove everything, use cleanup",
            Some(_) => return true,
        };
        tracing::warn!("--prune deletes nothing, because {obstacle}");
        false
    }
}

/// The cluster and the database as they are now.
pub struct Snapshot {
    pub input: Input,
    replica: Replica,
    topology: Topology,
    settings: Settings,
}

impl Source {
    pub async fn snapshot(
        &self,
        database: nbdb::Options,
        settings: Settings,
        with_pools: bool,
    ) -> anyhow::Result<Snapshot> {
        let input = if self.files.is_empty() {
            let _progress = spinner("Listing the cluster");
            let (state, problems) =
                once::list(self.kubernetes.client().await?, &settings, with_pools).await?;
            Input::new(state, Census::Complete, &problems)
        } else {
            Input::from_files(&self.files)?
        };
        let _progress = spinner("Loading the database");
        let replica = once::connect(database).await?;
        let topology = Topology::survey(&input.state, input.census, replica.cache(), &settings);
        Ok(Snapshot { input, replica, topology, settings })
    }
}

impl Snapshot {
    pub fn view(&self) -> View<'_> {
        View {
            state: &self.input.state,
            cache: self.replica.cache(),
            topology: &self.topology,
            settings: &self.settings,
            adopt: false,
        }
    }
}
