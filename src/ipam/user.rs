//! A Service that uses, or has used, a pool.

use std::net::IpAddr;

use crate::base::net::{Family, Protocol};
use crate::base::settings::Settings;
use crate::base::{AGENT, Name, Text};
use crate::k8s::{PoolAnnotations, PoolApi, PoolRequest, Service, ServiceType, State};

#[derive(Clone, Copy)]
pub struct User<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    pub annotations: &'a PoolAnnotations,
    /// Whose pools it asks, if any.
    pub api: Option<PoolApi>,
    pub request: &'a PoolRequest,
}

impl<'a> User<'a> {
    pub fn of(name: &'a Name, state: &'a State, settings: &Settings) -> Option<Self> {
        let service = state.services.get(name)?;
        let annotations = &**service.pool.as_ref()?;
        let api = asked_api(annotations, settings);
        let api = api.filter(|_| service.kind == ServiceType::LoadBalancer);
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

    pub fn wanted(self, family: Family) -> Option<IpAddr> {
        self.requested().find(|&address| family.has(address))
    }

    pub fn held(self, family: Family) -> Option<IpAddr> {
        self.service.ingress_ips().find(|&address| family.has(address))
    }

    /// The addresses that it had before another controller removed the record of its grant.
    pub fn lost(self) -> &'a [IpAddr] {
        if self.annotations.is_assigned() { &[] } else { &self.annotations.last_granted }
    }

    /// Its sharing key under MetalLB's rules.
    pub fn metallb_key(self) -> Option<&'a Text> {
        self.request.sharing_key.as_ref().filter(|_| self.api == Some(PoolApi::MetalLb))
    }
}

/// A Service that has no class and names no pool stays with the kind of pool that it has.
fn asked_api(annotations: &PoolAnnotations, settings: &Settings) -> Option<PoolApi> {
    let class = annotations.class.as_deref();
    let is_metallbs = settings.metallb.as_ref().is_some_and(|it| it.class.as_deref() == class);
    let has_antreas = annotations.is_assigned() && annotations.metallb_pool().is_none();
    let is_antreas = match class {
        Some(class) => class == AGENT && !is_metallbs,
        None if annotations.antrea.pool.is_some() => true,
        None => settings.claim_classless && (has_antreas || !is_metallbs),
    };
    is_antreas.then_some(PoolApi::Antrea).or(is_metallbs.then_some(PoolApi::MetalLb))
}
