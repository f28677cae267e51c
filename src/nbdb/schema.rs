//! Checks the models against a server's schema, and asks only for what that has.

use ovsdb::schema::Column;
use serde_json::{Value, json};

use super::models::*;
use super::value::{Set, Shape, Text};
use super::{Condition, Error, Model};

/// What a schema may lack, as table, column and the consequence.
const OPTIONAL: [(&str, Option<&str>, &str); 12] = [
    (ChassisTemplateVar::TABLE, None, "templates are off, so NodePorts cost rows for each node"),
    (LoadBalancer::TABLE, Some("selection_fields"), "backends are chosen by dp_hash"),
    (LogicalRouter::TABLE, Some("static_routes"), NO_ROUTES),
    (LogicalRouterStaticRoute::TABLE, None, NO_ROUTES),
    (LogicalSwitch::TABLE, Some("qos_rules"), NO_MARKS),
    (Qos::TABLE, None, NO_MARKS),
    (LogicalRouterPort::TABLE, None, "the join subnets cannot be discovered"),
    (Meter::TABLE, None, NO_TRAPS),
    (MeterBand::TABLE, None, NO_TRAPS),
    (Acl::TABLE, Some("name"), NO_TRAPS),
    (Acl::TABLE, Some("log"), NO_TRAPS),
    (Acl::TABLE, Some("meter"), NO_TRAPS),
];

const NO_MARKS: &str = "egress services know replies only by their ports";
const NO_TRAPS: &str = "no Service is programmed on demand";
const NO_ROUTES: &str = "egress services cannot cross zones";

/// The part of the models that a schema supports.
#[derive(Debug, Default)]
pub struct Fit {
    tables: Vec<(&'static str, Vec<&'static str>)>,
    /// What is missing, and what is off because of it.
    pub notes: Vec<String>,
    pub selection_fields: Set<Text>,
    pub has_qos_marks: bool,
}

impl Fit {
    pub fn check(schema: &Value) -> Result<Self, Error> {
        let mut fit = Self::default();
        for &(table, columns) in TABLES {
            let Some(offered) = schema["tables"][table]["columns"].as_object() else {
                fit.do_without(table, None)?;
                continue;
            };
            let mut usable = Vec::new();
            for &(column, needed) in columns {
                match offered.get(column).map(shape) {
                    None => fit.do_without(table, Some(column))?,
                    Some(shape) if shape == Some(needed) => usable.push(column),
                    Some(_) => {
                        return Err(Error::Schema(format!("{table}.{column} has another type")));
                    }
                }
            }
            fit.tables.push((table, usable));
        }
        let column = &schema["tables"][LoadBalancer::TABLE]["columns"]["selection_fields"];
        let allowed = column["type"]["key"]["enum"][1].as_array().into_iter().flatten();
        fit.selection_fields = allowed.filter_map(Value::as_str).map(Text::from).collect();
        let actions = &schema["tables"][Qos::TABLE]["columns"]["action"]["type"]["key"]["enum"][1];
        fit.has_qos_marks =
            actions.as_array().is_some_and(|actions| actions.contains(&json!("mark")));
        Ok(fit)
    }

    /// Notes that a table or column is missing, or fails if it is not optional.
    fn do_without(&mut self, table: &str, column: Option<&str>) -> Result<(), Error> {
        let missing = match column {
            Some(column) => format!("it has no column {table}.{column}"),
            None => format!("it has no table {table}"),
        };
        for (optional_table, optional_column, consequence) in OPTIONAL {
            if optional_table == table && optional_column == column {
                self.notes.push(format!("{missing}: {consequence}"));
                return Ok(());
            }
        }
        Err(Error::Schema(missing))
    }

    pub fn has<M: Model>(&self) -> bool {
        self.tables.iter().any(|(table, _)| *table == M::TABLE)
    }

    /// The requests of a monitor. A table's rows are those that meet any of its `conditions`, or
    /// all if it has none.
    pub fn monitor_requests(&self, conditions: &[(&str, Condition)]) -> Value {
        let request = |(table, columns): &(&str, Vec<&str>)| {
            let for_table = conditions.iter().filter(|(limited, _)| limited == table);
            let alternatives: Vec<_> = for_table.map(|(_, condition)| condition).collect();
            let filter = if alternatives.is_empty() { json!([true]) } else { json!(alternatives) };
            (table.to_string(), json!([{"columns": columns, "where": filter}]))
        };
        Value::Object(self.tables.iter().map(request).collect())
    }
}

fn shape(column: &Value) -> Option<Shape> {
    let mut kind = column.get("type")?.clone();
    // The `ovsdb` crate cannot read one-value enums, and panics on an unknown word as the maximum.
    for part in ["key", "value"] {
        if let Some(base) = kind.get_mut(part).and_then(Value::as_object_mut) {
            base.remove("enum");
        }
    }
    if kind["max"].as_str().is_some_and(|max| max != "unlimited") {
        return None;
    }
    let column: Column = serde_json::from_value(json!({"type": kind})).ok()?;
    let kind = column.kind();
    let key = kind.key().kind();
    Some(match kind.value() {
        Some(value) => Shape::Map(key, value.kind()),
        None if kind.is_scalar() => Shape::One(key),
        None if kind.is_optional() => Shape::Optional(key),
        None => Shape::Set(key),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCHEMA: &str = include_str!("../../schemas/ovn-nb.ovsschema");

    fn edited(pointer: &str, value: Value) -> Result<Fit, Error> {
        let mut schema: Value = serde_json::from_str(SCHEMA).unwrap();
        *schema.pointer_mut(pointer).unwrap() = value;
        Fit::check(&schema)
    }

    #[test]
    fn the_models_are_those_of_the_schema_file() {
        let schema: ovsdb::schema::Schema = SCHEMA.parse().unwrap();
        let columns: usize = schema.tables().iter().map(|table| table.columns().len()).sum();
        let modelled: usize = TABLES.iter().map(|(_, columns)| columns.len()).sum();
        let only_mutated = ["Logical_Switch.ports"];
        assert_eq!(columns, modelled + only_mutated.len());
        assert_eq!(Fit::check(&serde_json::from_str(SCHEMA).unwrap()).unwrap().notes, [""; 0]);
    }

    #[test]
    fn a_schema_that_does_not_fit_is_named() {
        for (pointer, value, expected) in [
            ("/tables/Load_Balancer", json!(null), "no table Load_Balancer"),
            ("/tables/Load_Balancer/columns", json!({}), "no column Load_Balancer.name"),
            ("/tables/Load_Balancer/columns/vips/type", json!("string"), "vips has another type"),
            ("/tables/Load_Balancer/columns/vips/type/max", json!("many"), "vips has another type"),
            ("/tables", json!(7), "no table"),
        ] {
            let error = edited(pointer, value).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
