//! `run`

use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::flags::{Kubernetes, Monitoring, Programming, Succession};
use super::values::{duration, positive_duration};
use crate::agent::probe::{Method, Probing};
use crate::agent::run::{self, ClusterRole, NbRole};
use crate::cluster::{Held, LeaseOptions};
use crate::metrics::Metrics;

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
    #[arg(long, value_name = "NAME", default_value = crate::NAME)]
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
        let held = Arc::new(Held::default());
        let outcome = super::until_stopped(self.serve(held.clone())).await;
        held.resign().await;
        outcome
    }

    async fn serve(self, held: Arc<Held>) -> anyhow::Result<()> {
        let nb = (self.role != Role::Cluster).then(|| self.nb_role()).transpose()?;
        let (client, metrics) = (self.kubernetes.client().await?, Metrics::default());
        let _server = self.monitoring.serve(&metrics)?;

        let lease = LeaseOptions {
            namespace: self.lease_namespace.clone().unwrap_or(client.namespace.clone()),
            name: self.lease_name.clone(),
            duration: self.lease_duration,
            held,
        };
        let cluster = (self.role != Role::Nb)
            .then_some(ClusterRole { lease, probing: self.probes.probing() });
        run::run(client, &self.programming.settings(), nb, cluster, metrics).await
    }

    fn nb_role(&self) -> anyhow::Result<NbRole> {
        let mut database = self.programming.database_options()?;
        database.elect_writer = true;
        Ok(NbRole {
            database,
            hand_back_timeout: self.succession.hand_back_timeout,
            adopt: self.succession.adoption.is_asked(&self.programming.settings())?,
        })
    }
}
