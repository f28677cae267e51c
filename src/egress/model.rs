//! An egress service's pods and sources.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use itertools::{Itertools, chain};

use super::api::{EgressRequest, SourceIpBy};
use super::pod_index::PodIndex;
use super::request::Request;
use crate::cluster::{Completeness, Service, State};
use crate::failover::api::succession;
use crate::kube::Invalid;
use crate::ovnkube::GatewayMode;
use crate::services;
use crate::services::path::RangeReplies;
use crate::settings::EgressSettings;
use crate::util::net::{Family, Protocol};
use crate::util::ports::PortRanges;
use crate::util::{Name, Text};

/// The host of an egress service whose pods each leave through their own node.
pub const EVERY_NODE: &str = "ALL";

#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    pub spec: EgressRequest,
    /// The host as it is recorded in the cluster. Tenants can write this.
    pub recorded_host: Option<Text>,
    /// The node that acts as the host: the recorded one or, while that is dead, its standby.
    pub host: Option<Text>,
    /// The addresses that the pods' traffic leaves with: at most one for each family.
    pub sources: Vec<IpAddr>,
    /// The steered pods, ready or not, each with its node. An egress service that fails closed also steers
    /// their addresses in a family that the Service lacks.
    pub pods: BTreeMap<IpAddr, Option<Text>>,
    /// The ports from which the pods answer inbound connections, for an OVN that cannot recognize a reply.
    pub reply_ports: BTreeSet<(Protocol, u16)>,
    /// The port ranges from which the pods answer outside clients whose addresses they see.
    pub reply_ranges: PortRanges,
    /// Whether those ranges are the Service's own. The host then serves them, because their ports are also those of
    /// the pods' own connections. So the replies from those ports are rerouted like the pods' other traffic.
    pub reroutes_range_replies: bool,
    pub(super) routing_table: Option<u32>,
    pub(super) cluster_ips: Box<[IpAddr]>,
    needs_local_pod: bool,
}

/// Why an egress service gains nothing in any output. It loses only the pods that [have departed](has_departed).
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Frozen {
    #[error("{0}")]
    Service(services::Frozen),
    #[error("{0}")]
    Invalid(Invalid),
    #[error("the Pods of its namespace are not known")]
    UnknownPods,
    #[error("the API server does not have the kind EgressService")]
    MissingKind,
}

/// Why the Service itself freezes its egress. The limits are those of a load balancer, and do not count here.
pub(super) fn frozen_service(name: &Name, state: &State) -> Option<services::Frozen> {
    services::frozen_reason(name, state).filter(|why| !why.is_limit())
}

/// Whether a frozen egress service must give an address up, because a pod of another namespace may get it next.
pub fn has_departed(service: &Name, pod: IpAddr, state: &State) -> bool {
    state.completeness != Completeness::Partial
        && state.knows_pods_of(&service.namespace)
        && state.pod_at(&service.namespace, pod).is_none()
}

impl Model {
    pub(super) fn new(
        name: &Name,
        request: &Request,
        index: &PodIndex,
        state: &State,
        settings: &EgressSettings,
    ) -> Result<Self, Frozen> {
        if let Some(why) = frozen_service(name, state) {
            return Err(Frozen::Service(why));
        }
        if request.awaits_resource {
            return Err(Frozen::MissingKind);
        }
        let Some(spec) = &request.spec else {
            return Err(match &request.error {
                Some(why) => Frozen::Invalid(why.clone()),
                None => Frozen::UnknownPods,
            });
        };
        let Some(service) = state.services.get(name) else { return Err(Frozen::UnknownPods) };
        if !state.knows_pods_of(&name.namespace) {
            return Err(Frozen::UnknownPods);
        }

        let mut pods = BTreeMap::new();
        for address in index.owned_by(name) {
            let is_steered = service.has_family(Family::of(address)) || spec.fail_closed;
            // Tenants write slices, so an address counts only if a Pod of the same namespace holds it.
            if is_steered && let Some(pod) = state.pod_at(&name.namespace, address) {
                pods.insert(address, pod.node.clone());
            }
        }
        let sources = source_addresses(service);
        let acting_host = request.host.as_deref().and_then(|recorded| {
            state.acting(&succession(recorded, &service.failover_order), sources.first().copied())
        });
        let others = others_showing_clients(name, &pods, index);
        let mut reply_ranges: PortRanges = others
            .iter()
            .filter_map(|other| state.controls_of(other))
            .flat_map(|controls| controls.port_ranges.iter())
            .collect();
        // Another Service's ranges are served by the gateway router, and a reply does not say whose it is.
        let reroutes_range_replies = service.has_port_ranges()
            && service.is_externally_local()
            && spec.source == SourceIpBy::LoadBalancerIp
            && reply_ranges.is_empty();
        if reroutes_range_replies {
            reply_ranges = service.controls().port_ranges.clone();
        }
        Ok(Self {
            spec: spec.clone(),
            recorded_host: request.host.clone(),
            host: acting_host.map(Text::from),
            sources,
            reply_ports: reply_ports(name, &others, &pods, state),
            reply_ranges,
            reroutes_range_replies,
            routing_table: settings.networks.get(spec.network.as_str()).copied(),
            cluster_ips: service.cluster_ips.clone(),
            needs_local_pod: service.is_externally_local(),
            pods,
        })
    }

    pub fn leaves_from_every_node(&self) -> bool {
        self.spec.source == SourceIpBy::Network
    }

    /// The address that the pods' traffic in one family leaves with.
    pub fn source_in(&self, family: Family) -> Option<IpAddr> {
        self.sources.iter().copied().find(|&source| family.has(source))
    }

    /// The way of the replies from the Service's port ranges, as one node sees it.
    pub fn range_replies(&self, node: &str, family: Family) -> RangeReplies {
        let is_rerouted = self.source_in(family).is_some() || self.spec.fail_closed;
        if !self.reroutes_range_replies || !is_rerouted || self.pods.is_empty() {
            return RangeReplies::Usual;
        }
        if self.host.as_deref() == Some(node) && self.source_in(family).is_some() {
            return RangeReplies::ThroughThisHost;
        }
        RangeReplies::Elsewhere
    }

    /// Why the request has no effect on some of the pods. With `sourceIPBy: Network` nothing is rerouted, so
    /// the pods' traffic meets the host's routes only in local gateway mode.
    pub fn ineffective_reason(&self, state: &State) -> Option<&'static str> {
        if !self.leaves_from_every_node() {
            return None;
        }
        let mut nodes = self.pods.values().filter_map(|node| state.node(node.as_deref()?));
        if !nodes.any(|node| node.gateway_mode() == Some(GatewayMode::Shared)) {
            return None;
        }
        Some(
            "sourceIPBy: Network needs local gateway mode; in shared gateway mode its pods leave \
             through the gateway router, and no routing table of the host applies",
        )
    }

    /// An egress service needs a host once it has a source address and a pod.
    pub fn needs_host(&self) -> bool {
        !self.pods.is_empty() && !self.sources.is_empty() && !self.leaves_from_every_node()
    }

    /// The only nodes that can be the host, or `None` if any node can.
    pub fn possible_hosts(&self) -> Option<BTreeSet<&str>> {
        if !self.needs_local_pod {
            return None;
        }
        Some(self.pods.values().filter_map(Option::as_deref).collect())
    }
}

/// The first ingress IP of each of the Service's families, leaving out those with `ipMode: Proxy`.
fn source_addresses(service: &Service) -> Vec<IpAddr> {
    let mut sources = Vec::new();
    for family in Family::BOTH {
        let first =
            service.ingress.iter().find(|ingress| !ingress.proxied && family.has(ingress.address));
        if let Some(ingress) = first
            && service.has_family(family)
        {
            sources.push(ingress.address);
        }
    }
    sources
}

/// The other Services through which the `pods` of the Service `name` see outside clients' addresses.
fn others_showing_clients<'a>(
    name: &'a Name,
    pods: &BTreeMap<IpAddr, Option<Text>>,
    index: &'a PodIndex,
) -> Vec<&'a Name> {
    let services = pods.keys().flat_map(|&pod| index.showing_clients_to(&name.namespace, pod));
    services.filter(|&other| other != name).unique().collect()
}

/// The target ports of the Service `name`, and those of the `others` that lead to its `pods`, since a pod answers
/// their clients too.
fn reply_ports(
    name: &Name,
    others: &[&Name],
    pods: &BTreeMap<IpAddr, Option<Text>>,
    state: &State,
) -> BTreeSet<(Protocol, u16)> {
    let other_slices = others.iter().flat_map(|other| state.slices_of(other));
    let sharing_a_pod = other_slices.filter(|slice| {
        slice.endpoints.iter().any(|endpoint| pods.contains_key(&endpoint.address))
    });
    let ports = chain(state.slices_of(name), sharing_a_pod).flat_map(|slice| &slice.ports);
    ports.filter_map(|port| Some((port.protocol, port.number?))).collect()
}
