//! MetalLB's resources but for its pools, and what goes with them.

use itertools::{Itertools, chain};
use kube::api::ApiResource;

use super::frr::FrrConfiguration;
use super::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, Component, L2Advertisement, MetalLbPod,
    Resource, Spec,
};
use crate::kube::{Delta, Store, api_resource};
use crate::pools::api::PasswordSecret;
use crate::util::{Name, Text};

#[derive(Debug, Default)]
pub struct MetalLb {
    pub l2_advertisements: Store<Resource<L2Advertisement>>,
    pub bgp_advertisements: Store<Resource<BgpAdvertisement>>,
    pub peers: Store<Resource<BgpPeer>>,
    pub bfd_profiles: Store<Resource<BfdTimers>>,
    pub communities: Store<Resource<CommunityAliases>>,
    pub secrets: Store<PasswordSecret>,
    pub pods: Store<MetalLbPod>,
    /// The `FRRConfiguration`s that the agent has made. No others are watched.
    pub frr_configurations: Store<FrrConfiguration>,
}

/// One resource's annotation with its last good `spec`, as it is and as it should be.
pub struct SpecRecord {
    pub resource: ApiResource,
    pub name: Name,
    pub version: Text,
    pub present: Option<String>,
    pub desired: Option<String>,
}

impl MetalLb {
    /// The records of the resources that have an annotation with their last good `spec`, or need one.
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
        self.pod(Component::Controller).is_some() || self.pod(Component::Webhook).is_some()
    }
}

impl<T: Spec> Store<Resource<T>> {
    pub fn specs(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.iter().filter_map(|(name, resource)| Some((name, resource.spec.as_ref()?)))
    }

    fn spec_records(&self) -> impl Iterator<Item = SpecRecord> {
        self.iter().filter_map(|(name, resource)| {
            if resource.recorded.is_none() && resource.desired_record().is_none() {
                return None;
            }
            Some(SpecRecord {
                resource: api_resource::<Resource<T>>(),
                name: name.clone(),
                version: self.object(name)?.version.clone(),
                present: resource.recorded.clone(),
                desired: resource.desired_record().cloned(),
            })
        })
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.specs().sorted_by_key(|&(name, _)| self.get(name).map(|resource| resource.created))
    }

    /// A resource that is edited into a mistake keeps its last good `spec`. Says whether anything
    /// has changed.
    pub fn update(&mut self, mut event: Delta<Resource<T>>) -> bool {
        for new in event.objects_mut() {
            let old = self.object(&new.name).filter(|old| old.uid == new.uid);
            if let Ok(new) = &mut new.value
                && let Some(Ok(old)) = old.map(|old| &old.value)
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
