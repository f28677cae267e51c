//! The advertisements that cover a Service's addresses from an `IPAddressPool`.

use crate::base::settings::Settings;
use crate::base::{Name, Text};
use crate::egress::host_label;
use crate::k8s::metallb::{BgpAdvertisement, L2Advertisement, Resource, Targets};
use crate::k8s::{Node, Pool, PoolApi, Service, State};

pub struct Advertised<'a> {
    pub pool_name: &'a Text,
    /// Nothing, if it is gone.
    pub pool: Option<&'a Pool>,
    pub l2: Vec<(&'a Name, &'a L2Advertisement)>,
    pub bgp: Vec<(&'a Name, &'a BgpAdvertisement)>,
    /// Whether an `L2Advertisement` may cover it that cannot be seen, because that kind is missing or
    /// because it selects the missing pool by a label.
    pub may_lack_l2: bool,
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
        let recorded = annotations.metallb_pool();
        if annotations.is_assigned() && recorded.is_none() {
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
        let may_cover = |targets: &Targets| pool.is_none() && targets.selects_pools_by_label();
        let may_lack_l2 = state.is_missing::<Resource<L2Advertisement>>()
            || state.metallb.l2_advertisements.specs().any(|(_, it)| may_cover(&it.targets));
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
                .filter(|it| covers(&it.1.targets) || may_cover(&it.1.targets))
                .collect(),
            may_lack_l2,
            host_label: host_label(name, state, settings),
        })
    }

    pub fn selects(&self, targets: &Targets, node: &Node) -> bool {
        let mut selectors = targets.node_selectors.alternatives().iter();
        selectors.any(|it| it.matches_with(&node.labels, self.host_label.as_deref()))
    }
}
