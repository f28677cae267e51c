//! The flags that several commands share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::Args;
use itertools::Itertools;

use super::kubernetes::Kubernetes;
use super::settings::{Fallback, SettingFlags};
use crate::cluster::Informer;
use crate::config::values::positive_duration;
use crate::config::{Config, NODE_HEADING};
use crate::failover::liveness::{self, Participant};
use crate::kube::Client;
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{self, Model, Remote, Replica, TlsFiles};
use crate::ovnkube::{self, Names};
use crate::rpc::Agents;
use crate::settings::{Served, Settings};
use crate::util::listen::Listen;
use crate::util::metrics::Metrics;
use crate::writer::{Writer, WriterOptions, rows};

const DEFAULT_SOCKET: &str = "unix:/var/run/ovn/ovnnb_db.sock";

#[derive(Args)]
#[command(next_help_heading = "Database")]
pub struct Database {
    /// unix:PATH, tcp:IP:PORT or ssl:IP:PORT, comma-separated [default: $OVN_NB_DB, then OVN's
    /// usual socket]
    #[arg(long, value_name = "REMOTE", value_delimiter = ',')]
    nb: Vec<Remote>,
    /// The private key for ssl: remotes
    #[arg(short = 'p', long, value_name = "FILE")]
    private_key: Option<PathBuf>,
    /// The certificate for ssl: remotes
    #[arg(short = 'c', long, value_name = "FILE")]
    certificate: Option<PathBuf>,
    /// The CA certificate for ssl: remotes
    #[arg(short = 'C', long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// A DNS name that the server's certificate must carry
    #[arg(long, value_name = "NAME")]
    nb_cert_common_name: Option<String>,
    /// The silence after which the server is probed; after as much again it is given up
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    nb_probe_interval: Duration,
}

/// Whether ovnkube's own load balancers, which can be very many, are loaded into the cache.
#[derive(PartialEq)]
pub enum OvnkubeRows {
    Load,
    Skip,
}

impl Database {
    pub fn is_given(&self) -> bool {
        !self.nb.is_empty()
    }

    /// Whether the flags or the environment name an NB, or OVN's usual socket is there.
    pub fn is_at_hand(&self) -> bool {
        self.is_given()
            || std::env::var_os("OVN_NB_DB").is_some_and(|text| !text.is_empty())
            || Path::new(DEFAULT_SOCKET.trim_start_matches("unix:")).exists()
    }

    pub fn options(
        &self,
        ovnkube_rows: OvnkubeRows,
        names: &Names,
    ) -> anyhow::Result<nbdb::Options> {
        let mut options = nbdb::Options::new(self.remotes()?);
        options.probe_interval = self.nb_probe_interval;
        if let (Some(key), Some(certificate), Some(ca)) =
            (&self.private_key, &self.certificate, &self.ca_cert)
        {
            options.tls = Some(TlsFiles {
                private_key: key.clone(),
                certificate: certificate.clone(),
                ca_certificate: ca.clone(),
                server_name: self.nb_cert_common_name.clone(),
            });
        }
        let needs_tls = options.remotes.iter().any(|remote| matches!(remote, Remote::Ssl(..)));
        ensure!(!needs_tls || options.tls.is_some(), "an ssl: remote needs -p, -c and -C");

        options.conditions = rows::monitor_conditions(names);
        if ovnkube_rows == OvnkubeRows::Skip {
            options.conditions.push((LoadBalancer::TABLE, ovnkube::not_a_service_row()));
        }
        Ok(options)
    }

    fn remotes(&self) -> anyhow::Result<Vec<Remote>> {
        if !self.nb.is_empty() {
            return Ok(self.nb.clone());
        }
        let given = match std::env::var("OVN_NB_DB") {
            Ok(text) if !text.is_empty() => text,
            _ => DEFAULT_SOCKET.to_owned(),
        };
        let remotes: Result<Vec<Remote>, String> = given.split(',').map(str::parse).try_collect();
        remotes.map_err(|why| anyhow!("OVN_NB_DB={given}: {why}"))
    }
}

#[derive(Args)]
pub struct Watching {
    /// Which Services and EndpointSlices to read; labelled reads less, until a Service changes
    /// proxies
    #[arg(long, value_name = "SERVICES", default_value = "all", help_heading = "Kubernetes")]
    #[arg(value_parser = ["all", "labelled"])]
    watch: String,
}

impl Watching {
    pub fn apply_to(&self, settings: Settings) -> anyhow::Result<Settings> {
        let watches_only_labelled = self.watch == "labelled";
        if watches_only_labelled {
            ensure!(
                settings.services == Served::Labelled,
                "--watch labelled needs --services labelled"
            );
            ensure!(
                settings.egress.is_none() && settings.metallb.is_none(),
                "--watch labelled cannot go with --egress or --metallb, which serve unlabelled Services too"
            );
        }
        Ok(Settings { watches_only_labelled, ..settings })
    }
}

#[derive(Args)]
pub struct AgentNamespace {
    /// The namespace of the agent's pods [default: the one that has them]
    #[arg(long, value_name = "NAME")]
    pub agent_namespace: Option<String>,
}

impl AgentNamespace {
    pub async fn find(&self, client: Client) -> anyhow::Result<Agents> {
        Agents::find(client, self.agent_namespace.as_deref()).await
    }
}

/// The flags of the commands that work on an installed cluster, through its API server alone.
#[derive(Args)]
pub struct InstalledCluster {
    #[command(flatten)]
    agents: AgentNamespace,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    settings: SettingFlags,
}

impl InstalledCluster {
    pub fn setting_sources(&mut self) -> (&mut SettingFlags, Fallback<'_>) {
        let namespace = self.agents.agent_namespace.as_deref();
        (&mut self.settings, Fallback::Cluster(&self.kubernetes, namespace))
    }

    pub fn settings(&self) -> Settings {
        self.settings.config.settings()
    }

    pub async fn agents(&self) -> anyhow::Result<Agents> {
        self.agents.find(self.kubernetes.client().await?).await
    }
}

/// The flags of every command that works out rows.
#[derive(Args)]
pub struct Programming {
    #[command(flatten)]
    pub database: Database,
    #[command(flatten)]
    pub settings: SettingFlags,
}

impl Programming {
    pub fn settings(&self) -> Settings {
        self.settings.config.settings()
    }

    /// An agent that serves all Services must see ovnkube's rows, in order to refuse to run beside them.
    pub fn ovnkube_rows(&self) -> OvnkubeRows {
        match self.settings.config.services {
            Served::All => OvnkubeRows::Load,
            Served::Labelled => OvnkubeRows::Skip,
        }
    }

    pub fn database_options(&self) -> anyhow::Result<nbdb::Options> {
        self.database.options(self.ovnkube_rows(), &self.settings().names)
    }

    pub fn writer_options(&self, adoption: &Adoption) -> anyhow::Result<WriterOptions> {
        let adopt = adoption.is_asked(&self.settings())?;
        let hand_back_timeout = self.settings.config.hand_back_timeout;
        Ok(WriterOptions { prune: true, hand_back_timeout, adopt })
    }

    /// Checks the flags, and gives a way to start a writer that takes part in the election of the writer.
    pub fn writer(
        &self,
        adoption: &Adoption,
    ) -> anyhow::Result<impl Fn(&Metrics) -> Writer + use<>> {
        let mut database = self.database_options()?;
        database.elect_writer = true;
        let options = self.writer_options(adoption)?;
        Ok(move |metrics: &Metrics| {
            Writer::new(Replica::connect(database.clone()), options, metrics.clone())
        })
    }
}

#[derive(Args)]
pub struct Adoption {
    /// Replace the policies that ovnkube's egress services left, keeping their hosts
    #[arg(long)]
    adopt: bool,
}

impl Adoption {
    /// Checks `--adopt` against the settings, because clap's own `requires` would be content with
    /// `OVN_NB_AGENT_EGRESS=false`.
    pub fn is_asked(&self, settings: &Settings) -> anyhow::Result<bool> {
        ensure!(!self.adopt || settings.egress.is_some(), "--adopt needs --egress");
        Ok(self.adopt)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Noticing dead nodes")]
pub struct LivenessFlags {
    /// The secret that all parts share, which turns this on: one line, or two in a rotation
    #[arg(long, value_name = "FILE")]
    cluster_key_file: Option<PathBuf>,
}

impl LivenessFlags {
    /// Starts liveness if there is a key file. A process that is given no node's name only listens.
    pub fn start(
        &self,
        node: Option<&str>,
        config: &Config,
        client: &Client,
        informer: &Informer,
        metrics: &Metrics,
    ) -> anyhow::Result<Option<Participant>> {
        let Some(key_file) = self.cluster_key_file.clone() else { return Ok(None) };
        let host = match node {
            Some(node) => node.to_owned(),
            None => host_name()?,
        };
        let options = liveness::Options {
            key_file,
            port: config.liveness_port,
            host: host.into(),
            is_node: node.is_some(),
            api_server: client.host_and_port(),
        };
        Participant::start(options, informer, metrics).map(Some)
    }
}

pub fn host_name() -> anyhow::Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().to_lowercase())
}

#[derive(Args)]
pub struct Monitoring {
    /// Serve /healthz, /readyz, /metrics and the answers to explain, check and doctor here; a port alone means every address
    #[arg(long, value_name = "[IP:]PORT")]
    pub listen: Option<Listen>,
}

#[derive(Args)]
pub struct StateDirFlag {
    /// Where the node agent keeps what it needs to restart without the API server
    #[arg(long, value_name = "PATH", default_value = "/var/lib/ovn-nb-agent")]
    #[arg(help_heading = NODE_HEADING)]
    pub state_dir: PathBuf,
}
