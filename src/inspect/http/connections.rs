//! Counts the connections that are open through a node, for the `drain` command.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::{Itertools, chain};

use crate::cluster::State;
use crate::egress::EgressServices;
use crate::rpc::protocol::Connections;
use crate::util::conntrack::{TcpConnection, for_each_tcp_connection};
use crate::util::ovs::OpenVswitch;

/// The node on which a process runs.
pub struct ThisNode {
    pub name: String,
    pub ovs: OpenVswitch,
}

/// What a count needs of the cluster's state.
pub struct Scope {
    exposed: HashSet<IpAddr>,
    announced: BTreeSet<IpAddr>,
    /// The node's own clients, whose connections do not depend on any announcer.
    inside: Vec<IpNet>,
}

impl Scope {
    pub fn new(node: &str, state: &State, egress: &EgressServices) -> Self {
        let is_host = |name| {
            egress.request(name).is_some_and(|request| request.host.as_deref() == Some(node))
        };
        let own = state
            .pool_users()
            .filter(|(name, service)| service.announcer() == Some(node) || is_host(name));
        let inside = state.node(node).into_iter().flat_map(|node| {
            let addresses = node.addresses.iter().copied().map(IpNet::from);
            chain!(addresses, node.pod_subnets.clone(), node.masquerade_subnets.clone())
        });
        Self {
            exposed: state.exposed().flat_map(|(_, service)| service.exposed_addresses()).collect(),
            announced: own.flat_map(|(_, service)| service.ingress_ips()).collect(),
            inside: inside.collect(),
        }
    }

    pub async fn count(self, ovs: &OpenVswitch) -> anyhow::Result<Connections> {
        let mut incoming = BTreeSet::new();
        let mut egress = BTreeSet::new();
        let note = |connection: TcpConnection| {
            let TcpConnection { original, reply, is_established } = connection;
            let is_inside = self.inside.iter().any(|subnet| subnet.contains(&original.source.ip()));
            if is_established && connection.has_dnat() && !is_inside {
                incoming.extend(
                    self.exposed
                        .get(&original.destination.ip())
                        .map(|&address| (address, original)),
                );
            }
            if is_established && connection.has_snat() {
                egress.extend(
                    self.exposed.get(&reply.destination.ip()).map(|&address| (address, original)),
                );
            }
        };
        for_each_tcp_connection(ovs, note).await?;
        let [incoming, egress] = [incoming, egress].map(|found| {
            BTreeMap::from_iter(found.into_iter().map(|(address, _)| address).counts())
        });
        Ok(Connections { announced: self.announced, incoming, egress })
    }
}
