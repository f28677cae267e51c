//! The fewest operations that turn cached rows into desired ones.

use std::collections::{BTreeMap, VecDeque};

use super::models::*;
use super::{Cache, Changes, ColumnRef, Map, Members, Model, Operation, Owner, Set, Text, Uuid};

/// The `external_ids` key that tells apart an owner's rows in tables without a name.
pub const ROLE_KEY: &str = "ovn-nb-agent/role";

/// A row with the columns that must refer to it.
#[derive(Debug, Clone, PartialEq)]
pub struct Attached<M> {
    pub row: M,
    pub to: Vec<ColumnRef>,
}

/// All the rows that one owner should have. Any other row of that owner is removed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Desired {
    pub address_sets: Vec<AddressSet>,
    /// Each meter comes with its one band. A meter that exists keeps the band that it has.
    pub meters: Vec<(Meter, MeterBand)>,
    pub load_balancers: Vec<Attached<LoadBalancer>>,
    pub acls: Vec<Attached<Acl>>,
    pub qos_rules: Vec<Attached<Qos>>,
    pub policies: Vec<Attached<LogicalRouterPolicy>>,
    pub static_routes: Vec<Attached<LogicalRouterStaticRoute>>,
    /// Maps a load balancer's name to the name that an earlier release gave it.
    pub former_names: BTreeMap<Text, Text>,
}

/// A kind of row that other rows refer to.
trait Child: Model + Into<Row> {
    /// Whether the server drops references to a deleted row. If not, the row is removed by
    /// detaching it alone.
    const WEAKLY_HELD: bool;
    /// The parents' column that holds the references.
    const COLUMN: &'static str;

    /// What tells the row from its owner's other rows of this table.
    fn identity(&self) -> &str;

    fn external_ids(&mut self) -> &mut Map;
}

macro_rules! child {
    ($model:ident in $column:literal, weak: $weak:literal, |$row:ident| $identity:expr) => {
        impl Child for $model {
            const WEAKLY_HELD: bool = $weak;
            const COLUMN: &'static str = $column;

            fn identity(&self) -> &str {
                let $row = self;
                $identity
            }

            fn external_ids(&mut self) -> &mut Map {
                &mut self.external_ids
            }
        }
    };
}

child!(LoadBalancer in "load_balancer", weak: true, |row| &row.name);
child!(Acl in "acls", weak: false, |row| row.external_ids.get(ROLE_KEY).unwrap_or_default());
child!(Qos in "qos_rules", weak: false, |row| row.external_ids.get(ROLE_KEY).unwrap_or_default());
child!(LogicalRouterPolicy in "policies", weak: false, |row| {
    row.external_ids.get(ROLE_KEY).unwrap_or_default()
});
child!(LogicalRouterStaticRoute in "static_routes", weak: false, |row| &row.ip_prefix);

/// The changes that leave `owner` with exactly the `desired` rows.
pub fn owned(cache: &Cache, owner: &Owner, desired: Desired) -> Changes {
    let mut changes = Changes::default();
    address_sets(cache, owner, desired.address_sets, &mut changes);
    meters(cache, owner, desired.meters, &mut changes);
    let mut diff = Children { cache, former_names: &desired.former_names, changes };
    diff.compare(cache.load_balancers.owned_by(owner), desired.load_balancers);
    diff.compare(cache.acls.owned_by(owner), desired.acls);
    diff.compare(cache.qos_rules.owned_by(owner), desired.qos_rules);
    diff.compare(cache.policies.owned_by(owner), desired.policies);
    diff.compare(cache.static_routes.owned_by(owner), desired.static_routes);
    diff.changes
}

/// The changes that turn some of an owner's ACLs into the `desired` ones.
pub(crate) fn acls<'a>(
    cache: &'a Cache,
    present: impl Iterator<Item = (Uuid, &'a Acl)>,
    desired: Vec<Attached<Acl>>,
) -> Changes {
    let former_names = &BTreeMap::new();
    let mut diff = Children { cache, former_names, changes: Changes::default() };
    diff.compare(present, desired);
    diff.changes
}

/// Makes exactly the `desired` columns refer to `row`.
fn references(
    cache: &Cache,
    row: Uuid,
    column: &'static str,
    desired: &[ColumnRef],
    changes: &mut Changes,
) {
    let present = cache.parents(row);
    for target in desired.iter().filter(|target| present.binary_search(&target.row).is_err()) {
        changes.attach(*target, row);
    }
    detach_others(cache, row, column, desired, changes);
}

/// Takes `row` out of `column` wherever that is not one of the `desired` columns.
pub fn detach_others(
    cache: &Cache,
    row: Uuid,
    column: &'static str,
    desired: &[ColumnRef],
    changes: &mut Changes,
) {
    let desired: Set<Uuid> = desired.iter().map(|target| target.row).collect();
    for &parent in cache.parents(row).iter().filter(|parent| !desired.contains(parent)) {
        changes.detach(ColumnRef { table: table_of(cache, parent), row: parent, column }, row);
    }
}

/// Turns the set in `target` from `present` into `desired`, naming only the members that differ.
pub fn members<T: Ord + Clone>(
    target: ColumnRef,
    present: &Set<T>,
    desired: &Set<T>,
    wrap: fn(Set<T>) -> Members,
    changes: &mut Changes,
) {
    let gone = present - desired;
    let new = desired - present;
    if !gone.is_empty() {
        changes.push(Operation::Remove(target, wrap(gone)));
    }
    if !new.is_empty() {
        changes.push(Operation::Add(target, wrap(new)));
    }
}

fn table_of(cache: &Cache, parent: Uuid) -> &'static str {
    if cache.switches.get(parent).is_some() {
        LogicalSwitch::TABLE
    } else if cache.routers.get(parent).is_some() {
        LogicalRouter::TABLE
    } else if cache.groups.get(parent).is_some() {
        LoadBalancerGroup::TABLE
    } else {
        PortGroup::TABLE
    }
}

struct Children<'a> {
    cache: &'a Cache,
    former_names: &'a BTreeMap<Text, Text>,
    changes: Changes,
}

impl Children<'_> {
    fn compare<'a, M: Child + 'a>(
        &mut self,
        present: impl Iterator<Item = (Uuid, &'a M)>,
        desired: Vec<Attached<M>>,
    ) {
        let Self { cache, former_names, changes } = self;
        let mut unmatched = BTreeMap::<&str, VecDeque<_>>::new();
        for (uuid, row) in present {
            unmatched.entry(row.identity()).or_default().push_back((uuid, row));
        }
        for Attached { row, to } in desired {
            let mut take_match = |name: &str| unmatched.get_mut(name)?.pop_front();
            let old = take_match(row.identity())
                .or_else(|| take_match(former_names.get(row.identity())?));
            let uuid = match old {
                Some((uuid, old)) => {
                    update(uuid, old, row, changes);
                    uuid
                }
                None => changes.insert(row),
            };
            references(cache, uuid, M::COLUMN, &to, changes);
        }
        for (uuid, _) in unmatched.into_values().flatten() {
            if M::WEAKLY_HELD {
                changes.push(Operation::Delete(M::TABLE, uuid));
            } else {
                references(cache, uuid, M::COLUMN, &[], changes);
            }
        }
    }
}

/// Overwrites the columns that differ. Keys that others added to `external_ids` stay.
fn update<M: Child>(uuid: Uuid, old: &M, mut new: M, changes: &mut Changes) {
    if old.differences(&new).is_empty() {
        return;
    }
    let old_ids = std::mem::take(old.clone().external_ids());
    *new.external_ids() = new.external_ids().iter().chain(old_ids.iter()).collect();
    let columns = old.differences(&new);
    if !columns.is_empty() {
        changes.push(Operation::Update(uuid, new.into(), columns));
    }
}

fn address_sets(cache: &Cache, owner: &Owner, desired: Vec<AddressSet>, changes: &mut Changes) {
    let mut desired: BTreeMap<Text, _> =
        desired.into_iter().map(|set| (set.name.clone(), set)).collect();
    for (uuid, old) in cache.address_sets.owned_by(owner) {
        let target = ColumnRef::of::<AddressSet>(uuid, "addresses");
        match desired.remove(&old.name) {
            Some(new) => members(target, &old.addresses, &new.addresses, Members::Texts, changes),
            None => changes.push(Operation::Delete(AddressSet::TABLE, uuid)),
        }
    }
    for set in desired.into_values() {
        changes.insert(set);
    }
}

fn meters(
    cache: &Cache,
    owner: &Owner,
    mut missing: Vec<(Meter, MeterBand)>,
    changes: &mut Changes,
) {
    for (uuid, old) in cache.meters.owned_by(owner) {
        match missing.iter().position(|(meter, _)| meter.name == old.name) {
            Some(at) => drop(missing.remove(at)),
            None => changes.push(Operation::Delete(Meter::TABLE, uuid)),
        }
    }
    for (meter, band) in missing {
        let bands = [changes.insert(band)].into();
        changes.insert(Meter { bands, ..meter });
    }
}
