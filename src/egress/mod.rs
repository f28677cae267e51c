//! Egress services: which pods leave through which node, and the policies that send them there.

mod label;
pub mod legacy;
pub mod policies;
pub mod reachability;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use compact_str::ToCompactString;

pub use self::label::{LABEL_PREFIX, node_labels};
use crate::cluster::{EgressRequest, Invalid, Name, Service, ServiceType, SourceIpBy, State};
use crate::nbdb::Owner;
use crate::net::Family;
use crate::settings::{EgressSettings, Settings};

/// The `ovn-nb-agent/kind` of an egress service's rows.
pub const KIND: &str = "EgressService";

/// The host of an egress service whose pods each leave through their own node.
pub const EVERY_NODE: &str = "ALL";

/// The gRPC health service on which the node helper reports.
pub const HEALTH_SERVICE: &str = "Service_Egress_IP";
/// The usual port of that service. ovnkube-node has 9107.
pub const HELPER_PORT: u16 = 9481;

pub fn owner(name: &Name) -> Owner {
    Owner { kind: KIND.into(), name: name.to_compact_string() }
}

/// A `LoadBalancer` Service that asks to be an egress service.
#[derive(Debug)]
pub struct Egress<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    /// Whether it asks through the resource, which then also records the host.
    pub by_resource: bool,
    /// What it asks for or, if that is invalid, last validly asked for.
    pub request: Option<EgressRequest>,
    pub error: Option<Invalid>,
    /// The host as recorded. Tenants can write this.
    pub host: Option<&'a str>,
}

impl<'a> Egress<'a> {
    pub fn of(name: &'a Name, state: &'a State, settings: &Settings) -> Option<Self> {
        let settings = settings.egress.as_ref()?;
        let service = state.services.get(name).filter(|service| {
            service.kind == ServiceType::LoadBalancer && !state.has_own_network(name)
        })?;
        let (marks, resource) = (service.egress.as_deref(), state.egress_services.get(name));
        let (asked, host) = match resource {
            Some(resource) => (&resource.request, &resource.host),
            None => (marks?.request.as_ref()?, &marks?.host),
        };
        let permitted = |request| permit(request, settings);
        let current = || {
            let (except, fail_closed) =
                marks.map_or(Ok(Default::default()), |marks| marks.options.clone())?;
            permitted(EgressRequest { except, fail_closed, ..asked.clone()? })
        };
        let (request, error) = match current() {
            Ok(request) => (Some(request), None),
            Err(why) => {
                (marks.and_then(|marks| permitted(marks.last_good.clone()?).ok()), Some(why))
            }
        };
        Some(Self {
            name,
            service,
            by_resource: resource.is_some(),
            request,
            error,
            host: host.as_deref(),
        })
    }

    pub fn all(state: &'a State, settings: &Settings) -> impl Iterator<Item = Self> {
        state.egress_names().filter_map(move |name| Self::of(name, state, settings))
    }

    /// Whether too little is known to change anything of it.
    pub fn is_in_doubt(&self, state: &State) -> bool {
        self.request.is_none()
            || state.doubt(self.name).is_some()
            || !state.knows_pods_of(&self.name.namespace)
    }

    pub fn leaves_from_every_node(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.source == SourceIpBy::Network)
    }

    /// The address that its traffic of this family leaves with.
    pub fn source(&self, family: Family) -> Option<IpAddr> {
        let usable = self
            .service
            .ingress
            .iter()
            .filter(|ingress| !ingress.proxied && self.service.has_family(family));
        usable.map(|ingress| ingress.address).find(|&address| family.has(address))
    }

    pub fn sources(&self) -> impl Iterator<Item = IpAddr> {
        Family::BOTH.into_iter().filter_map(|family| self.source(family))
    }

    /// The pods that it steers, ready or not, each with its node. Tenants write slices, so an
    /// address counts only if a Pod of the same namespace holds it. A pod behind several egress
    /// services belongs to the oldest.
    pub fn pods(&self, state: &'a State, settings: &Settings) -> BTreeMap<IpAddr, Option<&'a str>> {
        let neighbours = state
            .egress_names_in(&self.name.namespace)
            .filter_map(|name| Self::of(name, state, settings));
        let seniors =
            neighbours.filter(|other| other.request.is_some() && other.rank() < self.rank());
        let taken: BTreeSet<_> = seniors.flat_map(|senior| endpoints(senior.name, state)).collect();
        let own = endpoints(self.name, state).filter(|address| {
            !taken.contains(address) && self.service.has_family(Family::of(*address))
        });
        own.filter_map(|address| {
            Some((address, state.pod_at(&self.name.namespace, address)?.node.as_deref()))
        })
        .collect()
    }

    /// Lower is older.
    pub fn rank(&self) -> (i64, &'a Name) {
        (self.service.created, self.name)
    }
}

fn endpoints<'a>(name: &'a Name, state: &'a State) -> impl Iterator<Item = IpAddr> {
    state.slices_of(name).flat_map(|slice| &slice.endpoints).map(|endpoint| endpoint.address)
}

fn permit(request: EgressRequest, settings: &EgressSettings) -> Result<EgressRequest, Invalid> {
    if !request.network.is_empty() && !settings.networks.contains_key(request.network.as_str()) {
        return Err(Invalid::new(
            "spec.network",
            format_args!("{:?} is not in --egress-networks", request.network),
        ));
    }
    // A selector on the outcome of elections could move the host for ever.
    if let Some(key) = request.node_selector.keys().find(|key| key.starts_with(LABEL_PREFIX)) {
        return Err(Invalid::new(
            "nodeSelector",
            format_args!("{key} is set by the election itself"),
        ));
    }
    Ok(request)
}
