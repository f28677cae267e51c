//! MetalLB's resources but for its pools, and what goes with them.

use itertools::{Itertools, chain};

use crate::base::Name;
use crate::k8s::PasswordSecret;
use crate::k8s::frr::FrrConfiguration;
use crate::k8s::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, L2Advertisement, MetalLbPod, Resource,
    Spec,
};
use crate::k8s::store::{Delta, Store};

#[derive(Debug, Default)]
pub struct MetalLb {
    pub l2_advertisements: Store<Resource<L2Advertisement>>,
    pub bgp_advertisements: Store<Resource<BgpAdvertisement>>,
    pub peers: Store<Resource<BgpPeer>>,
    pub bfd_profiles: Store<Resource<BfdTimers>>,
    pub communities: Store<Resource<CommunityAliases>>,
    pub secrets: Store<PasswordSecret>,
    pub pods: Store<MetalLbPod>,
    /// Only the agent's own.
    pub frr_configurations: Store<FrrConfiguration>,
}

impl MetalLb {
    pub fn pod(&self, role: MetalLbPod) -> Option<&Name> {
        self.pods.iter().find(|(_, it)| **it == role).map(|(name, _)| name)
    }

    /// Whether a Pod runs that could serve MetalLB's webhooks.
    pub fn has_webhook_server(&self) -> bool {
        chain(self.pod(MetalLbPod::Controller), self.pod(MetalLbPod::Webhook)).count() > 0
    }
}

impl<T: Spec> Store<Resource<T>> {
    pub fn specs(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.iter().filter_map(|(name, resource)| Some((name, resource.spec.as_ref()?)))
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.specs().sorted_by_key(|&(name, _)| self.get(name).map(|it| it.created))
    }

    /// A resource that is edited into a mistake keeps its last good `spec`. Says whether anything
    /// has changed.
    pub(super) fn update(&mut self, mut event: Delta<Resource<T>>) -> bool {
        for new in event.objects_mut() {
            let old = self.object(&new.name).filter(|old| old.uid == new.uid);
            if let (Ok(new), Some(Ok(old))) = (&mut new.value, old.map(|it| &it.value)) {
                new.spec = new.spec.take().or_else(|| old.spec.clone());
            }
        }
        self.take_in(event)
    }
}
