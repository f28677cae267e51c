//! The replica of the database, fed only by the server's monitor.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use itertools::{Itertools, chain};
use serde::Deserialize;
use serde_json::{Value, json};

use super::models::*;
use super::table::{Index, Indexed};
use super::{Model, Owner, Set, Table, Text, Uuid, Vip};

/// The monitored rows as the server last told them.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Cache {
    /// `Logical_Switch`.
    pub switches: Table<LogicalSwitch>,
    /// `Logical_Switch_Port`.
    pub ports: Table<LogicalSwitchPort>,
    /// `Logical_Router`.
    pub routers: Table<LogicalRouter>,
    /// `Logical_Router_Port`.
    pub router_ports: Table<LogicalRouterPort>,
    /// `Logical_Router_Policy`.
    pub policies: Table<LogicalRouterPolicy>,
    /// `Logical_Router_Static_Route`.
    pub static_routes: Table<LogicalRouterStaticRoute>,
    /// `Load_Balancer`.
    pub load_balancers: Table<LoadBalancer>,
    /// `Load_Balancer_Group`.
    pub groups: Table<LoadBalancerGroup>,
    /// `Chassis_Template_Var`.
    pub template_vars: Table<ChassisTemplateVar>,
    /// `Address_Set`.
    pub address_sets: Table<AddressSet>,
    /// `Port_Group`.
    pub port_groups: Table<PortGroup>,
    /// `ACL`.
    pub acls: Table<Acl>,
    /// `QoS`.
    pub qos_rules: Table<Qos>,
    /// `Meter`.
    pub meters: Table<Meter>,
    /// `Meter_Band`.
    pub meter_bands: Table<MeterBand>,
    /// Whether the server's schema has `Meter`, and so ACLs that log.
    pub has_meters: bool,
    /// Whether the server's schema lets a `QoS` rule mark packets, as that of OVN 24.03 does.
    pub has_qos_marks: bool,
    /// Whether the server's schema has `Chassis_Template_Var`.
    pub has_templates: bool,
    /// Whether the server's schema has `Logical_Router_Static_Route`.
    pub has_static_routes: bool,
    /// The values that the server's schema allows in `Load_Balancer.selection_fields`.
    pub selection_fields: Set<Text>,
    parents: Index<Uuid>,
    foreign_vips: Index<IpAddr>,
}

/// What an update concerned.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Touched {
    /// The owners whose rows, or references to them, changed.
    pub owners: HashSet<Owner>,
    /// Whether switches, routers, ports, groups or template variables changed.
    pub layout: bool,
    /// Whether a policy that is not the agent's changed.
    pub foreign_policies: bool,
    /// The addresses of changed load balancers that are not the agent's.
    pub foreign_vips: HashSet<IpAddr>,
    /// The members that have entered or left an address set that was there before.
    pub set_members: HashSet<Text>,
    /// The names of the address sets that are new.
    pub new_sets: HashSet<Text>,
}

impl Cache {
    /// The switches, routers, groups or port groups that refer to a row.
    pub fn parents(&self, row: Uuid) -> &[Uuid] {
        self.parents.get(&row)
    }

    /// The load balancers of others that have a VIP on `address`.
    pub fn foreign_load_balancers(&self, address: IpAddr) -> impl Iterator<Item = &LoadBalancer> {
        self.foreign_vips.get(&address).iter().filter_map(|&uuid| self.load_balancers.get(uuid))
    }

    /// Everyone who owns a row of any table.
    pub fn owners(&self) -> BTreeSet<&Owner> {
        chain!(
            self.load_balancers.owners(),
            self.acls.owners(),
            self.qos_rules.owners(),
            self.policies.owners(),
            self.static_routes.owners(),
            self.address_sets.owners(),
            self.meters.owners(),
            self.port_groups.owners(),
            self.ports.owners(),
            self.template_vars.owners(),
        )
        .collect()
    }

    pub(super) fn apply(&mut self, updates: Updates) -> Touched {
        let layout = updates.switches.change_more_than(&["load_balancer", "qos_rules"])
            || updates.routers.change_more_than(&["load_balancer", "policies", "static_routes"])
            || updates.groups.change_more_than(&["load_balancer"])
            || updates.port_groups.change_more_than(&["acls"])
            || updates.ports.change_more_than(&[])
            || updates.router_ports.change_more_than(&[])
            || updates.template_vars.change_more_than(&[]);
        let set_members =
            updates.address_sets.differences().flat_map(|row| row.addresses.iter().cloned());
        let mut touched = Touched {
            layout,
            set_members: set_members.collect(),
            new_sets: updates.address_sets.inserted().map(|row| row.name.clone()).collect(),
            ..Touched::default()
        };

        // The rows that gained or lost a parent.
        let mut moved = Vec::new();
        let mut toggle = |child, parent| {
            self.parents.toggle(child, parent);
            moved.push(child);
        };
        self.switches.apply(updates.switches, &mut toggle, |_, _| ());
        self.routers.apply(updates.routers, &mut toggle, |_, _| ());
        self.router_ports.apply(updates.router_ports, &mut toggle, |_, _| ());
        self.groups.apply(updates.groups, &mut toggle, |_, _| ());

        let owners = &mut touched.owners;
        self.port_groups.apply(updates.port_groups, &mut toggle, note_owner(owners));
        self.ports.apply(updates.ports, &mut toggle, note_owner(owners));
        self.template_vars.apply(updates.template_vars, &mut toggle, note_owner(owners));
        self.address_sets.apply(updates.address_sets, &mut toggle, note_owner(owners));
        self.acls.apply(updates.acls, &mut toggle, note_owner(owners));
        self.qos_rules.apply(updates.qos_rules, &mut toggle, note_owner(owners));
        self.meters.apply(updates.meters, &mut toggle, note_owner(owners));
        self.meter_bands.apply(updates.meter_bands, &mut toggle, |_, _| ());
        self.static_routes.apply(updates.static_routes, &mut toggle, note_owner(owners));
        self.policies.apply(updates.policies, &mut toggle, |_, row| match row.owner() {
            Some(owner) => {
                owners.insert(owner);
            }
            None => touched.foreign_policies = true,
        });
        self.load_balancers.apply(updates.load_balancers, &mut toggle, |uuid, row| {
            if let Some(owner) = row.owner() {
                owners.insert(owner);
                return;
            }
            let vips = row.vips.iter().filter_map(|(key, _)| Vip::parse(key));
            for address in vips.map(|vip| vip.address).unique() {
                self.foreign_vips.toggle(address, uuid);
                touched.foreign_vips.insert(address);
            }
        });

        owners.extend(moved.into_iter().filter_map(|child| self.owner_of(child)));
        touched
    }

    fn owner_of(&self, row: Uuid) -> Option<Owner> {
        self.load_balancers
            .get(row)
            .and_then(Indexed::owner)
            .or_else(|| self.policies.get(row)?.owner())
            .or_else(|| self.static_routes.get(row)?.owner())
            .or_else(|| self.acls.get(row)?.owner())
            .or_else(|| self.qos_rules.get(row)?.owner())
    }
}

/// A callback for [`Table::apply`] that collects the owners of the rows that it is shown.
fn note_owner<M: Indexed>(owners: &mut HashSet<Owner>) -> impl FnMut(Uuid, &M) {
    move |_: Uuid, row: &M| {
        if let Some(owner) = row.owner() {
            owners.insert(owner);
        }
    }
}

/// Declares how a cache is written as the first reply of a monitor.
macro_rules! snapshot {
    ($($field:ident: $model:ident,)*) => {
        fn snapshot(cache: &Cache) -> Value {
            json!({$($model::TABLE: cache.$field.snapshot(),)*})
        }
    };
}
with_tables!(snapshot);

impl Cache {
    /// The rows, and what the server's schema allows.
    pub(crate) fn to_json(&self) -> Value {
        json!({
            "tables": snapshot(self),
            "hasMeters": self.has_meters,
            "hasQosMarks": self.has_qos_marks,
            "hasTemplates": self.has_templates,
            "hasStaticRoutes": self.has_static_routes,
            "selectionFields": self.selection_fields.iter().collect_vec(),
        })
    }

    pub(crate) fn from_json(saved: &Value) -> serde_json::Result<Self> {
        let mut cache = Self {
            has_meters: saved["hasMeters"] == true,
            has_qos_marks: saved["hasQosMarks"] == true,
            has_templates: saved["hasTemplates"] == true,
            has_static_routes: saved["hasStaticRoutes"] == true,
            selection_fields: Vec::<Text>::deserialize(&saved["selectionFields"])?
                .into_iter()
                .collect(),
            ..Self::default()
        };
        cache.apply(serde_json::from_str(&saved["tables"].to_string())?);
        Ok(cache)
    }
}

#[cfg(test)]
impl Cache {
    /// The cache of a current OVN release whose monitor has sent this first reply.
    pub(crate) fn from_snapshot(snapshot: &Value) -> Self {
        let fields = ["ip_src", "ip_dst", "ipv6_src", "ipv6_dst", "tp_src", "tp_dst"];
        let mut cache = Self {
            has_qos_marks: true,
            has_templates: true,
            has_static_routes: true,
            has_meters: true,
            selection_fields: fields.map(Text::from).into(),
            ..Self::default()
        };
        cache.apply(serde_json::from_str(&snapshot.to_string()).unwrap());
        cache
    }
}
