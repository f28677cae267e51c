//! The advertisements that cover a Service's addresses from an `IPAddressPool`.

use crate::base::settings::Settings;
use crate::base::{Name, Text};
use crate::egress::node_labels;
use crate::k8s::metallb::{BgpAdvertisement, L2Advertisement, Targets};
use crate::k8s::{Node, Pool, PoolApi, Service, State};

pub struct Advertised<'a> {
    pub pool_name: &'a Text,
    /// Nothing, if it is gone.
    pub pool: Option<&'a Pool>,
    pub l2: Vec<(&'a Name, &'a L2Advertisement)>,
    pub bgp: Vec<(&'a Name, &'a BgpAdvertisement)>,
    /// The label of its egress host. Under MetalLB, users select by it to keep ingress on that
    /// host, and so every node that could become the host counts as having it.
    pub host_label: Option<String>,
}

impl<'a> Advertised<'a> {
    /// Nothing, if its addresses are not from such a pool.
    pub fn of(
        name: &Name,
        service: &'a Service,
        state: &'a State,
        settings: &Settings,
    ) -> Option<Self> {
        let annotations = service.pool.as_ref()?;
        let recorded = annotations.metallb_pool.as_ref();
        if annotations.assigned && recorded.is_none() {
            return None;
        }
        let holding = state.pool_of(service.ingress_ips().next()?);
        let found = holding.filter(|(_, pool)| pool.api == PoolApi::MetalLb).or_else(|| {
            let mut pools = state.pools.iter().filter(|(_, pool)| pool.api == PoolApi::MetalLb);
            pools.find(|(its, _)| Some(&its.name) == recorded)
        });
        let (pool_name, pool) = (found.map(|it| &it.0.name).or(recorded)?, found.map(|it| it.1));
        let covers = |targets: &Targets| {
            targets.cover(pool_name, pool.map(|it| &it.labels), &annotations.labels)
        };
        let is_hosted = settings.egress.is_some() && state.is_egress_name(name);
        Some(Self {
            pool_name,
            pool,
            l2: state
                .metallb
                .l2_advertisements
                .specs()
                .filter(|it| covers(&it.1.targets))
                .collect(),
            bgp: state
                .metallb
                .bgp_advertisements
                .specs()
                .filter(|it| covers(&it.1.targets))
                .collect(),
            host_label: node_labels(is_hosted.then_some(name)).into_values().next(),
        })
    }

    pub fn selects(&self, targets: &Targets, node: &Node) -> bool {
        let mut selectors = targets.node_selectors.alternatives().iter();
        selectors.any(|it| it.matches_with(&node.labels, self.host_label.as_deref()))
    }
}
