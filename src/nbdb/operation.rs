//! Writes as plain data.

use std::collections::BTreeMap;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::model::Partial;
use super::models::Row;
use super::value::Wire;
use super::{Columns, Map, Model, Set, Text, Uuid};

/// One column of one row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ColumnRef {
    /// The row's table.
    pub table: &'static str,
    /// The row.
    pub row: Uuid,
    /// The column.
    pub column: &'static str,
}

impl ColumnRef {
    /// The column of a row of `M`.
    pub fn of<M: Model>(row: Uuid, column: &'static str) -> Self {
        Self { table: M::TABLE, row, column }
    }
}

/// What a mutation puts into a column or takes out of it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Members {
    /// References.
    Rows(Set<Uuid>),
    /// Members of a set of strings, or keys to take out of a map.
    Texts(Set<Text>),
    /// Pairs of a map. Inserting does not overwrite an existing key.
    Pairs(Map),
}

/// One step of a transaction.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Operation {
    /// Makes a row. The row's UUID must be fresh: northd aborts if a load balancer's is reused.
    Insert(Uuid, Row),
    /// Overwrites some columns of a row.
    Update(Uuid, Row, Columns),
    /// Deletes a row of a table.
    Delete(&'static str, Uuid),
    /// Adds to a column and leaves the rest of it alone.
    Add(ColumnRef, Members),
    /// Takes out of a column and leaves the rest of it alone.
    Remove(ColumnRef, Members),
}

impl Operation {
    /// Whether the operation only attaches or detaches rows.
    pub(crate) fn is_reference(&self) -> bool {
        matches!(self, Self::Add(_, Members::Rows(_)) | Self::Remove(_, Members::Rows(_)))
    }
}

/// A test on a row.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Condition {
    /// `external_ids` has this pair.
    Marked(&'static str, Text),
    /// `external_ids` does not have this pair.
    Unmarked(&'static str, Text),
    /// The row has this name.
    Named(Text),
    /// The row has this UUID.
    Is(Uuid),
}

/// Operations that commit together.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Changes(Vec<Operation>);

impl Changes {
    /// Appends an operation.
    pub fn push(&mut self, operation: Operation) {
        self.0.push(operation);
    }

    /// Inserts a row under a fresh UUID, and returns the UUID.
    pub fn insert(&mut self, row: impl Into<Row>) -> Uuid {
        let uuid = Uuid::new_v4();
        self.push(Operation::Insert(uuid, row.into()));
        uuid
    }

    /// Makes `target` refer to `row`.
    pub fn attach(&mut self, target: ColumnRef, row: Uuid) {
        self.push(Operation::Add(target, Members::Rows([row].into())));
    }

    /// Takes the reference to `row` out of `target`.
    pub fn detach(&mut self, target: ColumnRef, row: Uuid) {
        self.push(Operation::Remove(target, Members::Rows([row].into())));
    }

    /// Appends other changes.
    pub fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    /// The operations, in order.
    pub fn operations(&self) -> &[Operation] {
        &self.0
    }

    /// Whether there is nothing to do.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The same effect with one mutation for all references that enter a column, and one for all
    /// that leave it. The server copies the whole column for each mutation.
    pub(super) fn merged(self) -> Vec<Operation> {
        let mut added = BTreeMap::<ColumnRef, Set<Uuid>>::new();
        let mut removed = BTreeMap::<ColumnRef, Set<Uuid>>::new();
        let mut operations = Vec::new();
        for operation in self.0 {
            match operation {
                Operation::Add(target, Members::Rows(rows)) => {
                    added.entry(target).or_default().extend(rows);
                }
                Operation::Remove(target, Members::Rows(rows)) => {
                    removed.entry(target).or_default().extend(rows);
                }
                other => operations.push(other),
            }
        }
        for (target, rows) in removed {
            operations.push(Operation::Remove(target, Members::Rows(rows)));
        }
        for (target, rows) in added {
            operations.push(Operation::Add(target, Members::Rows(rows)));
        }
        operations
    }
}

impl Serialize for Members {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Rows(rows) => Wire(rows).serialize(to),
            Self::Texts(texts) => Wire(texts).serialize(to),
            Self::Pairs(pairs) => Wire(pairs).serialize(to),
        }
    }
}

impl Serialize for Condition {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let ids = |test, key: &'static str, value| ("external_ids", test, ("map", [(key, value)]));
        match self {
            Self::Marked(key, value) => ids("includes", key, value).serialize(to),
            Self::Unmarked(key, value) => ids("excludes", key, value).serialize(to),
            Self::Named(name) => ("name", "==", name).serialize(to),
            Self::Is(uuid) => ("_uuid", "==", Wire(uuid)).serialize(to),
        }
    }
}

impl Serialize for Operation {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let (verb, table, uuid) = match self {
            Self::Insert(uuid, row) => ("insert", row.table(), uuid),
            Self::Update(uuid, row, _) => ("update", row.table(), uuid),
            Self::Delete(table, uuid) => ("delete", *table, uuid),
            Self::Add(target, _) | Self::Remove(target, _) => ("mutate", target.table, &target.row),
        };
        let mut map = to.serialize_map(None)?;
        map.serialize_entry("op", verb)?;
        map.serialize_entry("table", table)?;
        match self {
            Self::Insert(..) => map.serialize_entry("uuid", uuid)?,
            _ => map.serialize_entry("where", &[Condition::Is(*uuid)])?,
        }
        match self {
            Self::Insert(_, row) => {
                map.serialize_entry("row", &Partial { row, columns: row.filled() })?;
            }
            Self::Update(_, row, columns) => {
                map.serialize_entry("row", &Partial { row, columns: *columns })?;
            }
            Self::Delete(..) => {}
            Self::Add(target, members) => {
                map.serialize_entry("mutations", &[(target.column, "insert", members)])?;
            }
            Self::Remove(target, members) => {
                map.serialize_entry("mutations", &[(target.column, "delete", members)])?;
            }
        }
        map.end()
    }
}
