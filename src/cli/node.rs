//! `node`

use std::convert::Infallible;

use clap::Args;
use futures::FutureExt;
use tokio::sync::watch;

use super::daemon::{self, Daemon};
use super::flags::{
    Adoption, LivenessFlags, Monitoring, Programming, StateDirFlag, Watching, host_name,
};
use super::kubernetes::Kubernetes;
use crate::cluster::{Informer, State, Watches};
use crate::handover::cleanup;
use crate::inspect::http::{self, Loops, ThisNode};
use crate::kube::Recorder;
use crate::node::{self, FromNb, Host, StateDir};
use crate::offline::once;
use crate::util::metrics::Metrics;
use crate::writer::inspection::answer_without_nb;
use crate::writer::moves::Mailbox;
use crate::writer::{self, ToNode};
use crate::{idling, misses};

/// The agent on each node: steers outside traffic into OVN, does source NAT, announces addresses
#[derive(Args)]
#[command(after_help = "It needs the host's network, CAP_NET_ADMIN, CAP_NET_RAW, nft, ip, \
conntrack, ovs-vsctl, ovs-ofctl and ovs-appctl. Only with --nb does it also program that database.

Examples:
  ovn-nb-agent node --node-name worker-1 --services labelled --egress
  ovn-nb-agent node --services labelled --nb unix:/var/run/ovn/ovnnb_db.sock")]
pub struct Node {
    /// This node's name in Kubernetes [default: the host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    #[command(flatten)]
    monitoring: Monitoring,
    /// Leave --nb alone while the Node has no transit switch address, as in a central cluster
    #[arg(long)]
    only_with_interconnect: bool,
    #[command(flatten)]
    adoption: Adoption,
    #[command(flatten)]
    state: StateDirFlag,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    watching: Watching,
    #[command(flatten)]
    pub programming: Programming,
    #[command(flatten)]
    liveness: LivenessFlags,
}

impl Node {
    pub async fn execute(self) -> anyhow::Result<()> {
        daemon::until_stopped(self.serve()).await
    }

    async fn serve(self) -> anyhow::Result<Infallible> {
        let name = &match &self.node_name {
            Some(name) => name.clone(),
            None => host_name()?,
        };
        let programming = &self.programming;
        let config = &programming.settings.config;
        let start_writer = if programming.database.is_given() {
            Some(programming.writer(&self.adoption)?)
        } else {
            None
        };
        let settings = &self.watching.apply_to(programming.settings())?;
        let client = &self.kubernetes.client().await?;
        let metrics = &Metrics::default();
        let this_node = ThisNode { name: name.clone(), ovs: config.open_vswitch() };
        let questions = http::serve(
            self.monitoring.listen,
            Some(this_node),
            client,
            settings,
            programming.settings.given(),
            metrics,
        )?;
        let informer =
            &Informer::new(Watches::for_services(client.clone(), settings, metrics.clone()));
        let writes_nb = |state: &State| {
            !self.only_with_interconnect
                || state.node(name).is_some_and(|node| !node.transit.is_empty())
        };

        let work = async |Loops { queries, for_node, .. }: &mut Loops| {
            let (foreign_sender, foreign) = watch::channel(Default::default());
            let (returning_sender, returning) = watch::channel(Default::default());
            // A process that writes no NB has none to lose.
            let (is_connected_sender, is_connected) = watch::channel(true);
            let mailbox = &Mailbox::default();
            let to_node = ToNode {
                foreign: foreign_sender,
                returning: returning_sender,
                is_connected: is_connected_sender,
                misses: mailbox,
            };
            // The node agent takes NB from a sidecar, whose version may be older, once it is able to write.
            let nb = async {
                let Some(start) = &start_writer else {
                    drop(to_node);
                    return Ok(answer_without_nb(queries, informer, settings).await);
                };
                tokio::select! {
                    never = answer_without_nb(queries, informer, settings) => match never {},
                    () = informer.until(writes_nb) => {}
                }
                let miss_options = config.miss_options(name);
                tokio::select! {
                    failure = writer::run(start(metrics), informer, settings, metrics, queries, Some(to_node)) => failure,
                    never = misses::run(&miss_options, informer, settings, mailbox, metrics) => Ok(never),
                }
            };
            let peers = self.liveness.start(Some(name), config, client, informer, metrics)?;
            let options = node::Options {
                state_dir: StateDir {
                    path: self.state.state_dir.clone(),
                    cluster: client.cluster_id(),
                    node: name.clone(),
                },
                probe_port: config.node_agent_port(),
                announce_interface: config.announce_interface.clone(),
                hand_back_timeout: config.hand_back_timeout,
                host: config.host_options(),
            };
            let from_nb = FromNb { foreign, returning, is_connected };
            let host =
                node::run(informer, settings, metrics, from_nb, for_node, peers.as_ref(), options);
            let bridge = config.open_vswitch().openflow_socket();
            let recorder = Recorder::new(client.clone(), metrics.dropped_events.clone());
            let wake = idling::run(&bridge, informer, &recorder).map(Ok);
            let mut loops = vec![nb.boxed_local(), host.boxed_local(), wake.boxed_local()];
            if let Some(peers) = &peers {
                loops.push(peers.run(informer).boxed_local());
            }
            daemon::run_together(loops).await
        };
        let clean = async || {
            Host::new(config.host_options()).clear().await?;
            if start_writer.is_some() && writes_nb(&informer.state()) {
                let mut replica = once::connect(programming.database_options()?).await?;
                cleanup::remove_all(&mut replica).await?;
            }
            Ok(node::remove_state(&self.state.state_dir)?)
        };
        Daemon { client, informer, config, metrics }.run(questions, work, clean).await
    }
}
