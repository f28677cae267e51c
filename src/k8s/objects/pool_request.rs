//! What a Service says in order to use a pool, and what the agent notes on it.

use std::net::IpAddr;

use itertools::{Itertools, chain};

use super::grant::{GRANTED_ANNOTATION, GrantRecord};
use super::pool::PoolApi;
use crate::base::net::parse_address;
use crate::base::{Text, parse_bool};
use crate::k8s::object::{self, Invalid, Metadata};
use crate::k8s::selector::Labels;

const POOL_ANNOTATION: &str = "service.antrea.io/external-ip-pool";
const SHARE_ANNOTATION: &str = "service.antrea.io/allow-shared-load-balancer-ip";
const ADDRESSES_ANNOTATION: &str = "ovn-nb-agent/load-balancer-ips";
pub const ANNOUNCER_ANNOTATION: &str = "ovn-nb-agent/announcer";

/// In the order in which they count.
const METALLB_PREFIXES: [&str; 2] = ["metallb.io", "metallb.universe.tf"];
pub const FROM_POOL_ANNOTATION: &str = "metallb.io/ip-allocated-from-pool";

const MOST_REQUESTED: usize = 16;

#[derive(Debug, Clone, PartialEq)]
pub struct PoolAnnotations {
    pub antrea: PoolRequest,
    pub metallb: PoolRequest,
    pub class: Option<Text>,
    pub needs_both_families: bool,
    /// Whether it has source ranges, or will have them once it is granted an address.
    pub is_restricted: bool,
    pub selector: Labels,
    pub labels: Labels,
    /// Present if its addresses are from one of the agent's pools.
    pub grant: Option<GrantRecord>,
    /// The ingress IPs of its status, if something has made those differ from the grant.
    pub overwritten_with: Option<Vec<IpAddr>>,
    /// The addresses in its [`GRANTED_ANNOTATION`].
    pub last_granted: Vec<IpAddr>,
    /// The pool in its [`FROM_POOL_ANNOTATION`], which tenants can write.
    pub shown_pool: Option<Text>,
    pub announcer: Option<Text>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PoolRequest {
    pub pool: Option<Text>,
    /// The particular addresses that it asks for.
    pub addresses: Result<Vec<IpAddr>, Invalid>,
    /// It may share an address with Services that have the same.
    pub sharing_key: Option<Text>,
}

impl PoolAnnotations {
    pub fn is_assigned(&self) -> bool {
        self.grant.is_some()
    }

    /// The `IPAddressPool` that its addresses are recorded to be from.
    pub fn metallb_pool(&self) -> Option<&Text> {
        self.grant.as_ref().filter(|grant| grant.api == PoolApi::MetalLb)?.pool.as_ref()
    }

    pub fn request(&self, api: PoolApi) -> &PoolRequest {
        match api {
            PoolApi::Antrea => &self.antrea,
            PoolApi::MetalLb => &self.metallb,
        }
    }

    /// From a Service's metadata and its `spec.loadBalancerIP`.
    pub(super) fn of(metadata: &Metadata, load_balancer_ip: Option<&str>) -> Self {
        let single = load_balancer_ip.filter(|ip| !ip.is_empty());
        Self {
            antrea: antrea_request(metadata, single),
            metallb: metallb_request(metadata, single),
            class: None,
            needs_both_families: false,
            is_restricted: false,
            selector: Labels::new(),
            labels: metadata.labels.clone().unwrap_or_default(),
            grant: None,
            overwritten_with: None,
            last_granted: metadata
                .list(GRANTED_ANNOTATION)
                .filter_map(parse_address)
                .take(2)
                .collect(),
            shown_pool: metadata.name_in(FROM_POOL_ANNOTATION),
            announcer: metadata.name_in(ANNOUNCER_ANNOTATION),
        }
    }
}

fn antrea_request(metadata: &Metadata, single: Option<&str>) -> PoolRequest {
    let shares = metadata.annotation(SHARE_ANNOTATION).and_then(parse_bool) == Some(true);
    PoolRequest {
        pool: metadata.name_in(POOL_ANNOTATION).filter(|pool| !pool.is_empty()),
        addresses: addresses(metadata, ADDRESSES_ANNOTATION, single),
        sharing_key: shares.then(|| "true".into()),
    }
}

fn metallb_request(metadata: &Metadata, single: Option<&str>) -> PoolRequest {
    let key = |name: &str| {
        let mut keys = METALLB_PREFIXES.iter().map(|prefix| format!("{prefix}/{name}"));
        keys.find(|key| metadata.annotation(key).is_some()).unwrap_or_default()
    };
    let value = |key: &str| metadata.annotation(key).filter(|it| !it.is_empty()).map(Text::from);
    let list = key("loadBalancerIPs");
    PoolRequest {
        pool: metadata.name_in(&key("address-pool")).filter(|pool| !pool.is_empty()),
        addresses: match (value(&list), single) {
            (Some(_), Some(_)) => Err(Invalid::annotation(&list, "spec.loadBalancerIP is set too")),
            _ => addresses(metadata, &list, single),
        },
        sharing_key: value(&key("allow-shared-ip")),
    }
}

fn addresses(metadata: &Metadata, key: &str, single: Option<&str>) -> Result<Vec<IpAddr>, Invalid> {
    let field = format!("annotation {key}");
    object::at_most(&field, metadata.list(key).count(), MOST_REQUESTED)?;
    let listed = metadata.list(key).map(|text| object::address(&field, text));
    chain(single.map(|ip| object::address("spec.loadBalancerIP", ip)), listed).try_collect()
}
