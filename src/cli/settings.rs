//! Where a command's settings come from: its flags and environment, and under those a `config.yaml`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::{ArgMatches, Args};
use tracing::warn;

use super::kubernetes::Kubernetes;
use crate::config::{Config, ConfigFile};
use crate::inspect::bundle::Bundle;
use crate::rpc::Agents;

const FILE_POLL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct SettingFlags {
    /// A file of settings, whose keys are the flags' names in camelCase; a flag wins over it. Without
    /// it, a command that looks at the cluster uses the ConfigMap ovn-nb-agent
    #[arg(long = "config", value_name = "FILE", help_heading = "What to serve")]
    file: Option<PathBuf>,
    #[command(flatten)]
    pub config: Config,
    /// The settings that were given, in whichever way.
    #[arg(skip)]
    given: ConfigFile,
}

/// What a command does about its settings beyond reading `--config`.
pub enum Fallback<'a> {
    /// The command uses only its flags.
    None,
    /// The command waits for a file that is missing, since a sidecar that exits holds up ovnkube's pod.
    AwaitFile,
    /// The command reads the chart's ConfigMap, in this namespace or else in that of the agent's pods.
    Cluster(&'a Kubernetes, Option<&'a str>),
    /// The command uses the settings that the agents in a support bundle had.
    Bundle(&'a Path),
}

impl SettingFlags {
    pub fn given(&self) -> BTreeMap<String, String> {
        self.given.arguments.clone()
    }

    /// Completes [`Self::config`], which so far has only what the flags in `matches` gave.
    pub async fn load(
        &mut self,
        matches: &ArgMatches,
        fallback: Fallback<'_>,
    ) -> anyhow::Result<()> {
        let file = match (&self.file, fallback) {
            (Some(path), Fallback::AwaitFile) if !path.exists() => {
                warn!("waiting for --config {}, which does not exist", path.display());
                while !path.exists() {
                    tokio::time::sleep(FILE_POLL).await;
                }
                ConfigFile::read(path)?
            }
            (Some(path), _) => ConfigFile::read(path)?,
            (None, Fallback::Cluster(kubernetes, namespace)) => {
                read_config_map(kubernetes, namespace).await?
            }
            (None, Fallback::Bundle(path)) => {
                ConfigFile { arguments: Bundle::read(path)?.settings()? }
            }
            (None, Fallback::None | Fallback::AwaitFile) => ConfigFile::default(),
        };
        self.given = file.merged_with(matches);
        self.config = file.under(matches)?;
        Ok(())
    }
}

async fn read_config_map(
    kubernetes: &Kubernetes,
    namespace: Option<&str>,
) -> anyhow::Result<ConfigFile> {
    // A command that needs the cluster says for itself that there is none.
    let Ok(client) = kubernetes.client().await else { return Ok(ConfigFile::default()) };
    let namespace = Agents::namespace(&client, namespace).await?;
    let text = match ConfigFile::fetch(&client, &namespace).await {
        Err(error) if error.is_forbidden() => {
            warn!("the cluster's settings are not used, because {error}");
            String::new()
        }
        text => text?,
    };
    ConfigFile::parse(&text).with_context(|| {
        format!("cannot use the ConfigMap ovn-nb-agent in {namespace}; give a file with --config")
    })
}
