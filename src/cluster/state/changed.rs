//! What some updates really changed.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;

use crate::cluster::{Condition, EndpointSlice, Port};
use crate::util::{Name, Text};

#[derive(Debug, Clone, Default)]
pub struct Changed {
    /// Services that changed, and those whose claims may come out differently.
    pub services: HashSet<Name>,
    /// Services whose endpoints changed, each with when the cause of that happened.
    pub endpoints: HashMap<Name, Option<Timestamp>>,
    /// The ready endpoints that have turned unready or gone without terminating first, each with its Service.
    pub departed: HashSet<(Name, IpAddr)>,
    /// Whether the Services have been listed afresh.
    pub service_list: bool,
    /// The ingress IPs and external IPs that the changed Services had before, or have now.
    pub exposed_addresses: HashSet<IpAddr>,
    /// The cluster IPs and the NodePorts that the changed Services had before.
    pub former_cluster_ips: HashSet<IpAddr>,
    pub former_node_ports: HashSet<u16>,
    pub nodes: bool,
    /// Whether a namespace's user-defined network changed.
    pub networks: bool,
    pub liveness: bool,
    /// The addresses that Pods have taken or left, each with the Pod's namespace.
    pub pods: HashSet<(Text, IpAddr)>,
    /// The namespaces whose Pods have been listed.
    pub pod_lists: HashSet<Text>,
    /// Whether a Service began or ceased to have egress annotations or an `EgressService`.
    pub egress_names: bool,
    /// Whether a pool or another of MetalLB's resources changed, or a Service that may use a pool or
    /// that has an address of one.
    pub pools: bool,
    /// Whether a Service with traffic controls changed, or its endpoints, or a slice with a weight.
    pub controls: bool,
    /// Whether a Service's claims became unknown, or known again.
    pub unknown_claims: bool,
    /// Objects that have become malformed, each with the cause.
    pub errors: Vec<String>,
    pub(super) contested: Contested,
}

/// The ports and addresses that Services other than the changed ones may have won or lost.
#[derive(Debug, Clone, Default)]
pub struct Contested {
    pub ports: HashSet<Port>,
    pub addresses: HashSet<IpAddr>,
    /// The namespaces in which a `Local` Service with affinity changed.
    pub affinity: HashSet<Text>,
    /// Whether every Service with an external IP must be resolved again.
    pub external_ips: bool,
    /// Whether every exposed Service must be resolved again.
    pub everything: bool,
}

impl Changed {
    /// The Services that must be resolved again, each once.
    pub fn dirty_services(&self) -> impl Iterator<Item = &Name> {
        let others = self.endpoints.keys().filter(|name| !self.services.contains(name));
        self.services.iter().chain(others)
    }

    /// Takes the ready endpoints of a slice's old form for departed, until its new form says otherwise.
    pub(super) fn note_old_endpoints(&mut self, service: &Name, slice: &EndpointSlice) {
        let ready =
            slice.endpoints.iter().filter(|endpoint| endpoint.condition == Condition::Ready);
        self.departed.extend(ready.map(|endpoint| (service.clone(), endpoint.address)));
    }

    pub(super) fn note_new_endpoints(&mut self, service: &Name, slice: &EndpointSlice) {
        if self.departed.is_empty() {
            return;
        }
        for endpoint in &slice.endpoints {
            if endpoint.condition == Condition::Ready || endpoint.is_terminating {
                self.departed.remove(&(service.clone(), endpoint.address));
            }
        }
    }

    pub fn merge(&mut self, later: &Self) {
        self.services.extend(later.services.iter().cloned());
        for (name, &triggered) in &later.endpoints {
            let earliest = self.endpoints.entry(name.clone()).or_default();
            *earliest = earliest.or(triggered);
        }
        self.departed.extend(later.departed.iter().cloned());
        self.exposed_addresses.extend(&later.exposed_addresses);
        self.former_cluster_ips.extend(&later.former_cluster_ips);
        self.former_node_ports.extend(&later.former_node_ports);
        self.pods.extend(later.pods.iter().cloned());
        self.pod_lists.extend(later.pod_lists.iter().cloned());
        self.service_list |= later.service_list;
        self.egress_names |= later.egress_names;
        self.nodes |= later.nodes;
        self.networks |= later.networks;
        self.liveness |= later.liveness;
        self.pools |= later.pools;
        self.controls |= later.controls;
        self.unknown_claims |= later.unknown_claims;
    }
}
