//! What a Service says in order to use a pool, and what the agent notes on it.

use std::net::IpAddr;

use itertools::{Itertools, chain};

use super::draining::Draining;
use super::grant::{GRANTED_ANNOTATION, GrantRecord};
use super::pool::PoolApi;
use crate::kube::Labels;
use crate::kube::object::{self, Invalid, Metadata};
use crate::util::net::parse_address;
use crate::util::{Text, parse_bool};

const POOL_ANNOTATION: &str = "service.antrea.io/external-ip-pool";
const SHARE_ANNOTATION: &str = "service.antrea.io/allow-shared-load-balancer-ip";
const ADDRESSES_ANNOTATION: &str = "ovn-nb-agent/load-balancer-ips";
pub const ANNOUNCER_ANNOTATION: &str = "ovn-nb-agent/announcer";

/// The prefixes of MetalLB's annotations. If a Service has an annotation under both, the first counts.
const METALLB_PREFIXES: [&str; 2] = ["metallb.io", "metallb.universe.tf"];
pub const FROM_POOL_ANNOTATION: &str = "metallb.io/ip-allocated-from-pool";

const MAX_REQUESTED: usize = 16;
/// A Service is granted one address for each family.
const MAX_GRANTED: usize = 2;

#[derive(Debug, Clone, PartialEq)]
pub struct PoolAnnotations {
    pub antrea: PoolRequest,
    pub metallb: PoolRequest,
    pub class: Option<Text>,
    pub needs_both_families: bool,
    /// Whether the Service has source ranges, or will have them once it is granted an address.
    pub is_restricted: bool,
    pub selector: Labels,
    pub labels: Labels,
    /// The record that the Service's addresses are from one of the agent's pools, if they are.
    pub grant: Option<GrantRecord>,
    /// The ingress IPs of the Service's status, if something has made those differ from the grant.
    pub overwritten_with: Option<Vec<IpAddr>>,
    /// The addresses in the Service's [`GRANTED_ANNOTATION`].
    pub last_granted: Vec<IpAddr>,
    /// The pool in the Service's [`FROM_POOL_ANNOTATION`], which tenants can write.
    pub shown_pool: Option<Text>,
    pub announcer: Option<Text>,
    pub draining: Draining,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PoolRequest {
    pub pool: Option<Text>,
    /// The particular addresses that the Service asks for.
    pub addresses: Result<Vec<IpAddr>, Invalid>,
    /// The Service may share an address with Services that have the same key.
    pub sharing_key: Option<Text>,
}

impl PoolAnnotations {
    pub fn is_assigned(&self) -> bool {
        self.grant.is_some()
    }

    /// The `IPAddressPool` that the Service's addresses are recorded to be from.
    pub fn metallb_pool(&self) -> Option<&Text> {
        self.grant.as_ref().filter(|grant| grant.api == PoolApi::MetalLb)?.pool.as_ref()
    }

    pub fn request(&self, api: PoolApi) -> &PoolRequest {
        match api {
            PoolApi::Antrea => &self.antrea,
            PoolApi::MetalLb => &self.metallb,
        }
    }

    /// Reads a Service's metadata and its `spec.loadBalancerIP`.
    pub fn parse(metadata: &Metadata, load_balancer_ip: Option<&str>) -> Self {
        let spec_ip = load_balancer_ip.filter(|ip| !ip.is_empty());
        Self {
            antrea: antrea_request(metadata, spec_ip),
            metallb: metallb_request(metadata, spec_ip),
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
                .take(MAX_GRANTED)
                .collect(),
            shown_pool: metadata.name_in(FROM_POOL_ANNOTATION),
            announcer: metadata.name_in(ANNOUNCER_ANNOTATION),
            draining: Draining::parse(metadata),
        }
    }
}

fn antrea_request(metadata: &Metadata, spec_ip: Option<&str>) -> PoolRequest {
    let shares = metadata.annotation(SHARE_ANNOTATION).and_then(parse_bool) == Some(true);
    PoolRequest {
        pool: metadata.name_in(POOL_ANNOTATION).filter(|pool| !pool.is_empty()),
        addresses: addresses(metadata, ADDRESSES_ANNOTATION, spec_ip),
        sharing_key: if shares { Some("true".into()) } else { None },
    }
}

fn metallb_request(metadata: &Metadata, spec_ip: Option<&str>) -> PoolRequest {
    let find_key = |name: &str| {
        let mut keys = METALLB_PREFIXES.iter().map(|prefix| format!("{prefix}/{name}"));
        keys.find(|key| metadata.annotation(key).is_some()).unwrap_or_default()
    };
    let value_of =
        |key: &str| metadata.annotation(key).filter(|value| !value.is_empty()).map(Text::from);
    let list_key = find_key("loadBalancerIPs");
    let requested = if value_of(&list_key).is_some() && spec_ip.is_some() {
        Err(Invalid::annotation(&list_key, "spec.loadBalancerIP is set too"))
    } else {
        addresses(metadata, &list_key, spec_ip)
    };
    PoolRequest {
        pool: metadata.name_in(&find_key("address-pool")).filter(|pool| !pool.is_empty()),
        addresses: requested,
        sharing_key: value_of(&find_key("allow-shared-ip")),
    }
}

fn addresses(
    metadata: &Metadata,
    key: &str,
    spec_ip: Option<&str>,
) -> Result<Vec<IpAddr>, Invalid> {
    let field = format!("annotation {key}");
    object::at_most(&field, metadata.list(key).count(), MAX_REQUESTED)?;
    let listed = metadata.list(key).map(|text| object::address(&field, text));
    let from_spec = spec_ip.map(|ip| object::address("spec.loadBalancerIP", ip));
    chain(from_spec, listed).try_collect()
}
