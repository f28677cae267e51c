//! `node`

use std::net::SocketAddr;

use clap::Args;
use futures::future::OptionFuture;

use super::flags::{Kubernetes, Serving};
use crate::agent::metrics::Metrics;
use crate::agent::probe::HELPER_PORT;
use crate::node::{self, HostOptions};

/// The helper on each node: steers outside traffic into OVN, does source NAT, announces addresses
#[derive(Args)]
#[command(
    after_help = "It needs the host's network, CAP_NET_ADMIN, CAP_NET_RAW, nft, ip and ovs-vsctl.

Example:
  ovn-nb-agent node --node-name worker-1 --services labelled --egress"
)]
pub struct Node {
    /// This node's name in Kubernetes [default: the host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// Serve /healthz and /readyz here
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The port of the gRPC health probe
    #[arg(long, value_name = "PORT", default_value_t = HELPER_PORT)]
    egress_probe_port: u16,
    /// Where to answer ARP and NDP [default: the gateway bridge]
    #[arg(long, value_name = "NAME", value_parser = interface)]
    announce_interface: Option<String>,
    #[command(flatten)]
    host: HostFlags,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    serving: Serving,
}

#[derive(Args)]
#[command(next_help_heading = "The node")]
pub struct HostFlags {
    /// The host's interface on the node's switch
    #[arg(long, value_name = "NAME", default_value = "ovn-k8s-mp0", value_parser = interface)]
    management_interface: String,
    /// OVN's bridge
    #[arg(long, value_name = "NAME", default_value = "br-int", value_parser = interface)]
    integration_bridge: String,
    /// Open vSwitch's database, as for ovs-vsctl --db
    #[arg(long, value_name = "REMOTE")]
    ovs_db: Option<String>,
}

impl From<HostFlags> for HostOptions {
    fn from(HostFlags { management_interface, integration_bridge, ovs_db }: HostFlags) -> Self {
        Self { management_interface, integration_bridge, ovs_db }
    }
}

fn interface(text: &str) -> Result<String, &'static str> {
    crate::cluster::is_name(text)
        .then(|| text.into())
        .ok_or("write only letters, digits, '-', '_' and '.'")
}

impl Node {
    pub async fn execute(self) -> anyhow::Result<()> {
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
        let (client, metrics) = (self.kubernetes.client().await?, Metrics::default());
        let _server = OptionFuture::from(self.listen.map(|address| metrics.serve(address)))
            .await
            .transpose()?;
        super::until_stopped(node::run(client, &self.serving.settings(), options, metrics)).await
    }
}
