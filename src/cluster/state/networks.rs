//! Which primary network each namespace is on.

use std::collections::BTreeMap;

use itertools::{Itertools, chain};

use crate::cluster::Namespace;
use crate::kube::Store;
use crate::ovnkube::{Network, NetworkAttachment};
use crate::util::{Name, Text};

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
    /// A namespace on the default network has no entry here.
    by_namespace: BTreeMap<Text, Result<Network, UnknownNetwork>>,
}

impl Networks {
    /// The primary network of an object's namespace, or `None` if that is the default network.
    pub fn primary_network(&self, name: &Name) -> Option<Result<&Network, &UnknownNetwork>> {
        self.by_namespace.get(&name.namespace).map(Result::as_ref)
    }

    pub fn known(&self, name: &Name) -> Option<&Network> {
        self.primary_network(name)?.ok()
    }

    /// Whether every namespace is on the default network.
    pub fn is_empty(&self) -> bool {
        self.by_namespace.is_empty()
    }

    /// Each namespace whose own network is known, with that network.
    pub fn iter(&self) -> impl Iterator<Item = (&Text, &Network)> {
        let entries = self.by_namespace.iter();
        entries.filter_map(|(namespace, network)| Some((namespace, network.as_ref().ok()?)))
    }

    /// Works out each namespace's network again, and returns the namespaces whose network changed.
    pub(super) fn refresh(&mut self, namespaces: &Store<Namespace>) -> Vec<Text> {
        let mut current = BTreeMap::new();
        for (name, namespace) in namespaces.iter() {
            if namespace.has_own_network() {
                current.insert(name.name.clone(), self.described_in(&name.name));
            }
        }
        mark_shared_prefixes(&mut current);

        let before = std::mem::replace(&mut self.by_namespace, current);
        let after = &self.by_namespace;
        let all = chain(before.keys(), after.keys()).unique();
        all.filter(|&namespace| before.get(namespace) != after.get(namespace)).cloned().collect()
    }

    /// The one primary network that the namespace's NetworkAttachmentDefinitions describe.
    fn described_in(&self, namespace: &str) -> Result<Network, UnknownNetwork> {
        let mut found: Option<&Network> = None;
        for object in self.attachments.objects_in(namespace) {
            let network = match &object.value {
                Ok(NetworkAttachment(Some(network))) => network,
                Ok(NetworkAttachment(None)) => continue,
                Err(why) => {
                    return Err(UnknownNetwork::Malformed(
                        object.name.name.clone(),
                        why.to_string(),
                    ));
                }
            };
            let first = *found.get_or_insert(network);
            if first.name != network.name {
                return Err(UnknownNetwork::Several);
            }
        }
        found.cloned().ok_or(UnknownNetwork::Undefined)
    }
}

/// Marks as unknown every network that shares its prefix with another, because their rows would have the same names.
fn mark_shared_prefixes(by_namespace: &mut BTreeMap<Text, Result<Network, UnknownNetwork>>) {
    let known = by_namespace.values().flatten();
    let prefixed_names = known.map(|network| (network.prefix(), network.name.clone()));
    let names_by_prefix = prefixed_names.unique().into_group_map();
    for entry in by_namespace.values_mut() {
        let Ok(network) = entry else { continue };
        let names = &names_by_prefix[&network.prefix()];
        if let Some(other) = names.iter().find(|name| **name != network.name) {
            *entry = Err(UnknownNetwork::SameRows(network.name.clone(), other.clone()));
        }
    }
}
