//! `node`

use std::convert::Infallible;

use clap::Args;
use tokio::sync::watch;

use super::daemon;
use super::flags::{HostFlags, Kubernetes, Monitoring, Programming, Succession};
use super::values::interface;
use crate::agent::writer;
use crate::base::metrics::Metrics;
use crate::election::reachability::HELPER_PORT;
use crate::k8s::{Informer, Watches};
use crate::node;

/// The helper on each node: steers outside traffic into OVN, does source NAT, announces addresses
#[derive(Args)]
#[command(after_help = "It needs the host's network, CAP_NET_ADMIN, CAP_NET_RAW, nft, ip, \
conntrack and ovs-vsctl. Only with --nb does it also program that database.

Examples:
  ovn-nb-agent node --node-name worker-1 --services labelled --egress
  ovn-nb-agent node --services labelled --nb unix:/var/run/ovn/ovnnb_db.sock")]
pub struct Node {
    /// This node's name in Kubernetes [default: the host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    #[command(flatten)]
    monitoring: Monitoring,
    /// The port of the gRPC health probe
    #[arg(long, value_name = "PORT", default_value_t = HELPER_PORT)]
    egress_probe_port: u16,
    /// Where to answer ARP and NDP [default: the gateway bridge]
    #[arg(long, value_name = "NAME", value_parser = interface)]
    announce_interface: Option<String>,
    #[command(flatten)]
    succession: Succession,
    #[command(flatten)]
    host: HostFlags,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    programming: Programming,
}

impl Node {
    pub async fn execute(self) -> anyhow::Result<()> {
        daemon::until_stopped(self.serve()).await
    }

    async fn serve(self) -> anyhow::Result<Infallible> {
        let node = match self.node_name {
            Some(name) => name,
            None => nix::unistd::gethostname()?.to_string_lossy().to_lowercase(),
        };
        let options = node::Options {
            node,
            probe_port: self.egress_probe_port,
            announce_interface: self.announce_interface,
            host: self.host.into(),
        };
        let (programming, metrics) = (&self.programming, &Metrics::default());
        let writer =
            programming.database.is_given().then(|| programming.writer(&self.succession, metrics));
        let (writer, client, settings) =
            (writer.transpose()?, self.kubernetes.client().await?, &programming.settings());
        let _server = self.monitoring.serve(metrics)?;
        let informer = &Informer::new(Watches::for_services(client, settings, metrics.clone()));

        let (sender, foreign) = watch::channel(Default::default());
        let nb =
            writer.map(|writer| writer::run(writer, informer, settings, metrics, Some(sender)));
        daemon::run_together(
            informer,
            nb,
            Some(node::run(informer, settings, metrics, foreign, options)),
        )
        .await
    }
}
