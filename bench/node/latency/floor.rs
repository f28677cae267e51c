//! The rows that the agent wrote for a change, written straight into NB for another address.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;

use itertools::{Itertools, chain};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::changes::{Change, NAMESPACE, PODS, Series};
use crate::host::NB_SOCKET;

const NAME: &str = "floor";

pub struct Floor {
    nb: UnixStream,
    /// Each row with its groups' UUIDs, and the texts in it that stand for what differs.
    rows: Vec<(String, Vec<Value>)>,
    cluster_ip: String,
    node_port: Option<u16>,
    backend: &'static str,
    inserted: Vec<Value>,
}

impl Floor {
    pub fn cluster_ip(series: &Series, at: usize) -> String {
        series.cluster_ip(at).replace(".20", ".21")
    }

    pub fn node_port(series: &Series, at: usize) -> Option<u16> {
        series.node_port(at).map(|port| port + 250)
    }

    /// Copies the rows that the change with this number has just given.
    pub fn like(series: &Series, at: usize) -> Self {
        let mut floor = Self {
            nb: UnixStream::connect(NB_SOCKET).unwrap(),
            rows: Vec::new(),
            cluster_ip: series.cluster_ip(at),
            node_port: series.node_port(at),
            backend: series.pod(at).1,
            inserted: Vec::new(),
        };
        let owner = json!(["map", [["ovn-nb-agent/owner", format!("{NAMESPACE}/web")]]]);
        let columns = ["_uuid", "vips", "protocol", "options", "selection_fields"];
        for mut row in
            floor.select("Load_Balancer", json!(["external_ids", "includes", owner]), &columns)
        {
            let uuid = row.as_object_mut().unwrap().remove("_uuid");
            let has_it = json!(["load_balancer", "includes", uuid]);
            let groups = floor.select("Load_Balancer_Group", has_it, &["_uuid"]);
            row["name"] = NAME.into();
            floor.rows.push((
                row.to_string(),
                groups.iter().map(|group| group["_uuid"].clone()).collect(),
            ));
        }
        assert!(!floor.rows.is_empty(), "the agent has written no row");
        if series.change == Change::Endpoint {
            floor.make(series, at, PODS[1].1);
        }
        floor
    }

    /// Inserts the rows, or gives the one that exists another backend.
    pub fn make(&mut self, series: &Series, at: usize, backend: &str) {
        let ports = self.node_port.zip(Self::node_port(series, at));
        let rows = self.rows.iter().map(|(text, groups)| {
            let text = text.replace(&self.cluster_ip, &Self::cluster_ip(series, at));
            let text = ports
                .iter()
                .fold(text, |it, (old, new)| it.replace(&format!(":{old}"), &format!(":{new}")));
            (serde_json::from_str::<Value>(&text.replace(self.backend, backend)).unwrap(), groups)
        });
        if let Some(uuid) = self.inserted.first() {
            let row = json!({"vips": rows.collect_vec()[0].0["vips"]});
            let update = json!({"op": "update", "table": "Load_Balancer", "where": [["_uuid", "==", uuid]], "row": row});
            return drop(self.transact(vec![update]));
        }
        let operations = rows.enumerate().flat_map(|(index, (row, groups))| {
            let id = format!("row{index}");
            let insert = json!({"op": "insert", "table": "Load_Balancer", "uuid-name": id, "row": row});
            let attach = groups.iter().map(move |group| {
                json!({"op": "mutate", "table": "Load_Balancer_Group", "where": [["_uuid", "==", group]],
                    "mutations": [["load_balancer", "insert", ["named-uuid", id]]]})
            });
            chain([insert], attach)
        });
        let results = self.transact(operations.collect());
        self.inserted = results.iter().filter_map(|result| result.get("uuid").cloned()).collect();
    }

    /// Deletes rows that were new.
    pub fn undo(&mut self, series: &Series) {
        if series.change != Change::Endpoint {
            self.delete();
        }
    }

    fn delete(&mut self) {
        let delete = |uuid| json!({"op": "delete", "table": "Load_Balancer", "where": [["_uuid", "==", uuid]]});
        let operations = self.inserted.drain(..).map(delete).collect();
        self.transact(operations);
    }

    fn select(&self, table: &str, condition: Value, columns: &[&str]) -> Vec<Value> {
        let select =
            json!({"op": "select", "table": table, "where": [condition], "columns": columns});
        self.transact(vec![select])[0]["rows"].as_array().unwrap().clone()
    }

    fn transact(&self, operations: Vec<Value>) -> Vec<Value> {
        let parameters = chain(["OVN_Northbound".into()], operations).collect_vec();
        let request = json!({"id": 0, "method": "transact", "params": parameters});
        (&self.nb).write_all(request.to_string().as_bytes()).unwrap();
        let mut replies = serde_json::Deserializer::from_reader(BufReader::new(&self.nb));
        let reply = Value::deserialize(&mut replies).unwrap();
        assert!(!reply["result"].to_string().contains("error"), "{reply}");
        reply["result"].as_array().unwrap().clone()
    }
}

impl Drop for Floor {
    fn drop(&mut self) {
        self.delete();
    }
}
