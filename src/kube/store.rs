//! The objects of one kind.

use std::collections::{BTreeMap, HashSet};

use super::Object;
use crate::util::{Name, Text};

/// A change to the objects of one kind, from a list, a watch or a manifest.
#[derive(Debug)]
pub enum Delta<K> {
    /// A complete list of the objects, of the whole cluster or of one namespace.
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
    pub fn objects_mut(&mut self) -> &mut [Box<Object<K>>] {
        match self {
            Self::Listed { objects, .. } => objects,
            Self::Put(object) => std::slice::from_mut(object),
            Self::Missing | Self::Deleted(_) => &mut [],
        }
    }

    /// Converts the objects for a store that several kinds share. A list then stands only for its own
    /// namespace, which is empty if the kind has none.
    pub fn map<T>(self, convert: fn(K) -> T) -> Delta<T> {
        let convert_object = |object: Box<Object<K>>| Box::new(object.map(convert));
        match self {
            Self::Listed { namespace, objects, revision } => Delta::Listed {
                revision,
                namespace: Some(namespace.unwrap_or_default()),
                objects: objects.into_iter().map(convert_object).collect(),
            },
            Self::Missing => Delta::Missing,
            Self::Put(object) => Delta::Put(convert_object(object)),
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

    /// How many objects there are, malformed ones too.
    pub fn count(&self) -> usize {
        self.objects.len()
    }

    /// The object's value, if it is well formed.
    pub fn get(&self, name: &Name) -> Option<&K> {
        self.object(name)?.value.as_ref().ok()
    }

    /// The object's UID, which is empty if there is no such object.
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
        self.objects_in(namespace)
            .filter_map(|object| Some((&object.name, object.value.as_ref().ok()?)))
    }

    /// All objects of one namespace, even the malformed ones.
    pub fn objects_in(&self, namespace: &str) -> impl Iterator<Item = &Object<K>> {
        let from = self.objects.range(Name::new(namespace, "")..);
        from.take_while(move |(name, _)| name.namespace == namespace).map(|(_, object)| &**object)
    }

    /// Takes in an event, and says whether anything has changed.
    pub fn take_in(&mut self, event: Delta<K>) -> bool {
        let mut has_changed = false;
        self.apply(event, |_, _| has_changed = true);
        has_changed
    }

    /// Takes in an event. For each object whose value really changed, it calls `on_change` with the old form and
    /// `false`, and then with the new form and `true`.
    pub fn apply(&mut self, event: Delta<K>, mut on_change: impl FnMut(&Object<K>, bool)) {
        match event {
            Delta::Missing => {}
            Delta::Put(object) => self.put(object, &mut on_change),
            Delta::Deleted(name) => {
                if let Some(old) = self.objects.remove(&name) {
                    on_change(&old, false);
                }
            }
            Delta::Listed { namespace, objects, revision } => {
                self.revision = revision;
                let listed: HashSet<_> = objects.iter().map(|object| &object.name).collect();
                self.objects.retain(|name, old| {
                    let is_covered = namespace.as_ref().is_none_or(|only| name.namespace == only);
                    let is_gone = is_covered && !listed.contains(name);
                    if is_gone {
                        on_change(old, false);
                    }
                    !is_gone
                });
                for object in objects {
                    self.put(object, &mut on_change);
                }
                // Inserting in order leaves a tree's nodes half empty, and collecting fills them.
                self.objects = std::mem::take(&mut self.objects).into_iter().collect();
            }
        }
    }

    fn put(&mut self, new: Box<Object<K>>, on_change: &mut impl FnMut(&Object<K>, bool)) {
        let old = self.object(&new.name);
        let is_unchanged = old.is_some_and(|old| {
            old.value == new.value && old.uid == new.uid && old.parent == new.parent
        });
        if !is_unchanged {
            if let Some(old) = old {
                on_change(old, false);
            }
            on_change(&new, true);
        }
        self.revision = self.revision.max(new.revision());
        self.objects.insert(new.name.clone(), new);
    }
}
