//! The objects of one kind.

use std::collections::{BTreeMap, HashSet};

use super::Object;
use crate::base::{Name, Text};

/// What a source says of one kind.
#[derive(Debug)]
pub enum Delta<K> {
    /// These are all that exist, or all in one namespace.
    Listed {
        namespace: Option<String>,
        objects: Vec<Box<Object<K>>>,
        /// The `resourceVersion` of the list.
        revision: u64,
    },
    /// The API server does not have the kind. That is also so while its CRD is being upgraded, so it
    /// says nothing of which objects exist.
    Missing,
    Put(Box<Object<K>>),
    Deleted(Name),
}

impl<K> Delta<K> {
    pub(super) fn objects_mut(&mut self) -> &mut [Box<Object<K>>] {
        match self {
            Self::Listed { objects, .. } => objects,
            Self::Put(object) => std::slice::from_mut(object),
            Self::Missing | Self::Deleted(_) => &mut [],
        }
    }

    /// For a store that several kinds share. A list then stands only for its own namespace, which
    /// is empty if the kind has none.
    pub(super) fn map<T>(self, convert: fn(K) -> T) -> Delta<T> {
        let object = |object: Box<Object<K>>| Box::new(object.map(convert));
        match self {
            Self::Listed { namespace, objects, revision } => Delta::Listed {
                revision,
                namespace: Some(namespace.unwrap_or_default()),
                objects: objects.into_iter().map(object).collect(),
            },
            Self::Missing => Delta::Missing,
            Self::Put(put) => Delta::Put(object(put)),
            Self::Deleted(name) => Delta::Deleted(name),
        }
    }
}

#[derive(Debug)]
pub struct Store<K> {
    objects: BTreeMap<Name, Box<Object<K>>>,
    revision: u64,
}

impl<K> Default for Store<K> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), revision: 0 }
    }
}

impl<K: PartialEq> Store<K> {
    /// The `resourceVersion` up to which the store is current. It falls only if etcd is restored.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The object, even if it is malformed.
    pub fn object(&self, name: &Name) -> Option<&Object<K>> {
        self.objects.get(name).map(|object| &**object)
    }

    /// The object's value, if it is well formed.
    pub fn get(&self, name: &Name) -> Option<&K> {
        self.object(name)?.value.as_ref().ok()
    }

    /// Empty, if there is no such object.
    pub fn uid(&self, name: &Name) -> Text {
        self.object(name).map(|object| object.uid.clone()).unwrap_or_default()
    }

    pub fn is_malformed(&self, name: &Name) -> bool {
        self.object(name).is_some_and(|object| object.value.is_err())
    }

    /// The names of all objects, in order.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.objects.keys()
    }

    /// The well-formed objects, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&Name, &K)> {
        self.objects.iter().filter_map(|(name, object)| Some((name, object.value.as_ref().ok()?)))
    }

    /// The well-formed objects of one namespace.
    pub fn iter_in(&self, namespace: &str) -> impl Iterator<Item = (&Name, &K)> {
        self.objects_in(namespace).filter_map(|it| Some((&it.name, it.value.as_ref().ok()?)))
    }

    /// Those and the malformed ones.
    pub fn objects_in(&self, namespace: &str) -> impl Iterator<Item = &Object<K>> {
        let from = self.objects.range(Name::new(namespace, "")..);
        from.take_while(move |(name, _)| name.namespace == namespace).map(|(_, object)| &**object)
    }

    /// Takes in an event, and says whether anything has changed.
    pub(super) fn take_in(&mut self, event: Delta<K>) -> bool {
        let mut has_changed = false;
        self.apply(event, |_, _| has_changed = true);
        has_changed
    }

    /// Takes in an event. `differs` is shown the old and the new form of each object whose value
    /// really changed, each with whether it is the new one.
    pub(super) fn apply(&mut self, event: Delta<K>, mut differs: impl FnMut(&Object<K>, bool)) {
        match event {
            Delta::Missing => {}
            Delta::Put(object) => self.put(object, &mut differs),
            Delta::Deleted(name) => {
                if let Some(old) = self.objects.remove(&name) {
                    differs(&old, false);
                }
            }
            Delta::Listed { namespace, objects, revision } => {
                self.revision = revision;
                let listed: HashSet<_> = objects.iter().map(|object| &object.name).collect();
                self.objects.retain(|name, old| {
                    let covered = namespace.as_ref().is_none_or(|only| name.namespace == only);
                    let gone = covered && !listed.contains(name);
                    if gone {
                        differs(old, false);
                    }
                    !gone
                });
                objects.into_iter().for_each(|object| self.put(object, &mut differs));
                // Inserting in order leaves a tree's nodes half empty, and collecting fills them.
                self.objects = std::mem::take(&mut self.objects).into_iter().collect();
            }
        }
    }

    fn put(&mut self, new: Box<Object<K>>, differs: &mut impl FnMut(&Object<K>, bool)) {
        let old = self.object(&new.name);
        if old.is_none_or(|old| {
            old.value != new.value || old.uid != new.uid || old.service != new.service
        }) {
            old.inspect(|old| differs(old, false));
            differs(&new, true);
        }
        self.revision = self.revision.max(new.revision());
        self.objects.insert(new.name.clone(), new);
    }
}
