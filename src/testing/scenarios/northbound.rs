//! Keeps rows as ovsdb-server does, and has the switches and routers that ovnkube would make.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::cluster::State;
use crate::nbdb::{Cache, Changes, Uuid};

/// ovsdb-server deletes a row of these tables once no other row refers to it.
const NON_ROOT_TABLES: [&str; 4] =
    ["ACL", "QoS", "Logical_Router_Policy", "Logical_Router_Static_Route"];

#[derive(Default)]
pub struct Northbound {
    /// Each row's table and columns, by its UUID.
    rows: BTreeMap<String, (String, Value)>,
}

impl Northbound {
    pub fn cache(&self) -> Cache {
        let mut snapshot = json!({});
        for (uuid, (table, columns)) in &self.rows {
            snapshot[table][uuid] = json!({"initial": columns});
        }
        Cache::from_snapshot(&snapshot)
    }

    /// Makes what is missing of these nodes' rows, on the default network and on each layer 3 network.
    pub fn add_topology(&mut self, nodes: &[&str], state: &State) {
        let networks = state.networks.iter().map(|(_, network)| network.prefix());
        for prefix in networks.chain(["".into()]) {
            self.ensure("Logical_Router", format!("{prefix}ovn_cluster_router"));
            for node in nodes {
                self.ensure("Logical_Switch", format!("{prefix}{node}"));
                self.ensure("Logical_Switch", format!("ext_{prefix}{node}"));
                self.ensure("Logical_Router", format!("GR_{prefix}{node}"));
                self.ensure("Logical_Switch_Port", format!("k8s-{prefix}{node}"));
                self.ensure("Logical_Switch_Port", format!("etor-GR_{prefix}{node}"));
            }
        }
    }

    pub fn transact(&mut self, changes: &Changes) {
        for operation in changes.operations() {
            self.execute(&json!(operation));
        }
        let columns = json!(self.rows.values().collect::<Vec<_>>()).to_string();
        self.rows.retain(|uuid, (table, _)| {
            !NON_ROOT_TABLES.contains(&table.as_str()) || columns.contains(uuid)
        });
    }

    /// Replaces each UUID, since those differ from run to run.
    pub fn with_names_for_uuids(&self, mut text: String) -> String {
        for (uuid, (_, columns)) in &self.rows {
            let name = columns["name"].as_str().unwrap_or_default();
            text = text.replace(uuid, &format!("<{name}>"));
        }
        text
    }

    fn ensure(&mut self, table: &str, name: String) {
        if !self.rows.values().any(|(its_table, row)| its_table == table && row["name"] == name) {
            self.rows.insert(Uuid::new_v4().to_string(), (table.into(), json!({"name": name})));
        }
    }

    /// Carries out one operation of RFC 7047, section 5.2.
    fn execute(&mut self, operation: &Value) {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        if operation["op"] == "insert" {
            let row = (text(&operation["table"]), operation["row"].clone());
            self.rows.insert(text(&operation["uuid"]), row);
            return;
        }
        let reference = &operation["where"][0][2];
        let uuid = text(&reference[1]);
        let (_, row) = self.rows.get_mut(&uuid).expect("an operation names a row that is gone");
        if operation["op"] == "update" {
            for (column, value) in operation["row"].as_object().unwrap() {
                row[column] = value.clone();
            }
        } else if operation["op"] == "mutate" {
            let [column, mutator, members] = &operation["mutations"][0].as_array().unwrap()[..]
            else {
                panic!("{operation} is no mutation");
            };
            mutate(&mut row[text(column)], mutator == "insert", members);
        } else {
            self.rows.remove(&uuid);
            self.drop_references(reference);
        }
    }

    fn drop_references(&mut self, reference: &Value) {
        for (_, row) in self.rows.values_mut() {
            for value in row.as_object_mut().unwrap().values_mut() {
                if let Some(members) = value.get_mut(1).and_then(Value::as_array_mut) {
                    members.retain(|member| member != reference);
                }
            }
        }
    }
}

/// Both values are `["set", [...]]` or `["map", [...]]`. A map's pairs can be deleted by their keys.
fn mutate(column: &mut Value, is_insert: bool, members: &Value) {
    if column.is_null() {
        *column = json!([members[0], []]);
    }
    let present = column[1].as_array_mut().unwrap();
    for member in members[1].as_array().unwrap() {
        present.retain(|other| other != member && other[0] != *member);
        if is_insert {
            present.push(member.clone());
        }
    }
}
