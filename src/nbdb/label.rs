//! Rows in the words that `ovn-nbctl` uses for them.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::Value;

use super::model::Partial;
use super::models::*;
use super::{Cache, Model, Uuid};

trait Label {
    fn label(&self) -> String;
}

macro_rules! labelled_by {
    ($($field:ident: $($model:ty),+;)*) => {$($(
        impl Label for $model {
            fn label(&self) -> String {
                self.$field.to_string()
            }
        }
    )+)*};
}

labelled_by! {
    name: LogicalSwitch, LogicalSwitchPort, LogicalRouter, LogicalRouterPort, LoadBalancer, LoadBalancerGroup;
    name: AddressSet, PortGroup, Meter;
    chassis: ChassisTemplateVar;
}

impl Label for LogicalRouterPolicy {
    fn label(&self) -> String {
        format!("{} {} ({})", self.priority, self.action, self.condition)
    }
}

impl Label for LogicalRouterStaticRoute {
    fn label(&self) -> String {
        let policy = self.policy.as_deref().unwrap_or("dst-ip");
        format!("{} via {} ({policy})", self.ip_prefix, self.nexthop)
    }
}

impl Label for Acl {
    fn label(&self) -> String {
        format!("{} {} ({})", self.priority, self.action, self.condition)
    }
}

impl Label for Qos {
    fn label(&self) -> String {
        format!("{} {} ({})", self.priority, self.direction, self.condition)
    }
}

impl Label for MeterBand {
    fn label(&self) -> String {
        format!("{} above {}", self.action, self.rate)
    }
}

macro_rules! labels {
    ($($field:ident: $model:ident,)*) => {
        impl Row {
            /// What a person would call the row.
            pub(crate) fn label(&self) -> String {
                match self {$(Self::$model(row) => row.label(),)*}
            }
        }

        impl Cache {
            /// A copy of the row with this UUID, whatever its table.
            pub(crate) fn row(&self, uuid: Uuid) -> Option<Row> {
                None$(.or_else(|| self.$field.get(uuid).cloned().map(Row::from)))*
            }

            /// The table of the row with this UUID, and what a person would call it.
            pub(crate) fn label(&self, uuid: Uuid) -> Option<(&'static str, String)> {
                None$(.or_else(|| Some(($model::TABLE, self.$field.get(uuid)?.label()))))*
            }
        }
    };
}
with_tables!(labels);

impl Row {
    /// The values that are set, by `column` or, in a map, by `column:key`.
    pub(crate) fn fields(&self) -> BTreeMap<String, String> {
        let encoded = serde_json::to_value(Partial { row: self, columns: self.filled() });
        let Ok(Value::Object(columns)) = encoded else {
            return BTreeMap::new();
        };
        let mut fields = BTreeMap::new();
        for (column, value) in columns {
            if value[0] == "map"
                && let Some(pairs) = value[1].as_array()
            {
                for pair in pairs {
                    fields.insert(format!("{column}:{}", text(&pair[0])), text(&pair[1]));
                }
            } else {
                fields.insert(column, text(&value));
            }
        }
        fields
    }
}

/// A value without its wire form's tag: a string, `["uuid", UUID]`, `["set", MEMBERS]`, a number or a boolean.
fn text(value: &Value) -> String {
    match (value, &value[1]) {
        (Value::String(text), _) | (_, Value::String(text)) => text.clone(),
        (_, Value::Array(members)) => members.iter().map(text).join(" "),
        _ => value.to_string(),
    }
}
