//! MetalLB's resources but for its pools, and what goes with them.

use itertools::{Itertools, chain};

use crate::base::{Name, Text};
use crate::k8s::PasswordSecret;
use crate::k8s::frr::FrrConfiguration;
use crate::k8s::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, Component, L2Advertisement, MetalLbPod,
    Resource, Spec,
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

/// One resource's annotation with its last good `spec`, as it is and as it should be.
pub struct SpecRecord {
    /// The resource's path in the API.
    pub path: String,
    pub version: Text,
    pub present: Option<String>,
    pub wanted: Option<String>,
}

impl MetalLb {
    /// Those that have such an annotation or need one.
    pub fn spec_records(&self) -> Vec<SpecRecord> {
        chain!(
            self.l2_advertisements.spec_records(),
            self.bgp_advertisements.spec_records(),
            self.peers.spec_records(),
            self.bfd_profiles.spec_records(),
            self.communities.spec_records(),
        )
        .collect()
    }

    pub fn pod(&self, component: Component) -> Option<&Name> {
        self.pods.iter().find(|(_, pod)| pod.component == component).map(|(name, _)| name)
    }

    /// Whether a Pod runs that could serve MetalLB's webhooks.
    pub fn has_webhook_server(&self) -> bool {
        chain(self.pod(Component::Controller), self.pod(Component::Webhook)).count() > 0
    }
}

impl<T: Spec> Store<Resource<T>> {
    pub fn specs(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.iter().filter_map(|(name, resource)| Some((name, resource.spec.as_ref()?)))
    }

    fn spec_records(&self) -> impl Iterator<Item = SpecRecord> {
        self.iter().filter_map(|(name, resource)| {
            resource.recorded.as_ref().or(resource.wanted_record())?;
            let collection =
                format!("/apis/metallb.io/{}/namespaces/{}", T::VERSION, name.namespace);
            Some(SpecRecord {
                path: format!("{collection}/{}/{}", T::PLURAL, name.name),
                version: self.object(name)?.version.clone(),
                present: resource.recorded.clone(),
                wanted: resource.wanted_record().cloned(),
            })
        })
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.specs().sorted_by_key(|&(name, _)| self.get(name).map(|it| it.created))
    }

    /// A resource that is edited into a mistake keeps its last good `spec`. Says whether anything
    /// has changed.
    pub(super) fn update(&mut self, mut event: Delta<Resource<T>>) -> bool {
        for new in event.objects_mut() {
            let old = self.object(&new.name).filter(|old| old.uid == new.uid);
            if let (Ok(new), Some(Ok(old))) = (&mut new.value, old.map(|it| &it.value))
                && new.error.is_some()
                && old.spec.is_some()
            {
                new.spec = old.spec.clone();
                new.spec_json = old.spec_json.clone();
            }
        }
        self.take_in(event)
    }
}
