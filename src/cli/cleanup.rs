//! `cleanup`

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use clap::Args;

use super::flags::{Database, OvnkubeRows, StateDirFlag};
use super::kubernetes::Kubernetes;
use super::output::{print, spinner};
use super::settings::{Fallback, SettingFlags};
use crate::cluster::State;
use crate::handover::cleanup;
use crate::node::{Host, remove_state};
use crate::offline::once::{self, Pools};
use crate::settings::Settings;
use crate::util::Name;
use crate::util::text::{count, some_of};

/// Removes everything that the agent owns
#[derive(Args)]
#[command(after_help = "Stop the agent first, or it puts everything back.

Examples:
  ovn-nb-agent cleanup --nb tcp:127.0.0.1:6641
  ovn-nb-agent cleanup --this-node --services labelled")]
pub struct Cleanup {
    /// Go ahead even if that cuts off Services, and without asking Kubernetes
    #[arg(long)]
    force: bool,
    /// Clean this node of what the node agent made, in place of NB
    #[arg(long)]
    this_node: bool,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    state: StateDirFlag,
    #[command(flatten)]
    settings: SettingFlags,
}

impl Cleanup {
    /// No setting changes which rows are the agent's, and `--force` asks Kubernetes nothing.
    pub fn setting_sources(&mut self) -> (&mut SettingFlags, Fallback<'_>) {
        if self.force || !self.this_node {
            return (&mut self.settings, Fallback::None);
        }
        (&mut self.settings, Fallback::Cluster(&self.kubernetes, None))
    }

    pub async fn execute(self) -> anyhow::Result<()> {
        if self.this_node { self.clean_node().await } else { self.clean_database().await }
    }

    async fn clean_node(self) -> anyhow::Result<()> {
        if !self.force {
            let settings = self.settings.config.settings();
            let state = self.list().await?;
            ensure_no_dependants(cleanup::dependants_of_nodes(&state, &settings))?;
        }
        Host::new(self.settings.config.host_options()).clear().await?;
        remove_state(&self.state.state_dir)?;
        print("Nothing of the agent's is left on this node.\n")
    }

    async fn clean_database(self) -> anyhow::Result<()> {
        let progress = spinner("Removing");
        let names = &self.settings.config.settings().names;
        let mut replica = once::connect(self.database.options(OvnkubeRows::Skip, names)?).await?;
        if !self.force && cleanup::has_rows_of_services(replica.cache()) {
            let state = self.list().await?;
            ensure_no_dependants(cleanup::dependants_of_rows(&replica, &state).await?)?;
        }
        let changes = count(cleanup::remove_all(&mut replica).await?, "change");
        drop(progress);
        print(format_args!("Made {changes}; nothing of the agent's is left in NB.\n"))
    }

    async fn list(&self) -> anyhow::Result<State> {
        let unknown = "cannot tell whether Services would be cut off; --force goes ahead anyway";
        let client = self.kubernetes.client().await.context(unknown)?;
        let (state, _problems) =
            once::list(client, &Settings::default(), Pools::Skip).await.context(unknown)?;
        Ok(state)
    }
}

fn ensure_no_dependants(services: BTreeSet<Name>) -> anyhow::Result<()> {
    let how_many = count(services.len(), "Service");
    let names = some_of(&services, 5);
    ensure!(
        services.is_empty(),
        "this would cut off {how_many}: {names}; delete them or hand them back first, or use --force"
    );
    Ok(())
}
