//! The northbound tables and columns that the agent uses.

use serde::{Deserialize, Serialize, Serializer};

use super::model::{Columns, Model, Partial, column_name, model};
use super::table::{Indexed, Rows};
use super::value::{Interner, Map, Numbers, Set, Shape, SharedSet, Text, Uuid};
use super::{GROUP_PREFIX, Owner};

model!(LogicalSwitch = "Logical_Switch" {
    name: Text,
    load_balancer: Set<Uuid>,
    load_balancer_group: Set<Uuid>,
    qos_rules: Set<Uuid>,
});

model!(LogicalSwitchPort = "Logical_Switch_Port" {
    name: Text,
    external_ids: Map,
});

model!(LogicalRouter = "Logical_Router" {
    name: Text,
    load_balancer: Set<Uuid>,
    load_balancer_group: Set<Uuid>,
    policies: Set<Uuid>,
    static_routes: Set<Uuid>,
    options: Map,
});

model!(LogicalRouterPort = "Logical_Router_Port" {
    name: Text,
    networks: Set<Text>,
});

model!(LogicalRouterPolicy = "Logical_Router_Policy" {
    priority: i64,
    condition as "match": Text,
    action: Text,
    nexthops: Set<Text>,
    options: Map,
    external_ids: Map,
});

model!(LogicalRouterStaticRoute = "Logical_Router_Static_Route" {
    ip_prefix: Text,
    policy: Option<Text>,
    nexthop: Text,
    external_ids: Map,
});

model!(LoadBalancer = "Load_Balancer" {
    name: Text,
    protocol: Option<Text>,
    vips: Map,
    options: Map,
    selection_fields: SharedSet,
    external_ids: Map,
});

model!(LoadBalancerGroup = "Load_Balancer_Group" {
    name: Text,
    load_balancer: Set<Uuid>,
});

model!(ChassisTemplateVar = "Chassis_Template_Var" {
    chassis: Text,
    variables: Map,
    external_ids: Map,
});

model!(AddressSet = "Address_Set" {
    name: Text,
    addresses: Set<Text>,
    external_ids: Map,
});

model!(PortGroup = "Port_Group" {
    name: Text,
    ports: Set<Uuid>,
    acls: Set<Uuid>,
    external_ids: Map,
});

model!(Acl = "ACL" {
    name: Option<Text>,
    priority: i64,
    direction: Text,
    condition as "match": Text,
    action: Text,
    log: bool,
    meter: Option<Text>,
    options: Map,
    external_ids: Map,
});

model!(Qos = "QoS" {
    priority: i64,
    direction: Text,
    condition as "match": Text,
    action: Numbers,
    external_ids: Map,
});

model!(Meter = "Meter" {
    name: Text,
    unit: Text,
    bands: Set<Uuid>,
    external_ids: Map,
});

model!(MeterBand = "Meter_Band" {
    action: Text,
    rate: i64,
    burst_size: i64,
});

macro_rules! tables {
    ($($field:ident: $model:ident),* $(,)?) => {
        /// A row of any table.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub enum Row {$(
            #[doc = concat!("A [`", stringify!($model), "`].")]
            $model($model),
        )*}

        $(impl From<$model> for Row {
            fn from(row: $model) -> Self {
                Self::$model(row)
            }
        })*

        impl Row {
            /// The name of the row's table.
            pub fn table(&self) -> &'static str {
                match self {$(Self::$model(_) => $model::TABLE,)*}
            }

            /// The columns that do not hold their default.
            pub fn filled(&self) -> Columns {
                match self {$(Self::$model(row) => row.differences(&Default::default()),)*}
            }
        }

        impl Serialize for Partial<&Row> {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                let columns = self.columns;
                match self.row {$(Row::$model(row) => Partial { row, columns }.serialize(to),)*}
            }
        }

        /// Each table with its columns.
        pub(super) const TABLES: &[(&str, &[(&str, Shape)])] =
            &[$(($model::TABLE, $model::COLUMNS)),*];

        /// What one message of the monitor says of each table.
        #[derive(Debug, Default)]
        pub(super) struct Updates {$(pub $field: Rows<$model>,)*}

        impl<'de> Deserialize<'de> for Updates {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_map(Self::default())
            }
        }

        impl<'de> serde::de::Visitor<'de> for Updates {
            type Value = Self;

            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("updates by table")
            }

            fn visit_map<A>(mut self, mut from: A) -> Result<Self, A::Error>
            where
                A: serde::de::MapAccess<'de>,
            {
                while let Some(table) = from.next_key::<Text>()? {
                    match table.as_str() {
                        $($model::TABLE => self.$field = from.next_value()?,)*
                        _ => {
                            from.next_value::<serde::de::IgnoredAny>()?;
                        }
                    }
                }
                Ok(self)
            }
        }
    };
}

/// Gives a macro each table, as its field in the cache and its model.
macro_rules! with_tables {
    ($apply:ident) => {
        $apply! {
            switches: LogicalSwitch,
            ports: LogicalSwitchPort,
            routers: LogicalRouter,
            router_ports: LogicalRouterPort,
            policies: LogicalRouterPolicy,
            static_routes: LogicalRouterStaticRoute,
            load_balancers: LoadBalancer,
            groups: LoadBalancerGroup,
            template_vars: ChassisTemplateVar,
            address_sets: AddressSet,
            port_groups: PortGroup,
            acls: Acl,
            qos_rules: Qos,
            meters: Meter,
            meter_bands: MeterBand,
        }
    };
}
pub(super) use with_tables;

with_tables!(tables);

/// Says how the cache finds a table's rows: by a name, by the owner in `external_ids`, or both.
macro_rules! indexed {
    ($model:ident $(, name: $name:ident)? $(, owner: $ids:ident)? $(, refers: $($set:ident)+)?) => {
        impl Indexed for $model {
            $(fn name(&self) -> Option<&Text> {
                Some(&self.$name)
            })?

            $(fn owner(&self) -> Option<Owner> {
                Owner::of(&self.$ids)
            })?

            $(fn references(&self) -> impl Iterator<Item = Uuid> {
                [$(&self.$set),+].into_iter().flatten().copied()
            })?
        }
    };
}

indexed!(LogicalSwitch, name: name, refers: load_balancer load_balancer_group qos_rules);
indexed!(LogicalSwitchPort, name: name, owner: external_ids);
indexed!(LogicalRouter, name: name, refers: load_balancer load_balancer_group policies static_routes);
indexed!(LogicalRouterPort, name: name);
indexed!(LogicalRouterStaticRoute, owner: external_ids);
indexed!(LogicalRouterPolicy, owner: external_ids);
indexed!(LoadBalancerGroup, name: name, refers: load_balancer);
indexed!(ChassisTemplateVar, name: chassis, owner: external_ids);
indexed!(AddressSet, name: name, owner: external_ids);
indexed!(PortGroup, name: name, owner: external_ids, refers: acls);
indexed!(Acl, owner: external_ids);
indexed!(Qos, owner: external_ids);
indexed!(Meter, owner: external_ids);
indexed!(MeterBand);

impl Indexed for LoadBalancer {
    fn owner(&self) -> Option<Owner> {
        Owner::of(&self.external_ids)
    }

    fn intern(&mut self, interner: &mut Interner) {
        interner.map(&mut self.options);
        interner.map(&mut self.external_ids);
        interner.set(&mut self.selection_fields);
    }
}

impl LoadBalancerGroup {
    /// Whether the agent made this group. The table has no `external_ids`, so the name tells.
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(GROUP_PREFIX)
    }
}
