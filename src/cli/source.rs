//! Where a one-shot command gets the cluster and the database from.

use std::path::PathBuf;

use clap::Args;

use super::flags::{Kubernetes, OvnkubeRows, Programming};
use super::output::spinner;
use crate::agent::View;
use crate::agent::once::{self, Pools};
use crate::cluster::State;
use crate::cluster::manifest::Manifests;
use crate::nbdb::Replica;
use crate::settings::Settings;
use crate::topology::{Census, Topology};

#[derive(Args)]
pub struct Source {
    /// Manifests to read in place of the live cluster: a file, a folder or -
    #[arg(short = 'f', long = "filename", value_name = "PATH", num_args = 1..)]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    pub programming: Programming,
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

    /// Takes the input for all that the cluster has.
    pub fn take_for_all(&mut self) {
        self.state.is_excerpt = false;
    }

    /// Does that if `--prune` may go ahead, and says whether it may.
    pub fn take_for_pruning(&mut self) -> bool {
        let obstacle = if !self.whole {
            "some of the input could not be read"
        } else if self.state.services.names().next().is_none() {
            "no Service was given; to remove everything, use cleanup"
        } else {
            self.take_for_all();
            return true;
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
        ovnkube_rows: OvnkubeRows,
        pools: Pools,
    ) -> anyhow::Result<Snapshot> {
        let (database, settings) =
            (self.programming.database.options(ovnkube_rows)?, self.programming.settings());
        let input = if self.files.is_empty() {
            let _progress = spinner("Listing the cluster");
            let (state, problems) =
                once::list(self.kubernetes.client().await?, &settings, pools).await?;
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
