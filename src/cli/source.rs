//! Where a one-shot command gets the cluster and the database from.

use std::path::PathBuf;

use clap::Args;

use super::flags::{AgentNamespace, OvnkubeRows, Programming};
use super::kubernetes::Kubernetes;
use super::output::spinner;
use super::settings::{Fallback, SettingFlags};
use crate::agent::once::{self, Pools};
use crate::base::settings::Settings;
use crate::k8s::manifest::Manifests;
use crate::k8s::{Completeness, State};
use crate::nbdb::Replica;
use crate::rows::Derived;
use crate::rows::View;

#[derive(Args)]
pub struct Source {
    /// Manifests to read in place of the live cluster: a file, a folder or -
    #[arg(short = 'f', long = "filename", value_name = "PATH", num_args = 1..)]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub agents: AgentNamespace,
    #[command(flatten)]
    pub kubernetes: Kubernetes,
    #[command(flatten)]
    pub programming: Programming,
}

pub struct Input {
    pub state: State,
    /// Whether nothing had to be skipped.
    pub whole: bool,
}

impl Input {
    pub fn from_files(files: &[PathBuf], settings: &Settings) -> anyhow::Result<Self> {
        let _progress = spinner("Reading manifests");
        let Manifests { state, problems, warnings } = Manifests::read(files, settings)?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Self::new(state, &problems))
    }

    fn new(state: State, problems: &[String]) -> Self {
        problems.iter().for_each(|problem| tracing::warn!("{problem}"));
        Self { state, whole: problems.is_empty() }
    }

    /// Takes the input for all that the cluster has.
    pub fn take_for_all(&mut self) {
        if self.state.completeness == Completeness::Partial {
            self.state.completeness = Completeness::AllServices;
        }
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
    derived: Derived,
    settings: Settings,
}

impl Source {
    pub fn setting_sources(&mut self) -> (&mut SettingFlags, Fallback<'_>) {
        if !self.files.is_empty() {
            return (&mut self.programming.settings, Fallback::None);
        }
        let namespace = self.agents.agent_namespace.as_deref();
        (&mut self.programming.settings, Fallback::Cluster(&self.kubernetes, namespace))
    }

    /// Whether to ask the agents in the cluster, for want of an NB.
    pub fn is_remote(&self) -> bool {
        self.files.is_empty() && !self.programming.database.is_at_hand()
    }

    pub async fn input(&self, pools: Pools) -> anyhow::Result<Input> {
        if !self.files.is_empty() {
            return Input::from_files(&self.files, &self.programming.settings());
        }
        let (_progress, client) = (spinner("Listing the cluster"), self.kubernetes.client().await?);
        let (state, problems) = once::list(client, &self.programming.settings(), pools).await?;
        Ok(Input::new(state, &problems))
    }

    pub async fn snapshot(
        &self,
        input: Input,
        ovnkube_rows: OvnkubeRows,
    ) -> anyhow::Result<Snapshot> {
        let (_progress, settings) = (spinner("Loading the database"), self.programming.settings());
        let replica =
            once::connect(self.programming.database.options(ovnkube_rows, &settings.names)?)
                .await?;
        let derived = Derived::of(&input.state, replica.cache(), &settings);
        Ok(Snapshot { input, replica, derived, settings })
    }
}

impl Snapshot {
    pub fn view(&self) -> View<'_> {
        self.derived.view(&self.input.state, self.replica.cache(), &self.settings)
    }
}
