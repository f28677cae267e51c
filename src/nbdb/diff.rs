//! The fewest operations that turn cached rows into wanted ones.

use std::collections::{BTreeMap, VecDeque};

use super::models::*;
use super::{Cache, Changes, Map, Members, Model, Operation, Owner, Set, Slot, Text, Uuid};

/// The `external_ids` key that tells apart an owner's rows in tables without a name.
pub const ROLE_KEY: &str = "ovn-nb-agent/role";

/// A row with the columns that must refer to it.
#[derive(Debug, Clone, PartialEq)]
pub struct Attached<M> {
    pub row: M,
    pub to: Vec<Slot>,
}

/// All the rows that one owner should have. Whatever else it has goes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Wanted {
    pub address_sets: Vec<AddressSet>,
    pub load_balancers: Vec<Attached<LoadBalancer>>,
    pub acls: Vec<Attached<Acl>>,
    pub qos_rules: Vec<Attached<Qos>>,
    pub policies: Vec<Attached<LogicalRouterPolicy>>,
    pub static_routes: Vec<Attached<LogicalRouterStaticRoute>>,
    /// For a load balancer's name, the one that an earlier release gave it.
    pub former_names: BTreeMap<Text, Text>,
}

/// A kind of row that hangs on others.
trait Child: Model + Into<Row> {
    /// Whether the server drops references to a deleted row. If not, the row is removed by
    /// detaching it alone.
    const WEAKLY_HELD: bool;
    const COLUMN: &'static str;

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

/// The changes that leave `owner` with exactly the `wanted` rows.
pub fn owned(cache: &Cache, owner: &Owner, wanted: Wanted) -> Changes {
    let mut changes = Changes::default();
    address_sets(cache, owner, wanted.address_sets, &mut changes);
    let mut diff = Children { cache, former_names: &wanted.former_names, changes };
    diff.compare(cache.load_balancers.owned_by(owner), wanted.load_balancers);
    diff.compare(cache.acls.owned_by(owner), wanted.acls);
    diff.compare(cache.qos_rules.owned_by(owner), wanted.qos_rules);
    diff.compare(cache.policies.owned_by(owner), wanted.policies);
    diff.compare(cache.static_routes.owned_by(owner), wanted.static_routes);
    diff.changes
}

/// Makes exactly the `wanted` slots refer to `row`.
fn references(
    cache: &Cache,
    row: Uuid,
    column: &'static str,
    wanted: &[Slot],
    changes: &mut Changes,
) {
    let present = cache.parents(row);
    for slot in wanted.iter().filter(|slot| present.binary_search(&slot.row).is_err()) {
        changes.attach(*slot, row);
    }
    detach_others(cache, row, column, wanted, changes);
}

/// Takes `row` out of `column` wherever that is not one of the `wanted` slots.
pub fn detach_others(
    cache: &Cache,
    row: Uuid,
    column: &'static str,
    wanted: &[Slot],
    changes: &mut Changes,
) {
    let wanted: Set<Uuid> = wanted.iter().map(|slot| slot.row).collect();
    for &parent in cache.parents(row).iter().filter(|parent| !wanted.contains(parent)) {
        changes.detach(Slot { table: table_of(cache, parent), row: parent, column }, row);
    }
}

/// Turns the set in `slot` from `present` into `wanted`, naming only the members that differ.
pub fn members<T: Ord + Clone>(
    slot: Slot,
    present: &Set<T>,
    wanted: &Set<T>,
    wrap: fn(Set<T>) -> Members,
    changes: &mut Changes,
) {
    let (gone, new) = (present - wanted, wanted - present);
    if !gone.is_empty() {
        changes.push(Operation::Remove(slot, wrap(gone)));
    }
    if !new.is_empty() {
        changes.push(Operation::Add(slot, wrap(new)));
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

impl<'a> Children<'a> {
    fn compare<M: Child + 'a>(
        &mut self,
        present: impl Iterator<Item = (Uuid, &'a M)>,
        wanted: Vec<Attached<M>>,
    ) {
        let Self { cache, former_names, changes } = self;
        let mut unclaimed = BTreeMap::<&str, VecDeque<_>>::new();
        for (uuid, row) in present {
            unclaimed.entry(row.identity()).or_default().push_back((uuid, row));
        }
        for Attached { row, to } in wanted {
            let mut claim = |name: &str| unclaimed.get_mut(name)?.pop_front();
            let old = claim(row.identity()).or_else(|| claim(former_names.get(row.identity())?));
            let uuid = match old {
                Some((uuid, old)) => {
                    update(uuid, old, row, changes);
                    uuid
                }
                None => changes.insert(row),
            };
            references(cache, uuid, M::COLUMN, &to, changes);
        }
        for (uuid, _) in unclaimed.into_values().flatten() {
            match M::WEAKLY_HELD {
                true => changes.push(Operation::Delete(M::TABLE, uuid)),
                false => references(cache, uuid, M::COLUMN, &[], changes),
            }
        }
    }
}

/// Overwrites the columns that differ. Keys that others added to `external_ids` stay.
fn update<M: Child>(uuid: Uuid, old: &M, mut new: M, changes: &mut Changes) {
    if old.differences(&new).is_empty() {
        return;
    }
    let theirs = std::mem::take(old.clone().external_ids());
    *new.external_ids() = new.external_ids().iter().chain(theirs.iter()).collect();
    let columns = old.differences(&new);
    if !columns.is_empty() {
        changes.push(Operation::Update(uuid, new.into(), columns));
    }
}

fn address_sets(cache: &Cache, owner: &Owner, wanted: Vec<AddressSet>, changes: &mut Changes) {
    let mut wanted: BTreeMap<Text, _> = wanted.into_iter().map(|s| (s.name.clone(), s)).collect();
    for (uuid, old) in cache.address_sets.owned_by(owner) {
        let slot = Slot::of::<AddressSet>(uuid, "addresses");
        match wanted.remove(&old.name) {
            Some(new) => members(slot, &old.addresses, &new.addresses, Members::Texts, changes),
            None => changes.push(Operation::Delete(AddressSet::TABLE, uuid)),
        }
    }
    for set in wanted.into_values() {
        changes.insert(set);
    }
}
