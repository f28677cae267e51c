//! `L2Advertisement` and `BGPAdvertisement`

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::resource::Spec;
use crate::kube::object::{self, Invalid};
use crate::kube::{Labels, Selector, Selectors};
use crate::util::Text;

const MAX_COMMUNITIES: usize = 63;

/// What an advertisement applies to.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Targets {
    ip_address_pools: BTreeSet<Text>,
    ip_address_pool_selectors: Selectors,
    service_selectors: Selectors,
    pub node_selectors: Selectors,
}

impl Targets {
    pub fn selects_pools_by_label(&self) -> bool {
        !self.ip_address_pool_selectors.is_empty()
    }

    /// Whether the advertisement applies to a Service in this pool. `pool_labels` is `None` if the pool is gone.
    pub fn cover(&self, pool: &str, pool_labels: Option<&Labels>, service_labels: &Labels) -> bool {
        self.cover_pool(pool, pool_labels) && self.service_selectors.match_any(service_labels)
    }

    pub fn cover_pool(&self, pool: &str, pool_labels: Option<&Labels>) -> bool {
        if self.ip_address_pools.contains(pool) {
            return true;
        }
        if !self.selects_pools_by_label() {
            return self.ip_address_pools.is_empty();
        }
        pool_labels.is_some_and(|labels| self.ip_address_pool_selectors.match_any(labels))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct L2Advertisement {
    #[serde(skip)]
    pub targets: Targets,
    pub interfaces: Vec<Text>,
    preferred_node_selectors: Vec<PreferredNodes>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
struct PreferredNodes {
    weight: u32,
    #[serde(default)]
    preference: Selector,
}

impl L2Advertisement {
    /// The sum of the weights that a node with these labels gets, as in MetalLB's `preferredNodeScores`.
    pub fn preference_for(&self, labels: &Labels) -> u32 {
        if self.preferred_node_selectors.is_empty()
            || !self.targets.node_selectors.match_any(labels)
        {
            return 0;
        }
        let preferred = self.preferred_node_selectors.iter();
        preferred.filter(|nodes| nodes.preference.matches(labels)).map(|nodes| nodes.weight).sum()
    }
}

impl Spec for L2Advertisement {
    const KIND: &'static str = "L2Advertisement";
    const PLURAL: &'static str = "l2advertisements";
    const FOLLOWED: &'static str = "ipAddressPools ipAddressPoolSelectors serviceSelectors \
        nodeSelectors preferredNodeSelectors interfaces";

    fn parse(spec: Value) -> Result<Self, Invalid> {
        let parsed = Self { targets: object::spec(spec.clone())?, ..object::spec(spec)? };
        object::names("spec.interfaces", &parsed.interfaces)?;
        for nodes in &parsed.preferred_node_selectors {
            object::within("spec.preferredNodeSelectors.weight", Some(nodes.weight), 1..=100)?;
        }
        Ok(parsed)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BgpAdvertisement {
    #[serde(skip)]
    pub targets: Targets,
    aggregation_length: Option<u8>,
    aggregation_length_v6: Option<u8>,
    /// A local preference of 0 means that none is set.
    pub local_pref: u32,
    /// Each entry is a community's value or an alias for one.
    pub communities: Vec<Text>,
    /// An advertisement that names no peer is for all peers.
    pub peers: BTreeSet<Text>,
}

impl BgpAdvertisement {
    pub fn prefix_of(&self, address: IpAddr) -> IpNet {
        let length =
            if address.is_ipv4() { self.aggregation_length } else { self.aggregation_length_v6 };
        let aggregate = length.and_then(|length| IpNet::new(address, length).ok());
        aggregate.unwrap_or(address.into()).trunc()
    }

    pub fn is_for(&self, peer: &str) -> bool {
        self.peers.is_empty() || self.peers.contains(peer)
    }
}

impl Spec for BgpAdvertisement {
    const KIND: &'static str = "BGPAdvertisement";
    const PLURAL: &'static str = "bgpadvertisements";
    const FOLLOWED: &'static str = "ipAddressPools ipAddressPoolSelectors serviceSelectors \
        nodeSelectors aggregationLength aggregationLengthV6 localPref communities peers";

    fn parse(spec: Value) -> Result<Self, Invalid> {
        let parsed = Self { targets: object::spec(spec.clone())?, ..object::spec(spec)? };
        for (field, length, longest) in [
            ("spec.aggregationLength", parsed.aggregation_length, 32),
            ("spec.aggregationLengthV6", parsed.aggregation_length_v6, 128),
        ] {
            object::within(field, length, 1..=longest)?;
            let aggregates = length.is_some_and(|length| length < longest);
            if aggregates && !parsed.targets.service_selectors.is_empty() {
                return Err(Invalid::new(field, "it cannot go with serviceSelectors"));
            }
        }
        object::at_most("spec.communities", parsed.communities.len(), MAX_COMMUNITIES)?;
        Ok(parsed)
    }
}
