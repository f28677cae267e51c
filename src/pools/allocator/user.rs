//! A Service that uses, or has used, a pool.

use std::net::IpAddr;

use crate::cluster::{Service, ServiceType, State};
use crate::pools::api::{PoolAnnotations, PoolApi, PoolRequest};
use crate::settings::Settings;
use crate::util::net::{Family, Protocol};
use crate::util::{AGENT, Name, Text};

#[derive(Clone, Copy)]
pub struct User<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    pub annotations: &'a PoolAnnotations,
    /// The kind of pool that the Service asks for an address, if any.
    pub api: Option<PoolApi>,
    pub request: &'a PoolRequest,
}

impl<'a> User<'a> {
    pub fn new(name: &'a Name, state: &'a State, settings: &Settings) -> Option<Self> {
        let service = state.services.get(name)?;
        let annotations = &**service.pool.as_ref()?;
        let is_load_balancer = service.kind == ServiceType::LoadBalancer;
        let api = if is_load_balancer { asked_api(annotations, settings) } else { None };
        let request = annotations.request(api.unwrap_or_default());
        Some(Self { name, service, annotations, api, request })
    }

    pub fn families(self) -> impl Iterator<Item = Family> {
        self.service.cluster_ips.iter().map(|&address| Family::of(address))
    }

    pub fn ports(self) -> impl Iterator<Item = (Protocol, u16)> {
        self.service.ports.iter().map(|port| (port.protocol, port.port))
    }

    pub fn requested(self) -> impl Iterator<Item = IpAddr> {
        self.request.addresses.iter().flatten().copied()
    }

    pub fn requested_in(self, family: Family) -> Option<IpAddr> {
        self.requested().find(|&address| family.has(address))
    }

    pub fn held(self, family: Family) -> Option<IpAddr> {
        self.service.ingress_ips().find(|&address| family.has(address))
    }

    /// The addresses that the Service had before another controller removed the record of its grant.
    pub fn lost(self) -> &'a [IpAddr] {
        if self.annotations.is_assigned() { &[] } else { &self.annotations.last_granted }
    }

    /// The Service's sharing key under MetalLB's rules.
    pub fn metallb_key(self) -> Option<&'a Text> {
        if self.api != Some(PoolApi::MetalLb) {
            return None;
        }
        self.request.sharing_key.as_ref()
    }
}

/// Whether a Service has the `loadBalancerClass` that the agent serves in MetalLB's place, which may be none.
pub fn has_metallbs_class(annotations: &PoolAnnotations, settings: &Settings) -> bool {
    let Some(metallb) = &settings.metallb else { return false };
    metallb.class.as_deref() == annotations.class.as_deref()
}

/// A Service that has no class and names no pool stays with the kind of pool that it has.
fn asked_api(annotations: &PoolAnnotations, settings: &Settings) -> Option<PoolApi> {
    let class = annotations.class.as_deref();
    let is_metallbs = has_metallbs_class(annotations, settings);
    let has_antreas = annotations.is_assigned() && annotations.metallb_pool().is_none();
    let is_antreas = match class {
        Some(class) => class == AGENT && !is_metallbs,
        None if annotations.antrea.pool.is_some() => true,
        None => settings.claim_classless && (has_antreas || !is_metallbs),
    };
    if is_antreas {
        Some(PoolApi::Antrea)
    } else if is_metallbs {
        Some(PoolApi::MetalLb)
    } else {
        None
    }
}
