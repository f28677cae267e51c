//! The destinations within the cluster, which no egress service touches.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::chain;

use crate::cluster::State;
use crate::settings::Settings;

pub struct Exempt {
    pub nodes: Vec<IpAddr>,
    pub pods: Vec<IpNet>,
    /// The subnets between the cluster's routers: the join subnets, and the transit switch's.
    pub routers: Vec<IpNet>,
}

impl Exempt {
    /// `discovered` has the join subnets that NB shows, which count unless the operator gave some.
    pub fn new(state: &State, settings: &Settings, discovered: &[IpNet]) -> Self {
        let nodes = || state.nodes.iter().map(|(_, node)| node);
        let join = match &settings.egress {
            Some(egress) if !egress.join_subnets.is_empty() => &egress.join_subnets,
            _ => discovered,
        };
        let routers = chain(join, nodes().flat_map(|node| &node.transit)).map(IpNet::trunc);
        Self {
            nodes: nodes().flat_map(|node| node.every_address()).collect(),
            pods: IpNet::aggregate(&state.pod_subnets(settings).collect()),
            routers: IpNet::aggregate(&routers.collect()),
        }
    }

    /// All these destinations as subnets, with one for each node address.
    pub fn all(&self) -> Vec<IpNet> {
        let subnets = chain(&self.pods, &self.routers).copied();
        chain(self.nodes.iter().copied().map(IpNet::from), subnets).collect()
    }
}
