//! `node`

use clap::Args;

use super::flags::{HostFlags, Kubernetes, Monitoring, Serving};
use super::values::interface;
use crate::egress::HELPER_PORT;
use crate::metrics::Metrics;
use crate::node;

/// The helper on each node: steers outside traffic into OVN, does source NAT, announces addresses
#[derive(Args)]
#[command(after_help = "It needs the host's network, CAP_NET_ADMIN, CAP_NET_RAW, nft, ip, \
conntrack and ovs-vsctl.

Example:
  ovn-nb-agent node --node-name worker-1 --services labelled --egress")]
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
    host: HostFlags,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    serving: Serving,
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
        let _server = self.monitoring.serve(&metrics)?;
        super::until_stopped(node::run(client, &self.serving.settings(), options, metrics)).await
    }
}
