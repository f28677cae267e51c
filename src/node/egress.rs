//! What a host does for egress services.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::{Itertools, chain};

use crate::cluster::{GatewayMode, Name, Node, State};
use crate::egress::{EVERY_NODE, Egress};
use crate::settings::Settings;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct EgressPlan {
    pub pod_subnets: Vec<IpNet>,
    pub own_subnets: Vec<IpNet>,
    /// Destinations within the cluster.
    pub internal: Vec<IpNet>,
    /// Whether all of this node's pods leave through its host, rerouted or not.
    own_pods_pass: bool,
    pub hosted: BTreeMap<Name, Hosted>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Hosted {
    pub pods: Vec<IpAddr>,
    /// The addresses that they leave with, or nothing if their network decides that.
    pub sources: Option<Vec<IpAddr>>,
    /// The destinations left alone.
    pub except: Vec<IpNet>,
    /// The sources that use a routing table, each with its number.
    tables: Vec<(IpAddr, u32)>,
}

impl EgressPlan {
    /// A Service with a malformed slice stays as it was `before`.
    pub fn of(name: &str, node: &Node, state: &State, settings: &Settings, before: Self) -> Self {
        let pod_subnets = settings.pod_subnets(state);
        let nodes = state.nodes.iter().flat_map(|(_, node)| node.every_address()).map(IpNet::from);
        let internal = chain!(nodes, pod_subnets.clone(), settings.router_subnets(state)).collect();
        let is_frozen = |service: &Name| state.doubt(service).is_some();
        let frozen = before.hosted.into_iter().filter(|(service, _)| is_frozen(service));
        let fresh =
            Egress::all(state, settings).filter(|egress| !is_frozen(egress.name)).filter_map(
                |egress| Some((egress.name.clone(), Hosted::of(&egress, name, state, settings)?)),
            );
        Self {
            pod_subnets,
            own_subnets: node.pod_subnets.clone(),
            internal,
            own_pods_pass: node.gateway_mode() == Some(GatewayMode::Local),
            hosted: chain(frozen, fresh).collect(),
        }
    }

    /// The pods that may leave the host with their own addresses.
    pub fn unguarded(&self) -> Vec<IpNet> {
        let unmasqueraded = self.hosted.values().filter(|hosted| hosted.sources.is_none());
        let pods = unmasqueraded.flat_map(|hosted| &hosted.pods).map(|&pod| pod.into());
        chain(pods, self.own_subnets.iter().copied().filter(|_| self.own_pods_pass)).collect()
    }

    /// Each pod that has a source NAT, with its source and its egress service.
    pub fn snats(&self) -> impl Iterator<Item = (IpAddr, IpAddr, &Hosted)> {
        self.hosted.values().flat_map(|hosted| {
            let pairs = hosted.pods.iter().cartesian_product(hosted.sources.iter().flatten());
            let pairs = pairs.filter(|(pod, source)| pod.is_ipv4() == source.is_ipv4());
            pairs.map(move |(&pod, &source)| (pod, source, hosted))
        })
    }

    pub fn tables(&self) -> BTreeSet<(IpAddr, u32)> {
        self.hosted.values().flat_map(|hosted| &hosted.tables).copied().collect()
    }
}

impl Hosted {
    fn of(egress: &Egress, node: &str, state: &State, settings: &Settings) -> Option<Self> {
        let everywhere = egress.leaves_from_every_node();
        if egress.host != Some(if everywhere { EVERY_NODE } else { node }) {
            return None;
        }
        let request = egress.request.clone().unwrap_or_default();
        let pods = egress.pods(state, settings).into_iter();
        let pods = pods
            .filter(|(_, at)| !everywhere || *at == Some(node))
            .map(|(pod, _)| pod)
            .collect_vec();
        let table = settings.egress.as_ref()?.networks.get(request.network.as_str());
        // A reply to a client whom the host passed to the cluster IP is routed with that source.
        let routed = chain(&pods, &egress.service.cluster_ips).copied();
        Some(Self {
            tables: routed.cartesian_product(table.copied()).collect(),
            pods,
            sources: (!everywhere).then(|| egress.sources().collect()),
            except: request.except,
        })
    }
}
