//! Operations as a diff that a person can read: by owner, and with names in place of UUIDs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use super::style::{BAD, GOOD, HEADING, NOTABLE, Styled, say};
use crate::base::text::{count, some_of};
use crate::nbdb::models::Row;
use crate::nbdb::{Cache, Changes, Members, Operation, Owner, Slot, Uuid};
use crate::rows::{View, Work};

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
    pub work: Work,
}

#[derive(Debug, Serialize)]
pub struct RowPlan {
    pub action: Action,
    pub table: &'static str,
    pub name: String,
    /// Values by `column` or `column:key`.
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
    pub fn of(view: View, work: impl IntoIterator<Item = Work>) -> Self {
        let mut plan = Self::default();
        let mut rows = Rows { cache: view.cache, planned: HashMap::new() };
        for work in work {
            let step = view.step(&work);
            plan.warnings.extend(step.notes.iter().map(|note| format!("{work}: {note}")));
            if !step.changes.is_empty() {
                plan.owners.push(OwnerPlan {
                    owner: work.to_string(),
                    rows: rows.describe(&step.changes),
                    work,
                });
            }
        }
        plan
    }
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
                    plan.values
                        .retain(|field, _| field != "name" && !field.starts_with("external_ids"));
                }
                Operation::Update(uuid, row, _) => {
                    self.entry(&mut plans, *uuid).values =
                        self.compare(self.cache.row(*uuid).as_ref(), row);
                }
                Operation::Delete(_, uuid) => self.entry(&mut plans, *uuid).action = Action::Delete,
                Operation::Add(slot, members) => self.mutation(&mut plans, *slot, members, true),
                Operation::Remove(slot, members) => {
                    self.mutation(&mut plans, *slot, members, false)
                }
            }
        }
        // The server collects a policy, an ACL or a port once nothing refers to it.
        let is_others_port = |uuid| {
            self.cache.ports.get(uuid).is_some_and(|port| Owner::of(&port.external_ids).is_none())
        };
        for plan in plans
            .values_mut()
            .filter(|plan| !plan.table.starts_with("Load_Balancer") && !is_others_port(plan.uuid))
        {
            if plan.attach.is_empty()
                && !plan.detach.is_empty()
                && plan.detach.len() >= self.cache.parents(plan.uuid).len()
            {
                plan.action = Action::Delete;
            }
        }
        plans.into_values().sorted_by(|a, b| (a.table, &a.name).cmp(&(b.table, &b.name))).collect()
    }

    fn mutation(
        &self,
        plans: &mut HashMap<Uuid, RowPlan>,
        slot: Slot,
        members: &Members,
        adding: bool,
    ) {
        let values: Vec<(String, String)> = match members {
            Members::Rows(rows) => {
                for &row in rows {
                    let plan = self.entry(plans, row);
                    let places = if adding { &mut plan.attach } else { &mut plan.detach };
                    places.insert(self.name(slot.row).1);
                }
                return;
            }
            Members::Pairs(pairs) => pairs
                .iter()
                .map(|(key, value)| (format!("{}:{key}", slot.column), value.into()))
                .collect(),
            Members::Texts(texts) => {
                let old = self.cache.row(slot.row).map(|row| row.fields()).unwrap_or_default();
                let pair = |key| {
                    old.get_key_value(&format!("{}:{key}", slot.column))
                        .map(|(k, v)| (k.clone(), v.clone()))
                };
                let pairs: Option<Vec<_>> = texts.iter().map(pair).collect();
                pairs.unwrap_or_else(|| vec![(slot.column.into(), texts.iter().join(" "))])
            }
        };
        for (field, value) in values {
            let change = self.entry(plans, slot.row).values.entry(field).or_default();
            *(if adding { &mut change.to } else { &mut change.from }) = Some(value);
        }
    }

    fn compare(&self, old: Option<&Row>, new: &Row) -> BTreeMap<String, Change> {
        let (old, new) = (old.map(Row::fields).unwrap_or_default(), new.fields());
        let named = |value: &String| {
            value
                .split(' ')
                .map(|word| word.parse().map_or(word.into(), |uuid| self.name(uuid).1))
                .collect_vec()
        };
        let shown = |field: &str, value: &String| {
            if field == "ports" { some_of(named(value).iter().sorted(), 6) } else { value.clone() }
        };
        let change = |field: &String| Change {
            from: old.get(field).map(|v| shown(field, v)),
            to: new.get(field).map(|v| shown(field, v)),
        };
        old.keys()
            .chain(new.keys())
            .filter(|field| old.get(*field) != new.get(*field))
            .map(|field| (field.clone(), change(field)))
            .collect()
    }

    fn entry<'p>(&self, plans: &'p mut HashMap<Uuid, RowPlan>, uuid: Uuid) -> &'p mut RowPlan {
        plans.entry(uuid).or_insert_with(|| {
            let (table, name) = self.name(uuid);
            let (values, attach, detach) = Default::default();
            RowPlan { action: Action::Update, table, name, values, attach, detach, uuid }
        })
    }

    fn name(&self, uuid: Uuid) -> (&'static str, String) {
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
            self.owners
                .iter()
                .flat_map(|owner| &owner.rows)
                .filter(|row| row.action == action)
                .count()
        };
        let (created, updated, deleted) =
            (total(Action::Create), total(Action::Update), total(Action::Delete));
        writeln!(
            f,
            "{} to create, {updated} to update, {deleted} to delete.",
            count(created, "row")
        )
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
                if let Some(value) = value {
                    say!(
                        f,
                        style,
                        "      {sign} {field} = {}",
                        if value.is_empty() { "(none)" } else { value }
                    )?;
                }
            }
        }
        for (sign, style, places) in [('-', BAD, &self.detach), ('+', GOOD, &self.attach)] {
            if !places.is_empty() {
                say!(f, style, "      {sign} on {}", some_of(places, 8))?;
            }
        }
        Ok(())
    }
}
