//! The advertisements that cover a Service's addresses from an `IPAddressPool`.

use crate::cluster::{Node, Service, State};
use crate::egress::host_label;
use crate::pools::api::metallb::{BgpAdvertisement, L2Advertisement, Resource, Targets};
use crate::pools::api::{Pool, PoolApi};
use crate::settings::Settings;
use crate::util::{Name, Text};

pub struct Advertised<'a> {
    pub pool_name: &'a Text,
    /// The pool, or `None` if it has been deleted.
    pub pool: Option<&'a Pool>,
    pub l2: Vec<(&'a Name, &'a L2Advertisement)>,
    pub bgp: Vec<(&'a Name, &'a BgpAdvertisement)>,
    /// Whether an `L2Advertisement` that cannot be seen may cover the Service, because that kind is missing
    /// or because it selects the missing pool by a label.
    pub may_lack_l2: bool,
    /// The label of the Service's egress host. Under MetalLB, users select by it to keep ingress on that
    /// host, and so every node that could become the host counts as having it.
    pub host_label: Option<String>,
}

impl<'a> Advertised<'a> {
    /// Finds a Service's advertisements. It gives `None` if the addresses are not from an `IPAddressPool`.
    pub fn find(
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
        let holding = state.pools.containing(service.ingress_ips().next()?);
        let found = holding
            .filter(|(_, pool)| pool.api == PoolApi::MetalLb)
            .or_else(|| state.pools.named(PoolApi::MetalLb, recorded?));
        let (pool_name, pool) = match found {
            Some((pool_name, pool)) => (&pool_name.name, Some(pool)),
            None => (recorded?, None),
        };
        let pool_labels = pool.map(|pool| &pool.labels);
        let covers = |targets: &Targets| targets.cover(pool_name, pool_labels, &annotations.labels);
        let may_cover = |targets: &Targets| pool.is_none() && targets.selects_pools_by_label();

        let all_l2 = &state.metallb.l2_advertisements;
        let all_bgp = &state.metallb.bgp_advertisements;
        let may_lack_l2 = state.is_missing::<Resource<L2Advertisement>>()
            || all_l2.specs().any(|(_, l2)| may_cover(&l2.targets));
        let l2 = all_l2.specs().filter(|(_, l2)| covers(&l2.targets)).collect();
        let bgp = all_bgp
            .specs()
            .filter(|(_, bgp)| covers(&bgp.targets) || may_cover(&bgp.targets))
            .collect();
        let host_label = host_label(name, state, settings);
        Some(Self { pool_name, pool, l2, bgp, may_lack_l2, host_label })
    }

    pub fn selects(&self, targets: &Targets, node: &Node) -> bool {
        let mut selectors = targets.node_selectors.alternatives().iter();
        selectors.any(|selector| selector.matches_with(&node.labels, self.host_label.as_deref()))
    }
}
