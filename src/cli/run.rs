//! `run`

use std::convert::Infallible;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::daemon;
use super::flags::{Kubernetes, Monitoring, Programming, Succession};
use super::values::{duration, positive_duration};
use crate::agent::controller::probe::{Method, Probing};
use crate::agent::{controller, writer};
use crate::base::metrics::Metrics;
use crate::k8s::{Informer, LeaseOptions, Watches};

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
    /// The namespace of the cluster role's Lease [default: the pod's or the context's]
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
    programming: Programming,
    #[command(flatten)]
    probes: Probes,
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
        let (settings, metrics) = (&self.programming.settings(), &Metrics::default());
        let writer = (self.role != Role::Cluster)
            .then(|| self.programming.writer(&self.succession, metrics));
        let (writer, client) = (writer.transpose()?, self.kubernetes.client().await?);
        let _server = self.monitoring.serve(metrics)?;
        let informer =
            &Informer::new(Watches::for_services(client.clone(), settings, metrics.clone()));

        let lease = LeaseOptions {
            namespace: self.lease_namespace.unwrap_or(client.namespace.clone()),
            name: self.lease_name,
            duration: self.lease_duration,
        };
        let options = controller::Options { lease, probing: self.probes.probing() };
        let cluster = (self.role != Role::Nb)
            .then(|| controller::run(client, informer, settings, metrics, options));
        let nb = writer.map(|writer| writer::run(writer, informer, settings, metrics, None));
        daemon::run_together(informer, nb, cluster).await
    }
}
