//! `node`

use std::convert::Infallible;

use clap::Args;
use futures::FutureExt;
use tokio::sync::watch;

use super::daemon;
use super::flags::{
    HostFlags, Kubernetes, LivenessFlags, Monitoring, Programming, Succession, Watching, host_name,
};
use super::values::interface;
use crate::agent::inspection::answer_without_nb;
use crate::agent::{cleanup, once, writer};
use crate::base::metrics::Metrics;
use crate::election::reachability::HELPER_PORT;
use crate::k8s::{Informer, Watches};
use crate::node::{self, Host};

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
    /// Leave --nb alone while the Node has no transit switch address, as in a central cluster
    #[arg(long)]
    only_with_interconnect: bool,
    /// Remove the node's rules and port and the agent's rows in --nb, and then only report ready
    #[arg(long)]
    uninstall: bool,
    #[command(flatten)]
    succession: Succession,
    #[command(flatten)]
    host: HostFlags,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    watching: Watching,
    #[command(flatten)]
    programming: Programming,
    #[command(flatten)]
    liveness: LivenessFlags,
}

impl Node {
    pub async fn execute(self) -> anyhow::Result<()> {
        daemon::until_stopped(self.serve()).await
    }

    async fn serve(self) -> anyhow::Result<Infallible> {
        let node = self.node_name.map_or_else(host_name, Ok)?;
        let options = node::Options {
            node,
            probe_port: self.egress_probe_port,
            announce_interface: self.announce_interface,
            hand_back_timeout: self.succession.hand_back_timeout,
            host: self.host.into(),
        };
        let (programming, metrics) = (&self.programming, &Metrics::default());
        let writer =
            programming.database.is_given().then(|| programming.writer(&self.succession, true));
        let settings = &self.watching.apply_to(programming.settings())?;
        let (writer, client) = (writer.transpose()?, self.kubernetes.client().await?);
        let (_server, mut queries) = self.monitoring.serve(&client, settings, metrics)?;
        let informer = &Informer::new(Watches::for_services(client, settings, metrics.clone()));

        let name = options.node.clone();
        let nb_is_wanted = informer.until(|state| {
            !self.only_with_interconnect
                || state.node(&name).is_some_and(|node| !node.transit.is_empty())
        });
        if self.uninstall {
            let clean = async {
                Host::new(options.host).clear().await?;
                informer.until(|_| true).await;
                if writer.is_some() && nb_is_wanted.now_or_never().is_some() {
                    cleanup::remove_all(&mut once::connect(programming.database_options()?).await?)
                        .await?;
                }
                tracing::info!("nothing of the agent's is left on this node");
                metrics.set_ready("uninstall", true);
                std::future::pending().await
            };
            return daemon::run_together(informer, vec![clean.boxed_local()]).await;
        }

        let (sender, foreign) = watch::channel(Default::default());
        let sender = writer.is_some().then_some(sender);
        // It takes NB from a sidecar, whose version may be older, once it is able to write.
        let nb = async {
            let start = tokio::select! {
                never = answer_without_nb(&mut queries, informer, settings) => match never {},
                Some(start) = nb_is_wanted.map(|()| writer) => start,
            };
            writer::run(start(metrics), informer, settings, metrics, &mut queries, sender).await
        };
        let peers = self.liveness.start(Some(&name), informer, metrics)?;
        let host = node::run(informer, settings, metrics, foreign, peers.as_ref(), options);
        let mut loops = vec![nb.boxed_local(), host.boxed_local()];
        loops.extend(peers.iter().map(|peers| peers.run(informer).boxed_local()));
        daemon::run_together(informer, loops).await
    }
}
