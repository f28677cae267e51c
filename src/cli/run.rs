//! `run`

use std::convert::Infallible;
use std::time::Duration;

use anyhow::ensure;
use clap::{Args, ValueEnum};
use futures::FutureExt;

use super::daemon;
use super::flags::{Kubernetes, LivenessFlags, Monitoring, Programming, Succession, Watching};
use super::values::{duration, positive_duration};
use crate::agent::controller::probe::{Method, Probing};
use crate::agent::inspection::answer_without_nb;
use crate::agent::{controller, writer};
use crate::base::metrics::Metrics;
use crate::base::settings::Served;
use crate::k8s::{Informer, LeaseOptions, Watches};
use crate::lifecycle::automatic;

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
    succession: Succession,
    /// Hand over the Services that are created in the namespaces with these labels, as in kubectl
    #[arg(long, value_name = "SELECTOR")]
    hand_over_namespaces: Option<String>,
    /// The namespace of the cluster role's Lease, and of the agent's pods [default: the pod's or the context's]
    #[arg(long, value_name = "NAME")]
    lease_namespace: Option<String>,
    /// The name of that Lease
    #[arg(long, value_name = "NAME", default_value = crate::base::AGENT)]
    lease_name: String,
    /// How long standbys of the cluster role wait for a silent leader
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    lease_duration: Duration,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    watching: Watching,
    #[command(flatten)]
    programming: Programming,
    #[command(flatten)]
    probes: Probes,
    #[command(flatten)]
    liveness: LivenessFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Probing egress hosts and announcers")]
struct Probes {
    /// How to probe a node's management address
    #[arg(long, value_enum, value_name = "METHOD", default_value = "grpc")]
    egress_probe_method: Method,
    /// The port to probe [default: 9481 for grpc, 9 for tcp]
    #[arg(long, value_name = "PORT")]
    egress_probe_port: Option<u16>,
    /// The time between probes
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = positive_duration)]
    egress_probe_interval: Duration,
    /// How long a probe may take; 0 turns probing off, and every Ready node counts as reachable
    #[arg(long, value_name = "TIME", default_value = "300ms", value_parser = duration)]
    egress_probe_timeout: Duration,
    /// The misses in a row after which a node counts as dead
    #[arg(long, value_name = "COUNT", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    egress_probe_misses: u32,
}

impl Probes {
    fn probing(&self) -> Option<Probing> {
        (!self.egress_probe_timeout.is_zero()).then_some(Probing {
            method: self.egress_probe_method,
            port: self.egress_probe_port,
            interval: self.egress_probe_interval,
            timeout: self.egress_probe_timeout,
            misses: self.egress_probe_misses,
        })
    }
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
        let metrics = &Metrics::default();
        let writer =
            (self.role != Role::Cluster).then(|| self.programming.writer(&self.succession, false));
        let (writer, client) = (writer.transpose()?, &self.kubernetes.client().await?);
        let selector = self.hand_over_namespaces.as_deref();
        ensure!(
            selector.is_none() || settings.services == Served::Labelled,
            "--hand-over-namespaces needs --services labelled"
        );
        let (_server, mut queries) = self.monitoring.serve(client, settings, metrics)?;
        let informer =
            &Informer::new(Watches::for_services(client.clone(), settings, metrics.clone()));

        let peers = self.liveness.start(None, informer, metrics)?;
        let mut loops = vec![match writer {
            Some(start) => {
                writer::run(start(metrics), informer, settings, metrics, &mut queries, None)
                    .boxed_local()
            }
            None => answer_without_nb(&mut queries, informer, settings).map(Ok).boxed_local(),
        }];
        loops.extend(peers.iter().map(|peers| peers.run(informer).boxed_local()));
        let namespace = self.lease_namespace.as_deref().unwrap_or(&client.namespace);
        if self.role != Role::Nb {
            let (name, duration) = (self.lease_name.clone(), self.lease_duration);
            let lease = LeaseOptions { namespace: namespace.into(), name, duration };
            let options = controller::Options { lease, probing: self.probes.probing() };
            loops.push(
                controller::run(client.clone(), informer, settings, metrics, options).boxed_local(),
            );
            let handing_over =
                selector.map(|it| automatic::run(client, informer, settings, it, namespace));
            loops.extend(handing_over.map(|it| it.map(Ok).boxed_local()));
        }
        daemon::run_together(informer, loops).await
    }
}
