//! Operations as a diff that a person can read: by owner, and with names in place of UUIDs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use super::style::{BAD, GOOD, HEADING, NOTABLE, Styled, say};
use crate::nbdb::models::Row;
use crate::nbdb::{Cache, Changes, ColumnRef, Members, Operation, Owner, Uuid};
use crate::util::text::{count, some_of};
use crate::writer::rows::{ReconcileKey, View};

/// How many of a row's ports a plan lists.
const MAX_PORTS: usize = 6;
/// How many of the switches, routers and groups that gain or lose a row a plan lists.
const MAX_PARENTS: usize = 8;

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub owners: Vec<OwnerPlan>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct OwnerPlan {
    pub owner: String,
    pub rows: Vec<RowPlan>,
    #[serde(skip)]
    pub key: ReconcileKey,
}

#[derive(Debug, Serialize)]
pub struct RowPlan {
    pub action: Action,
    pub table: &'static str,
    pub name: String,
    /// The values that change, by `column` or `column:key`.
    pub values: BTreeMap<String, Change>,
    pub attach: BTreeSet<String>,
    pub detach: BTreeSet<String>,
    #[serde(skip)]
    uuid: Uuid,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Delete,
}

#[derive(Debug, Default, Serialize)]
pub struct Change {
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Plan {
    pub fn new(view: View, keys: impl IntoIterator<Item = ReconcileKey>) -> Self {
        let mut plan = Self::default();
        let mut rows = Rows { cache: view.cache, planned: HashMap::new() };
        for key in keys {
            let step = view.step(&key);
            plan.warnings.extend(step.notes.iter().map(|note| format!("{key}: {note}")));
            if !step.changes.is_empty() {
                plan.owners.push(OwnerPlan {
                    owner: key.to_string(),
                    rows: rows.describe(&step.changes),
                    key,
                });
            }
        }
        plan
    }
}

/// Whether a mutation adds members to a column or removes them.
#[derive(Clone, Copy)]
enum Mutation {
    Add,
    Remove,
}

/// The rows that exist, and those that the plan has made so far.
struct Rows<'a> {
    cache: &'a Cache,
    planned: HashMap<Uuid, (&'static str, String)>,
}

impl Rows<'_> {
    fn describe(&mut self, changes: &Changes) -> Vec<RowPlan> {
        let mut plans = HashMap::new();
        for operation in changes.operations() {
            match operation {
                Operation::Insert(uuid, row) => {
                    self.planned.insert(*uuid, (row.table(), row.label()));
                    let plan = self.entry(&mut plans, *uuid);
                    plan.action = Action::Create;
                    plan.values = self.compare(None, row);
                    // A meter's band is shown as a row of its own.
                    plan.values.retain(|field, _| {
                        field != "name" && field != "bands" && !field.starts_with("external_ids")
                    });
                }
                Operation::Update(uuid, row, _) => {
                    let old = self.cache.row(*uuid);
                    self.entry(&mut plans, *uuid).values = self.compare(old.as_ref(), row);
                }
                Operation::Delete(_, uuid) => self.entry(&mut plans, *uuid).action = Action::Delete,
                Operation::Add(column, members) => {
                    self.describe_mutation(&mut plans, *column, members, Mutation::Add);
                }
                Operation::Remove(column, members) => {
                    self.describe_mutation(&mut plans, *column, members, Mutation::Remove);
                }
            }
        }
        for plan in plans.values_mut() {
            if self.is_garbage_collected(plan) {
                plan.action = Action::Delete;
            }
        }
        plans.into_values().sorted_by(|a, b| (a.table, &a.name).cmp(&(b.table, &b.name))).collect()
    }

    /// The server deletes a policy, an ACL or a port once nothing refers to it, so no operation says so.
    fn is_garbage_collected(&self, plan: &RowPlan) -> bool {
        if plan.table.starts_with("Load_Balancer") {
            return false;
        }
        let port = self.cache.ports.get(plan.uuid);
        let is_foreign_port = port.is_some_and(|port| Owner::of(&port.external_ids).is_none());
        if is_foreign_port {
            return false;
        }
        plan.attach.is_empty()
            && !plan.detach.is_empty()
            && plan.detach.len() >= self.cache.parents(plan.uuid).len()
    }

    fn describe_mutation(
        &self,
        plans: &mut HashMap<Uuid, RowPlan>,
        target: ColumnRef,
        members: &Members,
        mutation: Mutation,
    ) {
        let values: Vec<(String, String)> = match members {
            Members::Rows(rows) => {
                for &row in rows {
                    let plan = self.entry(plans, row);
                    let parents = match mutation {
                        Mutation::Add => &mut plan.attach,
                        Mutation::Remove => &mut plan.detach,
                    };
                    parents.insert(self.name(target.row));
                }
                return;
            }
            Members::Pairs(pairs) => pairs
                .iter()
                .map(|(key, value)| (format!("{}:{key}", target.column), value.into()))
                .collect(),
            // The texts are either keys of a map, which are shown with their old values, or members of a set.
            Members::Texts(texts) => {
                let old = self.cache.row(target.row).map(|row| row.fields()).unwrap_or_default();
                let old_pair = |key| {
                    let (field, value) = old.get_key_value(&format!("{}:{key}", target.column))?;
                    Some((field.clone(), value.clone()))
                };
                let pairs: Option<Vec<_>> = texts.iter().map(old_pair).collect();
                pairs.unwrap_or_else(|| vec![(target.column.into(), texts.iter().join(" "))])
            }
        };
        for (field, value) in values {
            let change = self.entry(plans, target.row).values.entry(field).or_default();
            match mutation {
                Mutation::Add => change.to = Some(value),
                Mutation::Remove => change.from = Some(value),
            }
        }
    }

    fn compare(&self, old: Option<&Row>, new: &Row) -> BTreeMap<String, Change> {
        let old = old.map(Row::fields).unwrap_or_default();
        let new = new.fields();
        let mut changes = BTreeMap::new();
        for field in old.keys().chain(new.keys()) {
            if old.get(field) == new.get(field) {
                continue;
            }
            let from = old.get(field).map(|value| self.readable_value(field, value));
            let to = new.get(field).map(|value| self.readable_value(field, value));
            changes.insert(field.clone(), Change { from, to });
        }
        changes
    }

    /// Ports are stored as UUIDs, which tell a reader nothing, so they are shown by name.
    fn readable_value(&self, field: &str, value: &str) -> String {
        if field != "ports" {
            return value.to_owned();
        }
        let names = value.split(' ').map(|word| match word.parse::<Uuid>() {
            Ok(uuid) => self.name(uuid),
            Err(_) => word.to_owned(),
        });
        some_of(names.sorted(), MAX_PORTS)
    }

    fn entry<'p>(&self, plans: &'p mut HashMap<Uuid, RowPlan>, uuid: Uuid) -> &'p mut RowPlan {
        plans.entry(uuid).or_insert_with(|| {
            let (table, name) = self.table_and_name(uuid);
            RowPlan {
                action: Action::Update,
                table,
                name,
                values: BTreeMap::new(),
                attach: BTreeSet::new(),
                detach: BTreeSet::new(),
                uuid,
            }
        })
    }

    fn name(&self, uuid: Uuid) -> String {
        let (_, name) = self.table_and_name(uuid);
        name
    }

    fn table_and_name(&self, uuid: Uuid) -> (&'static str, String) {
        let known = self.planned.get(&uuid).cloned().or_else(|| self.cache.label(uuid));
        known.unwrap_or_else(|| ("row", uuid.to_string()))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.owners.is_empty() {
            return writeln!(f, "Nothing to change.");
        }
        for OwnerPlan { owner, rows, .. } in &self.owners {
            writeln!(f, "{}\n{}", Styled(HEADING, owner), rows.iter().format(""))?;
        }
        let total = |action| {
            let rows = self.owners.iter().flat_map(|owner| &owner.rows);
            rows.filter(|row| row.action == action).count()
        };
        let created = count(total(Action::Create), "row");
        let updated = total(Action::Update);
        let deleted = total(Action::Delete);
        writeln!(f, "{created} to create, {updated} to update, {deleted} to delete.")
    }
}

impl fmt::Display for RowPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (sign, style) = match self.action {
            Action::Create => ('+', GOOD),
            Action::Update => ('~', NOTABLE),
            Action::Delete => ('-', BAD),
        };
        say!(f, style, "  {sign} {} {}", self.table, self.name)?;
        for (field, Change { from, to }) in &self.values {
            for (sign, style, value) in [('-', BAD, from), ('+', GOOD, to)] {
                let Some(value) = value else { continue };
                let value = if value.is_empty() { "(none)" } else { value.as_str() };
                say!(f, style, "      {sign} {field} = {value}")?;
            }
        }
        for (sign, style, parents) in [('-', BAD, &self.detach), ('+', GOOD, &self.attach)] {
            if !parents.is_empty() {
                say!(f, style, "      {sign} on {}", some_of(parents, MAX_PARENTS))?;
            }
        }
        Ok(())
    }
}
