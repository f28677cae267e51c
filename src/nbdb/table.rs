//! One cached table with its indexes.

use std::hash::Hash;

use foldhash::HashMap;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use smallvec::SmallVec;

use super::model::Partial;
use super::value::Interner;
use super::{Columns, Model, Owner, Text, Uuid};

/// The indexes that a model declares.
pub trait Indexed: Model {
    fn name(&self) -> Option<&Text> {
        None
    }

    fn owner(&self) -> Option<Owner> {
        None
    }

    /// The rows that this row refers to.
    fn references(&self) -> impl Iterator<Item = Uuid> {
        std::iter::empty()
    }

    /// Shares the values that many rows have in common.
    #[doc(hidden)]
    fn intern(&mut self, _: &mut Interner) {}
}

/// What the monitor says of one row.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase", bound = "M: Model")]
pub enum RowUpdate<M> {
    #[serde(alias = "initial")]
    Insert(#[serde(deserialize_with = "boxed")] Box<M>),
    Modify(Box<Partial<M>>),
    Delete(IgnoredAny),
}

/// A snapshot's rows are many, so each goes straight to where the cache will keep it.
fn boxed<'de, M: Model, D: Deserializer<'de>>(from: D) -> Result<Box<M>, D::Error> {
    Partial::deserialize(from).map(|partial| Box::new(partial.row))
}

/// What the monitor says of one table.
#[derive(Debug, Default)]
pub struct Rows<M>(pub Vec<(Uuid, RowUpdate<M>)>);

impl<'de, M: Indexed> Deserialize<'de> for Rows<M> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de, M: Indexed> Visitor<'de> for Rows<M> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "rows of {} by UUID", M::TABLE)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut from: A) -> Result<Self, A::Error> {
        let mut interner = Interner::default();
        while let Some((uuid, mut update)) = from.next_entry::<_, RowUpdate<M>>()? {
            if let RowUpdate::Insert(new) = &mut update {
                new.intern(&mut interner);
            }
            self.0.push((uuid, update));
        }
        Ok(self)
    }
}

/// Rows by a key that need not be unique.
#[derive(Debug)]
pub(super) struct Index<K>(HashMap<K, SmallVec<[Uuid; 1]>>);

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq> Index<K> {
    pub fn get(&self, key: &K) -> &[Uuid] {
        self.0.get(key).map_or(&[], |rows| rows)
    }

    /// Lists the row under `key` if it is not there, and takes it out if it is.
    pub fn toggle(&mut self, key: K, row: Uuid) {
        use std::collections::hash_map::Entry;
        let mut entry = match self.0.entry(key) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => entry.insert_entry(SmallVec::new()),
        };
        match entry.get().binary_search(&row) {
            Ok(_) if entry.get().len() == 1 => {
                entry.remove();
            }
            Ok(at) => {
                entry.get_mut().remove(at);
            }
            Err(at) => entry.get_mut().insert(at, row),
        }
    }
}

/// The cached rows of one table.
#[derive(Debug, Default)]
pub struct Table<M> {
    rows: HashMap<Uuid, Box<M>>,
    by_name: Index<Text>,
    by_owner: Index<Owner>,
}

impl<M: Indexed> Table<M> {
    /// The row with this UUID.
    pub fn get(&self, uuid: Uuid) -> Option<&M> {
        self.rows.get(&uuid).map(|row| &**row)
    }

    /// Every row, in no set order.
    pub fn iter(&self) -> impl Iterator<Item = (Uuid, &M)> {
        self.rows.iter().map(|(uuid, row)| (*uuid, &**row))
    }

    /// The row with this name, in a table that is indexed by name; of several, the lowest UUID.
    pub fn named(&self, name: &str) -> Option<(Uuid, &M)> {
        self.resolve(self.by_name.get(&name.into())).next()
    }

    /// The rows of one owner, in the order of their UUIDs.
    pub fn owned_by<'a>(
        &'a self,
        owner: &Owner,
    ) -> impl Iterator<Item = (Uuid, &'a M)> + use<'a, M> {
        self.resolve(self.by_owner.get(owner))
    }

    /// Everyone who owns a row.
    pub fn owners(&self) -> impl ExactSizeIterator<Item = &Owner> {
        self.by_owner.0.keys()
    }

    /// The rows as a monitor's first reply has them.
    pub(super) fn snapshot(&self) -> serde_json::Value {
        let columns = Columns::matching(M::COLUMNS.iter().map(|_| true));
        let initial = |(uuid, row): (Uuid, &M)| {
            (uuid.to_string(), serde_json::json!({"initial": Partial { row, columns }}))
        };
        self.iter().map(initial).collect()
    }

    fn resolve<'a>(&'a self, uuids: &'a [Uuid]) -> impl Iterator<Item = (Uuid, &'a M)> {
        uuids.iter().filter_map(|&uuid| Some((uuid, self.get(uuid)?)))
    }

    /// Applies the monitor's updates. `toggled` is called with the child and the parent of each reference that came
    /// or went. `seen` is called with each row as it was and as it becomes.
    pub(super) fn apply(
        &mut self,
        updates: Rows<M>,
        mut toggled: impl FnMut(Uuid, Uuid),
        mut seen: impl FnMut(Uuid, &M),
    ) {
        for (uuid, update) in updates.0 {
            let old = self.rows.remove(&uuid);
            if let Some(old) = &old {
                self.toggle_indexes(uuid, old);
                seen(uuid, old);
            }
            let mut toggle_references = |row: &M| {
                for child in row.references() {
                    toggled(child, uuid);
                }
            };
            let new = match (old, update) {
                (Some(mut row), RowUpdate::Modify(difference)) => {
                    // For a set, the difference holds exactly the members that came or went.
                    toggle_references(&difference.row);
                    row.modify(difference.row, difference.columns);
                    row
                }
                (old, RowUpdate::Insert(new)) => {
                    if let Some(old) = &old {
                        toggle_references(old);
                    }
                    toggle_references(&new);
                    new
                }
                (old, _) => {
                    if let Some(old) = &old {
                        toggle_references(old);
                    }
                    continue;
                }
            };
            self.toggle_indexes(uuid, &new);
            seen(uuid, &new);
            self.rows.insert(uuid, new);
        }
    }

    fn toggle_indexes(&mut self, uuid: Uuid, row: &M) {
        if let Some(name) = row.name() {
            self.by_name.toggle(name.clone(), uuid);
        }
        if let Some(owner) = row.owner() {
            self.by_owner.toggle(owner, uuid);
        }
    }
}

impl<M: Model> Rows<M> {
    pub(super) fn inserted(&self) -> impl Iterator<Item = &M> {
        self.0.iter().filter_map(|(_, update)| match update {
            RowUpdate::Insert(row) => Some(&**row),
            RowUpdate::Modify(_) | RowUpdate::Delete(_) => None,
        })
    }

    /// What changed in each modified row. For a set, that is the members that came or went.
    pub(super) fn differences(&self) -> impl Iterator<Item = &M> {
        self.0.iter().filter_map(|(_, update)| match update {
            RowUpdate::Modify(change) => Some(&change.row),
            RowUpdate::Insert(_) | RowUpdate::Delete(_) => None,
        })
    }

    /// Whether a row came or went, or changed in a column other than these.
    pub(super) fn change_more_than(&self, columns: &[&str]) -> bool {
        self.0.iter().any(|(_, update)| match update {
            RowUpdate::Modify(change) => {
                change.columns.names::<M>().any(|name| !columns.contains(&name))
            }
            RowUpdate::Insert(_) | RowUpdate::Delete(_) => true,
        })
    }
}
