//! Which primary network each namespace is on.

use std::collections::BTreeMap;

use itertools::{Itertools, chain};

use crate::base::{Name, Text};
use crate::k8s::store::Store;
use crate::k8s::{Invalid, Namespace, Network, NetworkAttachment};

/// Why a namespace's own network cannot be told.
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum UnknownNetwork {
    #[error("it has no primary NetworkAttachmentDefinition")]
    Undefined,
    #[error("its NetworkAttachmentDefinition {0} is malformed: {1}")]
    Malformed(Text, String),
    #[error("its NetworkAttachmentDefinitions describe different primary networks")]
    Several,
    #[error("the rows of its network {0} would have the same names as those of {1}")]
    SameRows(Text, Text),
}

#[derive(Debug, Default)]
pub struct Networks {
    pub(super) attachments: Store<NetworkAttachment>,
    pub(super) is_listed: bool,
    /// Only the namespaces that are not on the default network.
    by_namespace: BTreeMap<Text, Result<Network, UnknownNetwork>>,
}

impl Networks {
    /// Nothing for the default network.
    pub fn of(&self, name: &Name) -> Option<Result<&Network, &UnknownNetwork>> {
        self.by_namespace.get(&name.namespace).map(Result::as_ref)
    }

    pub fn known(&self, name: &Name) -> Option<&Network> {
        self.of(name)?.ok()
    }

    /// Whether every namespace is on the default network.
    pub fn is_empty(&self) -> bool {
        self.by_namespace.is_empty()
    }

    /// Each namespace whose own network is known, with that.
    pub fn iter(&self) -> impl Iterator<Item = (&Text, &Network)> {
        self.by_namespace.iter().filter_map(|(namespace, it)| Some((namespace, it.as_ref().ok()?)))
    }

    /// Returns the namespaces whose network is not as it was.
    pub(super) fn refresh(&mut self, namespaces: &Store<Namespace>) -> Vec<Text> {
        let own = namespaces.iter().filter(|(_, it)| it.has_own_network()).map(|(it, _)| &it.name);
        let mut now: BTreeMap<_, _> = own.map(|it| (it.clone(), self.described_in(it))).collect();
        let names = now.values().flatten().map(|it| (it.prefix(), it.name.clone()));
        let by_prefix = names.unique().into_group_map();
        for entry in now.values_mut() {
            let Ok(network) = entry else { continue };
            if let Some(other) = by_prefix[&network.prefix()].iter().find(|it| **it != network.name)
            {
                *entry = Err(UnknownNetwork::SameRows(network.name.clone(), other.clone()));
            }
        }
        let (before, now) = (std::mem::replace(&mut self.by_namespace, now), &self.by_namespace);
        let all = chain(before.keys(), now.keys()).unique();
        all.filter(|&it| before.get(it) != now.get(it)).cloned().collect()
    }

    fn described_in(&self, namespace: &str) -> Result<Network, UnknownNetwork> {
        let mut found = None::<&Network>;
        for object in self.attachments.objects_in(namespace) {
            let malformed = |why: &Invalid| {
                UnknownNetwork::Malformed(object.name.name.clone(), why.to_string())
            };
            let NetworkAttachment(network) = object.value.as_ref().map_err(|why| malformed(why))?;
            if network.as_ref().zip(found).is_some_and(|(a, b)| a.name != b.name) {
                return Err(UnknownNetwork::Several);
            }
            found = found.or(network.as_ref());
        }
        found.cloned().ok_or(UnknownNetwork::Undefined)
    }
}
