//! A Service that uses, or has used, a pool.

use std::net::IpAddr;

use crate::base::Name;
use crate::base::net::Family;
use crate::k8s::{PoolAnnotations, Service, State};

#[derive(Clone, Copy)]
pub struct User<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    pub annotations: &'a PoolAnnotations,
}

impl<'a> User<'a> {
    pub fn of(name: &'a Name, state: &'a State) -> Option<Self> {
        let service = state.services.get(name)?;
        Some(Self { name, service, annotations: service.pool.as_ref()? })
    }

    pub fn requested(self) -> impl Iterator<Item = IpAddr> {
        self.annotations.addresses.iter().flatten().copied()
    }

    pub fn wanted(self, family: Family) -> Option<IpAddr> {
        self.requested().find(|&address| family.has(address))
    }

    pub fn held(self, family: Family) -> Option<IpAddr> {
        self.service.ingress_ips().find(|&address| family.has(address))
    }
}
