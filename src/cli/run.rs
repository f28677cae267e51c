//! `run`

use std::convert::Infallible;

use anyhow::ensure;
use clap::{Args, ValueEnum};
use futures::FutureExt;
use tokio::sync::watch;

use super::daemon::{self, Daemon, Loop};
use super::flags::{Adoption, LivenessFlags, Monitoring, Programming, Watching};
use super::kubernetes::Kubernetes;
use crate::cluster::{Informer, Watches};
use crate::handover::cleanup;
use crate::handover::controller::Controller;
use crate::handover::driver::{DEFAULT_RATE, Driver};
use crate::inspect::http::{self, Loops};
use crate::kube::LeaseOptions;
use crate::offline::once;
use crate::rpc::Agents;
use crate::settings::{Served, Settings};
use crate::util::Name;
use crate::util::metrics::Metrics;
use crate::writer::inspection::answer_without_nb;
use crate::{controller, install, writer};

/// Watches the cluster and programs NB until stopped
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent run --nb tcp:127.0.0.1:6641 --kubeconfig ~/.kube/config
  ovn-nb-agent run --role nb --services labelled      # as a sidecar of ovnkube")]
pub struct Run {
    /// Which half of the work to do
    #[arg(long, value_enum, default_value = "all")]
    role: Role,
    #[command(flatten)]
    monitoring: Monitoring,
    #[command(flatten)]
    adoption: Adoption,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    watching: Watching,
    #[command(flatten)]
    pub programming: Programming,
    #[command(flatten)]
    liveness: LivenessFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Role {
    /// Both
    All,
    /// Program NB, and only read Kubernetes
    Nb,
    /// Write elections, addresses and Events to Kubernetes; needs no NB
    Cluster,
}

impl Run {
    pub async fn execute(self) -> anyhow::Result<()> {
        daemon::until_stopped(self.serve()).await
    }

    async fn serve(self) -> anyhow::Result<Infallible> {
        let settings = &self.watching.apply_to(self.programming.settings())?;
        ensure!(
            !settings.watches_only_labelled || self.role == Role::Nb,
            "--watch labelled needs --role nb, since the cluster role must see every Service"
        );
        let config = &self.programming.settings.config;
        let start_writer = match self.role {
            Role::All | Role::Nb => Some(self.programming.writer(&self.adoption)?),
            Role::Cluster => None,
        };
        let client = &self.kubernetes.client().await?;
        ensure!(
            config.hand_over_namespaces.is_none() || settings.services == Served::Labelled,
            "--hand-over-namespaces needs --services labelled"
        );
        let metrics = &Metrics::default();
        let questions = http::serve(
            self.monitoring.listen,
            None,
            client,
            settings,
            self.programming.settings.given(),
            metrics,
        )?;
        let informer =
            &Informer::new(Watches::for_services(client.clone(), settings, metrics.clone()));
        let daemon = &Daemon { client, informer, config, metrics };

        let work = async |Loops { queries, .. }: &mut Loops| {
            let peers = self.liveness.start(None, config, client, informer, metrics)?;
            let nb = match &start_writer {
                Some(start) => {
                    writer::run(start(metrics), informer, settings, metrics, queries, None)
                        .boxed_local()
                }
                None => answer_without_nb(queries, informer, settings).map(Ok).boxed_local(),
            };
            let mut loops = vec![nb];
            if let Some(peers) = &peers {
                loops.push(peers.run(informer).boxed_local());
            }
            if self.role != Role::Nb {
                loops.extend(cluster_role(daemon, settings));
            }
            daemon::run_together(loops).await
        };
        let clean = async || {
            if start_writer.is_some() {
                let mut replica = once::connect(self.programming.database_options()?).await?;
                cleanup::remove_all(&mut replica).await?;
            }
            Ok(())
        };
        daemon.run(questions, work, clean).await
    }
}

/// The loops of the `cluster` role.
fn cluster_role<'a>(daemon: &'a Daemon, settings: &'a Settings) -> Vec<Loop<'a>> {
    let Daemon { client, informer, config, metrics } = *daemon;
    let namespace = daemon.namespace();
    let lease = LeaseOptions {
        namespace: config.lease_namespace.as_deref().unwrap_or(namespace).into(),
        name: config.lease_name.clone(),
        duration: config.lease_duration,
    };
    let options = controller::Options {
        namespace: namespace.into(),
        lease,
        probing: config.probing(),
        node_agent_port: config.node_agent_port(),
    };
    let (leading, is_leading) = watch::channel(false);
    let leader = controller::run(client.clone(), informer, settings, metrics, options, leading);
    let mut loops = vec![leader.boxed_local()];
    if settings.services == Served::Labelled {
        let agents = Agents::new(client.clone(), namespace.into());
        let driver = Driver::new(agents, informer, settings, DEFAULT_RATE);
        let hand_overs = Controller::new(driver, config.hand_over_namespaces.as_deref(), metrics);
        loops.push(hand_overs.run(is_leading.clone()).map(Ok).boxed_local());
    }
    if let Some(metallb) = &settings.metallb {
        let statuses =
            controller::statuses::run(client, informer, settings, &metallb.namespace, is_leading);
        loops.push(statuses.map(Ok).boxed_local());
        loops.push(controller::last_good::run(client, informer).map(Ok).boxed_local());
    }
    if config.install_crds {
        let ensure = async move || install::crds::ensure(client).await;
        loops.push(install::keep(ensure).map(Ok).boxed_local());
    }
    if let Some(secret) = &config.cluster_key_secret {
        let secret = Name::new(namespace, secret);
        let ensure = async move || install::cluster_key::ensure(client, &secret).await;
        loops.push(install::keep(ensure).map(Ok).boxed_local());
    }
    loops
}
