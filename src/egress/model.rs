//! An egress service's pods and sources.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use itertools::{Itertools, chain};

use super::pod_index::PodIndex;
use super::request::Request;
use crate::base::net::{Family, Protocol};
use crate::base::settings::EgressSettings;
use crate::base::{Name, Text};
use crate::k8s::{EgressRequest, Invalid, SourceIpBy, State, succession};
use crate::services;

/// The host of an egress service whose pods each leave through their own node.
pub const EVERY_NODE: &str = "ALL";

#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    pub spec: EgressRequest,
    /// As recorded. Tenants can write this.
    pub recorded_host: Option<Text>,
    /// That node or, while it is dead, its standby.
    pub host: Option<Text>,
    /// The addresses that its traffic leaves with: at most one for each family.
    pub sources: Vec<IpAddr>,
    /// The pods that it steers, ready or not, each with its node. To fail closed, it also has their
    /// addresses in a family that it lacks.
    pub pods: BTreeMap<IpAddr, Option<Text>>,
    /// The ports from which those answer inbound connections, for an OVN that cannot tell a reply.
    pub reply_ports: BTreeSet<(Protocol, u16)>,
    pub(super) routing_table: Option<u32>,
    pub(super) cluster_ips: Box<[IpAddr]>,
    needs_local_pod: bool,
}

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

impl Model {
    pub(super) fn of(
        name: &Name,
        request: &Request,
        index: &PodIndex,
        state: &State,
        settings: &EgressSettings,
    ) -> Result<Self, Frozen> {
        if let Some(why) = services::frozen_reason(name, state) {
            return Err(Frozen::Service(why));
        }
        if request.awaits_resource {
            return Err(Frozen::MissingKind);
        }
        let (spec, service) = match (&request.spec, &request.error, state.services.get(name)) {
            (None, Some(why), _) => return Err(Frozen::Invalid(why.clone())),
            (Some(spec), _, Some(service)) if state.knows_pods_of(&name.namespace) => {
                (spec, service)
            }
            _ => return Err(Frozen::UnknownPods),
        };
        let has_family = |address: &IpAddr| service.has_family(Family::of(*address));
        let ingress = || service.ingress.iter().filter(|it| !it.proxied).map(|it| it.address);
        let source = |family: Family| ingress().find(|&address| family.has(address));
        // Tenants write slices, so an address counts only if a Pod of the same namespace holds it.
        let pod = |address| Some((address, state.pod_at(&name.namespace, address)?.node.clone()));
        let is_steered = |address: &IpAddr| has_family(address) || spec.fail_closed;
        let pods: BTreeMap<_, _> =
            index.owned_by(name).filter(is_steered).filter_map(pod).collect();
        // A pod answers the outside clients of its other Services too, if it sees their addresses.
        let others = pods.keys().flat_map(|&pod| index.showing_clients_to(&name.namespace, pod));
        let shared = (others.unique().flat_map(|other| state.slices_of(other)))
            .filter(|slice| slice.endpoints.iter().any(|it| pods.contains_key(&it.address)));
        let ports = chain(state.slices_of(name), shared).flat_map(|slice| &slice.ports);
        let recorded = request.host.as_deref();
        let acting =
            recorded.and_then(|it| state.liveness.acting(&succession(it, &service.failover_order)));
        Ok(Self {
            spec: spec.clone(),
            recorded_host: request.host.clone(),
            host: acting.map(Text::from),
            sources: Family::BOTH.into_iter().filter_map(source).filter(has_family).collect(),
            reply_ports: ports.map(|port| (port.protocol, port.port)).collect(),
            routing_table: settings.networks.get(spec.network.as_str()).copied(),
            cluster_ips: service.cluster_ips.clone(),
            needs_local_pod: service.keeps_client_address(),
            pods,
        })
    }

    pub fn leaves_from_every_node(&self) -> bool {
        self.spec.source == SourceIpBy::Network
    }

    /// It needs a host once it has a source address and a pod.
    pub fn needs_host(&self) -> bool {
        !self.pods.is_empty() && !self.sources.is_empty() && !self.leaves_from_every_node()
    }

    /// The only nodes that can host it, or nothing if any can.
    pub fn possible_hosts(&self) -> Option<BTreeSet<&str>> {
        self.needs_local_pod.then(|| self.pods.values().filter_map(Option::as_deref).collect())
    }
}
