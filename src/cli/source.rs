//! Where a one-shot command gets the cluster and the database from.

use std::path::PathBuf;

use clap::Args;

use super::flags::{AgentNamespace, OvnkubeRows, Programming};
use super::kubernetes::Kubernetes;
use super::output::spinner;
use super::settings::{Fallback, SettingFlags};
use crate::cluster::{Changed, Completeness, State};
use crate::nbdb::Replica;
use crate::offline::manifest::{ClusterIps, Manifests};
use crate::offline::once::{self, Pools};
use crate::rpc::{AgentPod, Status};
use crate::settings::Settings;
use crate::writer::rows::{Derived, View};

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
    /// Whether all of the input could be read.
    pub is_whole: bool,
}

impl Input {
    pub fn from_files(
        files: &[PathBuf],
        settings: &Settings,
        cluster_ips: ClusterIps,
    ) -> anyhow::Result<Self> {
        let _progress = spinner("Reading manifests");
        let Manifests { state, problems, warnings } =
            Manifests::read(files, settings, cluster_ips)?;
        for warning in &warnings {
            tracing::warn!("{warning}");
        }
        Ok(Self::new(state, &problems))
    }

    fn new(state: State, problems: &[String]) -> Self {
        for problem in problems {
            tracing::warn!("{problem}");
        }
        Self { state, is_whole: problems.is_empty() }
    }

    /// Assumes that the input has every Service of the cluster.
    pub fn assume_complete(&mut self) {
        if self.state.completeness == Completeness::Partial {
            self.state.completeness = Completeness::AllServices;
        }
    }

    /// Says whether `--prune` may go ahead. If it may, the input is assumed to have every Service.
    pub fn prepare_for_pruning(&mut self) -> bool {
        let obstacle = if !self.is_whole {
            "some of the input could not be read"
        } else if self.state.services.names().next().is_none() {
            "no Service was given; to remove everything, use cleanup"
        } else {
            self.assume_complete();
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
            return Input::from_files(
                &self.files,
                &self.programming.settings(),
                ClusterIps::AsGiven,
            );
        }
        let _progress = spinner("Listing the cluster");
        let client = self.kubernetes.client().await?;
        let (state, problems) = once::list(client, &self.programming.settings(), pools).await?;
        Ok(Input::new(state, &problems))
    }

    pub async fn snapshot(
        &self,
        input: Input,
        ovnkube_rows: OvnkubeRows,
    ) -> anyhow::Result<Snapshot> {
        let _progress = spinner("Loading the database");
        let settings = self.programming.settings();
        let options = self.programming.database.options(ovnkube_rows, &settings.names)?;
        let replica = once::connect(options).await?;
        let derived = Derived::new(&input.state, replica.cache(), &settings);
        Ok(Snapshot { input, replica, derived, settings })
    }

    /// Takes over the ejections of the agent that writes this NB, since those decide its rows. Returns whether there
    /// are any. Whoever may not ask the agents still gets an answer, as if no node were dead.
    pub async fn follow_ejections(&self, snapshot: &mut Snapshot) -> bool {
        let Some(node) = snapshot.derived.topology.nodes.first() else { return false };
        if !self.files.is_empty() {
            return false;
        }
        let ask = async {
            let agents = self.agents.find(self.kubernetes.client().await?).await?;
            let is_writer = |pod: &AgentPod| pod.programs_any_of(&[node.name.clone()].into());
            agents.ask_some::<Status>("status", is_writer).await
        };
        let statuses = match ask.await {
            Ok(statuses) => statuses,
            Err(error) => {
                tracing::warn!(
                    "a dead node's endpoints may show as drift, because the agents cannot be asked: {error:#}"
                );
                return false;
            }
        };
        let Some(status) = statuses.by_database().pop() else { return false };
        let state = &mut snapshot.input.state;
        state.set_liveness(status.body.ejections.clone().into(), &mut Changed::default());
        snapshot.derived = Derived::new(state, snapshot.replica.cache(), &snapshot.settings);
        !state.liveness.ejected.is_empty()
    }
}

impl Snapshot {
    pub fn view(&self) -> View<'_> {
        self.derived.view(&self.input.state, self.replica.cache(), &self.settings)
    }
}
