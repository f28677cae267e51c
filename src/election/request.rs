//! What each Service needs of a node.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use itertools::{Itertools, chain};

use super::reachability::{Reachability, Verdict};
use crate::base::net::Family;
use crate::base::settings::Settings;
use crate::base::{Name, Text};
use crate::egress::{self, EgressServices};
use crate::k8s::{Node, Selector, Service, State};
use crate::services::{Endpoints, frozen_reason};

/// Announcing goes first, so that an egress selector which no node meets takes no address down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Announcer,
    EgressHost,
}

/// One Service's need of a node.
#[derive(Debug)]
pub struct Request<'a> {
    pub name: &'a Name,
    pub role: Role,
    pub current: Option<&'a str>,
    pub failover_order: &'a [Text],
    pub(super) created: i64,
    pub(super) addresses: Vec<IpAddr>,
    /// A frozen Service keeps its node while that works, and then follows its sharers.
    pub(super) is_frozen: bool,
    selectors: Vec<&'a Selector>,
    /// For a `Local` Service, the nodes with an endpoint.
    pub(super) endpoints: Option<BTreeSet<&'a str>>,
}

/// Why a node cannot take a role.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Rejection {
    #[error("not Ready")]
    NotReady,
    #[error("not matched by the node selector")]
    NotSelected,
    #[error("no {0} management address")]
    NoAddress(Family),
    #[error("no endpoint, which externalTrafficPolicy: Local needs")]
    NoEndpoint,
    #[error("not answering probes")]
    Unreachable,
    #[error("its helper has not answered a probe yet")]
    Unprobed,
    #[error("not usable by all that share the address")]
    Sharing,
    #[error("ejected")]
    Ejected,
    #[error("cordoned")]
    Cordoned,
    #[error("no such Node")]
    Gone,
}

impl<'a> Request<'a> {
    pub fn all(state: &'a State, egress: &'a EgressServices, settings: &Settings) -> Vec<Self> {
        let hosts = egress.models().filter_map(|(name, it)| Self::for_egress(name, it, state));
        let holders = state.pool_users().filter(|_| state.knows_pools());
        let announcers =
            holders.filter_map(|(name, it)| Self::for_holder(name, it, state, settings));
        chain(hosts, announcers).collect()
    }

    fn for_egress(name: &'a Name, model: &'a egress::Model, state: &'a State) -> Option<Self> {
        let service = state.services.get(name).filter(|_| model.needs_host())?;
        Some(Self {
            name,
            role: Role::EgressHost,
            current: model.recorded_host.as_deref(),
            failover_order: &service.failover_order,
            created: service.created,
            addresses: model.sources.clone(),
            is_frozen: false,
            selectors: vec![&model.spec.node_selector],
            endpoints: model.possible_hosts(),
        })
    }

    fn for_holder(
        name: &'a Name,
        service: &'a Service,
        state: &'a State,
        settings: &Settings,
    ) -> Option<Self> {
        if !service.is_assigned() || service.ingress.is_empty() {
            return None;
        }
        let is_frozen = frozen_reason(name, state).is_some();
        let addresses = service.ingress_ips().collect_vec();
        let pools = addresses.iter().filter_map(|&address| state.pool_of(address));
        let endpoints = || Endpoints::new(name, service, state, settings.gates);
        (!is_frozen || service.announcer().is_some()).then(|| Self {
            name,
            role: Role::Announcer,
            current: service.announcer(),
            failover_order: &service.failover_order,
            created: service.created,
            is_frozen,
            selectors: pools.map(|(_, pool)| &pool.node_selector).collect(),
            endpoints: if is_frozen { None } else { endpoints().entry_nodes(service) },
            addresses: addresses.clone(),
        })
    }

    pub(super) fn rejection(
        &self,
        name: &str,
        node: &Node,
        reachability: &Reachability,
    ) -> Option<Rejection> {
        let mut families = self.addresses.iter().map(|&address| Family::of(address));
        if !node.ready {
            Some(Rejection::NotReady)
        } else if !self.selectors.iter().all(|selector| selector.matches(&node.labels)) {
            Some(Rejection::NotSelected)
        } else if let Some(family) = families.find(|&it| node.management_address(it).is_none()) {
            Some(Rejection::NoAddress(family))
        } else if self.endpoints.as_ref().is_some_and(|nodes| !nodes.contains(name)) {
            Some(Rejection::NoEndpoint)
        } else {
            (reachability.verdict(name) == Verdict::Dead).then_some(Rejection::Unreachable)
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::Announcer { "announcer" } else { "egress host" })
    }
}
